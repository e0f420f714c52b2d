"""Renders a response. A plain one is built by the same events as a stream, so the two agree."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

from deploy.openai.log_probs import LogProbFormat, Position, new_positions
from deploy.openai.reply import Json, Outputs, Reply, event
from deploy.openai.responses.body import ResponsesBody
from deploy.openai.responses.items import Call, Events, Message, OutputItem, Thought, ThoughtAsSummary
from engine import InferenceRequest, StreamOutput
from engine.chat import ChatPrompt

# The request's fields that a response repeats.
_REPEATED = {
    *("instructions", "previous_response_id", "store", "background", "truncation", "max_output_tokens"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning", "temperature", "top_p", "top_logprobs"),
    *("prompt_cache_key", "safety_identifier", "user"),
}


class ResponseReply(Reply):
    def __init__(
        self,
        body: ResponsesBody,
        prompt: ChatPrompt,
        log_probs: LogProbFormat,
        model: str,
        keep: Callable[[Json, list[Json]], None],  # gets the finished response, and its output without log-probs
    ) -> None:
        self._body = body
        self._prompt = prompt
        self._parser = prompt.new_parser()
        self._log_probs = log_probs
        self._keep = keep
        self._items: list[OutputItem] = []
        self._positions: list[Position] = []  # that no message has yet
        self._sequence_numbers = count()
        self._has_begun = False
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **body.model_dump(include=_REPEATED),
            "text": {"format": body.text.format.model_dump(by_alias=True, exclude_unset=True)},
            "metadata": body.metadata or {},
        }

    def whole(self, outputs: Outputs) -> Json:
        deque(self._advance(outputs[0]), maxlen=0)
        return self._snapshot()

    def events(self, outputs: Outputs) -> Iterator[bytes]:
        return (self._event(f"response.{kind}", fields) for kind, fields in self._advance(outputs[0]))

    def error_event(self, error: Json) -> bytes:
        """The specification has the error's fields at the top of the event, and OpenAI's own servers nest them."""
        failure = {"code": "server_error", "message": error["error"]["message"]}
        failed = self._response | {"status": "failed", "error": failure, "output": []}
        return self._event("error", error["error"] | error) + self._event("response.failed", {"response": failed})

    def extra_tokens(self, outputs: Outputs) -> int:
        """A message that closes repeats all of its log-probs."""
        return sum(len(item.positions) for item in self._items[-1:] if isinstance(item, Message))

    def _event(self, kind: str, fields: Json) -> bytes:
        data = event({**fields, "type": kind, "sequence_number": next(self._sequence_numbers)})
        return f"event: {kind}\n".encode() + data

    def _snapshot(self) -> Json:
        return self._response | {"output": [item.json() for item in self._items]}

    def _advance(self, output: StreamOutput) -> Events:
        if not self._has_begun:
            self._has_begun = True
            yield from ((kind, {"response": self._snapshot()}) for kind in ("created", "in_progress"))
        if self._body.wants_log_probs:
            self._positions += new_positions(output)
        delta = self._parser.read(output)
        for piece in delta.calls:
            if piece.name is None:  # the open call goes on, before anything else begins
                yield from self._items[-1].add(piece.arguments)
        if delta.reasoning:
            kind = Thought if self._body.reasoning.summary is None else ThoughtAsSummary
            if not self._is_open(kind):
                yield from self._open(kind)
            yield from self._items[-1].add(delta.reasoning)
        if delta.content:
            yield from self._add_text(delta.content)
        for piece in delta.calls:
            if piece.name is not None:
                yield from self._open(partial(Call, name=piece.name))
                yield from self._items[-1].add(piece.arguments)
        if output.result is not None:
            yield from self._finish(output.result)

    def _add_text(self, text: str) -> Events:
        if not self._is_open(Message):
            if not any(isinstance(item, Message) for item in self._items):
                del self._positions[: self._prompt.reasoning_tokens([position.token for position in self._positions])]
            yield from self._open(partial(Message, log_probs=self._log_probs))
        message = self._items[-1]
        assert isinstance(message, Message)
        message.positions += self._positions
        self._positions = []
        yield from message.add(text)

    def _is_open(self, kind: type[OutputItem]) -> bool:
        return bool(self._items) and isinstance(self._items[-1], kind)

    def _open(self, make: Callable[[int], OutputItem]) -> Events:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(make(len(self._items)))
        yield from self._items[-1].open()

    def _finish(self, result: InferenceRequest) -> Events:
        status = "completed" if result.finish_reason == "stop" else "incomplete"
        has_answer = any(isinstance(item, Message | Call) for item in self._items)
        if (not has_answer and (status == "completed" or not self._items)) or (
            self._positions and self._is_open(Message)
        ):
            yield from self._add_text("")  # clients look for a message, and the last tokens may have released no text
        yield from self._items[-1].close(status)
        self._response |= {"status": status, "usage": self._usage(result), "weights_version": result.weights_version}
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._body.store:  # before the client can learn that it has ended
            self._keep(self._snapshot(), [item.json(with_log_probs=False) for item in self._items])
        yield status, {"response": self._snapshot()}

    def _usage(self, result: InferenceRequest) -> Json:
        return {
            "input_tokens": len(result.prompt_tokens),
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": result.generated_length,
            "output_tokens_details": {"reasoning_tokens": self._prompt.reasoning_tokens(result.generated_tokens)},
            "total_tokens": len(result.prompt_tokens) + result.generated_length,
        }
