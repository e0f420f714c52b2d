"""Checks the kernels and graphs against the torch backend, on this GPU and this model, before they serve."""

import numpy as np
import torch

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.sampler import Sampler
from engine.backends.cuda.transfer import Mirror
from engine.backends.protocol import BLOCK_SIZE, FROM_HOST, MAX_DRAFTS, Forward, StepLimits
from engine.backends.torch.device import Device
from engine.backends.torch.operations import TorchOperations, empty_cache
from engine.backends.trial import trial_batch, trial_rows
from engine.errors import EngineError
from engine.models.architecture import Architecture
from engine.models.weights import DecoderWeights
from engine.sampling import reference
from engine.sampling.rows import Sampled

# The distance from the reference's logits over their own spread, averaged over rows. Unrelated logits give 1.4.
TOLERANCES = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.2}
_PROMPTS = (BLOCK_SIZE + 3, 5, 1)
_CHUNK = MAX_DRAFTS + 4  # too long to be laid out as decodes
_TABLES = [[3, 1], [0], [2]]
_BLOCKS = 4
_SAMPLED_ROWS = 5


class MismatchError(EngineError):
    """The kernels ran, and gave a wrong answer."""


def start_checked(
    weights: DecoderWeights, device: torch.device, dtype: str, limits: StepLimits, quantization: str | None = None
) -> CudaBackend:
    """A backend with its weights loaded. It has room for the check, however tight the limits are."""
    room = StepLimits(max(limits.tokens, sum(_PROMPTS)), limits.sequences, max(limits.seq_len, 2 * BLOCK_SIZE))
    shape = weights.shard.narrow(weights.architecture)
    backend = CudaBackend(shape, device, dtype, room, quantization)
    try:
        backend.load_weights(weights)
        backend.allocate_cache(_BLOCKS * len(backend.cache_windows))
        with backend.device.in_use():
            _check_decoder(backend, shape, getattr(torch, dtype), min(len(_PROMPTS), limits.sequences))
            _check_sampler(backend.device, shape.vocab_size, getattr(torch, dtype))
    except BaseException:
        backend.release_weights()
        raise
    finally:
        backend.release_cache()
    return backend


def _check_decoder(backend: CudaBackend, shape: Architecture, dtype: torch.dtype, sequences: int) -> None:
    assert backend.decoder is not None
    groups = len(backend.cache_windows)
    decoder, cache = backend.decoder, empty_cache(shape, _BLOCKS * groups, backend.device.where, dtype)
    lengths = _PROMPTS[:sequences]
    decodes = [range(length + 2, length + 3) for length in lengths[:-1]]
    steps = (
        ("prefill", [range(length) for length in lengths], False),
        ("decode", [range(length, length + 1) for length in lengths], False),
        ("decode as a CUDA graph", [range(length + 1, length + 2) for length in lengths], True),
        ("a mixed step as a CUDA graph", [*decodes, range(lengths[-1] + 2, lengths[-1] + 2 + _CHUNK)], True),
    )
    for name, spans, backend.use_graphs in steps:
        batch = trial_batch(spans, _TABLES[:sequences], shape.vocab_size, groups)
        expected = decoder.logits(decoder.forward(TorchOperations(shape, batch, cache)))
        backend.launch(None, Forward(batch, np.full_like(batch.tokens, FROM_HOST)))
        error = _distance(backend.logits(slice(len(batch.tokens))), expected)
        if not error <= TOLERANCES[dtype]:
            raise MismatchError(
                f"{name} differs from the torch backend by {error:.3g}, where {TOLERANCES[dtype]} is allowed"
            )


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Rows that overflow in the reference too are the model's fault, not the kernels'."""
    usable = expected.isfinite().all(1)
    actual, expected = actual[usable].float(), expected[usable].float()
    errors = (actual - expected).std(1) / expected.std(1).clamp(min=1e-6)
    return errors.mean().item() if len(errors) else 0.0


def _check_sampler(device: Device, vocab_size: int, dtype: torch.dtype) -> None:
    logits = (4 * torch.randn(_SAMPLED_ROWS, vocab_size, generator=torch.Generator().manual_seed(0))).to(dtype)
    on_device = logits.to(device.where)
    sampler, inputs = Sampler(device, vocab_size, _SAMPLED_ROWS), Mirror(device, 2**16)
    for edited in (False, True):
        rows = trial_rows(_SAMPLED_ROWS, edited=edited)
        expected = Sampled.empty(rows, vocab_size)
        reference.sample(logits, rows, 0, expected)
        sampler.launch(rows, inputs.upload(sampler.arrays(rows)), on_device.__getitem__)
        actual = sampler.collect()
        if not (
            np.array_equal(actual.tokens, expected.tokens)
            and np.allclose(actual.log_probs, expected.log_probs, atol=1e-3)
            and np.allclose(actual.top_log_probs, expected.top_log_probs, atol=1e-3)
        ):
            raise MismatchError("sampling differs from the torch backend")
