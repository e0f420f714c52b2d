"""Reads Megatron and NeMo checkpoints in the `torch_dist` format, without Megatron. Start at `checkpoint.py`."""

from engine.models.megatron.layout import is_megatron

__all__ = ["is_megatron"]
