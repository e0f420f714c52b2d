"""Token ids as prompts, as answers, and as the keys of top log-probs."""

import json

import numpy as np
import pytest

from tests.serving import request_tensors
from tests.triton_models.support import PROMPT, refusal, replies, run, texts, vllm_tensors


def id_tensors(rows, **inputs):
    tensors = request_tensors([""] * len(rows), **inputs)
    del tensors["prompts"]
    return tensors | {"input_ids": np.array(rows, np.int32)}


@pytest.mark.parametrize("model", ["llm", "llm_stream", "llm_vllm"])
def test_padded_ids_go_in_and_come_out(engine, model):
    tensors = id_tensors([[5, 6, 7], [8, -1, -1], [-1, 9, 9]], max_tokens=[4, 2, 4], return_output_ids=True)
    expected = [run(engine, prompt, length) for prompt, length in (([5, 6, 7], 4), ([8], 2), ([9, 9], 4))]
    reply = replies(engine, model, tensors)[-1]
    assert reply["output_ids"].tolist() == [[*result.generated_tokens, -1, -1][:4] for result in expected]
    assert texts(reply["sentences"]) == [result.generated_text for result in expected]


def test_a_stream_gives_each_id_once(engine):
    tensors = vllm_tensors(None, {"temperature": 0, "max_tokens": 6}, stream=True, return_output_ids=True)
    parts = replies(engine, "llm_generate", tensors | {"input_ids": np.array([5, 6], np.int32)})
    assert [each for part in parts for each in part["output_ids"][0] if each != -1] == run(
        engine, [5, 6]
    ).generated_tokens


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (id_tensors([[5], [49152]]), "input_ids[1] has a token id outside 0 to 49151"),
        (id_tensors([[5, -1, 5]]), "input_ids[0] has a token id outside"),
        (id_tensors([[-1]]), "input_ids[0] must not be empty"),
        (id_tensors([[5] * 2049]), "input_ids[0] has 2049 tokens; the limit is 2048"),
        (id_tensors([[5]], apply_chat_template=True), "input_ids[0] cannot be used with apply_chat_template"),
        (
            id_tensors([[5]]) | request_tensors([PROMPT]),
            "a request needs exactly one of the inputs prompts and input_ids",
        ),
        ({"top_k": np.array([[1]])}, "a request needs exactly one of"),
    ],
    ids=range(7),
)
def test_bad_ids_are_refused(engine, tensors, message):
    assert refusal(engine, "llm", tensors).startswith(message)


def test_tokens_that_decode_alike_stay_apart_by_id(engine, monkeypatch):
    monkeypatch.setattr(engine.tokenizer, "token_text", lambda token: "\ufffd")
    result = run(engine, length=2, top_n_logprobs=3, return_log_probs=True)
    as_json = json.loads(json.dumps([result.generated_top_n_ids, result.prompt_top_n_ids]))
    (reply,) = replies(engine, "llm", request_tensors([PROMPT], max_length=2, n_top_logprobs=3))
    assert json.loads(reply["top_logprobs_by_id"][0, 0]) == as_json[0]
    assert list(map(len, json.loads(reply["top_logprobs"][0, 0]))) == [1, 1]
    (reply,) = replies(engine, "llm_vllm", request_tensors([PROMPT], max_tokens=2, n_log_probs=3, n_prompt_log_probs=3))
    assert list(map(json.loads, reply["log_probs_by_id"][0])) == as_json[0]
    assert [dict(list(json.loads(cell).items())[:3]) for cell in reply["prompt_log_probs_by_id"][0]] == as_json[1]
    assert [len(json.loads(cell)) for cell in reply["log_probs"][0]] == [1, 1]
