"""Both engines, through the cuda backend's own code."""

import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import DynamicInferenceEngine, SamplingParams, StaticInferenceEngine
from engine.backends import select
from engine.backends.cuda import operations, sampler
from engine.backends.cuda.graphs import Graphs
from engine.backends.cuda.transfer import Mirror
from engine.errors import ModelLoadError
from tests.checkpoints import load_reference, reference_greedy, reference_log_probs, save_tiny
from tests.engine.backends.cuda.support import DEVICE, INTERPRETED

PROMPTS = [list(range(10, 40)), [7], [300, 5, 41]]
OPTIONS = {"device": DEVICE, "backend": "cuda", "max_batch_size": 4, "max_step_tokens": 24, "kv_cache_bytes": 2**20}
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")


def greedy(count, **options):
    return SamplingParams(num_tokens_to_generate=count, top_k=1, termination_id=-1, **options)


def tokens_of(results):
    return [result.generated_tokens for result in results]


@pytest.fixture(scope="module")
def engine(small_model):
    with DynamicInferenceEngine.from_pretrained(small_model, **OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(small_model):
    return load_reference(small_model)


def test_greedy_tokens_through_padded_buckets_with_one_upload_a_step(engine, reference, monkeypatch):
    buckets, uploads, replay, upload = [], [], Graphs.replay, Mirror.upload
    monkeypatch.setattr(Graphs, "replay", lambda self, bucket: (buckets.append(bucket.tokens), replay(self, bucket)))
    monkeypatch.setattr(Mirror, "upload", lambda *arguments: uploads.append(1) or upload(*arguments))
    counts, steps = [6, 4, 2], engine.stats().steps
    results = engine.generate(PROMPTS, [greedy(count) for count in counts])
    assert tokens_of(results) == [reference_greedy(reference, *pair) for pair in zip(PROMPTS, counts, strict=True)]
    assert buckets == [24, 16, 4, 2, 2, 1, 1]
    assert len(uploads) == engine.stats().steps - steps + 1
    assert engine.stats().backend == "cuda"


def test_sampling_and_penalties_match_the_torch_backend(engine, small_model):
    params = [
        SamplingParams(num_tokens_to_generate=4, seed=1, top_p=0.9, return_log_probs=True, skip_prompt_log_probs=True),
        SamplingParams(num_tokens_to_generate=4, seed=2, top_k=3, frequency_penalty=40, logit_bias={9: 30}),
    ]
    with DynamicInferenceEngine.from_pretrained(small_model, backend="torch", device="cpu") as twin:
        expected = twin.generate(PROMPTS[1:], params)
    actual = engine.generate(PROMPTS[1:], params)
    assert tokens_of(actual) == tokens_of(expected)
    assert actual[0].generated_log_probs == pytest.approx(expected[0].generated_log_probs, abs=1e-3)


@pytest.mark.parametrize("level", [1, 2])
def test_wake_up_restores_the_graphs(engine, reference, level):
    engine.sleep(level)
    assert not engine._core.executor.backend._graphs
    engine.wake_up()
    assert engine._core.executor.backend._graphs
    assert tokens_of(engine.generate([[7]], greedy(3))) == [reference_greedy(reference, [7], 3)]


def test_out_of_memory_fails_the_step_and_the_engine_lives_on(engine, reference, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    with monkeypatch.context() as patch:
        patch.setattr(Graphs, "replay", exhausted)
        (result,) = engine.generate([[3, 4]], greedy(2))
    assert result.finish_reason == "error" and "out of memory" in result.error
    assert tokens_of(engine.generate([[3, 4]], greedy(2))) == [reference_greedy(reference, [3, 4], 2)]


@pytest.mark.parametrize(
    "options",
    [
        {"family": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
        {"family": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
    ],
    ids=["biases and a window", "head norms and a tied head"],
)
def test_static_engine_scores_prompts_in_slices(tmp_path, monkeypatch, options):
    monkeypatch.setattr(sampler, "LOGIT_SLICE", 5)
    model = save_tiny(tmp_path, num_attention_heads=2, num_key_value_heads=1, **options)
    prompt = list(range(20, 32))
    with StaticInferenceEngine.from_pretrained(model, **OPTIONS | {"max_batch_size": 1, "max_step_tokens": 8}) as e:
        (result,) = e.generate([prompt], greedy(2, return_log_probs=True, top_n_logprobs=2))
    tokens = prompt + result.generated_tokens
    expected = reference_log_probs(load_reference(model), tokens)
    chosen = [expected[position, token].item() for position, token in enumerate(tokens[1:])]
    assert result.prompt_log_probs + result.generated_log_probs == pytest.approx(chosen, abs=1e-3)
    assert [list(top) for top in result.generated_top_n_ids] == expected[-3:-1].topk(2).indices.tolist()


def test_a_request_with_nans_fails_alone_and_leaves_no_trace(small_model, reference, tmp_path):
    shutil.copytree(small_model, tmp_path, dirs_exist_ok=True)
    weights = load_file(f"{small_model}/model.safetensors")
    weights["model.embed_tokens.weight"][99] = float("nan")
    save_file(weights, tmp_path / "model.safetensors")
    with DynamicInferenceEngine.from_pretrained(tmp_path, **OPTIONS | {"max_batch_size": 2}) as engine:
        # The third request starts in the block that the first has filled with NaN.
        poisoned, *others = engine.generate([[99] * 8, [7], [8]], greedy(3))
    assert poisoned.finish_reason == "error" and "not finite" in poisoned.error
    assert tokens_of(others) == [reference_greedy(reference, [token], 3) for token in (7, 8)]


def wrong_activation(patch):
    patch.setattr(operations, "activate", lambda x, _: x[:, : x.shape[1] // 2].contiguous())


def idle_graphs(patch):
    patch.setattr(Graphs, "replay", lambda self, bucket: None)


def idle_sampler(patch):
    patch.setattr(sampler.TokenChooser, "__call__", lambda *arguments: None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(wrong_activation, "prefill differs"), (idle_graphs, "graph differs"), (idle_sampler, "sampling differs")],
)
def test_a_wrong_answer_is_an_error_if_the_backend_was_named(small_model, monkeypatch, fault, message):
    fault(monkeypatch)
    with pytest.raises(ModelLoadError, match=message):
        DynamicInferenceEngine.from_pretrained(small_model, **OPTIONS | {"max_batch_size": 1})


def test_a_kernel_that_will_not_compile_falls_back_loudly(small_model, reference, monkeypatch, caplog):
    def refuse(*arguments):
        raise RuntimeError("ptxas failed")

    monkeypatch.setattr(operations, "embed", refuse)
    monkeypatch.setattr(select, "_prefers_cuda", lambda device, config: True)
    with DynamicInferenceEngine.from_pretrained(small_model, **OPTIONS | {"backend": "auto"}) as engine:
        assert engine.stats().backend == "torch" and "ptxas failed" in engine.description
        assert tokens_of(engine.generate([[7]], greedy(2))) == [reference_greedy(reference, [7], 2)]
    assert any(r.levelno == logging.WARNING and "FALLING BACK" in r.message for r in caplog.records)


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_log_probs_are_as_close_as_transformers(tmp_path, dtype):
    model = save_tiny(tmp_path, hidden_size=512, intermediate_size=1024, initializer_range=0.04)
    prompts = [list(range(3, 3 + length)) for length in (1, 33, 200, 500, 64)]
    with DynamicInferenceEngine.from_pretrained(model, dtype=dtype, kv_cache_bytes=2**26) as engine:
        assert engine.stats().backend == "cuda"
        results = engine.generate(prompts, greedy(40, return_log_probs=True))
    exact, rounded = load_reference(model), load_reference(model, getattr(torch, dtype))
    ours = theirs = 0
    for prompt, result in zip(prompts, results, strict=True):
        tokens = prompt + result.generated_tokens
        truth, peer = (reference_log_probs(m, tokens)[range(len(tokens) - 1), tokens[1:]] for m in (exact, rounded))
        ours += (torch.tensor(result.prompt_log_probs + result.generated_log_probs) - truth).abs().sum()
        theirs += (peer - truth).abs().sum()
    assert ours <= 1.25 * theirs


@needs_gpu
def test_the_pool_takes_its_share_of_the_gpu_and_sleep_returns_it(small_model):
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    with DynamicInferenceEngine.from_pretrained(small_model, gpu_memory_utilization=0.5) as engine:
        assert torch.cuda.mem_get_info()[0] == pytest.approx(free / 2, rel=0.05)
        engine.sleep()
        assert torch.cuda.mem_get_info()[0] > 0.9 * free
