"""Real ranks on Gloo. Starting them is slow, so each group serves several checks."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import DynamicInferenceEngine, EngineUnavailableError, ModelLoadError, SamplingParams
from engine.backends import select
from engine.backends.tensor_parallel import group
from engine.backends.torch.device import DeviceLostError
from engine.config import EngineConfig
from engine.replicas.fleet import Fleet
from engine.scheduling.scheduler import Scheduler
from tests.checkpoints import save_tiny
from tests.engine.support import PROMPT, ROOT, add, endless, greedy, last
from tests.engine.threaded_replicas import ThreadTransport
from tests.serving import is_gone
from tests.waiting import pause, wait_until

OPTIONS = {"device": "cpu", "dtype": "float32", "max_batch_size": 4, "max_step_tokens": 32, "num_threads": 1}
# Tokens from both halves of the vocabulary, and from the edge between them.
PROMPTS = [list(range(235, 280)), [514], [0, 256, 257, 3]]
UNEVEN = {"intermediate_size": 105, "attention_bias": True, "max_position_embeddings": 65536}


def start(model, **options):
    """An engine of two ranks, and their processes."""
    before = set(psutil.Process().children())
    engine = DynamicInferenceEngine.from_pretrained(model, tensor_parallel_size=2, **OPTIONS | options)
    ranks = set(psutil.Process().children()) - before
    assert len(ranks) == 2
    return engine, sorted(ranks, key=lambda rank: rank.environ()["RANK"])


def assert_same_as_one_process(engine, model, params, prompts=PROMPTS):
    with DynamicInferenceEngine.from_pretrained(model, backend="torch", **OPTIONS) as single:
        expected = single.generate(prompts, params)
    for result, truth in zip(engine.generate(prompts, params), expected, strict=True):
        assert result.finish_reason == "length" and result.generated_tokens == truth.generated_tokens
        log_probs = result.prompt_log_probs + result.generated_log_probs
        assert log_probs == pytest.approx(truth.prompt_log_probs + truth.generated_log_probs, abs=3e-4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Biases, QK norm, a tied head, and a vocabulary and an MLP of odd sizes."""
    return save_tiny(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=16, tie_word_embeddings=True, **UNEVEN)


@pytest.fixture(scope="module")
def pair(model):
    engine, ranks = start(model)
    with engine:
        yield engine, ranks
    assert not any(rank.is_running() for rank in ranks)


def test_greedy_and_seeded_tokens_equal_one_process(pair, model):
    seeded = SamplingParams(
        num_tokens_to_generate=16, top_k=0, seed=3, termination_id=-1, repetition_penalty=1.2, return_log_probs=True
    )
    for params in (greedy(24, return_log_probs=True), seeded):
        assert_same_as_one_process(pair[0], model, params)


def test_ranks_keep_to_loopback_and_leave_this_process_alone(pair):
    sockets = [each for rank in pair[1] for each in rank.net_connections()]
    assert {each.laddr.ip for each in sockets} in ({"127.0.0.1"}, {"::1"})
    assert not torch.distributed.is_initialized()


def test_sleep_and_a_wake_up_that_fails_at_first(pair, model):
    engine, weights = pair[0], Path(model, "model.safetensors")
    (before,) = engine.generate([PROMPT], greedy(8))
    engine.sleep(2)
    hidden = weights.rename(weights.with_suffix(".hidden"))
    try:
        with pytest.raises(ModelLoadError, match="safetensors"):
            engine.wake_up()
        tensors = load_file(hidden)
        final_norm = tensors.pop("model.norm.weight")
        save_file(tensors, weights)
        with pytest.raises(ModelLoadError, match=r"lacks the tensor model\.norm"):  # which only the ranks find out
            engine.wake_up()
        save_file(tensors | {"model.norm.weight": -final_norm}, weights, {"format": "pt"})
        engine.wake_up()
        assert_same_as_one_process(engine, model, greedy(2, return_log_probs=True))
        engine.sleep(2)
    finally:
        hidden.rename(weights)
    engine.wake_up()
    assert engine.generate([PROMPT], greedy(8))[0].generated_tokens == before.generated_tokens


def test_a_rank_holds_half_the_weights_and_its_loss_fails_an_idle_engine(pair, tmp_path):
    def own_memory(rank):
        return (info := rank.memory_info()).rss - info.shared

    # A third each in the embedding and head, attention and the MLP: leaving any of them whole would show.
    sizes = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 1400, "num_key_value_heads": 4}
    large = save_tiny(tmp_path, **sizes)
    engine, ranks = start(large)
    with engine:
        for rank, nearly_empty in zip(ranks, pair[1], strict=True):
            share = (own_memory(rank) - own_memory(nearly_empty)) / os.path.getsize(tmp_path / "model.safetensors")
            assert 0.4 < share < 0.6
        assert engine.stats().kv_block_bytes == 2 * 2 * 32 * 1024 * 4  # as in one process

        ranks[0].kill()
        wait_until(lambda: engine.failure is not None and all(map(is_gone, ranks)))
        with pytest.raises(EngineUnavailableError, match=r"rank 0 .* signal 9"):
            engine.generate([PROMPT], greedy(1))


def test_the_cuda_backends_kernels_and_a_rank_that_freezes_in_mid_stream(tmp_path, monkeypatch):
    """Both ranks hold the one KV head."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter is slow
    model = save_tiny(tmp_path, mlp_bias=True, **sizes, **UNEVEN)
    engine, ranks = start(model, backend="cuda", max_batch_size=1, max_seq_len=4096, kv_cache_bytes=2**23)
    with engine:
        assert engine.stats().backend == "cuda"
        assert_same_as_one_process(engine, model, greedy(3, return_log_probs=True), PROMPTS[2:])

        stream = engine.stream(PROMPT, endless())
        next(stream)
        monkeypatch.setattr(group, "SILENCE_TIMEOUT", 4)
        next(stream), next(stream)  # each rank's listener has now read the new limit
        pause(ranks[1])
        result = last(stream)
        assert result.finish_reason == "error" and "rank 1" in result.error and "silent" in result.error
        wait_until(lambda: all(map(is_gone, ranks)))


def test_a_group_that_is_a_replica_restarts_and_its_stream_goes_on(pair, model):
    (expected,) = pair[0].generate([PROMPT], greedy(8))
    config, before = EngineConfig(tensor_parallel_size=2, **OPTIONS), set(psutil.Process().children())
    with DynamicInferenceEngine(Fleet(model, config, Scheduler, ThreadTransport().choose(config)), config) as engine:
        request = add(engine, PROMPT, greedy(8))
        engine.step_modern()
        (set(psutil.Process().children()) - before).pop().kill()
        assert last(engine.get_stream_generator(request)).generated_tokens == expected.generated_tokens
        assert engine.stats().replica_deaths == 1
    wait_until(lambda: set(psutil.Process().children()) <= before)


def test_a_rank_that_raises_alone_ends_those_that_wait_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(group, "STRAGGLER_TIMEOUT", 0.2)
    (rendezvous := tmp_path / "rendezvous").touch()
    ranks = group.Group(2)
    try:
        with pytest.raises(DeviceLostError, match=r"rank 1 failed alone: .*nonsense"):
            ranks.call("start", None, [EngineConfig(device="cpu"), EngineConfig(device="nonsense")], str(rendezvous))
    finally:
        ranks.close()


def test_when_one_rank_fails_its_first_start_all_fall_back_together(model, monkeypatch, caplog):
    child = group.Child
    monkeypatch.setattr(group, "STRAGGLER_TIMEOUT", 0.2)
    monkeypatch.setattr(group, "Child", lambda entry, env: child("tests.engine.backends.failing_rank:main", env))
    monkeypatch.setattr(select, "_prefers_cuda", lambda device, config: config.backend == "auto")
    engine, _ = start(model)
    with engine:
        assert engine.stats().backend == "torch" and "ptxas failed" in engine.description
        assert engine.generate([PROMPT], greedy(2))[0].finish_reason == "length"
    assert "FALLING BACK" in caplog.text


def test_a_call_that_never_ends_ends_the_group():
    with contextlib.closing(group.Group(1)) as ranks:
        with pytest.raises(DeviceLostError, match=r"did not finish step in 0.01 s"):
            ranks.call("step", timeout=0.01)  # the rank is still starting
        with pytest.raises(DeviceLostError):
            ranks.call("free_memory")


def test_a_script_needs_no_main_guard_and_killing_it_leaves_no_rank(model, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from engine import DynamicInferenceEngine, SamplingParams\n"
        f"engine = DynamicInferenceEngine.from_pretrained({model!r}, tensor_parallel_size=2, **{OPTIONS})\n"
        "for output in engine.stream([5], SamplingParams(num_tokens_to_generate=None, termination_id=-1)):\n"
        "    print('a token', flush=True)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, env=environment) as parent:
        try:
            assert parent.stdout.readline() == "a token\n"
            ranks = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    assert len(ranks) == 2
    wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, "does not divide this model's 4 attention heads and 2 KV heads; .* 1, 2, 4$"),
        ({"tensor_parallel_size": 8}, "does not divide"),
        ({"tensor_parallel_size": 2, "backend": "cpu"}, "backend 'cpu' does not work with tensor_parallel_size"),
        ({"tensor_parallel_size": 2, "quantization": "int8"}, "quantization does not work"),
    ],
)
def test_what_cannot_be_sharded_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        DynamicInferenceEngine.from_pretrained(model, **OPTIONS | options)
