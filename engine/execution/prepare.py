"""Turns a submitted prompt into tokens, and checks the request against the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from engine.coerce import as_text
from engine.concurrency.engine_thread import EngineThread
from engine.errors import InvalidRequestError, PromptTooLongError
from engine.params import MAX_LOGIT_BYTES, SamplingParams
from engine.request import Request
from engine.sampling.allowed_tokens import AllowedTokens
from engine.sampling.grammar import Grammars
from engine.sampling.penalties import FixedEdits, Penalties
from engine.text.output import OutputText
from engine.text.tokenizer import Tokenizer

# Lets a huge text be refused before it is tokenized. Prose has about four characters per token.
MAX_CHARACTERS_PER_TOKEN = 32
CACHED_TOKEN_LISTS = 16  # requests whose biases, bad words and stop tokens are kept for their other samples


def preparation_cost(request: Request) -> int:
    """Roughly, in microseconds."""
    size = len(request.prompt) if isinstance(request.prompt, str | list | tuple) else 2**20
    params = request.params
    by_id = not isinstance(request.prompt, str) and not Penalties.needed(params)
    extras = 100 * len(params.bad_words or ()) + len(params.logit_bias or ()) + len(params.stop_words or ())
    listed_ids = len(params.stop_token_ids or ()) + len(params.allowed_token_ids or ())
    return 20 + (size // 16 if by_id else size) + extras + listed_ids // 8


def _check_ids(name: str, ids: Any, vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise InvalidRequestError(name, f"has a token id outside 0 to {vocab_size - 1}")


def _read_token_lists(
    tokenizer: Tokenizer,
    vocab_size: int,
    logit_bias: Mapping[int, float] | None,
    bad_words: Sequence[str] | None,
    stop_token_ids: Sequence[int] | None,
    allowed_token_ids: Sequence[int] | None,
) -> tuple[FixedEdits, frozenset[int], AllowedTokens | None]:
    _check_ids("stop_token_ids", stop_token_ids, vocab_size)
    _check_ids("logit_bias", logit_bias, vocab_size)
    _check_ids("allowed_token_ids", allowed_token_ids, vocab_size)
    allowed = AllowedTokens(allowed_token_ids, vocab_size) if allowed_token_ids else None
    # A tokenizer can have tokens that the model lacks, and so can never choose.
    spellings = [ids for word in bad_words or () for ids in tokenizer.spellings(word) if ids[-1] < vocab_size]
    return FixedEdits(logit_bias or {}, spellings), frozenset(stop_token_ids or ()), allowed


@dataclass(frozen=True)
class Preparer:
    tokenizer: Tokenizer
    vocab_size: int
    max_seq_len: int
    eos_ids: tuple[int, ...]
    generation_config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tokenizer.describe_model(self.vocab_size, self.eos_ids)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.vocab_size)

    @cached_property
    def _token_lists(self) -> Callable[..., tuple[FixedEdits, frozenset[int], AllowedTokens | None]]:
        return lru_cache(CACHED_TOKEN_LISTS)(partial(_read_token_lists, self.tokenizer, self.vocab_size))

    def load_grammar(
        self, request: Request, thread: EngineThread, is_wanted: Callable[[], bool], then: Callable[[], None]
    ) -> bool:
        """True if the request can be prepared now. If not, a worker compiles its grammar and calls `then`."""
        if not request.params.is_guided:
            return True
        grammars = self._grammars

        def attempt(quick: bool) -> None:
            if is_wanted():
                request.grammar = grammars.compile(request.params, quick=quick)
                if request.grammar is None:
                    thread.slow_compiling.post(partial(attempt, False))
                else:
                    then()

        if (cached := grammars.cached(request.params)) is None:
            thread.quick_compiling.post(partial(attempt, True))
            return False
        request.grammar = cached
        return True

    def close(self) -> None:
        """Ends the processes that try grammars."""
        self._grammars.close()

    def prepare(self, request: Request) -> None:
        params = request.params
        tokens = self._tokens(request.prompt)
        if params.add_BOS:
            tokens = self.tokenizer.with_bos(tokens)
            _check_ids("add_BOS", tokens[:1], self.vocab_size)
        request.max_new_tokens = self._max_new_tokens(request, len(tokens))
        request.vocab_size = self.vocab_size
        self._check_logit_bytes(params, len(tokens), request.max_new_tokens)
        if params.termination_id is None:
            request.metadata["termination_id"] = self.eos_ids[0] if self.eos_ids else -1
        elif params.termination_id >= 0:
            _check_ids("termination_id", [params.termination_id], self.vocab_size)
        for name in ("stop_words", "bad_words"):
            if getattr(params, name) and self.tokenizer.pretrained is None:
                raise InvalidRequestError(name, "cannot apply: this checkpoint has no tokenizer")
        lists = params.logit_bias, params.bad_words, params.stop_token_ids, params.allowed_token_ids
        fixed, request.stop_token_ids, request.guide = self._token_lists(*lists)
        request.text = OutputText(self.tokenizer, tokens, params)
        if Penalties.needed(params):
            request.penalties = Penalties(params, tokens, fixed)
        if request.grammar is not None:
            request.guide = self._grammars.guide(params, request.grammar)
        request.token_ids = tokens
        request.prompt_length = len(tokens)

    def _tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > (limit := MAX_CHARACTERS_PER_TOKEN * self.max_seq_len):
                raise PromptTooLongError("prompt", f"has {len(prompt)} characters; the limit is {limit}")
            prompt = self.tokenizer.encode(as_text("prompt", prompt, limit))
        if not isinstance(prompt, list | tuple | range):
            raise InvalidRequestError("prompt", f"must be text or token ids, got {type(prompt).__name__}")
        if not prompt:
            raise InvalidRequestError("prompt", "must not be empty")
        if len(prompt) > self.max_seq_len:
            raise self._too_long(len(prompt))
        kinds = set(map(type, prompt))
        if not all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds):
            raise InvalidRequestError("prompt", "must be text or a flat list of integer token ids")
        _check_ids("prompt", prompt, self.vocab_size)
        return list(prompt if kinds == {int} else map(int, prompt))

    def _check_logit_bytes(self, params: SamplingParams, prompt_length: int, new_tokens: int) -> None:
        rows = {"return_logits": new_tokens, "return_scores": new_tokens, "return_prompt_logits": prompt_length}
        rows = {name: count for name, count in rows.items() if getattr(params, name)}
        if (size := 4 * self.vocab_size * sum(rows.values())) > MAX_LOGIT_BYTES:
            problem = f"could take {size} bytes, and the limit is {MAX_LOGIT_BYTES}; ask for fewer tokens"
            raise InvalidRequestError(max(rows, key=rows.__getitem__), problem)

    def _max_new_tokens(self, request: Request, length: int) -> int:
        wanted, total = request.params.num_tokens_to_generate, request.params.num_tokens_total
        if total is not None:
            if total < length:
                raise InvalidRequestError("num_tokens_total", f"is {total}, below the prompt's {length} tokens")
            wanted = total - length
        room = self.max_seq_len - length
        if room < (0 if wanted == 0 else 1):
            raise self._too_long(length)
        return room if wanted is None else min(wanted, room)

    def _too_long(self, length: int) -> InvalidRequestError:
        problem = f"is too long: it has {length} tokens, and the limit is {self.max_seq_len} with the answer"
        return PromptTooLongError("prompt", problem)
