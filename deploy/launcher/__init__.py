"""The parts of `python -m deploy.serve_triton`."""
