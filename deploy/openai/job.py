"""What a generating route makes of a request: prompts, their parameters, and a reply to render the outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from deploy.openai.bodies import ChoicesBody, GenerationBody
from deploy.openai.constraints import constraint_params
from deploy.openai.errors import invalid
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
        "allowed_token_ids": body.allowed_token_ids,
        "bad_words": body.bad_words or None,
        "skip_special_tokens": body.skip_special_tokens,
        "prompt_cache_key": body.prompt_cache_key or None,
        "priority": body.priority,
        "skip_prompt_log_probs": True,
        "streaming_interval": 1 if body.stream else ALL_AT_ONCE,
    }
    return SamplingParams(**common | constraint_params(body) | own)


def choices_params(body: ChoicesBody, max_tokens: int | None, scores_prompt: bool = False) -> SamplingParams:
    if body.prompt_logprobs is not None and body.stream:
        raise invalid("prompt_logprobs", "cannot be set with stream")
    scores_prompt |= body.prompt_logprobs is not None
    return sampling_params(
        body,
        num_tokens_to_generate=max_tokens,
        return_log_probs=scores_prompt or body.top_n is not None,
        top_n_logprobs=max(body.top_n or 0, body.prompt_logprobs or 0),
        skip_prompt_log_probs=not scores_prompt,
        # The prompt's log-probs come first in the reply, and the engine gives them last.
        **({"streaming_interval": ALL_AT_ONCE} if scores_prompt else {}),
    )
