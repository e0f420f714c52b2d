"""Where drafts come from, when they are made, and what is refused."""

import gc
import math
import shutil
import weakref
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from engine.backends.cpu.backend import CpuBackend
from engine.execution.speculation.drafter import RETRY_STEPS
from engine.execution.speculation.guesses import MATCH_LENGTHS, Lookup
from engine.execution.step_cost import StepCost
from tests.checkpoints import save_tiny
from tests.engine.support import PROMPT, greedy
from tests.waiting import wait_until

SOURCES = "engine.execution.speculation.sources"


@given(st.lists(st.sampled_from([0, 1, 0xD800, 2**21]), min_size=1, max_size=60), st.integers(0, 3))
def test_lookup_continues_the_latest_of_the_longest_matches(tokens, drafts):
    lookup, drafts = Lookup(), min(drafts, len(tokens) - 1)
    final = tokens[: len(tokens) - drafts]
    lookup.guess(SimpleNamespace(token_ids=[*final, 7, 7], drafts=[None] * 2))  # drafts that were taken back
    guess = lookup.guess(SimpleNamespace(token_ids=tokens, drafts=[None] * drafts))
    matches = [(n, end) for n in MATCH_LENGTHS for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]]
    assert (guess and guess[:2]) == ((tokens[max(matches)[1]], ("lookup", max(matches)[0])) if matches else None)


def test_tokens_that_a_grammar_forces_share_a_step(build, tiny_model):
    text = "Each of these words is fixed by the grammar, so none needs a step of its own."
    engine = build(model=tiny_model, speculation="lookup")
    (result,) = engine.generate(["Say:"], SamplingParams(grammar=f'start: "{text}"', num_tokens_to_generate=99))
    assert result.generated_text == text and engine.stats().steps <= 4 < result.generated_length / 3


def test_the_copy_is_built_by_the_first_request_that_wants_it_and_again_after_sleep(build):
    engine = build(speculation="self")
    backend = engine._core.executor.backend
    engine.generate([PROMPT], greedy(1))
    assert backend._draft_weights is None
    (first,) = engine.generate([PROMPT], greedy(40))
    accepted = engine.stats().accepted_tokens
    engine.sleep(2)
    assert backend._draft_weights is None
    engine.wake_up()
    assert engine.generate([PROMPT], greedy(40))[0].generated_tokens == first.generated_tokens
    assert engine.stats().accepted_tokens > accepted + 10 > 20


def test_a_real_model_accepts_most_drafts_of_its_copy(smollm):
    with DynamicInferenceEngine.from_pretrained(smollm, device="cpu", speculation="self") as engine:
        engine.generate(["def fibonacci(n):"], greedy(80))
        stats = engine.stats()
    assert stats.accepted_tokens > max(30, 0.6 * stats.drafted_tokens)


def test_a_draft_model_catches_up_with_a_long_prompt_and_survives_sleep(build, long_model, monkeypatch):
    monkeypatch.setattr("engine.execution.speculation.drafter.SPEED_UP", 0)
    engine = build(draft_model=long_model)
    assert engine.stats().kv_block_bytes == 2 * build().stats().kv_block_bytes
    engine.sleep(2)
    engine.wake_up()
    engine.generate([list(range(3, 303))], greedy(60, no_repeat_ngram_size=1))  # so lookup has nothing to offer
    stats = engine.stats()
    assert stats.drafters == ("lookup", "model") and stats.accepted_tokens > 20


def test_a_draft_model_is_read_again_after_sleep(build, tmp_path):
    engine = build(draft_model=save_tiny(folder := tmp_path / "draft"))
    block_bytes = engine.stats().kv_block_bytes
    engine.sleep(2)
    save_tiny(folder, num_hidden_layers=3)
    with pytest.raises(ModelLoadError, match="draft now holds another architecture"):
        engine.wake_up()
    shutil.rmtree(folder)
    save_tiny(folder, shard_size="100KB")
    engine.wake_up()
    assert not engine.generate([PROMPT], greedy(9))[0].error and engine.stats().kv_block_bytes == block_bytes


def test_a_new_replica_finds_the_draft_model_from_another_folder(build, threaded_replicas, tmp_path, monkeypatch):
    save_tiny(tmp_path / "drafts" / "of" / "ours")
    monkeypatch.chdir(tmp_path)
    engine = build(draft_model="drafts/of/ours")
    monkeypatch.chdir(tmp_path / "drafts")
    threaded_replicas.links[0].kill()
    wait_until(lambda: (engine.stats().replica_deaths, engine.stats().replicas) == (1, 2))


def test_a_draft_model_may_pad_the_same_vocabulary_differently(build, tiny_model, smollm, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.execution.speculation.drafter.SPEED_UP", 0)
    padded = save_tiny(tmp_path, tokenizer=smollm, vocab_size=49152 + 70)
    for model, draft in ((tiny_model, padded), (padded, tiny_model)):
        engine = build(model=model, draft_model=draft)
        assert not engine.generate(["Hi"], greedy(9, no_repeat_ngram_size=1))[0].error
        assert engine.stats().drafted_tokens


def test_a_draft_model_that_cannot_be_used_is_refused_by_name(build, tiny_model, long_model, tmp_path):
    other_words = save_tiny(tmp_path / "words", tokenizer="distilbert/distilgpt2", vocab_size=49152)
    for draft, cause in [
        (other_words, "another vocabulary"),
        (long_model, "another vocabulary"),
        ("distilbert/distilgpt2", "lacks the model type 'gpt2'"),
        (tmp_path / "nowhere", "nowhere"),
    ]:
        with pytest.raises(ModelLoadError, match=f"draft_model .*{cause}"):
            build(model=tiny_model, draft_model=draft)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculation": "on"}, "speculation must be"),
        ({"speculation": "off", "draft_model": "x"}, "draft_model needs speculation='auto', not 'off'"),
        ({"draft_model": 3}, "draft_model must be a hub id or a folder"),
        ({"prefill_slowdown": 0.5}, "prefill_slowdown must be"),
        ({"backend": "torch", "speculation": "lookup"}, "speculation='lookup' needs the cpu or cuda backend"),
        ({"backend": "transformers", "speculation": "self"}, "speculation='self' needs the cpu backend"),
        ({"backend": "torch", "draft_model": "x"}, "draft_model='x' needs the cpu or cuda backend"),
        ({"backend": "torch", "prefill_slowdown": 2}, "prefill_slowdown=2.0 needs the cpu backend"),
    ],
)
def test_an_option_that_cannot_apply_is_refused_by_name(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_auto_uses_what_can_gain(build, monkeypatch):
    assert build().stats().drafters == ("lookup",)
    monkeypatch.setattr(f"{SOURCES}.LEAST_BYTES_FOR_COPY", 0)
    assert build().stats().drafters == ("lookup", "self")
    assert build(quantization="int8").stats().drafters == ("lookup",)
    assert build(backend="torch").stats().drafters == build(speculation="off").stats().drafters == ()


def test_the_copy_counts_in_the_memory_plan_and_auto_goes_on_without_it(build, monkeypatch, caplog):
    monkeypatch.setattr(f"{SOURCES}.LEAST_BYTES_FOR_COPY", 0)
    monkeypatch.setattr(CpuBackend, "free_memory", lambda self: 3 * self.copy_bytes)
    assert build().stats().total_kv_blocks < build(speculation="off").stats().total_kv_blocks
    monkeypatch.setattr(CpuBackend, "free_memory", lambda self: self.copy_bytes)
    assert build().stats().drafters == ("lookup",) and "goes on with lookup alone" in caplog.text
    with pytest.raises(ModelLoadError, match="speculation='self' does not fit"):
        build(speculation="self")


@pytest.fixture
def fixed_cost(monkeypatch):
    """As on a machine where reading the weights takes as long as the arithmetic of five tokens."""

    def observe(self, work, seconds):
        self._latest = work, seconds

    monkeypatch.setattr(StepCost, "observe", observe)
    monkeypatch.setattr(StepCost, "token_work", lambda self, position: 1)


def test_auto_backs_off_as_the_batch_fills(build, fixed_cost):
    repeating = greedy(40, allowed_token_ids=[9])
    for batch, drafts in ((1, True), (32, False)):
        engine = build("static", max_batch_size=batch)
        engine.generate([[9] * 8] * batch, repeating)
        assert (engine.stats().accepted_tokens > 20 * batch, engine.stats().drafted_tokens > 0) == (drafts, drafts)


def test_a_draft_model_that_seemed_slow_is_tried_again(build, long_model, fixed_cost):
    engine = build(draft_model=long_model)
    engine._core.executor._drafter._model_costs[1] = 9  # as after a run of stalls
    engine.generate([list(range(3, 303))], greedy(RETRY_STEPS + 20, no_repeat_ngram_size=1))
    assert any(kind == "greedy" for kind, _ in engine._core.executor._drafter._rates._rates)


def test_a_draft_model_skips_a_prompt_that_it_cannot_catch_up_with(build, long_model, fixed_cost, monkeypatch):
    monkeypatch.setattr(CpuBackend, "draft_step", lambda *_: 1 / 0)
    (result,) = build(draft_model=long_model).generate([list(range(3, 503))], greedy(6, no_repeat_ngram_size=1))
    assert not result.error


def test_requests_go_on_if_there_is_no_memory_for_the_copy_after_all(build, monkeypatch, caplog):
    def fail(self):
        raise MemoryError("std::bad_alloc")

    monkeypatch.setattr(CpuBackend, "prepare_draft", fail)
    engine = build(speculation="self")
    assert not engine.generate([PROMPT], greedy(9))[0].error
    assert engine.stats().drafters == ("lookup",) and caplog.text.count("goes on with lookup alone") == 1


def test_an_idle_engine_keeps_no_request(dynamic):
    stream = dynamic.stream(PROMPT, greedy(9, return_logits=True))
    request = weakref.ref(stream._channel.request)
    list(stream)
    del stream
    dynamic.run_on_engine_thread(gc.collect)
    assert request() is None


@pytest.mark.parametrize(("slowdown", "chunk"), [(None, 32), (20, 100), (1000, 511)])
def test_prompt_chunks_shrink_only_while_somebody_is_decoding(build, fixed_cost, slowdown, chunk):
    engine = build(prefill_slowdown=slowdown, speculation="off")
    backend, sizes = engine._core.executor.backend, []
    step = backend.step
    backend.step = lambda batch, rows: (sizes.append(len(batch.tokens)), step(batch, rows))[1]
    engine.generate([[5] * 1024, [6] * 3000], [greedy(4), greedy(1)])
    assert sizes[:6] == [512, 512, 1 + chunk, 1 + chunk, 1 + chunk, 512]


@pytest.mark.parametrize("balance", [2, 12])
def test_the_cost_of_a_step_is_learned_despite_drift_and_stalls(balance):
    cost = StepCost(attention_balance=3000)
    for step in range(600):
        work, reading = (1, 3, 6, 2, 12)[step % 5], 0.01 * (1 + step / 600)
        cost.observe(work, reading * math.hypot(1, work / balance) * (10 if step % 49 == 0 else 1))
    for work in (1, 32):
        assert cost.seconds(work) == pytest.approx(0.02 * math.hypot(1, work / balance), rel=0.15)
