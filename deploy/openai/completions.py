"""`/v1/completions`."""

from collections.abc import Sequence
from typing import NamedTuple

from deploy.openai.bodies import CompletionBody
from deploy.openai.choices import Choice, ChoicesReply
from deploy.openai.errors import invalid
from deploy.openai.job import Job, choices_params
from deploy.openai.log_probs import LogProbFormat, new_positions, prompt_positions
from deploy.openai.prompts import completion_tokens, truncated
from deploy.openai.reply import Json
from engine import InferenceEngine, SamplingParams, StreamOutput
from engine.text.offsets import DecodedOffsets, Offset, offsets_in
from engine.text.output import shown_in_text
from engine.text.tokenizer import Tokenizer


class _Prompt(NamedTuple):
    tokens: tuple[int, ...]
    echo: str = ""
    offsets: Sequence[Offset] = ()  # of the last tokens, if the echo has log-probs


def completion_job(body: CompletionBody, engine: InferenceEngine, model: str) -> Job:
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "is not supported, unless it equals n")
    params = choices_params(body, body.max_tokens, scores_prompt=body.echo and body.logprobs is not None)
    log_probs = LogProbFormat(engine.tokenizer, params, body.top_n, body.return_tokens_as_token_ids)
    prompts = [_prompt(engine, body, given) for given in body.prompts]
    table = None if body.logprobs is None else log_probs
    choices = [_CompletionChoice(engine.tokenizer, params, prompt, table) for prompt in prompts for _ in range(body.n)]
    return Job([prompt.tokens for prompt in prompts], params, _CompletionReply(body, choices, log_probs, model))


def _prompt(engine: InferenceEngine, body: CompletionBody, given: str | list[int]) -> _Prompt:
    tokenizer, whole = engine.tokenizer, completion_tokens(engine, body, given, body.add_special_tokens)
    tokens = truncated(engine, body, whole, body.max_tokens)
    if not body.echo or len(tokens) > engine.max_seq_len:  # which the engine will refuse
        return _Prompt(tokens)
    if isinstance(given, str) and len(tokens) == len(whole):
        with_rows = body.logprobs is not None
        return _Prompt(
            tokens, given, offsets_in(tokenizer, given, tokens, body.add_special_tokens) if with_rows else ()
        )
    shown = list(tokens)
    starts_with_bos = isinstance(given, str) and shown[0] == tokenizer.pretrained.bos_token_id
    if starts_with_bos and not str(given).startswith(tokenizer.token_text(shown[0])):
        del shown[0]  # the tokenizer added it
    offsets = DecodedOffsets(tokenizer, (), lambda token: token < tokenizer.size)
    return _Prompt(tokens, tokenizer.decode(shown), () if body.logprobs is None else list(map(offsets.push, shown)))


class _CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")
    has_one_prompt = False


class _CompletionChoice(Choice):
    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, prompt: _Prompt, log_probs: LogProbFormat | None
    ) -> None:
        self.prompt, self._echo, self._echo_offsets = prompt
        self._log_probs = log_probs
        if log_probs is not None:
            self._offsets = DecodedOffsets(tokenizer, prompt.tokens, shown_in_text(tokenizer, params), len(prompt.echo))

    def render(self, output: StreamOutput, always: bool) -> Json | None:
        text, self._echo = self._echo + output.text, ""
        if not (text or always):
            return None
        return {
            "text": text,
            "logprobs": self._log_probs and self._table(self._log_probs, output),
            "finish_reason": output.result.finish_reason if output.result else None,
        }

    def _table(self, log_probs: LogProbFormat, output: StreamOutput) -> Json:
        rows = len(self._echo_offsets)
        echoed = prompt_positions(output.result)[-rows:] if output.result and rows else []
        offsets = [*self._echo_offsets, *map(self._offsets.push, output.tokens)]
        return log_probs.table(echoed + new_positions(output), offsets)
