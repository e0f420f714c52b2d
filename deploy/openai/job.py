"""What both generating routes have in common: prompts, their parameters, and choices that format the outputs."""

import dataclasses
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from deploy.openai.bodies import GenerationBody
from engine import InferenceRequest, SamplingParams, StreamOutput
from engine.coerce import INT32_MAX

Json = dict[str, Any]
# Tuples, which the engine need not copy for each of `n` answers.
Prompt = str | tuple[int, ...]

# As a streaming interval: the request's only output is its last.
ALL_AT_ONCE = INT32_MAX
# JSON has no infinity, and this is what OpenAI sends in its place.
LOWEST_LOG_PROB = -9999.0
FIELD_NAMES = {"num_tokens_to_generate": "max_tokens", "stop_words": "stop", "json_schema": "response_format"}


class Choice(ABC):
    """Turns one of the engine's streams into entries of `choices`, less their index."""

    @abstractmethod
    def chunk(self, output: StreamOutput) -> Json | None:
        """For a streamed reply. None if there is nothing to send yet."""

    @abstractmethod
    def whole(self, output: StreamOutput) -> Json:
        """For a plain reply, from an output that holds everything."""

    def reasoning_tokens(self, result: InferenceRequest) -> int:
        return 0


class Job(ABC):
    """One request. Each of its prompts is answered `n` times."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    field_names: Mapping[str, str]  # from the engine's to the request's
    prompts: Sequence[Prompt]
    params: SamplingParams

    def __init__(self, body: GenerationBody) -> None:
        self.body = body
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self.created = int(time.time())

    @abstractmethod
    def prepare(self) -> None:
        """Sets `prompts` and `params`. It can be slow, so it runs off the server's loop."""

    @abstractmethod
    def new_choice(self, prompt: Prompt) -> Choice: ...

    def params_per_choice(self, timeout: float) -> list[SamplingParams]:
        """With one seed, the `n` answers would all be the same."""
        if (seed := self.params.seed) is None:
            return [dataclasses.replace(self.params, timeout=timeout)] * self.body.n
        return [dataclasses.replace(self.params, timeout=timeout, seed=seed + offset) for offset in range(self.body.n)]


def sampling_params(body: GenerationBody, **own: Any) -> SamplingParams:
    common: dict[str, Any] = {
        "temperature": body.temperature,
        # To the engine a top_p of 0 is off. To OpenAI it leaves only the best token.
        "top_k": 1 if body.top_p == 0 else max(0, body.top_k),
        "top_p": body.top_p,
        "min_p": body.min_p,
        "seed": body.seed,
        "stop_words": body.stop or None,
        "stop_token_ids": body.stop_token_ids,
        "detokenize_stop_sequence": body.include_stop_str_in_output,
        "min_tokens": body.min_tokens,
        "termination_id": -1 if body.ignore_eos else None,
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty,
        "repetition_penalty": body.repetition_penalty,
        "logit_bias": {int(token): bias for token, bias in body.logit_bias.items()} or None,
        "json_schema": body.answer_schema,
        "prompt_cache_key": body.prompt_cache_key or None,
        "priority": body.priority,
        "skip_prompt_log_probs": True,
        "streaming_interval": 1 if body.stream else ALL_AT_ONCE,
    }
    return SamplingParams(**common | own)


def token_label(data: bytes) -> str:
    """OpenAI's name for a token. One that is only part of a character is spelled in bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
