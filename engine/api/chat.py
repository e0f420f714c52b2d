"""Conversations: `generate` and `stream`, with the model's chat template before them and its reply parser after."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from engine.api.stream import Stream
from engine.api.submit import checked_params, pair_up, wrong_task
from engine.chat import ChatPrompt, ChatRequest, ChatTemplate
from engine.chat.result import ChatOutput, ChatResult
from engine.concurrency.sync_async import Closeable
from engine.errors import InvalidRequestError
from engine.params import SamplingParams
from engine.result import InferenceRequest, RequestId, Status, StreamOutput

if TYPE_CHECKING:
    from engine.api.base import InferenceEngine


class ChatMethods:
    """Part of `InferenceEngine`. The `options` are the other fields of `ChatRequest`."""

    @cached_property
    def chat_template(self) -> ChatTemplate:
        engine = cast("InferenceEngine", self)
        if engine.task != "generate":
            raise wrong_task(engine.task, "chat")
        formats = engine.config.tool_format, engine.config.reasoning_format
        return ChatTemplate(engine.tokenizer, engine.max_seq_len, *formats)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        tools: Sequence[Any] | None = None,
        **options: Any,
    ) -> Any:
        """A `ChatResult` for one conversation, and a list of them for a list of conversations.

        One conversation that is invalid raises `InvalidRequestError`. In a list, it fails alone, as in `generate`.
        """
        batch = _Batch(self.chat_template, messages, sampling_params, tools, options)
        return batch.results(cast("InferenceEngine", self).generate(batch.prompts, batch.params))

    async def async_chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        tools: Sequence[Any] | None = None,
        **options: Any,
    ) -> Any:
        """Renders and parses on another thread, so the caller's loop keeps running."""
        batch = await asyncio.to_thread(_Batch, self.chat_template, messages, sampling_params, tools, options)
        results = await cast("InferenceEngine", self).async_generate(batch.prompts, batch.params)
        return await asyncio.to_thread(batch.results, results)

    def stream_chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | None = None,
        tools: Sequence[Any] | None = None,
        *,
        request_id: RequestId | None = None,
        **options: Any,
    ) -> "ChatStream":
        """Renders and submits at once, or raises `InvalidRequestError` or `QueueFullError`."""
        prompt = self.chat_template.prepare(ChatRequest(messages, tools, **options))
        params = prompt.constrain(checked_params(sampling_params))
        return ChatStream(cast("InferenceEngine", self).stream(prompt.tokens, params, request_id), prompt)


class ChatStream(Closeable, Iterator[ChatOutput], AsyncIterator[ChatOutput]):
    """A `Stream` of `ChatOutput`, for one reader at a time."""

    def __init__(self, stream: Stream, prompt: ChatPrompt) -> None:
        self._stream = stream
        self._prompt = prompt
        self._parser = prompt.new_parser()

    @property
    def request_id(self) -> RequestId:
        return self._stream.request_id

    def close(self) -> None:
        self._stream.close()

    def __next__(self) -> ChatOutput:
        return self._parsed(next(self._stream))

    async def __anext__(self) -> ChatOutput:
        return self._parsed(await anext(self._stream))

    def _parsed(self, output: StreamOutput) -> ChatOutput:
        delta = self._parser.read(output)
        result = None if output.result is None else _chat_result(self._prompt, output.result)
        return ChatOutput(delta.reasoning, delta.content, delta.calls, result)


class _Batch:
    def __init__(self, template: ChatTemplate, messages: Any, params: Any, tools: Any, options: dict[str, Any]) -> None:
        self._is_many = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        self.prompts: list[list[int]] = []
        self.params: list[SamplingParams] = []
        self._entries: list[ChatPrompt | ChatResult] = []
        for conversation, given in zip(*pair_up(messages if self._is_many else [messages], params), strict=True):
            given = checked_params(given)
            try:
                prompt = template.prepare(ChatRequest(conversation, tools, **options))
                self.params.append(prompt.constrain(given))
                self.prompts.append(prompt.tokens)
                self._entries.append(prompt)
            except InvalidRequestError as error:
                failed = ChatResult(
                    uuid.uuid4().hex, None, [], given, Status.FAILED, finish_reason="error", exception=error
                )
                self._entries.append(failed)

    def results(self, generated: list[InferenceRequest]) -> ChatResult | list[ChatResult]:
        remaining = iter(generated)
        results = [
            each if isinstance(each, ChatResult) else _chat_result(each, next(remaining)) for each in self._entries
        ]
        if self._is_many:
            return results
        if isinstance(results[0].exception, InvalidRequestError):
            raise results[0].exception
        return results[0]


def _chat_result(prompt: ChatPrompt, result: InferenceRequest) -> ChatResult:
    whole = StreamOutput(result.generated_text, result.generated_tokens, [], [], result)
    return ChatResult.of(result, prompt.new_parser().read(whole))
