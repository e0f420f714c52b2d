import numpy as np
import pytest
import torch

from engine import InvalidRequestError, SamplingParams
from tests.engine.support import PROMPT, add, endless, greedy, step_to_end


def write(engine, request_id, column, value):
    def assign():
        engine.context.request_metadata[column][engine.context.row_of(request_id)] = value

    engine.run_on_engine_thread(assign)


def read(engine, column):
    return engine.run_on_engine_thread(lambda: engine.context.request_metadata[column].tolist())


@pytest.fixture
def running(dynamic):
    dynamic.add_request("a", PROMPT, endless(top_k=7))
    dynamic.step_modern()
    return dynamic


def test_writing_top_k_makes_the_remaining_tokens_greedy(either):
    params = SamplingParams(temperature=5, seed=1, num_tokens_to_generate=20, termination_id=-1)
    (untouched,) = either.generate([PROMPT], params)
    changed, neighbour = add(either, PROMPT, params), add(either, PROMPT, params)
    for _ in range(5):
        either.step_modern()
    write(either, changed, "top_k", np.int64(1))
    step_to_end(either)
    start = untouched.generated_tokens[:5]
    (rest,) = either.generate([PROMPT + start], greedy(15))
    assert either.get_request(changed).generated_tokens == start + rest.generated_tokens != untouched.generated_tokens
    assert either.get_request(neighbour).generated_tokens == untouched.generated_tokens


def test_values_are_coerced(running):
    values = [3, 4.0, np.int8(5), np.float64(6), np.array(7), torch.tensor(8), torch.tensor(9.0, dtype=torch.bfloat16)]
    if torch.cuda.is_available():
        values.append(torch.tensor(10, device="cuda"))
    for expected, value in enumerate(values, 3):
        write(running, "a", "top_k", value)
        write(running, "a", "temperature", value)
        assert read(running, "top_k") == read(running, "temperature") == [expected]


def test_values_that_would_change_are_refused_by_name(running):
    for column, value in [
        ("top_k", 2.5),
        ("top_k", 2**31),
        ("top_k", torch.tensor(float("nan"))),
        ("top_k", "1"),
        ("temperature", float("nan")),
        ("temperature", 1e39),
        ("temperature", 1e-60),
        ("top_p", np.float64(1.5)),
        ("termination_id", 2**63),
        ("return_log_probs", 2),
        ("top_n_logprobs", -1),
    ]:
        before = read(running, column)
        with pytest.raises(InvalidRequestError, match=column):
            write(running, "a", column, value)
        assert read(running, column) == before


def test_write_row_is_all_or_nothing(running):
    with pytest.raises(InvalidRequestError, match="top_q"):
        running.run_on_engine_thread(lambda: running.context.write_row(0, top_k=1, top_q=0.5))
    with pytest.raises(IndexError):
        running.run_on_engine_thread(lambda: running.context.write_row(1, top_k=1))
    assert read(running, "top_k") == [7]


def test_rows_follow_their_requests(dynamic):
    for top_k, length in [(10, 2), (20, 9), (30, 9)]:
        dynamic.add_request(top_k, PROMPT, greedy(length, top_k=top_k))
    dynamic.step_modern()
    assert read(dynamic, "top_k") == [10, 20, 30]
    assert dynamic.step_modern()["active_request_ids"] == read(dynamic, "top_k") == [30, 20]


def test_a_written_value_survives_preemption(build, dynamic):
    engine = build(kv_cache_bytes=2 * dynamic.stats().kv_block_bytes)
    engine.add_request("old", PROMPT, greedy(40))
    future = engine.add_request("new", PROMPT, greedy(40, top_k=7))
    engine.step_modern()
    write(engine, "new", "top_k", 1)
    step_to_end(engine)
    tokens = future.result().generated_tokens
    assert engine.stats().preemptions == 1
    assert tokens[1:] == dynamic.generate([PROMPT + tokens[:1]], greedy(39))[0].generated_tokens


def test_log_probs_turned_on_late_stay_with_their_tokens(dynamic):
    future = dynamic.add_request("a", PROMPT, greedy(5))
    dynamic.step_modern()
    dynamic.step_modern()
    dynamic.run_on_engine_thread(lambda: dynamic.context.write_row(0, return_log_probs=True, top_n_logprobs=1))
    step_to_end(dynamic)
    result = future.result()
    assert np.isnan(result.generated_log_probs).tolist() == [True, True, False, False, False]
    assert [list(top) for top in result.generated_top_n_ids] == [[], [], *([t] for t in result.generated_tokens[2:])]


def test_a_request_whose_token_cannot_be_recorded_fails_alone(dynamic, monkeypatch):
    monkeypatch.setattr(dynamic.tokenizer, "token_text", lambda token: 1 / 0)
    bad, good = dynamic.generate([PROMPT, PROMPT], [greedy(3, return_log_probs=True, top_n_logprobs=1), greedy(3)])
    assert "ZeroDivisionError" in bad.error
    assert good.generated_length == 3
