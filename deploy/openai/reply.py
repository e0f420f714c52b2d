"""Renders the engine's outputs, which come keyed by the index of their answer."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from pydantic_core import to_json

from deploy.openai.bodies import GenerationBody
from engine import InferenceRequest, StreamOutput

Json = dict[str, Any]
Outputs = dict[int, StreamOutput]


def event(data: Json) -> bytes:
    # In ASCII, as some clients also split lines at U+2028 and its kin.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)


class Reply(Protocol):
    def prompt_tokens_shown(self, outputs: Outputs) -> int:
        """How much of the prompts would be rendered with these outputs, which tells how long that will take."""
        return 0

    def events(self, outputs: Outputs) -> Iterator[bytes]:
        """For a streamed reply: the server-sent events that these new outputs add to it."""

    def whole(self, outputs: Outputs) -> Json:
        """For a plain reply, from outputs that hold everything."""


class Choice(Protocol):
    """Renders one answer as an entry of `choices`, less its index."""

    prompt_tokens_to_show = 0

    def render(self, output: StreamOutput) -> Json | None:
        """None if a stream has nothing to send yet."""

    def reasoning_tokens(self, result: InferenceRequest) -> int:
        return 0


class ChoicesReply(Reply):
    """The reply of both completion routes."""

    def __init__(self, body: GenerationBody, choices: Sequence[Choice], id_prefix: str, kind: str, model: str) -> None:
        self._body = body
        self._choices = choices
        self._results: dict[int, InferenceRequest] = {}
        reply_id = f"{id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}

    def prompt_tokens_shown(self, outputs: Outputs) -> int:
        return sum(self._choices[index].prompt_tokens_to_show for index in outputs)

    def events(self, outputs: Outputs) -> Iterator[bytes]:
        with_usage = self._body.stream_options.include_usage
        for choice in self._render(outputs):
            yield event({**self._head, "choices": [choice], **({"usage": None} if with_usage else {})})
        if len(self._results) == len(self._choices):
            if with_usage:
                yield event({**self._head, "choices": [], "usage": self._usage()})
            yield b"data: [DONE]\n\n"

    def whole(self, outputs: Outputs) -> Json:
        return {**self._head, "choices": list(self._render(outputs)), "usage": self._usage()}

    def _render(self, outputs: Outputs) -> Iterator[Json]:
        for index, output in sorted(outputs.items()):
            if output.result is not None:
                self._results[index] = output.result
            if (choice := self._choices[index].render(output)) is not None:
                yield {"index": index, **choice}

    def _usage(self) -> Json:
        results = [result for _, result in sorted(self._results.items())]
        per_prompt = results[:: self._body.n]
        prompt_tokens = sum(len(result.prompt_tokens) for result in per_prompt)
        completion_tokens = sum(result.generated_length for result in results)
        reasoning = sum(choice.reasoning_tokens(result) for choice, result in zip(self._choices, results, strict=True))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in per_prompt)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
