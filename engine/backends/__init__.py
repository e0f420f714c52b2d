"""The code that runs a step, behind the protocol in `protocol.py`."""
