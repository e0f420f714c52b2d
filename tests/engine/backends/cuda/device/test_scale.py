"""Loads that only a GPU finishes: every kind of bucket, long contexts, drafts, and several engines."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine import DynamicInferenceEngine, SamplingParams
from tests.checkpoints import load_reference, reference_log_probs, save_tiny
from tests.engine.backends.cuda.support import INTERPRETED

pytestmark = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")

OPTIONS = {"device": "cuda", "backend": "cuda", "dtype": "float32", "kv_cache_bytes": 2**29}
TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=16384)


@pytest.fixture(scope="module")
def engine(model):
    with DynamicInferenceEngine.from_pretrained(model, max_batch_size=1024, **OPTIONS) as engine:
        yield engine


def check(engine, model, lengths):
    """Scores each answer with transformers, which holds even where a near tie went the other way."""
    generator = random.Random(0)
    prompts = [generator.choices(range(3, 515), k=length) for length, _ in lengths]
    scored = {"top_k": 1, "termination_id": -1, "return_log_probs": True}
    results = engine.generate(prompts, [SamplingParams(num_tokens_to_generate=count, **scored) for _, count in lengths])
    assert [result.generated_length for result in results] == [count for _, count in lengths]
    reference = load_reference(model)
    for prompt, result in zip(prompts, results, strict=True):
        tokens = prompt + result.generated_tokens
        truth = reference_log_probs(reference, tokens[:-1])
        chosen = truth[range(len(truth)), tokens[1:]]
        ours = torch.tensor(result.prompt_log_probs + result.generated_log_probs)
        torch.testing.assert_close(ours, chosen, atol=TOLERANCE, rtol=0)
        assert (truth.amax(1) - chosen)[len(prompt) - 1 :].max() <= TOLERANCE


@pytest.mark.parametrize("requests", [256, 1024, 1500])
def test_many_requests_that_come_and_go(engine, model, requests):
    generator = random.Random(requests)
    check(engine, model, [(generator.randint(1, 60), generator.randint(8, 60)) for _ in range(requests)])
    assert engine.stats().used_kv_blocks == 0


@pytest.mark.parametrize("lengths", [[9000], [5000, 3, 700], [2500] * 48], ids=["alone", "uneven", "many"])
def test_contexts_that_decode_attention_takes_in_several_passes(engine, model, lengths):
    check(engine, model, [(length, 40) for length in lengths])


@pytest.mark.parametrize("source", ["lookup", "model"])
def test_speculation(model, source):
    options = {"speculation": "lookup"} if source == "lookup" else {"draft_model": model}
    with DynamicInferenceEngine.from_pretrained(model, max_batch_size=8, **OPTIONS | options) as engine:
        check(engine, model, [(5, 300), (1200, 300)])
        looping = SamplingParams(num_tokens_to_generate=60, top_k=1, termination_id=-1, logit_bias={9: 100})
        assert engine.generate([[3]], looping)[0].generated_tokens == [9] * 60
        assert engine.stats().accepted_tokens > 30


def test_an_engine_in_its_own_process(model):
    with DynamicInferenceEngine.from_pretrained(model, engine_process="auto", **OPTIONS) as engine:
        assert engine.max_batch_size >= 128
        check(engine, model, [(30, 20)] * 100)


def test_engines_that_load_at_once_in_inference_mode_while_another_runs(engine, model):
    @torch.inference_mode()
    def load():
        return DynamicInferenceEngine.from_pretrained(model, max_batch_size=16, max_step_tokens=256, **OPTIONS)

    with ThreadPoolExecutor() as pool:
        loading = [pool.submit(load) for _ in range(2)]
        check(engine, model, [(30, 1000)] * 4)
    for future in loading:
        with future.result() as loaded:
            check(loaded, model, [(40, 10), (2, 10)])
