"""NeMo's formats on a real engine: what each input does, and what is refused."""

import json
import math

import numpy as np
import pytest

from tests.serving import request_tensors
from tests.triton_models.support import PROMPT, refusal, replies, replies_in_parts, run, texts

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 潮"}]


def tensors(prompts, **inputs):
    lists = {name: inputs.pop(name) for name in list(inputs) if name.endswith(("_list", "_strings", "_uids", "_id"))}
    return request_tensors(prompts, **inputs) | {name: np.array(rows, dtype=object) for name, rows in lists.items()}


def ask(engine, prompts, model="llm", **inputs):
    (reply,) = replies(engine, model, tensors(prompts, **inputs))
    return reply


def sentences(engine, prompts, **inputs):
    return texts(ask(engine, prompts, **inputs)["sentences"])


def test_the_defaults_are_greedy_and_send_only_text(engine):
    reply = ask(engine, [PROMPT])
    expected = [run(engine, length=256).generated_text]
    assert {name: texts(tensor) for name, tensor in reply.items()} == {"sentences": expected, "outputs": expected}
    reply = ask(engine, [PROMPT], "llm_vllm", n_log_probs=0)
    assert {name: texts(tensor) for name, tensor in reply.items()} == {
        "sentences": [run(engine, length=16).generated_text]
    }


def test_each_row_has_its_own_parameters(engine):
    answers = sentences(
        engine,
        [PROMPT] * 5,
        max_length=[3, 8, 8, 8, 8],
        top_k=[1, 40, 0, 0, 0],
        top_p=[0.0, 0.0, 0.5, 0.0, 0.0],
        temperature=[0.0, 1.0, 1.0, 0.1, 1.0],
        random_seed=[0, 1, 2, 3, 4],
        use_greedy=[False, False, False, False, True],
    )
    expected = [
        run(engine, length=3),
        run(engine, length=8, top_k=40, seed=1),
        run(engine, length=8, top_k=0, top_p=0.5, seed=2),
        run(engine, length=8, top_k=0, temperature=0.1, seed=3),
        run(engine, length=8),
    ]
    assert answers == [result.generated_text for result in expected]
    assert len(set(answers)) == 5


@pytest.mark.parametrize(
    ("model", "inputs", "fields"),
    [
        ("llm", {"max_output_len": 5, "seed": 7}, {"num_tokens_to_generate": 5, "seed": 7}),
        ("llm", {"max_length": 5, "min_length": 5}, {"min_tokens": 5}),
        ("llm", {"max_output_len": 5, "min_output_len": 4}, {"min_tokens": 4}),
        ("llm", {"max_output_len": 5, "min_output_len": 5}, {"min_tokens": 0}),
        ("llm", {"max_tokens": 5, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ("llm", {"max_tokens": 5, "no_repeat_ngram_size": 2.0}, {"no_repeat_ngram_size": 2}),
        ("llm", {"max_tokens": 5, "add_BOS": True}, {"add_BOS": True}),
        ("llm_vllm", {"top_k": -1, "min_tokens": 2, "seed": 3}, {"top_k": 0, "top_p": 0.1, "min_tokens": 2, "seed": 3}),
        ("llm_vllm", {"top_k": 5, "top_p": 0.5, "temperature": 2.0}, {"top_k": 5, "top_p": 0.5, "temperature": 2}),
    ],
)
def test_an_input_reaches_the_engine(engine, ended, model, inputs, fields):
    ask(engine, [PROMPT], model, **inputs)
    assert {name: getattr(ended()[-1].sampling_params, name) for name in fields} == fields


def test_the_chat_template_applies_row_by_row_and_is_echoed(engine):
    text, tokens = json.dumps(CHAT), engine.tokenizer.apply_chat_template(CHAT)
    rendered = engine.tokenizer.pretrained.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    inputs = {"max_length": 6, "apply_chat_template": [True, False, True], "echo": [False, False, True]}
    assert sentences(engine, [text] * 3, **inputs) == [
        run(engine, tokens).generated_text,
        run(engine, text).generated_text,
        rendered + run(engine, tokens).generated_text,
    ]


@pytest.mark.parametrize("name", ["end_strings", "stop_words_list"])
def test_a_column_of_stop_words_is_for_all_prompts_and_a_row_for_one(engine, name):
    whole = run(engine, length=12).generated_text
    stop = whole[len(whole) // 2 :][:4]
    cut = whole.partition(stop)[0]
    assert sentences(engine, [PROMPT] * 2, max_length=12, **{name: [[b"@@@"], [stop.encode()]]}) == [cut, cut]
    rows = [[b"@@@", b""], [b"@@@", stop.encode()]]
    assert sentences(engine, [PROMPT] * 2, max_length=12, **{name: rows}) == [whole, cut]


def test_bad_words_and_no_adapter(engine, ended):
    ask(engine, [PROMPT], max_length=2, bad_words_list=[[b"a", "潮".encode()]], lora_uids=[[b"-1"]])
    assert ended()[-1].sampling_params.bad_words == ("a", "潮")


def test_log_probs_are_padded_and_echo_puts_the_prompts_first(engine):
    result = run(engine, length=3, return_log_probs=True, top_n_logprobs=2)
    inputs = {"max_length": [3, 1, 0, 3], "echo": [False, False, False, True], "n_top_logprobs": [2, 0, 0, 2]}
    reply = ask(engine, [PROMPT] * 4, compute_logprob=True, **inputs)
    new, prompt = result.generated_log_probs, result.prompt_log_probs
    assert len(prompt) == 3
    np.testing.assert_allclose(reply["log_probs"], [new + [0] * 3, new[:1] + [0] * 5, [0] * 6, prompt + new], atol=1e-5)
    tops = result.generated_top_n_logprobs
    assert list(map(json.loads, texts(reply["top_logprobs"]))) == [tops, [], [], result.prompt_top_n_logprobs + tops]
    assert texts(reply["sentences"])[2:] == ["", PROMPT + result.generated_text]
    assert ask(engine, [PROMPT], max_length=0, compute_logprob=True)["log_probs"].tolist() == [[0]]


def test_logits_are_padded_and_only_for_rows_that_ask(engine):
    reply = ask(engine, [PROMPT] * 3, max_length=[2, 1, 3], output_logits=[True, True, False], all_probs=True)
    result = run(engine, length=3, return_logits=True, return_log_probs=True)
    expected = np.zeros((3, 2, engine.vocab_size))
    expected[0], expected[1, 0] = result.generated_logits[:2], result.generated_logits[0]
    np.testing.assert_allclose(reply["logits"], expected, atol=1e-5)
    chosen = reply["full_logprob"][2, range(3), result.generated_tokens]
    np.testing.assert_allclose(chosen, result.generated_log_probs, atol=1e-4)


def test_a_stream_is_cumulative_and_ends_as_the_unary_reply(engine):
    inputs = tensors([PROMPT, "naïve 潮"], max_length=[100, 3], compute_logprob=True, echo=True)
    *earlier, last = replies_in_parts(engine, "llm_stream", inputs)
    (whole,) = replies(engine, "llm", inputs)
    assert {name: tensor.tolist() for name, tensor in last.items()} == {
        name: tensor.tolist() for name, tensor in whole.items()
    }
    assert earlier
    for reply in earlier:
        assert reply.keys() == {"sentences", "outputs"}
        assert all(map(str.startswith, texts(last["outputs"]), texts(reply["outputs"])))


def test_the_vllm_clients_log_probs_are_json_cells(engine):
    reply = ask(engine, [PROMPT, "Hi"], "llm_vllm", max_tokens=[3, 1], n_log_probs=2, n_prompt_log_probs=1)
    result = run(engine, length=3, return_log_probs=True, top_n_logprobs=2)
    assert [list(json.loads(cell).items()) for cell in reply["log_probs"][0]] == [
        list(top.items()) for top in result.generated_top_n_logprobs
    ]
    assert texts(reply["log_probs"][1, 1:]) == ["0", "0"]
    assert texts(reply["prompt_log_probs"][1]) == ["0", "0", "0"]
    # A random model never expects the prompt's token, so that follows the one likeliest.
    cells = [list(json.loads(cell).items()) for cell in reply["prompt_log_probs"][0]]
    assert [cell[1:] for cell in cells] == [
        [pair] for pair in zip([" upon", " a", " time"], result.prompt_log_probs, strict=True)
    ]


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        ("llm", {"top_p": [0.5, 1.1]}, "top_p[1] must be a number from 0 to 1, got 1.1"),
        ("llm", {"top_k": -1}, "top_k[0]"),
        ("llm", {"top_k": 2**40}, "top_k[0]"),
        ("llm", {"temperature": -1.0}, "temperature[0]"),
        ("llm", {"temperature": math.nan}, "temperature[0]"),
        ("llm", {"repetition_penalty": math.inf}, "repetition_penalty[0]"),
        ("llm", {"no_repeat_ngram_size": 2.5}, "no_repeat_ngram_size[0]"),
        ("llm", {"max_output_len": -1}, "max_output_len[0]"),
        ("llm", {"min_length": 9, "max_length": 8}, "min_length[0]"),
        ("llm", {"n_top_logprobs": -1}, "n_top_logprobs[0]"),
        ("llm", {"max_length": 3, "max_tokens": [3, 4]}, "max_length[1] and max_tokens[1]"),
        ("llm", {"top_k": [[1, 2], [3, 4]]}, "top_k must have shape [batch, 1], got [2, 2]"),
        ("llm", {"end_strings": [[b"a"], [b"\xff"]]}, "end_strings is not valid UTF-8"),
        ("llm", {"bad_words_list": [[b"a"] * 1025] * 2}, "bad_words_list has 1025 entries"),
        ("llm", {"stop_words_list": [[b"a" * 1025]] * 2}, "stop_words_list has 1025 characters"),
        ("llm", {"lora_uids": [[b"-1", b"a", b"b"]] * 2}, "lora_uids must name one adapter for each of the 2 prompts"),
        ("llm_vllm", {"lora_uids": [[b"-1"], [b"\xff"]]}, "lora_uids is not valid UTF-8"),
        ("llm_stream", {"task_id": [[b"a"], [b"a"]]}, "task_id is not supported"),
        ("llm_vllm", {"n_log_probs": -1, "n_prompt_log_probs": 1}, "n_log_probs[0]"),
        ("llm_vllm", {"n_prompt_log_probs": 129}, "n_prompt_log_probs[0]"),
        ("llm_vllm", {"top_k": -2}, "top_k[0]"),
    ],
)
def test_a_bad_input_is_refused_by_name(engine, model, inputs, expected):
    assert refusal(engine, model, tensors([PROMPT] * 2, **inputs)).startswith(expected)


@pytest.mark.parametrize("model", ["llm", "llm_stream"])
@pytest.mark.parametrize(
    ("prompt", "is_chat", "expected"),
    [
        ("", False, "empty"),
        ("word " * 3000, False, "2048"),
        (b"caf\xe9", False, "UTF-8"),
        ("Hello", True, "JSON list of messages"),
        ('["Hello"]', True, "list of objects with a role"),
        ("[" * 50_000, True, "JSON list of messages"),
        ('[{"role": "user", "content": "\\ud800"}]', True, "surrogate"),
        ('[{"role": "user"}]', True, "content"),
    ],
    ids=["empty", "over-long", "latin-1", "not JSON", "not messages", "deep JSON", "surrogate", "no content"],
)
def test_a_bad_prompt_is_refused_with_its_row(engine, model, prompt, is_chat, expected):
    message = refusal(engine, model, tensors([PROMPT, prompt], max_length=2000, apply_chat_template=[False, is_chat]))
    assert message.startswith("prompts[1]")
    assert expected in message
