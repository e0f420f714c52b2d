"""What a generating route makes of a request: prompts, their parameters, and a reply to render the outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from deploy.openai.bodies import GenerationBody
from deploy.openai.reply import Json as Json
from deploy.openai.reply import Reply
from engine import SamplingParams
from engine.coerce import INT32_MAX

# As a streaming interval: the request's only output is its last.
ALL_AT_ONCE = INT32_MAX


class Job(NamedTuple):
    prompts: Sequence[tuple[int, ...]]  # tuples, which the engine need not copy for each of `n` answers
    params: SamplingParams
    reply: Reply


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
