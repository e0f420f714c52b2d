"""How the sizes that NeMo Export-Deploy takes become the engine's options, for the launcher and for Python alike."""

import logging
from collections.abc import Mapping
from typing import Any

from engine.config import EngineConfig

DEFAULT_SEQ_LEN = 4096


def default_seq_len(model: Any, options: Mapping[str, Any]) -> int:
    """NeMo's default, or the model's limit if that is lower. Reads no weights."""
    from engine.models.checkpoint import Checkpoint
    from engine.models.configuration import sequence_limit

    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # loading the model gives the same warnings
    try:
        checkpoint = Checkpoint(model, EngineConfig(**options))
    finally:
        logging.disable(disabled)
    return min(DEFAULT_SEQ_LEN, sequence_limit(checkpoint.text_config, None))


def parallel_sizes(gpus_per_node: int | None, nodes: int, options: Mapping[str, Any]) -> dict[str, int]:
    """The tensor and data parallel sizes that use all those GPUs, and agree with the `options` that are set."""
    split, copies = options.get("tensor_parallel_size"), options.get("data_parallel_size")
    if nodes > 1 and options.get("ray_address") is None:
        raise ValueError("num_nodes above 1 needs ray_address: other machines are reached through a Ray cluster")
    if gpus_per_node is None and nodes == 1:
        return {}
    # A copy of the model stays within one machine, so each further node holds further copies.
    gpus = nodes * (gpus_per_node or split or 1)
    copies = copies or max(nodes, gpus // (split or gpus))
    split = split or gpus // copies
    if split * copies != gpus:
        raise ValueError(
            f"num_devices and num_nodes give {gpus} GPUs, which is not "
            f"tensor_parallel_size {split} times data_parallel_size {copies}"
        )
    return {"tensor_parallel_size": split, "data_parallel_size": copies}
