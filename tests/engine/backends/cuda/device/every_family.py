"""Every tiny checkpoint and stored format against the torch backend. It is slow, and runs only when it is named."""

import pytest
import torch

from engine import DynamicInferenceEngine, SamplingParams
from engine.backends.cuda.matrices import CudaMatrices
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import Decoder
from engine.models.matrices import Matrices
from engine.models.weights import DecoderWeights
from tests.checkpoints import load_reference, reference_log_probs
from tests.engine.backends.cuda.support import DEVICE
from tests.engine.backends.cuda.whole_decoder import WHERE, assert_same_logits, weights_of
from tests.engine.models.quantized.test_engines import CASES, save_quantized
from tests.families import CHECKPOINTS


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_of_a_long_context(name, tmp_path):
    assert_same_logits(weights_of(name, tmp_path), 200)


@pytest.mark.parametrize("name", CASES)
def test_logits_of_a_quantized_checkpoint(name, tmp_path):
    quantized, plain = (DecoderWeights(Checkpoint(str(path))) for path in save_quantized(tmp_path, *CASES[name][:3]))
    matrices = CudaMatrices(WHERE, torch.float32)
    assert_same_logits(quantized, 5, matrices, Decoder(plain, Matrices(WHERE, torch.float32)))
    assert (matrices.kept_share == 1) == ("kept as stored" in CASES[name][3]) and matrices.kept_share > 0


def test_an_engine_quantizes_as_it_loads(small_model):
    options = {"device": DEVICE, "backend": "cuda", "max_batch_size": 1, "max_step_tokens": 8, "kv_cache_bytes": 2**20}
    params = SamplingParams(num_tokens_to_generate=1, top_k=1, return_log_probs=True)
    with DynamicInferenceEngine.from_pretrained(small_model, quantization="int8", **options) as engine:
        assert "int8" in engine.description
        (result,) = engine.generate([[7, 8, 9]], params)
    exact = reference_log_probs(load_reference(small_model), [7, 8])[[0, 1], [8, 9]]
    assert 1e-4 < (torch.tensor(result.prompt_log_probs) - exact).abs().max() < 0.2
