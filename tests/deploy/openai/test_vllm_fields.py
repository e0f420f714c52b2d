"""The fields that vLLM adds to OpenAI's, SentencePiece's spaces, and a model's own sampling defaults."""

import re

import pytest

from deploy.openai import OpenAIServer
from deploy.openai.defaults import sampling_defaults
from engine import SamplingParams
from tests.deploy.openai.support import CLOCK, HELLO, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

CHOICES = ["yes", "yes, but", 'a "b" \\ / é🙂\n\x7f']
CONSTRAINTS = [
    ("choice", CHOICES, "|".join(map(re.escape, CHOICES))),
    ("regex", r"^\d{2}/[a-c]\n$", r"[0-9]{2}/[a-c]\n"),
    ("grammar", 'root ::= "x=" digit digit?\ndigit ::= [0-9]', "x=[0-9]{1,2}"),
    ("grammar", 'start: "y=" /[0-9]/', "y=[0-9]"),
    ("json", {"enum": [1, "a"]}, '1|"a"'),
    ("json", '{"type": "boolean"}', "true|false"),
]


@pytest.mark.parametrize(("kind", "value", "pattern"), CONSTRAINTS)
def test_structured_outputs_and_the_older_guided_fields(api, kind, value, pattern):
    options = {"n": 6, "seed": 0, "max_tokens": 40}
    texts = [
        choice.text for choice in api.complete(extra_body={"structured_outputs": {kind: value}}, **options).choices
    ]
    texts += [choice.message.content for choice in api.chat(extra_body={f"guided_{kind}": value}, **options).choices]
    assert [text for text in texts if not re.fullmatch(pattern, text)] == [] and len(set(texts)) > 1


@pytest.mark.parametrize(("regex", "tools"), [("a\\", []), ("(", [CLOCK])])
def test_a_wrong_regex_is_blamed_and_not_the_tools(api, regex, tools):
    reply = api.http.post("/v1/chat/completions", json={"messages": HELLO, "tools": tools, "guided_regex": regex})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "guided_regex")


def test_allowed_tokens_bad_words_and_special_tokens(api):
    [red], [blue] = map(api.engine.tokenizer.encode, (" red", " blue"))

    def text(allowed, **fields):
        return api.complete(max_tokens=3, seed=0, extra_body={"allowed_token_ids": allowed, **fields}).choices[0].text

    assert text([red]) == " red red red"
    assert text([red, blue], bad_words=["red"]) == " blue blue blue"
    assert (text([1]), text([1], skip_special_tokens=False)) == ("", "<|im_start|>" * 3)


def test_a_special_token_stops_an_answer(api):
    reply = api.complete(stop="<|im_start|>", logit_bias={"1": 100})
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("", "stop", 1)


def test_prompt_log_probs_are_keyed_by_id_and_leave_the_answers_alone(api):
    prompt = api.engine.tokenizer.apply_chat_template(HELLO)
    params = SamplingParams(num_tokens_to_generate=1, return_log_probs=True, top_n_logprobs=2)
    [truth] = api.engine.generate([prompt], params)
    choice = api.complete(prompt, max_tokens=1, temperature=0, logprobs=1, extra_body={"prompt_logprobs": 2}).choices[0]
    first, *rest = choice.prompt_logprobs
    assert first is None and [len(top) for top in choice.logprobs.top_logprobs] == [1]
    for token, log_prob, top, row in zip(prompt[1:], truth.prompt_log_probs, truth.prompt_top_n_ids, rest, strict=True):
        assert {int(each): entry["logprob"] for each, entry in row.items()} == pytest.approx({token: log_prob} | top)
        assert [row[str(each)]["rank"] for each in top] == [1, 2]
        assert row[str(token)]["decoded_token"] == api.engine.tokenizer.token_text(token)

    chat = api.chat(max_tokens=1, logprobs=True, top_logprobs=3, extra_body={"prompt_logprobs": 0})
    assert [[*row] for row in chat.prompt_logprobs[1:]] == [[str(token)] for token in prompt[1:]]
    assert len(chat.choices[0].logprobs.content[0].top_logprobs) == 3
    assert api.chat(max_tokens=1, extra_body={"prompt_logprobs": 1}).choices[0].logprobs is None
    assert api.chat(max_tokens=1).prompt_logprobs is api.complete(max_tokens=1).choices[0].prompt_logprobs is None


def test_a_prompt_is_scored_once_for_all_of_its_answers(api, monkeypatch):
    options = {"prompt": [[5, 6, 7], [8, 9]], "max_tokens": 2, "echo": True, "logprobs": 1, "temperature": 0}
    alone = [pytest.approx(choice.logprobs.token_logprobs, abs=0.05) for choice in api.complete(**options).choices]
    expected, scoring, stream = [alone[0]] * 3 + [alone[1]] * 3, [], api.engine.stream
    monkeypatch.setattr(
        api.engine, "stream", lambda *given: scoring.append(not given[1].skip_prompt_log_probs) or stream(*given)
    )
    choices = api.complete(n=3, extra_body={"prompt_logprobs": 1}, **options).choices
    assert scoring == [True, False, False] * 2
    assert [choice.logprobs.token_logprobs for choice in choices] == expected
    assert [choice.prompt_logprobs for choice in choices] == [choices[i].prompt_logprobs for i in (0, 0, 0, 3, 3, 3)]
    streamed = {chunk.choices[0].index: chunk.choices[0] for chunk in api.complete(n=3, stream=True, **options)}
    assert [streamed[index].logprobs.token_logprobs for index in range(6)] == expected


def test_token_ids_come_back_even_where_they_have_no_text(api):
    fields = {"return_token_ids": True, "return_tokens_as_token_ids": True, "allowed_token_ids": [1]}
    options = {"max_tokens": 3, "extra_body": fields}
    choices = api.complete([[5, 6], [7]], logprobs=0, **options).choices
    assert [(each.prompt_token_ids, each.token_ids) for each in choices] == [([5, 6], [1] * 3), ([7], [1] * 3)]
    assert choices[0].logprobs.tokens == ["token_id:1"] * 3 and [*choices[0].logprobs.top_logprobs[0]] == ["token_id:1"]
    first, *rest = api.chat(stream=True, **options)
    assert first.prompt_token_ids == api.chat(**options).prompt_token_ids
    assert first.prompt_token_ids == api.engine.tokenizer.apply_chat_template(HELLO)
    assert [token for chunk in (first, *rest) for token in chunk.choices[0].token_ids] == [1] * 3
    reply = api.http.post("/tokenize", json={"prompt": "Good day", "return_token_strs": True}).json()
    assert reply["token_strs"] == ["Good", "Ġday"]


def test_usage_can_come_with_every_chunk(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"return_token_ids": True, "ignore_eos": True}
    *chunks, last = api.complete([5, 6], n=2, max_tokens=4, stream=True, stream_options=options, extra_body=fields)
    lengths = [0, 0]
    for chunk in chunks:
        [choice] = chunk.choices
        lengths[choice.index] += len(choice.token_ids)
        assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (2, lengths[choice.index])
    assert (lengths, last.usage.total_tokens) == ([4, 4], 10)


def test_special_tokens_and_truncation_of_a_prompt(thinking_api):
    def tokens(prompt, **fields):
        choice = thinking_api.complete(prompt, max_tokens=6, extra_body={"return_token_ids": True, **fields}).choices[0]
        return choice.prompt_token_ids

    bos, *words = thinking_api.engine.tokenizer.encode("a the b")
    assert (tokens("a the b"), tokens("a the b", add_special_tokens=False)) == ([bos, *words], words)
    assert tokens("a the b", truncate_prompt_tokens=3) == [bos, *words[-2:]]
    assert tokens("a the b", truncate_prompt_tokens=1) == [bos]
    assert tokens("a the b", truncate_prompt_tokens=3, truncation_side="left") == words[-3:]
    assert tokens([5, 6, 7], truncate_prompt_tokens=2, truncation_side="right") == [5, 6]
    assert tokens("b " * 10**5 + "the", truncate_prompt_tokens=-1)[::249] == [bos, words[1]]
    cut = {"truncate_prompt_tokens": 3, "truncation_side": "right"}
    [echoed] = thinking_api.complete("a the b", echo=True, max_tokens=0, logprobs=0, extra_body=cut).choices
    assert (echoed.text, echoed.logprobs.tokens, echoed.logprobs.text_offset) == ("a the", ["a", " the"], [0, 1])
    fields = {"truncate_prompt_tokens": 5, "add_special_tokens": True, "return_token_ids": True}
    whole = thinking_api.engine.tokenizer.apply_chat_template(HELLO)
    assert thinking_api.chat(max_tokens=1, extra_body=fields).prompt_token_ids == [bos, *whole[-4:]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "echo", "text", "tokens", "offsets"),
    [
        ("a", False, " the the", [" the", " the"], [0, 4]),
        ([1], False, "the the", ["the", " the"], [0, 3]),
        ("a the", True, "a the the the", ["<s>", "a", " the", " the", " the"], [0, 0, 1, 5, 9]),
        ("中a", True, "中a the the", ["<s>", "", "中", "a", " the", " the"], [0, 0, 0, 1, 2, 6]),
        ([269, 269], True, "the the the the", ["the", " the", " the", " the"], [0, 3, 7, 11]),
    ],
)
def test_sentencepiece_tokens_are_where_their_offsets_say(thinking_api, stream, prompt, echo, text, tokens, offsets):
    assert thinking_api.engine.tokenizer.token_text(269) == " the"
    reply = thinking_api.complete(prompt, echo=echo, max_tokens=2, logprobs=0, logit_bias={"269": 100}, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == text
    assert [token for choice in choices for token in choice.logprobs.tokens] == tokens
    assert [offset for choice in choices for offset in choice.logprobs.text_offset] == offsets
    assert [*choices[-1].logprobs.top_logprobs[-1]] == [" the"]


def test_a_chat_answer_starts_without_sentencepieces_space_unless_it_continues_a_message(thinking_api):
    options = {"max_tokens": 2, "logit_bias": {"269": 100}, "reasoning_effort": "none"}
    assert thinking_api.chat(**options).choices[0].message.content == "the the"
    assert (
        "".join(each.choices[0].delta.content or "" for each in thinking_api.chat(stream=True, **options)) == "the the"
    )
    begun = [*HELLO, {"role": "assistant", "content": "a"}]
    reply = thinking_api.chat(begun, extra_body={"continue_final_message": True}, **options)
    assert reply.choices[0].message.content == " the the"


def test_the_models_sampling_defaults_apply_only_when_asked_for(thinking_api, monkeypatch):
    engine, results = thinking_api.engine, []
    engine.add_observer(results.append)
    assert sampling_defaults(engine) == {"temperature": 0.5, "top_k": 20}
    thinking_api.complete(max_tokens=1)
    with serving(engine, use_generation_config=True) as api:
        api.complete(max_tokens=1)
        api.chat(max_tokens=1, temperature=1, extra_body={"top_k": None})
        api.client.responses.create(model="llm", input="a", max_output_tokens=1, extra_body={"top_k": 0})
    used = [(result.sampling_params.temperature, result.sampling_params.top_k) for result in results]
    assert used == [(1, 0), (0.5, 20), (1, 20), (0.5, 0)]
    monkeypatch.setattr(engine, "generation_config", {"do_sample": False, "temperature": 0.7, "top_p": None})
    assert sampling_defaults(engine) == {"temperature": 0}
    monkeypatch.setattr(engine, "generation_config", {"top_p": 3})
    with pytest.raises(ValueError, match=r"generation_config\.json cannot be used: top_p must be"):
        OpenAIServer(engine, use_generation_config=True)
