"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Any

from deploy.openai.bodies import CompletionBody
from deploy.openai.errors import invalid
from deploy.openai.job import ALL_AT_ONCE, Job, sampling_params
from deploy.openai.reply import LOWEST_LOG_PROB, Choice, ChoicesReply, Json, token_label
from engine import StreamOutput
from engine.text.tokenizer import Tokenizer
from engine.text.top_log_probs import best_by_text

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def completion_job(body: CompletionBody, tokenizer: Tokenizer, model: str) -> Job:
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "is not supported, unless it equals n")
    is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    given: Any = body.prompt if is_batch else [body.prompt]
    prompts = [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in given]
    own: dict[str, Any] = {"return_log_probs": body.logprobs is not None, "top_n_logprobs": body.logprobs or 0}
    if body.echo and body.logprobs is not None:
        # The prompt's log-probs come first in the reply, and the engine gives them last.
        own |= {"skip_prompt_log_probs": False, "streaming_interval": ALL_AT_ONCE}
    params = sampling_params(body, num_tokens_to_generate=body.max_tokens, **own)
    echoes = [prompt if body.echo else "" for prompt in prompts for _ in range(body.n)]
    choices = [_CompletionChoice(tokenizer, echo, params.return_log_probs) for echo in echoes]
    return Job(prompts, params, ChoicesReply(body, choices, "cmpl", "text_completion", model))


class _CompletionChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, echo: str | tuple[int, ...], with_log_probs: bool) -> None:
        self._tokenizer = tokenizer
        self._echo = echo
        self._with_log_probs = with_log_probs
        self._offset = 0

    def render(self, output: StreamOutput) -> Json | None:
        echo, self._echo = self._echo, ""
        echo = echo if isinstance(echo, str) else self._tokenizer.decode(list(echo))
        if not (echo or output.text or self._with_log_probs or output.finished):
            return None
        return {
            "text": echo + output.text,
            "logprobs": self._log_probs(output, echo) if self._with_log_probs else None,
            "finish_reason": output.result.finish_reason if output.result else None,
        }

    def _log_probs(self, output: StreamOutput, echo: str) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if (result := output.result) is not None and result.prompt_log_probs is not None:
            tops = result.prompt_top_n_ids and [{}, *result.prompt_top_n_ids]
            self._add_rows(table, result.prompt_tokens, [None, *result.prompt_log_probs], tops or [], echo)
            self._offset = len(echo)
        # The token that ends an answer has a row too: lm-eval counts on it.
        self._add_rows(table, output.tokens, output.log_probs, output.top_n_ids, "")
        return table

    def _add_rows(
        self, table: Json, tokens: list[int], log_probs: Sequence[float | None], tops: list[dict[int, float]], echo: str
    ) -> None:
        token_bytes = self._tokenizer.token_bytes
        for position, (token, log_prob) in enumerate(zip(tokens, log_probs, strict=True)):
            label = token_label(token_bytes(token))
            ranked = [] if log_prob is None else [*(tops[position].items() if tops else ()), (token, log_prob)]
            top = best_by_text((token_label(token_bytes(each)), max(LOWEST_LOG_PROB, value)) for each, value in ranked)
            table["tokens"].append(label)
            table["token_logprobs"].append(log_prob and max(LOWEST_LOG_PROB, log_prob))
            table["top_logprobs"].append(top or None)
            table["text_offset"].append(self._offset)
            # A special token takes up room only where the prompt spells it out.
            if self._tokenizer.has_text(token) or echo.startswith(label, self._offset):
                self._offset += len(token_bytes(token).translate(None, _CONTINUATION_BYTES))
