"""A large request is refused, or else is served without holding up the others."""

import gc
import threading

import openai
import pytest

from deploy.openai import log_probs, reply
from engine import SamplingParams
from tests.deploy.openai.support import raw_request
from tests.waiting import TIMEOUT_S

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions


@pytest.mark.parametrize("stream", [False, True])
def test_too_many_log_probs_are_refused_before_they_run(api, stream):
    steps = api.engine.stats().steps
    with pytest.raises(openai.BadRequestError, match="2064000 log-probs in all; the limit is 1048576") as caught:
        api.chat(n=40, max_tokens=400, logprobs=True, top_logprobs=128, stream=stream)
    assert caught.value.param == "top_logprobs"
    with pytest.raises(openai.BadRequestError, match="1161000 log-probs") as caught:
        api.complete([[1] * 500] * 18, echo=True, max_tokens=0, logprobs=128, stream=stream)
    assert (caught.value.param, api.engine.stats().steps) == ("logprobs", steps)


def test_a_length_that_is_unset_or_past_the_context_counts_as_what_fits(api, monkeypatch):
    monkeypatch.setattr(log_probs, "MAX_LOG_PROBS", 60)
    answer = api.chat(n=2, logprobs=True, top_logprobs=2, extra_body={"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (20, "length")
    assert api.complete([1] * 508, max_tokens=10**6, logprobs=14).usage.total_tokens <= 512


@pytest.mark.parametrize("stream", [False, True])
def test_small_requests_are_served_while_large_replies_are_rendered(api, monkeypatch, stream):
    rendering, release, top = threading.Semaphore(0), threading.Event(), log_probs.LogProbFormat._top

    def held(self, position, label):
        if len(position.top) == 128 and not release.is_set():
            rendering.release()
            release.wait(TIMEOUT_S)
        return top(self, position, label)

    monkeypatch.setattr(log_probs.LogProbFormat, "_top", held)
    with api.connect() as first, api.connect() as second:
        try:
            for connection in (first, second):
                connection.sendall(raw_request(prompt=[1] * 40, max_tokens=0, echo=True, logprobs=128, stream=stream))
                assert rendering.acquire(timeout=TIMEOUT_S)
            assert len(api.complete(max_tokens=2, logprobs=1).choices[0].logprobs.tokens) == 2
        finally:
            release.set()
        assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"


def test_a_replys_log_probs_are_never_all_objects_at_once(api):
    params = SamplingParams(num_tokens_to_generate=40, termination_id=-1, return_log_probs=True, top_n_logprobs=128)
    *_, last = api.engine.stream([1], params)
    result = last.result
    positions = map(log_probs.Position, result.generated_tokens, result.generated_log_probs, result.generated_top_n_ids)
    alive = []

    def watched():
        for position in positions:
            if len(alive) % 13 == 0:
                alive.append(sum(type(each) is dict and "logprob" in each for each in gc.get_objects()))
            else:
                alive.append(0)
            yield position

    data = reply.event({"content": log_probs.LogProbFormat(api.engine.tokenizer, params, 128).entries(watched())})
    assert data.count(b'"logprob"') > 39 * 128 and max(alive) <= 2 * 129


def test_n_answers_share_one_tokenized_prompt_and_one_checked_bias(api, monkeypatch):
    encoded, results, encode = [], [], api.engine.tokenizer.encode
    monkeypatch.setattr(api.engine.tokenizer, "encode", lambda text, **kw: encoded.append(text) or encode(text, **kw))
    api.engine.add_observer(results.append)
    api.complete("Good day", n=8, seed=1, max_tokens=1, logit_bias=dict.fromkeys(map(str, range(16000)), 1))
    assert encoded == ["Good day"]
    assert sorted(result.sampling_params.seed for result in results) == [*range(1, 9)]
    assert len({id(result.sampling_params.logit_bias) for result in results}) == 1
