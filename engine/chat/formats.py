"""How each family of models writes its tool calls and its thoughts. `docs/chat.md` shows an example of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.chat.arguments import Arguments, Ending, GemmaArguments, JsonArguments, PythonArguments, TaggedArguments
from engine.chat.arriving_text import words
from engine.errors import InvalidRequestError


@dataclass(frozen=True)
class ToolFormat:
    """A reply's calls are `opener call separator call ... closer`, and a call is `head NAME middle ARGUMENTS tail`."""

    opener: str = ""
    head: str = ""
    middle: str = ""
    arguments: Arguments = JsonArguments()  # noqa: RUF009
    tail: str = ""
    separator: str | None = ""  # None if a reply has one call at most
    closer: str = ""
    # If set, head and tail enclose one JSON object, which has the name, and the arguments under this key.
    arguments_key: str | None = None
    other_openers: tuple[str, ...] = ()
    id_marker: str | None = None  # may follow the name, with an id of the model's own
    hidden_opener: str | None = None  # optional, and a special token, so never in the text
    stop: str | None = None  # a token after which the model expects results
    # Text that shows the format in a template that leaves the writing of calls to the client.
    hints: tuple[str, ...] = ()

    @property
    def triggers(self) -> list[str]:
        """What starts calls in the midst of text. Without any, calls are the whole answer."""
        return [words(literal)[0] for literal in (self.opener or self.head, *self.other_openers) if literal]

    @property
    def ending(self) -> Ending:
        followers = [(self.separator or "") + self.head.rstrip(), self.closer]
        return Ending(self.tail, tuple(self.tail + follower for follower in followers if follower))

    @property
    def literals(self) -> list[str]:
        own = [self.opener, self.head, self.middle, self.tail, self.closer, self.id_marker or ""]
        return [*own, *self.other_openers, *self.arguments.literals]

    def before_arguments(self, name: str) -> str:
        named = f'{{"name": "{name}", "{self.arguments_key}": ' if self.arguments_key else name + self.middle
        return self.head + named

    @property
    def after_arguments(self) -> str:
        return "}" + self.tail if self.arguments_key else self.tail

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = (
            self.before_arguments(function["name"])
            + (arguments if isinstance(arguments := function["arguments"], str) else self.arguments.write(arguments))
            + self.after_arguments
            for function in functions
        )
        return self.opener + (self.separator or "").join(calls) + self.closer


@dataclass(frozen=True)
class ThoughtTags:
    """A reply may start with a thought between these."""

    open: str
    close: str

    @property
    def literals(self) -> list[str]:
        return [self.open, self.close]


@dataclass(frozen=True)
class Channels:
    """A reply is a run of messages, `header BODY end start header BODY`, and each header says what its body is."""

    start: str
    ends: tuple[str, ...]  # the first is the one between messages
    header_ends: tuple[str, ...]
    thought_header: str
    thought_pattern: str
    answer_header: str
    call_headers: tuple[str, ...]  # with {} for the name
    # Finds the name in a header, where that is its only place and the body is the arguments alone.
    recipient_pattern: str | None = None

    @property
    def literals(self) -> list[str]:
        return [self.start, *self.ends, *self.header_ends, self.thought_header, self.answer_header, *self.call_headers]

    @property
    def between(self) -> str:
        return self.ends[0] + self.start


ReasoningFormat = ThoughtTags | Channels


def _deepseek(words: str) -> str:
    """Its markers have full-width bars, and SentencePiece's sign for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _dsml(space: str, section: str) -> ToolFormat:
    tag = f"\uff5cDSML\uff5c{space}"
    arguments = TaggedArguments(
        f'<{tag}parameter name="', '" string="false">', f"</{tag}parameter>\n", before_string='" string="true">'
    )
    return ToolFormat(
        opener=f"<{tag}{section}>\n",
        head=f'<{tag}invoke name="',
        middle='">\n',
        arguments=arguments,
        tail=f"</{tag}invoke>",
        separator="\n",
        closer=f"\n</{tag}{section}>",
    )


def _glm(newline: str) -> ToolFormat:
    arguments = TaggedArguments("<arg_key>", f"</arg_key>{newline}<arg_value>", f"</arg_value>{newline}")
    return ToolFormat(head="<tool_call>", middle=newline, arguments=arguments, tail="</tool_call>", separator=newline)


_DEEPSEEK = ToolFormat(
    opener=_deepseek("tool calls begin"),
    head=_deepseek("tool call begin"),
    middle=_deepseek("tool sep"),
    tail=_deepseek("tool call end"),
    closer=_deepseek("tool calls end"),
)
_JSON_LIST = ToolFormat(arguments_key="arguments", separator=", ")

# Recognition tries them in this order.
TOOL_FORMATS = {
    "hermes": ToolFormat(head="<tool_call>\n", arguments_key="arguments", tail="\n</tool_call>", separator="\n"),
    "qwen3_xml": ToolFormat(
        head="<tool_call>\n<function=",
        middle=">\n",
        arguments=TaggedArguments("<parameter=", ">\n", "\n</parameter>\n"),
        tail="</function>\n</tool_call>",
        separator="\n",
    ),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "mistral": ToolFormat(head="[TOOL_CALLS]", middle="[ARGS]", id_marker="[CALL_ID]"),
    "mistral_json": replace(_JSON_LIST, opener="[TOOL_CALLS][", closer="]"),
    "deepseek_v3": replace(
        _DEEPSEEK,
        head=f"{_DEEPSEEK.head}function{_DEEPSEEK.middle}",
        middle="\n```json\n",
        tail=f"\n```{_DEEPSEEK.tail}",
        separator="\n",
        hints=(_DEEPSEEK.opener,),
    ),
    "deepseek_v31": _DEEPSEEK,
    "deepseek_v32": _dsml("", "function_calls"),
    "deepseek_v4": _dsml("", "tool_calls"),
    "deepseek_v41": _dsml(" ", "calls"),
    "gemma4": ToolFormat(
        head="<|tool_call>call:", arguments=GemmaArguments(), tail="<tool_call|>", stop="<|tool_response>"
    ),
    "phi4_mini": replace(
        _JSON_LIST,
        opener="<|tool_call|>[",
        closer="]<|/tool_call|>",
        other_openers=("functools[",),
        hints=("<|/tool|>",),
    ),
    "lfm2": ToolFormat(
        opener="<|tool_call_start|>[",
        arguments=PythonArguments(),
        separator=", ",
        closer="]<|tool_call_end|>",
        hints=("List of tools: ",),
    ),
    "olmo3": ToolFormat(
        opener="<function_calls>",
        arguments=PythonArguments(),
        separator="\n",
        closer="</function_calls>",
        hints=("<function_calls>",),
    ),
    "harmony": ToolFormat(separator=None, stop="<|call|>"),
    "muse": ToolFormat(
        opener="<atem:function_calls>\n",
        head='<atem:invoke name="',
        middle='">\n',
        arguments=TaggedArguments('<atem:parameter name="', '">', "</atem:parameter>\n"),
        tail="</atem:invoke>",
        separator="\n",
        closer="\n</atem:function_calls>",
    ),
    "inkling": ToolFormat(head="<|content_invoke_tool_json|>", arguments_key="args"),
    "llama3": ToolFormat(arguments_key="parameters", separator="; ", hidden_opener="<|python_tag|>"),
}

# One with channels goes with the tool format of the same name.
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "harmony": Channels(
        start="<|start|>assistant",
        ends=("<|end|>", "<|call|>", "<|return|>"),
        header_ends=("<|message|>",),
        thought_header="<|channel|>analysis<|message|>",
        thought_pattern=r"<\|channel\|>\s*analysis",
        answer_header="<|channel|>final<|message|>",
        call_headers=(
            "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>",
            " to=functions.{}<|channel|>commentary json<|message|>",
        ),
        recipient_pattern=r"\bto=(?:functions\.)?([\w.-]+)",
    ),
    "muse": Channels(
        start="<|start|>assistant",
        ends=("<|eom|>", "<|eot|>"),
        header_ends=("<|message|>",),
        thought_header=" to=self<|message|>",
        thought_pattern=r"to=self\s*<",
        answer_header=" to=user<|message|>",
        call_headers=(" to={}<|message|>",),
    ),
    "inkling": Channels(
        start="<|message_model|>",
        ends=("<|end_message|>", "<|content_model_end_sampling|>"),
        header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
        thought_header="<|content_thinking|>",
        thought_pattern=r"<\|content_thinking\|>",
        answer_header="<|content_text|>",
        call_headers=("{}",),
    ),
    "think": ThoughtTags("<think>", "</think>"),
    "mistral": ThoughtTags("[THINK]", "[/THINK]"),
    "gemma4": ThoughtTags("<|channel>thought", "<channel|>"),
}

# vLLM's names for its parsers, where they differ from ours.
_TOOL_ALIASES = {
    "llama3_json": "llama3",
    "qwen3_coder": "qwen3_xml",
    "openai": "harmony",
    "phi4_mini_json": "phi4_mini",
}
_REASONING_ALIASES = {"openai_gptoss": "harmony"} | dict.fromkeys(
    ("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "olmo3"), "think"
)


def check_formats(tool_format: Any, reasoning_format: Any) -> tuple[str, str]:
    """Our names for the two options. A format with channels, named for one, holds for both."""
    tools = _known("tool_format", tool_format, ["auto", *TOOL_FORMATS], _TOOL_ALIASES)
    reasoning = _known("reasoning_format", reasoning_format, ["auto", "none", *REASONING_FORMATS], _REASONING_ALIASES)
    for name in filter(has_channels, (tools, reasoning)):
        if {tools, reasoning} - {"auto", name}:
            problem = f"{reasoning} cannot go with tool_format {tools}: {name} lays out both thoughts and calls"
            raise InvalidRequestError("reasoning_format", problem)
        return name, name
    return tools, reasoning


def has_channels(name: str) -> bool:
    return isinstance(REASONING_FORMATS.get(name), Channels)


def _known(field: str, name: Any, names: list[str], aliases: Mapping[str, str]) -> str:
    if name not in [*names, *aliases]:
        raise InvalidRequestError(field, f"must be one of {', '.join(names)}; got {name!r:.60}")
    return aliases.get(name, name)
