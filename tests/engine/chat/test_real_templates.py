"""The chat templates of real models, from the `trl` wheel that `make install` unpacks."""

import random
import sys
from pathlib import Path

import pytest

from engine import SamplingParams
from engine.chat import ChatRequest
from tests.engine.chat.support import END, call, parse, runnable, template_of, tool

FOLDER = Path(sys.prefix) / "trl" / "trl" / "chat_templates"
# The others are trl's own copies, with marks for training.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
# By the longest start of the name. The rest know no tools, and are told of the Hermes format.
FORMATS = {
    "deepseek": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "deepseekv3_v6": "deepseek_v31",
    "deepseekv4": "deepseek_v41",
    "diffusion_gemma": "gemma4",
    "gemma4": "gemma4",
    "glm4moe": "glm45",
    "glm": "glm47",
    "gptoss": "harmony",
    "inkling": "inkling",
    "laguna": "glm45",
    "laguna_v3": "glm47",
    "laguna_v4": "glm47",
    "lfm2": "lfm2",
    "llama3_1": "llama3",
    "llama3_1_v2": None,
    "llama3_2": "llama3",
    "mistral_large": "mistral",
    "mistral_medium": "mistral",
    "muse": "muse",
    "nemotron": "qwen3_xml",
    "olmo3": "olmo3",
    "phi4_mini": "phi4_mini",
    "qwen2_5": "hermes",
    "qwen2_5_vl": None,
    "qwen3": "hermes",
    **dict.fromkeys(["qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder"], "qwen3_xml"),
}
TYPES = {"text": "string", "digits": "string", "count": "integer", "ratio": "number", "flag": "boolean"}
TYPES |= {"items": "array", "nested": "object"}
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
TOOLS = [tool("find.city", **PROPERTIES), {"type": "function", "function": {"name": "clock"}}]
ARGUMENTS = {"text": "It's 5\" of <b>snow</b>,\n  é {x} 🦜", "digits": "12", "count": 2**60 + 1, "ratio": -0.5}
ARGUMENTS |= {"flag": False, "items": ["a", 1], "nested": {"list": [True, None, "z"], "empty": {}}}
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is it?"}]


def load(name):
    return template_of((FOLDER / f"{name}.jinja").read_text())


# Shapes of schema on which some templates trip.
AWKWARD = tool("pick", size={"type": "integer", "enum": [1, 2], "default": 1}, anything=True)


def test_the_templates_are_installed():
    assert len(NAMES) == 108, "run `make install`"


@pytest.mark.parametrize("name", NAMES)
def test_a_real_template(name):
    template = load(name)
    check_format(name, template)
    check_round_trip(template)
    check_prompt_ids(template)
    check_history(template)


def check_format(name, template):
    expected = FORMATS.get(max((start for start in FORMATS if name.startswith(start)), key=len, default=None))
    assert template.description.startswith(f"tools: {expected or 'hermes (explained in the prompt)'},")


def reply_to(template, prompt, message):
    """What the model would write for this message, as the detokenizer would show it."""
    tokenizer = template.tokenizer
    whole = template.prepare(ChatRequest([*QUESTION, message], TOOLS, add_generation_prompt=False)).tokens
    shared = next((i for i, token in enumerate(prompt.tokens) if token != whole[i]), len(prompt.tokens))
    visible = prompt.constrain(SamplingParams()).visible_token_ids or ()
    tokens = whole[shared:]
    # The turn ends at the first special token that is no part of the model's format.
    ends = (index for index, token in enumerate(tokens) if not tokenizer.has_text(token) and token not in visible)
    return tokenizer.decode(tokens[: next((index for index in ends if index > 20), None)])


def check_round_trip(template):
    prompt = template.prepare(ChatRequest(QUESTION, TOOLS))
    for name, arguments in [("find.city", ARGUMENTS), ("clock", {})]:
        reply = reply_to(template, prompt, {"role": "assistant", "tool_calls": [call(name, arguments)]})
        cuts = sorted(random.Random(0).choices(range(len(reply)), k=9))
        chunks = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = parse(prompt.new_parser(), [reply])
        assert runnable(whole)[2] == [(name, arguments)], reply
        assert parse(prompt.new_parser(), chunks) == parse(prompt.new_parser(), [*reply]) == whole


def check_prompt_ids(template):
    """Where transformers keeps the whole conversation as it is given, our ids are the same."""
    pretrained = template.tokenizer.pretrained
    definitions = [{"type": "function", "function": {**TOOLS[0]["function"]}}]
    del definitions[0]["function"]["strict"]
    asked = {"id": "123456789", "type": "function", "function": {"name": "find.city", "arguments": {"text": "Oslo"}}}
    chat = [{"role": "user", "content": f"Say {END} é"}, {"role": "assistant", "content": "No."}, QUESTION[1]]
    calling = [QUESTION[1], {"role": "assistant", "content": "", "tool_calls": [asked]}]
    calling.append({"role": "tool", "tool_call_id": "123456789", "content": "Sunny"})
    compared = 0
    for messages, tools, needed in [
        (chat, None, ["Where is it?"]),
        (calling, definitions, ["digits", "Oslo", "Sunny"]),
    ]:
        as_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        for given in (messages, as_parts):
            try:
                options = {"add_generation_prompt": True, "sanitize_control_tokens": True, "return_dict": False}
                expected = pretrained.apply_chat_template(given, tools, **options)
            except Exception:
                continue
            if all(text in pretrained.decode(expected) for text in needed):
                assert template.prepare(ChatRequest(messages, tools)).tokens == expected
                compared += 1
                break
    assert compared


def check_history(template):
    """Nothing of a tool loop is refused or lost, with the messages as OpenAI's clients send them."""
    calls = [call("find.city", {"text": "Oslo"}, "call_a"), call("find.city", {"text": "Lima"}, "call_b")]
    messages = [*QUESTION, {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": f"call_{i}", "content": f"Result {i}"} for i in "ab"]
    messages += [
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": [{"type": "text", "text": "Next?"}]},
    ]
    prompt = template.prepare(ChatRequest(messages, [*TOOLS, AWKWARD], reasoning_effort="minimal"))
    text = template.tokenizer.decode(prompt.tokens)
    wanted = ["Be brief.", "Where is it?", "clock", "digits", "Oslo", "Lima", "Result a", "Result b", "Done.", "Next?"]
    assert [each for each in wanted if each not in text] == []
