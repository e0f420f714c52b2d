"""A rendered conversation, which knows how its reply must be constrained and read."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from engine.chat.dialect import Dialect
from engine.chat.grammar import ReplyGrammar
from engine.chat.parser import ReplyParser, Thinking
from engine.chat.request import ChatRequest
from engine.chat.tools import Tool
from engine.params import SamplingParams, with_changes
from engine.schemas.limits import time_limit


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    request: ChatRequest
    tools: list[Tool]  # several may have one name
    dialect: Dialect
    thinking: Thinking

    def constrain(self, params: SamplingParams) -> SamplingParams:
        """A `json_schema` or `grammar` then holds for the answer, which a thought may precede and calls may replace."""
        dialect, request = self.dialect, self.request
        markers = dialect.thought_markers | (dialect.call_markers if self.tools else {})
        changes: dict[str, Any] = {}
        if hidden := [token for token in markers.values() if token in dialect.tokenizer.special_ids]:
            changes["visible_token_ids"] = [*(params.visible_token_ids or ()), *hidden]
        stop = dialect.added_tokens.get(dialect.tool_format.stop or "")
        if self.tools and stop is not None and params.termination_id != -1:
            changes["stop_token_ids"] = [*(params.stop_token_ids or ()), stop]
        is_strict = any(tool.is_strict for tool in self.tools)
        holds_calls = self.tools and (request.must_call or is_strict or not request.parallel_tool_calls)
        if holds_calls or (params.is_guided and (self.tools or self.thinking is not Thinking.NEVER)):
            schema = None if params.json_schema is None else json.loads(params.json_schema)
            with time_limit():  # for all the tools together
                grammar = ReplyGrammar(dialect, request, self.tools, self.thinking).write(schema, params.grammar)
            changes |= {"json_schema": None, "grammar": grammar}
        return with_changes(params, **changes) if changes else params

    def new_parser(self) -> ReplyParser:
        formats = self.dialect.tool_format, self.dialect.reasoning_format
        continues, tokenizer = self.request.continue_final_message, self.dialect.tokenizer
        tools = {tool.name: tool for tool in self.tools}
        return ReplyParser(*formats, tools, self.thinking, continues=continues, tokenizer=tokenizer)

    def reasoning_tokens(self, generated: Sequence[int]) -> int:
        """With the markers around the thought."""
        if self.thinking is Thinking.NEVER:
            return 0
        pieces = list(map(self.dialect.tokenizer.token_text, generated))
        parser = self.new_parser()
        parser.feed("".join(pieces), "stop")
        return parser.thought_end and bisect_left(list(accumulate(map(len, pieces))), parser.thought_end) + 1
