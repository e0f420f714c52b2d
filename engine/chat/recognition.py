"""Finds out what a chat template knows of tools and thoughts, by having it write out small conversations."""

from dataclasses import dataclass, replace
from typing import Any

from engine.chat.formats import REASONING_FORMATS, TOOL_FORMATS, Channels, ToolFormat
from engine.text.chat_template import JinjaTemplate, Json

FALLBACK_FORMAT = "hermes"

_ID = "123456789"
_USER = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
_FUNCTION = {"name": "probe7offered", "description": "d", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


@dataclass(frozen=True)
class ToolSupport:
    """What the template does itself. The rest is written into the messages' text."""

    format_name: str
    is_own_format: bool = False
    lists_tools: bool = False
    tools_key: str | None = None  # of the system message, for a template that takes the tools there as JSON text
    needs_whole_definitions: bool = False
    writes_calls: bool = False
    takes_arguments_as_text: bool = False
    takes_one_call_at_once: bool = False
    takes_content_or_thought: bool = False
    needs_short_ids: bool = False
    result_role: str | None = None


def recognise_tools(template: JinjaTemplate, added_tokens: dict[str, int], wanted: str) -> ToolSupport:
    """`wanted` is a format's name, or "auto"."""
    written = {as_text: _with_calls(template, as_text=as_text) for as_text in (False, True)}
    shown, as_text = next(
        ((name, as_text) for as_text, text in written.items() if (name := _format_in(text))), (None, False)
    )
    hinted = (name for name, layout in TOOL_FORMATS.items() if _is_hinted(layout, template.source, added_tokens))
    own = shown or (None if "probe7called" in written[False] else next(hinted, None))
    name = wanted if wanted != "auto" else own or FALLBACK_FORMAT
    # A template whose calls we do not recognise is taken at the user's word.
    writes_calls = shown == name or (own is None and wanted != "auto" and "probe7called" in written[False])
    if own != name and not writes_calls:
        return ToolSupport(name)
    support = ToolSupport(name, is_own_format=True, writes_calls=writes_calls, takes_arguments_as_text=as_text)
    support = replace(support, result_role=_result_role(template, support), **_tool_listing(template))
    if not writes_calls:
        return support
    once, twice = (_with_calls(template, as_text, count=count).count("probe7called") for count in (1, 2))
    both = {"content": "a", "reasoning_content": "b"}
    return replace(
        support,
        takes_one_call_at_once=twice <= once,
        takes_content_or_thought=not _with_calls(template, as_text, fields=both),
        needs_short_ids=not _with_calls(template, as_text, call_id="call_" + _ID),
    )


def recognise_reasoning(template: JinjaTemplate, added_tokens: dict[str, int]) -> str | None:
    for place in (template.source, added_tokens):
        for name, each in REASONING_FORMATS.items():
            if isinstance(each, Channels):
                # For a template that has no tools, or whose tool format was overridden.
                if place is template.source and each.answer_header in place and each.start in place:
                    return name
            elif each.close in place or (place is template.source and each.open in place):
                return name
    return None


def _is_hinted(layout: ToolFormat, source: str, added_tokens: dict[str, int]) -> bool:
    """A distilled model may have its teacher's template without the tokens, and then never learnt the format."""
    return any(hint in source and (hint in added_tokens or hint not in layout.triggers) for hint in layout.hints)


def _with_calls(
    template: JinjaTemplate,
    as_text: bool,
    *,
    count: int = 1,
    call_id: str = _ID,
    fields: Json | None = None,
    then: Json | None = None,
) -> str:
    function = {"name": "probe7called", "arguments": '{"x": 1}' if as_text else {"x": 1}}
    calls = [{"id": call_id, "type": "function", "function": function}] * count
    caller = {"role": "assistant", "content": "", "tool_calls": calls, **(fields or {})}
    return template.probe([_USER, caller, *([then] if then else [])], tools=_TOOLS)


def _format_in(text: str) -> str | None:
    """An exact match goes first, as two formats may differ only in whitespace."""
    signatures = {name: _signature(name, layout) for name, layout in TOOL_FORMATS.items()}
    text = text.replace(f"[CALL_ID]{_ID}", "")
    for squeeze in (str, lambda each: "".join(each.split())):
        for name, options in signatures.items():
            if any(squeeze(option) in squeeze(text) for option in options):
                return name
    return None


def _signature(name: str, layout: ToolFormat) -> list[str]:
    arguments = layout.arguments.write({"x": 1})
    channels = REASONING_FORMATS.get(name)
    if isinstance(channels, Channels) and channels.recipient_pattern:
        return [header.format("probe7called") + arguments for header in channels.call_headers]
    return [layout.opener + layout.before_arguments("probe7called") + arguments]


def _tool_listing(template: JinjaTemplate) -> dict[str, Any]:
    if "probe7offered" in template.probe([_USER], tools=_TOOLS):
        bare = [{"type": "function", "function": {"name": "probe7offered"}}]
        return {"lists_tools": True, "needs_whole_definitions": not template.probe([_USER], tools=bare)}
    for key in ("tools", "functions"):
        if "probe7offered" in template.probe([{"role": "system", "content": "!", key: "probe7offered"}, _USER]):
            return {"tools_key": key}
    return {}


def _result_role(template: JinjaTemplate, support: ToolSupport) -> str | None:
    for role in ("tool", "environment"):
        result = {"role": role, "content": "probe7result", "tool_call_id": _ID}
        if support.writes_calls:
            text = _with_calls(template, support.takes_arguments_as_text, then=result)
        else:
            text = template.probe([_USER, {"role": "assistant", "content": "!"}, result])
        if "probe7result" in text:
            return role
    return None
