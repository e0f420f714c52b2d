"""`engine.chat`, on a real model and on random ones with other models' formats."""

import asyncio
import json
import re

import pytest

from engine import DynamicInferenceEngine, InvalidRequestError, SamplingParams, Status
from tests.checkpoints import save_tiny
from tests.engine.chat.support import ASK, END, byte_tokenizer, tool
from tests.engine.support import ROOT

OPTIONS = {"num_threads": 1, "kv_cache_bytes": 2**26, "max_seq_len": 512}
GREEDY = SamplingParams(temperature=0, num_tokens_to_generate=80)
OSLO = [{"role": "user", "content": "What is the weather in Oslo?"}]
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"]
HARMONY = (
    "{{ tools | tojson if tools }}{% for message in messages %}<|start|>{{ message.role }}"
    "{% for call in message.tool_calls or [] %} to=functions.{{ call.function.name }}<|channel|>commentary json"
    "<|message|>{{ call.function.arguments | tojson }}<|call|>{% else %}<|message|>{{ message.content }}<|end|>"
    "{% endfor %}{% endfor %}<|start|>assistant"
)


def weather(city: str):
    """The weather in a city.

    Args:
        city: Its name.
    """


@pytest.fixture(scope="module")
def engine(smollm):
    with DynamicInferenceEngine.from_pretrained(smollm, **OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    tokenizer, folder = byte_tokenizer(HARMONY_TOKENS, template=HARMONY), tmp_path_factory.mktemp("harmony")
    end = tokenizer.convert_tokens_to_ids(END)
    save_tiny(folder, vocab_size=len(tokenizer), eos_token_id=end, max_position_embeddings=512)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_required_call_ends_by_itself_and_its_message_can_be_sent_back(engine):
    reply = engine.chat(OSLO, GREEDY, tools=[weather], tool_choice="required")
    [call] = reply.tool_calls
    assert (reply.finish_reason, reply.content, call.name) == ("stop", "", "weather")
    assert json.loads(call.arguments) == {"city": "Oslo"}
    history = [*OSLO, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    prompt = engine.tokenizer.decode(engine.chat(history, SamplingParams(num_tokens_to_generate=0)).prompt_tokens)
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in prompt and "Sunny" in prompt


def test_every_form_gives_the_text_that_generate_does(engine):
    params = SamplingParams(temperature=0, num_tokens_to_generate=5)
    [expected] = engine.generate([engine.tokenizer.apply_chat_template(OSLO)], params)

    async def use():
        outputs = [output async for output in engine.stream_chat(OSLO, params)]
        return [engine.chat(OSLO, params), await engine.async_chat(OSLO, params), outputs[-1].result], outputs

    results, outputs = asyncio.run(use())
    texts = ["".join(output.content for output in each) for each in (outputs, engine.stream_chat(OSLO, params))]
    assert {*texts, *(result.content for result in results)} == {expected.generated_text}


def test_one_bad_conversation_raises_and_fails_alone_in_a_list(harmony):
    with DynamicInferenceEngine.from_pretrained(harmony, **OPTIONS) as engine:
        long, params = [{"role": "user", "content": "a" * 600}], SamplingParams(num_tokens_to_generate=1)
        results = engine.chat([[{}], ASK, long], params)
        assert [result.status for result in results] == [Status.FAILED, Status.COMPLETED, Status.FAILED]
        for messages, field in [([{}], "messages[0]"), (long, "prompt")]:
            with pytest.raises(InvalidRequestError, match=f"^{re.escape(field)} "):
                engine.chat(messages, params)


def test_a_format_made_of_special_tokens_reaches_the_parser(harmony):
    with DynamicInferenceEngine.from_pretrained(harmony, **OPTIONS) as engine:
        assert engine.chat_template.description == "tools: harmony, reasoning: harmony"
        brief = {engine.tokenizer.encode("<|end|>")[0]: 4}
        draws = [SamplingParams(seed=seed, logit_bias=brief, json_schema={"const": 2**63 + 1}) for seed in range(16)]
        replies = engine.chat([ASK] * 16, draws, tools=[tool("f", a={"const": "x"})])
    assert {reply.finish_reason for reply in replies} == {"stop"} and any(reply.reasoning for reply in replies)
    outcomes = {(reply.content, *(call.name for call in reply.tool_calls)) for reply in replies}
    assert outcomes == {(str(2**63 + 1),), ("", "f")}


def test_the_formats_are_options_of_the_engine(tiny_model):
    with DynamicInferenceEngine.from_pretrained(tiny_model, tool_format="lfm2", reasoning_format="think") as engine:
        assert engine.chat_template.description == "tools: lfm2 (explained in the prompt), reasoning: think"
    with pytest.raises(ValueError, match="tool_format must be one of"):
        DynamicInferenceEngine.from_pretrained("no such model", tool_format="json")


def test_the_examples_in_the_docs_run(engine, monkeypatch, capsys):
    monkeypatch.setattr(DynamicInferenceEngine, "from_pretrained", lambda model: engine)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/chat.md").read_text(), re.DOTALL)), {})
    assert "get_weather" in capsys.readouterr().out
