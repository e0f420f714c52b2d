"""Whole decoders against the torch backend. The interpreter gets a few that between them have every feature."""

import pytest
import torch

from engine import DynamicInferenceEngine
from engine.backends.cuda.matrices import CudaMatrices
from engine.backends.cuda.quantization import bits_for, quantize
from engine.models.decoder import Decoder
from engine.models.matrices import Matrices
from engine.models.weights import Mlp, Shard
from tests.engine.backends.cuda.support import DEVICE, INTERPRETED
from tests.engine.backends.cuda.whole_decoder import WHERE, assert_same_logits, weights_of
from tests.families import CHECKPOINTS

FEW = ["gemma3", "gemma2", "olmo2", "granite-odd", "ministral3-odd", "phi3-odd", "gpt-oss"]


@pytest.mark.parametrize("name", FEW if INTERPRETED else CHECKPOINTS)
def test_logits_past_the_window(name, tmp_path):
    assert_same_logits(weights_of(name, tmp_path), 66 if INTERPRETED else 1000)


class QuantizedAndWidened(Matrices):
    def dense(self, role, parts):
        return super().dense(role, parts if role == "router" else self._rounded(role, parts))

    def experts(self, mlps, count):
        return super().experts([Mlp(*map(self._rounded, Mlp._fields, mlp)) for mlp in mlps], count)

    def _rounded(self, role, parts):
        return [quantize(part, bits_for("int4", role), WHERE) for part in parts]


class TwoPieces(Shard):
    def pieces(self, rows):
        return [slice(1), slice(1, rows)]


def test_a_mixture_at_4_bits_in_two_pieces(tmp_path):
    weights, matrices = weights_of("qwen2-moe-odd", tmp_path), CudaMatrices(WHERE, torch.float32, "int4")
    reference, weights.shard = Decoder(weights, QuantizedAndWidened(WHERE, torch.float32)), TwoPieces()
    assert_same_logits(weights, 5, matrices, reference)


def test_w8a8_is_refused(small_model):
    with pytest.raises(ValueError, match="'w8a8' needs the cpu backend"):
        DynamicInferenceEngine.from_pretrained(small_model, device=DEVICE, backend="cuda", quantization="w8a8")
