"""A large step's sums over the ranks run beside its products, against collectives that finish as late as they may."""

from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from engine.backends.tensor_parallel.sharding import MIN_PIECE_ROWS, RankShard
from engine.backends.torch.operations import TorchOperations, empty_cache
from engine.backends.trial import trial_batch
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import Decoder
from engine.models.matrices import Matrices
from engine.models.weights import DecoderWeights
from tests.checkpoints import save_tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("tokens", [2 * MIN_PIECE_ROWS - 1, 2 * MIN_PIECE_ROWS + 37])
def test_a_sum_has_products_beside_it_and_is_not_read_early(tmp_path, monkeypatch, family, tokens):
    weights, products, hidden_behind = DecoderWeights(Checkpoint(save_tiny(tmp_path, family))), [], []
    shape, multiply = weights.architecture, TorchOperations.multiply

    def forward():
        batch = trial_batch([range(tokens)], [list(range(20))], shape.vocab_size)
        operations = TorchOperations(shape, batch, empty_cache(shape, 20, CPU, torch.float32))
        return Decoder(weights, Matrices(CPU, torch.float32)).forward(operations)

    def all_reduce(tensor, async_op=False):
        if not async_op:
            return None
        result, before = tensor.clone(), len(products)
        tensor.fill_(torch.nan)
        return SimpleNamespace(wait=lambda: (tensor.copy_(result), hidden_behind.append(len(products) - before)))

    expected, weights.shard = forward(), RankShard(shape, 0, 1)
    monkeypatch.setattr(distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(TorchOperations, "multiply", lambda *arguments: products.append(1) or multiply(*arguments))
    torch.testing.assert_close(forward(), expected, atol=1e-4, rtol=1e-4)
    assert len(hidden_behind) == (4 * len(shape.layers) if tokens >= 2 * MIN_PIECE_ROWS else 0)
    assert all(hidden_behind[:-1]), "only the very last sum has nothing left to run beside it"
