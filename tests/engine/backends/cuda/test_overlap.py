"""The overlapped step against the plain one. Both run the torch decoder, so every difference is the executor's."""

import asyncio
import random

import numpy as np
import pytest
import torch

from engine import DynamicInferenceEngine, SamplingParams, StaticInferenceEngine
from engine.backends.torch.backend import TorchBackend
from engine.backends.torch.operations import TorchOperations
from engine.errors import EngineUnavailableError
from engine.execution import loading
from engine.execution.speculation.guesses import Guess, Lookup
from engine.sampling.reference import sample
from engine.sampling.rows import Sampled


class OverlappedTorch(TorchBackend):
    def __init__(self, weights, config):
        super().__init__(weights.architecture, torch.device("cpu"), "float32")
        self.carried_tokens = 0

    def launch(self, rows, forward):
        if rows is not None:
            self._sampled = Sampled.empty(rows, self._logits.shape[1])
            sample(self._logits, rows, 0, self._sampled)
        if forward is not None:
            tokens = forward.batch.tokens.copy()
            for index in np.flatnonzero(forward.sources >= 0):
                tokens[index] = max(0, self._sampled.tokens[forward.sources[index]])
                self.carried_tokens += 1
            with self.device.in_use():
                operations = TorchOperations(self._shape, forward.batch._replace(tokens=tokens), self._cache)
                hidden = self.decoder.forward(operations)
            self._logits = self.decoder.logits(hidden)

    def collect(self):
        return self._sampled


@pytest.fixture
def load(small_model, monkeypatch):
    engines = []

    def load(overlapped, kind=DynamicInferenceEngine, **options):
        with monkeypatch.context() as patch:
            if overlapped:
                patch.setattr(loading, "select_backend", OverlappedTorch)
            engines.append(kind.from_pretrained(small_model, backend="torch", device="cpu", **options))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()


def greedy(count, **options):
    return SamplingParams(num_tokens_to_generate=count, top_k=1, termination_id=-1, **options)


def finish(engine):
    results = {}
    while engine.has_unfinished_requests():
        results |= {result.request_id: result for result in engine.step_modern()["finished_request_records"]}
    return results


@pytest.mark.parametrize("kind", [DynamicInferenceEngine, StaticInferenceEngine])
def test_stops_penalties_scoring_and_preemption_give_the_same_results(load, kind):
    r = random.Random(0)
    prompts = [[5] * r.choice([0, 32]) + r.choices(range(515), k=r.randint(1, 31)) for _ in range(24)]
    params = [
        SamplingParams(
            num_tokens_to_generate=r.choice([0, 1, 2, 40, 40, 40]),
            seed=index,
            top_k=8,
            stop_token_ids=r.sample(range(515), r.choice([0, 60])),
            repetition_penalty=r.choice([1, 3]),
            no_repeat_ngram_size=r.choice([0, 1]),
            return_log_probs=r.random() < 0.5,
        )
        for index in range(len(prompts))
    ]
    engine = load(True, kind, max_batch_size=4, max_step_tokens=16, kv_cache_bytes=4 * 16384)
    results = engine.generate(prompts, params)
    for actual, expected in zip(results, load(False).generate(prompts, params), strict=True):
        assert (actual.generated_tokens, actual.finish_reason) == (expected.generated_tokens, expected.finish_reason)
        assert actual.prompt_log_probs == pytest.approx(expected.prompt_log_probs, abs=1e-3)
        assert actual.generated_log_probs == pytest.approx(expected.generated_log_probs, abs=1e-3)
    assert {result.finish_reason for result in results} == {"stop", "length"}
    assert engine.stats().preemptions and engine._core.executor.backend.carried_tokens
    assert engine.stats().used_kv_blocks == 0
    engine._core.executor.scheduler.pool.audit()


@pytest.mark.parametrize("aborted", [["a"], ["a", "b"]])
def test_abort_in_flight_and_reuse_of_its_blocks(load, aborted):
    engine, prompts = load(True), {"a": [3, 4], "b": [5], "c": [6, 7, 8]}
    for name in "ab":
        engine.add_request(name, prompts[name], greedy(6))
    engine.step_modern()
    assert engine._core.executor.backend.carried_tokens == 2
    for name in aborted:
        engine.abort(name)
    engine.add_request("c", prompts["c"], greedy(6))
    results = finish(engine)
    for name, expected in zip(prompts, load(False).generate(prompts.values(), greedy(6)), strict=True):
        assert results[name].generated_tokens == expected.generated_tokens[: 1 if name in aborted else 6]


def test_a_write_to_the_context_changes_the_very_next_token(load):
    def run(engine):
        engine.add_request("a", [3, 4], greedy(4, seed=0))
        engine.step_modern()
        engine.run_on_engine_thread(lambda: engine.context.write_row(0, top_k=0, temperature=50))
        return finish(engine)["a"].generated_tokens

    plain = load(False)
    assert run(load(True)) == run(plain)
    assert run(plain)[1] != plain.generate([[3, 4]], greedy(2))[0].generated_tokens[1]


def test_drafts_after_a_step_that_was_launched_ahead(load, monkeypatch):
    (expected,) = load(False).generate([[3, 4]], greedy(12))
    answer = expected.generated_tokens

    def guess(_, request):
        token = [*answer[request.num_generated :][:2], 0, 0][len(request.drafts)]
        return Guess(token, ("told", 0), 1) if len(request.drafts) < 3 else None

    monkeypatch.setattr(Lookup, "guess", guess)
    can_draft(monkeypatch)
    engine = load(True, speculation="lookup")
    engine.add_request("a", [3, 4], greedy(12))
    engine.step_modern()
    (result,) = asyncio.run(engine.run_engine_async())
    assert result.generated_tokens == answer and engine.stats().steps == 6


def can_draft(monkeypatch):
    for name, value in {"copy_bytes": 0, "use_draft_model": 1, "prepare_draft": 1, "draft_step": 1}.items():
        monkeypatch.setattr(OverlappedTorch, name, value, raising=False)


def test_lookup_gives_up_the_overlap_only_for_text_that_repeats(load, monkeypatch):
    can_draft(monkeypatch)
    plain, engine = load(False), load(True, speculation="lookup")
    backend = engine._core.executor.backend
    fresh, looping = greedy(30, no_repeat_ngram_size=1), greedy(60, logit_bias={9: 100})
    assert engine.generate([[3]], fresh)[0].generated_tokens == plain.generate([[3]], fresh)[0].generated_tokens
    assert backend.carried_tokens == 29 and not engine.stats().drafted_tokens
    assert engine.generate([[3]], looping)[0].generated_tokens == [9] * 60
    assert engine.stats().accepted_tokens > 40
    assert load(True).stats().drafters == ()
    with pytest.raises(ValueError, match="speculation='self' needs the cpu backend"):
        load(True, speculation="self")


def test_readers_are_woken_between_a_launch_and_the_wait_for_it(load, monkeypatch):
    engine, events = load(True), []
    backend, core = engine._core.executor.backend, engine._core
    for owner, name in ((backend, "launch"), (core, "wake_readers"), (backend, "collect")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *rest, name=name, real=real: (events.append(name), real(*rest))[1])
    assert sum(len(output.tokens) for output in engine.stream([3], greedy(4))) == 4
    assert events[events.index("collect") + 1 :][:9] == ["launch", "wake_readers", "collect"] * 3


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def test_out_of_memory_with_a_step_in_flight(load, monkeypatch):
    engine = load(True, max_batch_size=1)
    for name in "ab":
        engine.add_request(name, [3, 4], greedy(4))
    engine.step_modern()
    with monkeypatch.context() as patch:
        patch.setattr(engine._core.executor.backend.decoder, "forward", raising(torch.OutOfMemoryError("2 GiB")))
        (failed,) = engine.step_modern()["finished_request_records"]
    assert "out of memory" in failed.error and "gpu_memory_utilization" in failed.error
    assert finish(engine)["b"].generated_tokens == load(False).generate([[3, 4]], greedy(4))[0].generated_tokens


@pytest.mark.parametrize("overlapped", [False, True])
def test_an_error_that_the_device_repeats_ends_the_engine(load, monkeypatch, overlapped):
    engine = load(overlapped)
    backend, fail = engine._core.executor.backend, raising(RuntimeError("CUDA error: an illegal memory access"))
    monkeypatch.setattr(backend.decoder, "forward", fail)
    assert engine.generate([[3]], greedy(1))[0].finish_reason == "error" and engine.failure is None
    monkeypatch.setattr(backend.device, "synchronize", fail)
    with pytest.raises(EngineUnavailableError, match="illegal memory access"):
        for _ in range(2):
            engine.generate([[3]], greedy(1))
    assert engine.failure is not None
