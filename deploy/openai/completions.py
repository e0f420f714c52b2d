"""`/v1/completions`."""

from typing import Any

from deploy.openai.bodies import CompletionBody
from deploy.openai.errors import invalid
from deploy.openai.job import ALL_AT_ONCE, Job, sampling_params
from deploy.openai.log_probs import LogProbFormat, Position, new_positions, prompt_positions
from deploy.openai.prompts import prompt_tokens
from deploy.openai.reply import Choice, ChoicesReply, Json
from engine import InferenceEngine, StreamOutput
from engine.text.tokenizer import Tokenizer

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def completion_job(body: CompletionBody, engine: InferenceEngine, model: str) -> Job:
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "is not supported, unless it equals n")
    own: dict[str, Any] = {"return_log_probs": body.logprobs is not None, "top_n_logprobs": body.logprobs or 0}
    if body.echo and body.logprobs is not None:
        # The prompt's log-probs come first in the reply, and the engine gives them last.
        own |= {"skip_prompt_log_probs": False, "streaming_interval": ALL_AT_ONCE}
    params = sampling_params(body, num_tokens_to_generate=body.max_tokens, **own)
    prompts = [prompt_tokens(engine, prompt) for prompt in body.prompts]
    log_probs = LogProbFormat(engine.tokenizer) if params.return_log_probs else None
    choices = []
    for prompt, tokens in zip(body.prompts, prompts, strict=True):
        echo = "" if not body.echo else prompt if isinstance(prompt, str) else engine.tokenizer.decode(prompt)
        choices += [_CompletionChoice(engine.tokenizer, echo, len(tokens), log_probs) for _ in range(body.n)]
    return Job(prompts, params, ChoicesReply(body, choices, "cmpl", "text_completion", model))


class _CompletionChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, echo: str, prompt_length: int, log_probs: LogProbFormat | None) -> None:
        self.prompt_tokens_to_show = prompt_length if echo else 0
        self._tokenizer = tokenizer
        self._echo = echo
        self._log_probs = log_probs
        self._offset = 0

    def render(self, output: StreamOutput) -> Json | None:
        echo, self._echo, self.prompt_tokens_to_show = self._echo, "", 0
        if not (echo or output.text or self._log_probs or output.finished):
            return None
        return {
            "text": echo + output.text,
            "logprobs": self._log_probs and self._table(self._log_probs, output, echo),
            "finish_reason": output.result.finish_reason if output.result else None,
        }

    def _table(self, log_probs: LogProbFormat, output: StreamOutput, echo: str) -> Json:
        old, offsets, new = [], [], new_positions(output)
        if output.result is not None and output.result.prompt_log_probs is not None:
            offsets = self._offsets(old := prompt_positions(output.result), echo)
            self._offset = len(echo)
        return log_probs.table(old + new, offsets + self._offsets(new, ""))

    def _offsets(self, positions: list[Position], echo: str) -> list[int]:
        offsets, tokenizer = [], self._tokenizer
        for token, _, _ in positions:
            offsets.append(self._offset)
            # A special token takes up room only where the prompt spells it out.
            if tokenizer.has_text(token) or echo.startswith(tokenizer.token_text(token), self._offset):
                self._offset += len(tokenizer.token_bytes(token).translate(None, _CONTINUATION_BYTES))
        return offsets
