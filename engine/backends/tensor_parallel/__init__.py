"""Tensor parallelism: one model, divided among several processes that run each step together."""
