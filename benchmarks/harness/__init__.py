"""Runs each engine in a worker process of its own, and records what it measures."""
