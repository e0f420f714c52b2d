"""Reads Megatron and NeMo checkpoints in the `torch_dist` format, without Megatron."""

from engine.models.megatron.checkpoint import MegatronCheckpoint
from engine.models.megatron.layout import is_megatron

__all__ = ["MegatronCheckpoint", "is_megatron"]
