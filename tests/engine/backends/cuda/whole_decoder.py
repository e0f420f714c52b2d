"""Runs a tiny checkpoint through the cuda backend's decoder and through the torch backend's."""

import itertools

import torch
from torch.nn import functional

from engine.backends.cuda.matrices import CudaMatrices
from engine.backends.cuda.operations import CudaOperations, KernelSetup
from engine.backends.protocol import BLOCK_SIZE
from engine.backends.torch.operations import TorchOperations, empty_cache
from engine.backends.trial import trial_batch
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import Decoder
from engine.models.matrices import Matrices
from engine.models.weights import DecoderWeights
from tests.checkpoints import save_tiny
from tests.engine.backends.cuda.kernel_support import ints, layout_on
from tests.engine.backends.cuda.support import DEVICE
from tests.families import CHECKPOINTS

WHERE = torch.device(DEVICE)


def weights_of(name, folder):
    family, options = CHECKPOINTS[name]
    return DecoderWeights(Checkpoint(save_tiny(folder, family, **options)))


def tables_for(spans, windows, blocks_each):
    """Each sequence keeps its blocks from step to step, but for those behind a group's window."""
    return [
        [
            -1 if window and (index + 1) * BLOCK_SIZE <= span.start + 1 - window else block
            for block, (index, window) in enumerate(itertools.product(range(blocks_each), windows), first)
        ]
        for first, span in zip(itertools.count(0, blocks_each * len(windows)), spans)
    ]


def padded(layout):
    """With one more token, which no tile names."""
    fills = {"tokens": 0, "positions": 0, "token_tables": -1, "sources": -1}
    return layout._replace(**{name: functional.pad(getattr(layout, name), (0, 1), value=fills[name]) for name in fills})


def assert_same_logits(weights, length, matrices=None, reference=None):
    """The torch backend runs a prompt of `length`. Both then run a mixed step and a decode step."""
    shape, dtype, windows = weights.architecture, torch.float32, weights.architecture.cache_layout.windows
    decoder = Decoder(weights, matrices or CudaMatrices(WHERE, dtype))
    reference = reference or Decoder(weights, Matrices(WHERE, dtype))
    each, setup = length // BLOCK_SIZE + 2, KernelSetup(shape, WHERE, dtype, length + 9)
    truth = empty_cache(shape, 2 * each * len(windows), WHERE, dtype).fill_(torch.nan)

    def expected(spans):
        batch = trial_batch(spans, tables_for(spans, windows, each), shape.vocab_size)
        return batch, reference.logits(reference.forward(TorchOperations(shape, batch, truth)))

    expected([range(length)])
    cache = list(truth.unflatten(2, (-1, BLOCK_SIZE)).transpose(3, 4).flatten(0, 1).clone().contiguous())
    for spans in ([range(length, length + 2), range(1)], [range(length + 2, length + 3)]):
        batch, logits = expected(spans)
        layout = padded(layout_on(WHERE, batch, setup.attention.tile_tokens))
        operations = CudaOperations(setup, layout, cache, ints([0]))
        torch.testing.assert_close(decoder.logits(decoder.forward(operations)), logits, atol=3e-4, rtol=1e-4)
