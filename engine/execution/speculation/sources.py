"""Decides at load where drafts may come from."""

import logging

from engine.backends.protocol import Backend, DraftingBackend, InvariantBackend
from engine.config import EngineConfig
from engine.errors import ModelLoadError
from engine.models.checkpoint import Checkpoint, ModelSource
from engine.models.weights import missing_from_decoder

logger = logging.getLogger(__name__)

# Below this, a step's time is not spent on reading weights, and a smaller copy would be no faster.
LEAST_BYTES_FOR_COPY = 64 * 2**20
LEAST_SAVING_OF_COPY = 2  # a factor, which weights of 8 bits or fewer do not reach
COPY_SHARE_OF_FREE_MEMORY = 0.5


def refuse_unsupported(backend: Backend, config: EngineConfig) -> None:
    drafts = isinstance(backend, DraftingBackend)
    has_copy = isinstance(backend, DraftingBackend) and backend.copy_bytes > 0
    for name, is_refused, able in (
        ("speculation", config.speculation == "self" and not has_copy, "cpu"),
        ("speculation", config.speculation == "lookup" and not drafts, "cpu or cuda"),
        ("draft_model", config.draft_model is not None and not drafts, "cpu or cuda"),
        ("prefill_slowdown", config.prefill_slowdown is not None and not isinstance(backend, InvariantBackend), "cpu"),
    ):
        if is_refused:
            here = backend.name if config.tensor_parallel_size == 1 else "tensor parallelism"
            raise ValueError(f"{name}={getattr(config, name)!r} needs the {able} backend, not {here}")


def open_draft_model(checkpoint: Checkpoint, source: ModelSource) -> Checkpoint:
    """Refuses one that cannot draft for `checkpoint`."""
    try:
        draft = Checkpoint(source)
    except ModelLoadError as error:
        raise ModelLoadError(f"draft_model cannot be read: {error}") from error
    if missing := missing_from_decoder(draft):
        raise ModelLoadError(f"draft_model {draft.name} needs our own decoder, which lacks {missing}")
    ours, theirs = checkpoint.load_tokenizer(), draft.load_tokenizer()
    # Models of one family pad the same vocabulary to different sizes, so the tokenizers decide where there are two.
    if ours is None or theirs is None:
        is_same = draft.vocab_size == checkpoint.vocab_size
    else:
        is_same = ours.get_vocab() == theirs.get_vocab()
    if not is_same:
        raise ModelLoadError(f"draft_model {draft.name} has another vocabulary than {checkpoint.name}")
    return draft


def choose_sources(backend: Backend, config: EngineConfig) -> tuple[str, ...]:
    """Once the weights are loaded. A grammar's forced tokens are drafted with any of these."""
    if config.speculation == "off" or not isinstance(backend, DraftingBackend):
        return ()
    if config.draft_model is not None:
        return "lookup", "model"
    is_auto = config.speculation == "auto"
    if is_auto and not isinstance(backend, InvariantBackend):  # there it could tip a near tie, so it must be asked for
        return ()
    is_worthwhile = backend.weight_bytes >= max(LEAST_BYTES_FOR_COPY, LEAST_SAVING_OF_COPY * backend.copy_bytes)
    if config.speculation == "lookup" or (is_auto and not is_worthwhile):
        return ("lookup",)
    free = backend.free_memory() // config.data_parallel_size - (config.kv_cache_bytes or 0)
    if backend.copy_bytes <= free * COPY_SHARE_OF_FREE_MEMORY:
        return ("lookup", "self") if is_auto else ("self",)
    problem = (
        f"the draft copy takes {backend.copy_bytes >> 20} MiB, more than half of the {max(free, 0) >> 20} MiB free"
    )
    if not is_auto:
        raise ModelLoadError(f"speculation='self' does not fit in memory: {problem}")
    logger.warning("Speculation goes on with lookup alone: %s", problem)
    return ("lookup",)
