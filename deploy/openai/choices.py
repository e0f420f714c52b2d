"""The reply of both completion routes: a list of choices, and the usage."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import ClassVar, Protocol

from deploy.openai.bodies import ChoicesBody
from deploy.openai.log_probs import LogProbFormat, prompt_positions
from deploy.openai.reply import Json, Outputs, Reply, event
from engine import InferenceRequest, StreamOutput


class Choice(Protocol):
    """Renders one answer as an entry of `choices`, less its index."""

    prompt: tuple[int, ...]

    def render(self, output: StreamOutput, always: bool) -> Json | None:
        """Unless `always`, None if there is no text to send yet."""

    def reasoning_tokens(self, result: InferenceRequest) -> int:
        return 0


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # what a whole reply and a chunk are called
    has_one_prompt: ClassVar[bool]  # what is said of the prompt then stands beside the choices, not in each

    def __init__(self, body: ChoicesBody, choices: Sequence[Choice], log_probs: LogProbFormat, model: str) -> None:
        self._body = body
        self._choices = choices
        self._log_probs = log_probs
        self._lengths: dict[int, int] = {}  # of the answers that have begun
        self._results: dict[int, InferenceRequest] = {}
        self._reasoning_tokens = 0
        self._reports_every_token = body.top_n is not None or body.return_token_ids
        reply_id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": reply_id, "object": self.objects[body.stream], "created": int(time.time()), "model": model}

    def whole(self, outputs: Outputs) -> Json:
        reply, choices = dict(self._head), []
        for choice, beside in self._render(outputs):
            reply |= beside
            choices.append(choice)
        return reply | {"choices": choices, "usage": self._total_usage()}

    def events(self, outputs: Outputs) -> Iterator[bytes]:
        options = self._body.stream_options
        for choice, beside in self._render(outputs):
            if options.include_usage:
                index = choice["index"]
                so_far = _usage(len(self._choices[index].prompt), self._lengths[index])
                beside["usage"] = so_far if options.continuous_usage_stats else None
            for part in self._parts(choice):
                yield event({**self._head, "choices": [part], **beside})
                beside = {"usage": beside["usage"]} if options.include_usage else {}
        if len(self._results) == len(self._choices):
            if options.include_usage:
                yield event({**self._head, "choices": [], "usage": self._total_usage()})
            yield b"data: [DONE]\n\n"

    def extra_tokens(self, outputs: Outputs) -> int:
        body = self._body
        if not (body.return_token_ids or body.prompt_logprobs is not None or getattr(body, "echo", False)):
            return 0
        return sum(len(self._choices[index].prompt) for index in outputs if index not in self._lengths)

    def _parts(self, choice: Json) -> list[Json]:
        """The chunks that a streamed choice is sent in."""
        return [choice]

    def _render(self, outputs: Outputs) -> Iterator[tuple[Json, Json]]:
        """Each choice, and the fields that go beside it."""
        for index, output in sorted(outputs.items()):
            is_first = not self._lengths if self.has_one_prompt else index not in self._lengths
            self._lengths[index] = self._lengths.get(index, 0) + len(output.tokens)
            if output.result is not None:
                self._results[index] = output.result
                self._reasoning_tokens += self._choices[index].reasoning_tokens(output.result)
            if (choice := self._choices[index].render(output, self._reports_every_token or output.finished)) is None:
                continue
            choice = {"index": index, **choice, **({"token_ids": output.tokens} if self._body.return_token_ids else {})}
            if output.result is not None:
                choice["weights_version"] = output.result.weights_version
            of_prompt = self._prompt_fields(index) if is_first else {}
            yield (choice, of_prompt) if self.has_one_prompt else (choice | of_prompt, {})

    def _prompt_fields(self, index: int) -> Json:
        body = self._body
        fields: Json = {} if body.stream else {"prompt_logprobs": None}
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._log_probs.by_id(
                prompt_positions(self._results[index]), body.prompt_logprobs
            )
        return fields | ({"prompt_token_ids": self._choices[index].prompt} if body.return_token_ids else {})

    def _total_usage(self) -> Json:
        per_prompt = [self._results[index] for index in range(0, len(self._results), self._body.n)]
        return _usage(sum(len(result.prompt_tokens) for result in per_prompt), sum(self._lengths.values())) | {
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in per_prompt)},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}
