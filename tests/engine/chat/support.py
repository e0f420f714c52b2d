"""Byte-level tokenizers for any template, and replies put together as a client would."""

import functools
import json
import re

from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from engine.chat import ChatTemplate
from engine.chat.formats import REASONING_FORMATS, TOOL_FORMATS, has_channels
from engine.text.tokenizer import Tokenizer as EngineTokenizer

END = "<|eos|>"
ASK = [{"role": "user", "content": "?"}]
# What real tokenizers have as one token.
MARKER = re.compile(
    r"<\|[\w/\"]+\|?>|<\w+\|>|<\uff5c[^\uff5c<>]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>"
)


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": "d", "parameters": parameters, "strict": strict},
    }


def call(name, arguments, call_id="call_1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def written(name, *calls):
    """A reply with these calls, in the named format."""
    layout, functions = TOOL_FORMATS[name], [{"name": each, "arguments": arguments} for each, arguments in calls]
    if not has_channels(name):
        return layout.write(functions)
    channels = REASONING_FORMATS[name]
    bodies = (
        json.dumps(each["arguments"]) if channels.recipient_pattern else layout.write([each]) for each in functions
    )
    return channels.between.join(
        channels.call_headers[0].format(each[0]) + body for each, body in zip(calls, bodies, strict=True)
    )


def byte_tokenizer(special=(), added=(), template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([END, *special])
    core.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, bos_token=END, chat_template=template)


@functools.lru_cache(8)
def template_of(source, special=None, **formats):
    """By default, each marker in the source is a special token."""
    pretrained = byte_tokenizer(sorted(set(MARKER.findall(source))) if special is None else special, template=source)
    tokenizer = EngineTokenizer(pretrained)
    tokenizer.describe_model(len(pretrained), [pretrained.eos_token_id])
    return ChatTemplate(tokenizer, 4096, **formats)


def parse(parser, pieces, finish_reason="stop"):
    """Reasoning, content and calls."""
    last = len(pieces) - 1
    parts = [parser.feed(piece, finish_reason if index == last else None) for index, piece in enumerate(pieces)]
    calls = []
    for piece in (piece for part in parts for piece in part.calls):
        name, arguments = calls.pop() if piece.name is None else (piece.name, "")
        assert piece.index == len(calls)
        calls.append((name, arguments + piece.arguments))
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def runnable(parsed):
    """With the arguments read, and without the calls whose arguments are unfinished."""
    reasoning, content, calls = parsed
    whole = []
    for name, arguments in calls:
        try:
            whole.append((name, json.loads(arguments)))
        except ValueError:
            continue
    return reasoning, content, whole


@st.composite
def cut_up(draw, text):
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
