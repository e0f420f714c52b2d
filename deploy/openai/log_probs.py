"""Log-probs in OpenAI's shapes, and the bound on how many a request may ask for.

Long lists are generators. JSON is then written one position at a time, so a large reply is never millions of
objects at once, and the thread that writes it lets the others run.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from deploy.openai.reply import Json
from engine import InferenceRequest, InvalidRequestError, SamplingParams, StreamOutput
from engine.params import with_changes
from engine.text.offsets import Offset
from engine.text.output import shown_in_text
from engine.text.tokenizer import Tokenizer
from engine.text.top_log_probs import best_by_text

MAX_LOG_PROBS = 2**20
# JSON has no infinity, and this is what OpenAI sends in its place.
LOWEST_LOG_PROB = -9999.0


def within_log_prob_limit(params: SamplingParams, lengths: list[int], n: int, max_seq_len: int) -> SamplingParams:
    """Counts on every answer running to its full length. A length that was left unset becomes one that fits."""
    if not params.return_log_probs:
        return params
    wanted, per_position = params.num_tokens_to_generate, n * (1 + params.top_n_logprobs)
    scored = 0 if params.skip_prompt_log_probs else sum(lengths)
    new = sum(min(max_seq_len - length, max_seq_len if wanted is None else wanted) for length in lengths)
    if (count := per_position * (scored + new)) <= MAX_LOG_PROBS or max(lengths) > max_seq_len:
        return params  # the engine names a prompt that is too long
    fitting = (MAX_LOG_PROBS // per_position - scored) // len(lengths)
    if wanted is None and fitting >= max(1, params.min_tokens):
        return with_changes(params, num_tokens_to_generate=fitting)
    problem = f"could make {count} log-probs in all; the limit is {MAX_LOG_PROBS}. Ask for fewer, or for fewer tokens"
    raise InvalidRequestError("top_n_logprobs", problem)


class Position(NamedTuple):
    token: int
    log_prob: float | None  # a prompt's first token has none
    top: dict[int, float]  # best first


def new_positions(output: StreamOutput) -> list[Position]:
    return list(map(Position, output.tokens, output.log_probs, output.top_n_ids or [{}] * len(output.tokens)))


def prompt_positions(result: InferenceRequest) -> list[Position]:
    first, *rest = result.prompt_tokens
    tops = result.prompt_top_n_ids or [{}] * len(rest)
    return [Position(first, None, {}), *map(Position, rest, result.prompt_log_probs or (), tops)]


class LogProbFormat:
    """One request's. It works out each token's name once."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, top_n: int | None, as_ids: bool = False) -> None:
        self._is_shown = shown_in_text(tokenizer, params)
        self._top_n = top_n
        self._name = functools.cache(lambda token: _label(tokenizer.token_bytes(token)))
        self._label = "token_id:{}".format if as_ids else self._name
        self._bytes = functools.cache(lambda token: list(tokenizer.token_bytes(token)))

    def entries(self, positions: Iterable[Position]) -> Iterator[Json]:
        """A chat's list."""
        for token, log_prob, top in positions:
            if log_prob is not None and self._is_shown(token):
                others = [self._entry(*other) for other in islice(top.items(), self._top_n)]
                yield {**self._entry(token, log_prob), "top_logprobs": others}

    def table(self, positions: Sequence[Position], offsets: Sequence[Offset]) -> Json:
        """A completion's columns. The token that ends an answer has a row too: lm-eval counts on it."""
        labels = [
            self._label(position.token).removeprefix(" " * offset.lacks_space)
            for position, offset in zip(positions, offsets, strict=True)
        ]
        return {
            "tokens": labels,
            "token_logprobs": [log_prob and max(LOWEST_LOG_PROB, log_prob) for _, log_prob, _ in positions],
            "top_logprobs": (self._top(position, label) for position, label in zip(positions, labels, strict=True)),
            "text_offset": [offset.start for offset in offsets],
        }

    def by_id(self, positions: Iterable[Position], top_n: int) -> Iterator[Json | None]:
        """vLLM's `prompt_logprobs`: the token, then the likeliest. One that is not among those has no rank."""
        for token, log_prob, top in positions:
            if log_prob is None:
                yield None
                continue
            ranks = {each: rank for rank, each in enumerate(top, 1)}
            yield {
                str(each): {
                    "logprob": max(LOWEST_LOG_PROB, value),
                    "rank": ranks.get(each),
                    "decoded_token": self._name(each),
                }
                for each, value in [(token, log_prob), *islice(top.items(), top_n)]
            }

    def _top(self, position: Position, own_label: str) -> dict[str, float] | None:
        if position.log_prob is None:
            return None
        ranked = [*islice(position.top.items(), self._top_n), (position.token, position.log_prob)]
        return best_by_text(
            (own_label if token == position.token else self._label(token), max(LOWEST_LOG_PROB, value))
            for token, value in ranked
        )

    def _entry(self, token: int, log_prob: float) -> Json:
        return {"token": self._label(token), "logprob": max(LOWEST_LOG_PROB, log_prob), "bytes": self._bytes(token)}


def _label(data: bytes) -> str:
    """OpenAI's name for a token. One that is only part of a character is spelled in bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
