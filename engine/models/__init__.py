"""Checkpoints, and the architectures that our decoder covers."""
