"""Thinking and tool calls from end to end, on a tiny model that has learnt a few answers by heart."""

import json

import jsonschema
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.checkpoints import TINY
from tests.deploy.openai.support import CLOCK, WEATHER, load, serving, validated

TOOLS = [WEATHER, CLOCK]
# Cut-down templates that lay out calls and thoughts as Qwen3's and Llama 3's do.
CONVERSATION = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}CALL{% endfor %}"
    "<|end|>{% endfor %}"
)
TEMPLATES = {
    "qwen": CONVERSATION.replace(
        "CALL", '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    )
    + "Q{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}",
    "llama": CONVERSATION.replace(
        "CALL",
        "{{ raise_exception('one call at once') if loop.length > 1 }}"
        '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}',
    )
    + "L",
}
OSLO = '{"city": "Oslo"}'
ANSWERS = {
    "?<|end|>Q": "<think>\nHm, é.\n</think>\n\nYes.",
    "weather clock ?<|end|>Q": "<think>\nAsk.\n</think>\n\nWait.\n"
    f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "weather clock ?<|end|>L": f'<|python_tag|>{{"name": "weather", "parameters": {OSLO}}}',
}
ASK = [{"role": "user", "content": "?"}]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PARAMETERS = WEATHER["function"]["parameters"]
SCHEMA = {"properties": {"no": {"type": "boolean"}}, "required": ["no"], "additionalProperties": False}
YES_OR_NO = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object", **SCHEMA}}}


def byte_tokenizer(markers):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|end|>", "<|python_tag|>"])
    core.add_tokens(markers)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")


def trained(tokenizer):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **TINY | sizes))
    pairs = [(tokenizer.encode(prompt), tokenizer.encode(answer + "<|end|>")) for prompt, answer in ANSWERS.items()]
    pad = torch.nn.utils.rnn.pad_sequence
    tokens = pad([torch.tensor(prompt + answer) for prompt, answer in pairs], True)
    labels = pad([torch.tensor([-100] * len(prompt) + answer) for prompt, answer in pairs], True, -100)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, (0.9, 0.95))
    for _ in range(500):
        output = model(tokens, labels=labels)
        losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], reduction="none")
        if losses.max() < 0.2:  # so each token is by far the likeliest
            return model
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the model did not learn its answers")


@pytest.fixture(scope="module")
def apis(tmp_path_factory):
    tokenizer = byte_tokenizer(MARKERS)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    model = trained(tokenizer)
    torch.set_num_threads(threads)

    def engine(name):
        folder = tmp_path_factory.mktemp(name)
        tokenizer.chat_template = TEMPLATES[name]
        tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)
        return load(folder, max_seq_len=256)

    with engine("qwen") as qwen, engine("llama") as llama, serving(qwen) as first, serving(llama) as second:
        yield {"qwen": first, "llama": second}


def answer(api, messages=ASK, **options):
    """Reasoning, content, calls and finish reason, which must be the same whole and streamed."""
    options = {"temperature": 0, **options}
    whole = validated(api.chat(messages, **options))
    with api.client.chat.completions.stream(
        model="llm", messages=messages, stream_options={"include_usage": True}, **options
    ) as stream:
        chunks = [validated(event.chunk) for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert chunks[-1].usage.completion_tokens_details == whole.usage.completion_tokens_details

    def summary(choice):
        message = choice.message.to_dict()
        assert message.get("reasoning") == message.get("reasoning_content")
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return message.get("reasoning"), message["content"] or "", calls, choice.finish_reason

    assert summary(streamed.choices[0]) == summary(whole.choices[0])
    return summary(whole.choices[0])


def test_thinking_is_set_apart_and_counted(apis):
    api = apis["qwen"]
    assert answer(api) == ("Hm, é.", "Yes.", [], "stop")
    assert answer(api, extra_body={"chat_template_kwargs": {"opened": True}}) == ("Hm, é.", "Yes.", [], "stop")
    assert answer(api, max_tokens=4) == ("Hm", "", [], "length")

    def reasoning_tokens(**options):
        return api.chat(ASK, temperature=0, **options).usage.completion_tokens_details.reasoning_tokens

    assert reasoning_tokens() == len(api.engine.tokenizer.encode("<think>\nHm, é.\n</think>"))
    assert (reasoning_tokens(max_tokens=4), reasoning_tokens(max_tokens=4, reasoning_effort="none")) == (4, 0)


def test_tokens_that_come_together_are_streamed_one_kind_to_a_chunk(apis, monkeypatch):
    monkeypatch.setattr("engine.runtime.channel.Channel.publish", lambda *_: None)  # as if one step gave them all
    api, options = apis["qwen"], {"temperature": 0, "tools": TOOLS, "logprobs": True}
    options["extra_body"] = {"return_token_ids": True}
    (whole,) = api.chat(ASK, **options).choices
    chunks = [validated(chunk) for chunk in api.chat(ASK, stream=True, **options)]
    parts = [chunk.choices[0] for chunk in chunks]
    assert [
        ({name for name, value in part.delta.to_dict().items() if value}, part.finish_reason) for part in parts
    ] == [
        ({"role", "reasoning", "reasoning_content"}, None),
        ({"content"}, None),
        ({"tool_calls"}, None),
        (set(), "tool_calls"),
    ]
    assert [entry for part in parts for entry in part.logprobs.content] == whole.logprobs.content
    assert [token for part in parts for token in part.token_ids] == whole.token_ids
    assert [hasattr(chunk, "prompt_token_ids") for chunk in chunks] == [True, False, False, False]


def test_calls_that_the_model_makes_by_itself(apis):
    both = [("weather", OSLO), ("clock", "{}")]
    assert answer(apis["qwen"], tools=TOOLS) == ("Ask.", "Wait.", both, "tool_calls")
    assert answer(apis["qwen"], tools=TOOLS, parallel_tool_calls=False) == ("Ask.", "Wait.", both[:1], "tool_calls")
    assert answer(apis["qwen"], tools=TOOLS, tool_choice="none") == ("Hm, é.", "Yes.", [], "stop")
    assert answer(apis["qwen"], tools=TOOLS, max_tokens=54)[2:] == ([("weather", '{"c')], "length")
    assert answer(apis["llama"], tools=TOOLS) == (None, "", both[:1], "tool_calls")


@pytest.mark.parametrize("name", TEMPLATES)
def test_forced_calls_and_formats_hold_for_any_draw(apis, name):
    api = apis[name]
    brief = {str(api.engine.tokenizer.encode("</think>")[0]): 5}
    options = {"temperature": 2, "n": 8, "seed": 0, "logit_bias": brief}
    calling = api.chat(ASK, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False, **options).choices
    assert {choice.finish_reason for choice in calling} - {"length"} == {"tool_calls"}
    for choice in (choice for choice in calling if choice.finish_reason == "tool_calls"):
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), PARAMETERS)
    formatted = api.chat(ASK, response_format=YES_OR_NO, **options).choices
    contents = {choice.message.content for choice in formatted if choice.finish_reason == "stop"}
    assert contents and contents <= {'{"no": true}', '{"no": false}'}


@pytest.mark.parametrize(("name", "key"), [("qwen", "arguments"), ("llama", "parameters")])
def test_earlier_calls_reach_the_template_in_its_own_form(apis, name, key):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
    messages = [*ASK, {"role": "assistant", "content": None, "tool_calls": [call, call]}]
    tokens = apis[name].http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    prompt = apis[name].engine.tokenizer.decode(tokens)
    assert prompt.startswith("weather clock ?")
    assert prompt.count(f'{{"name": "weather", "{key}": {OSLO}}}') == 2
