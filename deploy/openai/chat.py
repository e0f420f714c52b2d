"""`/v1/chat/completions`."""

import secrets
from bisect import bisect_left
from itertools import accumulate

from deploy.openai.bodies import ChatBody, Tool
from deploy.openai.dialect import THINK_CLOSE, Thinking
from deploy.openai.errors import invalid
from deploy.openai.grammars import answer_grammar
from deploy.openai.job import FIELD_NAMES, LOWEST_LOG_PROB, Choice, Job, Json, Prompt, sampling_params, token_label
from deploy.openai.parser import AnswerParser, Parsed
from deploy.openai.template import ChatTemplate
from engine import InferenceRequest, StreamOutput
from engine.text.tokenizer import Tokenizer


class ChatJob(Job):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, template: ChatTemplate) -> None:
        super().__init__(body)
        self._template = template
        self.field_names = FIELD_NAMES | {
            "prompt": "messages",
            "top_n_logprobs": "top_logprobs",
            "num_tokens_to_generate": "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens",
            "grammar": "tools" if body.tools and body.tool_choice != "none" else "response_format",
        }

    def prepare(self) -> None:
        body, template = self.body, self._template
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        self._tools = _callable_tools(body)
        self.prompts = [tuple(tokens := template.render(body, self._tools))]
        self._thinking = template.thinking_after(tokens)
        grammar = answer_grammar(body, self._tools, template, self._thinking)
        self.params = sampling_params(
            body,
            num_tokens_to_generate=getattr(body, self.field_names["num_tokens_to_generate"]),
            return_log_probs=body.logprobs,
            top_n_logprobs=body.top_logprobs,
            json_schema=None if grammar else body.answer_schema,
            grammar=grammar,
        )

    def new_choice(self, prompt: Prompt) -> Choice:
        names = {tool.function.name for tool in self._tools}
        parser = AnswerParser(self._thinking, self._template.dialect, names)
        return _ChatChoice(self._template.tokenizer, parser, self.body.logprobs)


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
    def __init__(self, tokenizer: Tokenizer, parser: AnswerParser, with_log_probs: bool) -> None:
        self._tokenizer = tokenizer
        self._parser = parser
        self._with_log_probs = with_log_probs
        self._opening: Json = {"role": "assistant", "content": ""}

    def chunk(self, output: StreamOutput) -> Json | None:
        delta, self._opening = self._opening, {}
        delta |= _message_fields(self._parser.feed(output.text, last=output.finished))
        return {"delta": delta, **self._rest(output)} if delta or self._with_log_probs or output.finished else None

    def whole(self, output: StreamOutput) -> Json:
        parsed = self._parser.feed(output.text, last=True)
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
        reason: str | None = output.result.finish_reason if output.result else None
        return {
            "logprobs": {"content": self._log_probs(output), "refusal": None} if self._with_log_probs else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._parser.made_whole_calls else reason,
        }

    def _log_probs(self, output: StreamOutput) -> list[Json]:
        tops = output.top_n_ids or [{}] * len(output.tokens)
        return [
            {**self._entry(token, log_prob), "top_logprobs": [self._entry(*other) for other in top.items()]}
            for token, log_prob, top in zip(output.tokens, output.log_probs, tops, strict=True)
            if self._tokenizer.has_text(token)
        ]

    def _entry(self, token: int, log_prob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": token_label(data), "logprob": max(LOWEST_LOG_PROB, log_prob), "bytes": list(data)}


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
