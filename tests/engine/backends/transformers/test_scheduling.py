"""The scheduler's features on the transformers backend, with a paged cache (Gemma 2) and without (BLOOM)."""

import pytest

from engine import DynamicInferenceEngine, SamplingParams
from engine.backends.transformers import attention, backend
from tests.checkpoints import assert_matches, load_reference, random_prompts, save_tiny


def scored(count):
    return SamplingParams(top_k=1, num_tokens_to_generate=count, termination_id=-1, return_log_probs=True)


def load(folder, backend="transformers", **options):
    return DynamicInferenceEngine.from_pretrained(folder, backend=backend, num_threads=1, **options)


@pytest.fixture(scope="module", params=["gemma2", "bloom"])
def folder(request, tmp_path_factory):
    options = {"sliding_window": 20, "head_dim": 16} if request.param == "gemma2" else {}
    return save_tiny(tmp_path_factory.mktemp(request.param), request.param, **options)


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def engine(folder):
    with load(folder) as engine:
        yield engine


def test_preemption_changes_no_answer(engine, folder, reference):
    with load(folder, kv_cache_bytes=4 * engine.stats().kv_block_bytes) as small:
        assert_matches(small.generate(random_prompts(28, 30, 25, 31), scored(10)), reference)
        assert small.stats().preemptions > 0


def test_a_prefix_is_shared_only_by_a_paged_cache(engine):
    params = SamplingParams(top_k=1, num_tokens_to_generate=5, termination_id=-1)
    (first,), (second,) = (engine.generate([list(range(3, 73))], params) for _ in range(2))
    assert second.generated_tokens == first.generated_tokens
    assert second.cached_tokens == (64 if "packed" in engine.description else 0)


@pytest.mark.parametrize("level", [1, 2])
def test_it_wakes_with_the_same_answers(engine, reference, level):
    engine.sleep(level)
    engine.wake_up()
    assert_matches(engine.generate(random_prompts(40, 3), scored(3)), reference)


def test_a_step_that_is_cut_to_bound_its_memory_gives_the_same_answers(engine, reference, monkeypatch):
    monkeypatch.setattr(backend, "MAX_LOGITS_PER_PASS", 7 * 515)
    monkeypatch.setattr(attention, "_MAX_SCORES_PER_HEAD", 90)
    assert_matches(engine.generate(random_prompts(7, 1, 36, 2, 14), scored(3)), reference)


def test_sampling_options_act_as_on_our_own_decoder(tiny_ids_model):
    params = SamplingParams(
        temperature=0.9, top_p=0.9, seed=3, repetition_penalty=1.3, logit_bias={7: 4.0}, num_tokens_to_generate=12
    )
    answers = {}
    for name in ("torch", "transformers"):
        with load(tiny_ids_model, backend=name) as engine:
            results = engine.generate(random_prompts(4, 40), params)
            answers[engine.stats().backend] = [result.generated_tokens for result in results]
    assert answers["transformers"] == answers["torch"]
