"""The code that runs inside Triton. It is copied there, so it imports nothing else of ours."""
