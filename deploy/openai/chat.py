"""`/v1/chat/completions`."""

import secrets
from bisect import bisect_left
from itertools import accumulate

from deploy.openai.bodies import ChatBody, Tool
from deploy.openai.dialect import THINK_CLOSE, Thinking
from deploy.openai.errors import invalid
from deploy.openai.grammars import answer_grammar
from deploy.openai.job import Job, sampling_params
from deploy.openai.log_probs import LogProbFormat, new_positions
from deploy.openai.parser import AnswerParser, Parsed
from deploy.openai.reply import Choice, ChoicesReply, Json
from deploy.openai.template import ChatTemplate
from engine import InferenceRequest, StreamOutput
from engine.text.tokenizer import Tokenizer


def chat_job(body: ChatBody, template: ChatTemplate, model: str) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    tools = _callable_tools(body)
    thinking = template.thinking_after(tokens := template.render(body, tools))
    grammar = answer_grammar(body, tools, template, thinking)
    params = sampling_params(
        body,
        num_tokens_to_generate=getattr(body, body.field_names["num_tokens_to_generate"]),
        return_log_probs=body.logprobs,
        top_n_logprobs=body.top_logprobs,
        json_schema=None if grammar else body.answer_schema,
        grammar=grammar,
    )
    names = {tool.function.name for tool in tools}
    parsers = [AnswerParser(thinking, template.dialect, names) for _ in range(body.n)]
    log_probs = LogProbFormat(template.tokenizer)
    choices = [_ChatChoice(body, template.tokenizer, parser, log_probs) for parser in parsers]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Job([tuple(tokens)], params, ChoicesReply(body, choices, "chatcmpl", kind, model))


def _callable_tools(body: ChatBody) -> list[Tool]:
    """The model is told only of the tools that it may call."""
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        if not (named := [tool for tool in body.tools if tool.function.name == name]):
            raise invalid("tool_choice", f"names {name}, which is not among the tools")
        return named
    if body.tool_choice == "required" and not body.tools:
        raise invalid("tool_choice", "is required, but there are no tools")
    return [] if body.tool_choice == "none" else body.tools


class _ChatChoice(Choice):
    def __init__(self, body: ChatBody, tokenizer: Tokenizer, parser: AnswerParser, log_probs: LogProbFormat) -> None:
        self._log_probs = log_probs
        self._body = body
        self._tokenizer = tokenizer
        self._parser = parser
        self._opening: Json = {"role": "assistant", "content": ""}

    def render(self, output: StreamOutput) -> Json | None:
        parsed = self._parser.feed(output.text, last=output.finished)
        if self._body.stream:
            delta, self._opening = self._opening | _message_fields(parsed), {}
            return {"delta": delta, **self._rest(output)} if delta or self._body.logprobs or output.finished else None
        message = {"role": "assistant", "content": None if parsed.calls else "", "refusal": None}
        message |= (fields := _message_fields(parsed))
        for call in fields.get("tool_calls", ()):
            del call["index"]
        return {"message": message, **self._rest(output)}

    def reasoning_tokens(self, result: InferenceRequest) -> int:
        if self._parser.thinking is not Thinking.OPEN:
            return 0
        pieces = list(map(self._tokenizer.token_text, result.generated_tokens))
        if (end := "".join(pieces).find(THINK_CLOSE)) < 0:
            return len(pieces)
        return bisect_left(list(accumulate(map(len, pieces))), end + len(THINK_CLOSE)) + 1

    def _rest(self, output: StreamOutput) -> Json:
        entries = self._log_probs.entries(new_positions(output))
        reason: str | None = output.result.finish_reason if output.result else None
        return {
            "logprobs": {"content": entries, "refusal": None} if self._body.logprobs else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._parser.made_whole_calls else reason,
        }


def _message_fields(parsed: Parsed) -> Json:
    fields: Json = {"content": parsed.content} if parsed.content else {}
    if parsed.reasoning:
        fields["reasoning"] = fields["reasoning_content"] = parsed.reasoning
    for call in parsed.calls:
        entry: Json = {"index": call.index, "function": {"arguments": call.arguments}}
        if call.name is not None:
            entry |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            entry["function"]["name"] = call.name
        fields.setdefault("tool_calls", []).append(entry)
    return fields
