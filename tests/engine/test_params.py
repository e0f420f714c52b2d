import copy
import dataclasses
import enum
import pickle
import threading
from collections import Counter

import numpy as np
import pytest
import torch

from engine import InvalidRequestError, SamplingParams
from engine.api.samples import params_per_sample
from engine.params import with_changes
from engine.text.tokenizer import Tokenizer
from tests.engine.support import PROMPT, greedy, last

NAN, INF = float("nan"), float("inf")
SWITCHES = [field.name for field in dataclasses.fields(SamplingParams) if field.type is bool]
BAD = {
    **{name: ["yes", 2, None] for name in SWITCHES},
    "temperature": [-0.1, NAN, INF, 1e39, "1", None, True, 10**5000, np.ones(2)],
    "top_k": [-1, 2.5, 2**31, NAN, INF, True, torch.ones(2)],
    "top_p": [-0.1, 1.1, NAN],
    "num_tokens_to_generate": [-1, 1.5, 2**63],
    "num_tokens_total": [0, "9"],
    "termination_id": [-2, [2]],
    "top_n_logprobs": [-1, 129, 1],
    "return_prompt_top_n_logprobs": [True, 2],
    "stop_words": [[""], [1], 5, ["\ud800"], ["a" * 1025], ["a"] * 1025, b"a"],
    "streaming_interval": [0],
    "do_kv_handoff": [True, 2],
    "seed": [2**64, 0.5, "1"],
    "min_p": [-0.1, 1.1],
    "min_tokens": [-1],
    "repetition_penalty": [0, -1, INF],
    "presence_penalty": [NAN, INF],
    "frequency_penalty": [NAN, -INF],
    "logit_bias": [[1], {"1": 1}, {-1: 1}, {1: NAN}, {1: INF}, {1: "1"}],
    "bad_words": [[""], [[1]]],
    "no_repeat_ngram_size": [-1, 65],
    "stop_token_ids": [[-1], "2", 2, [1.5]],
    "visible_token_ids": [[-1], "2"],
    "allowed_token_ids": [[], [-1], "2"],
    "json_schema": [5],
    "grammar": [5, ""],
    "return_logits": [2],
    "return_scores": ["yes"],
    "return_prompt_logits": [None],
    "lora_name": ["", 7, "x" * 257],
    "prompt_cache_key": [5, ""],
    "priority": [0.5, 2**31],
    "timeout": [-1, NAN, INF],
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SamplingParams)])
def test_bad_values_are_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(InvalidRequestError, match=f"^{name} ") as caught:
            SamplingParams(**{name: value})
        assert caught.value.field == name and len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("num_tokens_total", {"num_tokens_total": 9, "num_tokens_to_generate": 1}),
        ("allowed_token_ids", {"allowed_token_ids": [1], "json_schema": {}}),
        ("min_tokens", {"min_tokens": 2, "num_tokens_to_generate": 1}),
    ],
)
def test_contradictions_are_refused(name, options):
    with pytest.raises(InvalidRequestError, match=f"^{name} "):
        SamplingParams(**options)


def test_params_are_immutable_and_own_their_containers():
    words, bias = ["a"], {1: 2}
    params = SamplingParams(stop_words=words, logit_bias=bias, stop_token_ids=np.array([3]), top_k=torch.tensor(4))
    words.append("b")
    bias[1] = 0
    assert params == SamplingParams(stop_words="a", logit_bias={1: 2.0}, stop_token_ids=[3], top_k=4)
    assert len({params, copy.deepcopy(params), pickle.loads(pickle.dumps(params)), dataclasses.replace(params)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.top_k = 1
    with pytest.raises(TypeError):
        params.logit_bias[1] = 0


def test_a_bias_below_what_a_float_holds_is_a_ban():
    assert SamplingParams(logit_bias={1: -(10**400), 2: -1e300}).logit_bias == {1: -INF, 2: -INF}


def test_values_that_this_model_cannot_take_fail_the_request_by_name(dynamic):
    options = {
        "termination_id": 515,
        "stop_token_ids": [515],
        "logit_bias": {515: 1},
        "allowed_token_ids": [515],
        "num_tokens_total": 3,
        "stop_words": ["a"],  # it has no tokenizer
        "bad_words": ["a"],
        "add_BOS": True,
    }
    params = [SamplingParams(**{name: value}) for name, value in options.items()]
    *failed, good = dynamic.generate([PROMPT] * (len(params) + 1), [*params, greedy(1)])
    assert [result.exception.field for result in failed] == list(options)
    assert good.error is None


def test_an_enum_member_counts_as_its_text():
    word = enum.Enum("Word", {"END": "the end"}, type=str).END
    assert SamplingParams(stop_words=[word], prompt_cache_key=word) == SamplingParams(
        stop_words=["the end"], prompt_cache_key="the end"
    )


def test_with_changes_checks_what_changes_and_shares_the_rest():
    params = SamplingParams(bad_words=["a"], logit_bias={1: 2}, seed=1, num_tokens_to_generate=2)
    changed = with_changes(params, seed=None, top_k=np.int64(3))
    assert changed == dataclasses.replace(params, seed=None, top_k=3) and params.seed == 1
    assert changed.bad_words is params.bad_words and changed.logit_bias is params.logit_bias
    for name, value in {"seed": 0.5, "min_tokens": 3}.items():
        with pytest.raises(InvalidRequestError, match=f"^{name} "):
            with_changes(params, **{name: value})


def test_the_samples_of_a_request_share_its_preparation(build, tiny_model, with_and_without_replicas, monkeypatch):
    engine, threads = build(model=tiny_model), []
    words = [f"word{i}" for i in range(100)]
    params = SamplingParams(
        bad_words=words, logit_bias=dict.fromkeys(range(16000), -99), num_tokens_to_generate=2, seed=0
    )
    spellings = Tokenizer.spellings
    monkeypatch.setattr(
        Tokenizer, "spellings", lambda *args: threads.append(threading.current_thread()) or spellings(*args)
    )
    monkeypatch.setattr("engine.params.as_float", None)  # so checking the biases again would raise
    results = [last(stream) for stream in [engine.stream("Hello", each) for each in params_per_sample(params, 8)]]
    assert all(result.generated_length == 2 and min(result.generated_tokens) >= 16000 for result in results)
    assert max(Counter(threads).values()) == len(words)
    assert not {thread.name for thread in threads} & {threading.current_thread().name, "tideloop-engine"}
