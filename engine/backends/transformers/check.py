"""Chooses the fastest way of batching that agrees with the model's own forward pass."""

import logging
from functools import partial
from typing import Any

import numpy as np
import torch

from engine.backends.transformers.model import Model
from engine.backends.transformers.packed import Packed
from engine.backends.transformers.separate import Reuse, Separate
from engine.backends.transformers.spans import Batching, Span
from engine.backends.transformers.tuning import tune
from engine.errors import ModelLoadError, describe

logger = logging.getLogger(__name__)

# How many tokens each of two sequences runs in each step: prefill, more prefill, then decodes of unequal lengths.
_STEPS = ((3, 2), (4, 3), (1, 1), (1, 1), (2, 1))
# As a share of the spread of a token's logits. A token that sees the wrong context is off by far more.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.12}


def _sequences(vocab_size: int) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    return [generator.integers(vocab_size // 8, vocab_size // 2 + 1, length, np.int32) for length in np.sum(_STEPS, 0)]


@torch.no_grad()
def own_logits(model: Model, vocab_size: int) -> torch.Tensor:
    """Of every token, with each sequence alone and whole."""
    outputs = [model.run(ids[None], np.arange(len(ids)), use_cache=False) for ids in _sequences(vocab_size)]
    logits = torch.cat([output.logits[0] for output in outputs]).float()
    if logits.shape[1:] != (vocab_size,):
        raise ValueError(f"it gives {logits.shape[-1]} logits, but its vocab_size is {vocab_size}")
    if not logits.isfinite().all():
        raise ValueError(f"its logits are not finite in {model.dtype}; another dtype may help")
    return logits


def require_agreement(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    rounding = torch.finfo(dtype).eps * expected.square().mean(1).sqrt()
    errors = (logits - expected).square().mean(1).sqrt()
    close = errors <= _TOLERANCES[dtype] * expected.std(1) + rounding
    # In 16 bits, rounding can send a few tokens to other experts.
    if close.float().mean() < (1 if dtype == torch.float32 else 0.8):
        raise ValueError(f"its logits differ from the model's own by up to {errors.max():.2g}")


def choose_batching(model: Model, vocab_size: int) -> Batching:
    expected = own_logits(model, vocab_size)
    # Some recurrent models drop their state before a second chunk. In 16 bits, that can pass for rounding.
    is_checkable = model.dtype == torch.float32 or not model.is_recurrent
    cached = [Reuse.ANY, Reuse.ONE_TOKEN] if is_checkable else [Reuse.ONE_TOKEN]
    candidates: list[partial[Any]] = [
        partial(Packed, model),
        *(partial(Separate, model, reuse, batch_decodes=True) for reuse in cached),
        *(partial(Separate, model, reuse) for reuse in (*cached, Reuse.NEVER)),
    ]

    def check(batching: Batching) -> None:
        require_agreement(_logits_in_steps(batching, vocab_size), expected, model.dtype)

    for candidate in candidates:
        try:
            batching: Batching = candidate()
            check(batching)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model can fail in any way under calls that it was not written for
            problem = describe(error)
            logger.debug("Not %s%s: %s", candidate.func.__name__, candidate.args[1:], problem)
        else:
            tune(model.module, partial(check, batching))
            return batching
    raise ModelLoadError(f"this is not a causal language model: when it is given its tokens in parts, {problem}")


def _logits_in_steps(batching: Batching, vocab_size: int) -> torch.Tensor:
    sequences = [
        Span(ids, 0, np.array([block], np.int32), np.arange(len(ids), dtype=np.int32))
        for block, ids in enumerate(_sequences(vocab_size))
    ]
    batching.allocate(len(sequences))
    outputs = []
    for counts, ends in zip(_STEPS, np.cumsum(_STEPS, 0).tolist(), strict=True):
        spans = [whole.cut(end - count, end) for whole, count, end in zip(sequences, counts, ends, strict=True)]
        batching.begin_step(spans)
        outputs.append(batching.forward(spans).split(counts))
    batching.allocate(0)
    return torch.cat([part for parts in zip(*outputs, strict=True) for part in parts]).float()
