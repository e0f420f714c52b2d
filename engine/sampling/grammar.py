"""Keeps an answer inside a JSON schema or a grammar, through llguidance."""

import re
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from engine.errors import InvalidRequestError, describe
from engine.params import SamplingParams
from engine.sampling.grammar_trial import QUICK_COMPILE_SECONDS, TOO_SLOW, GrammarTrial
from engine.schemas import schema_grammar
from engine.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 32
MAX_ERROR_CHARACTERS = 400
# The batch waits for each mask. So the requests that share a grammar may average this much CPU time for a token,
# and may save up this much for the odd slow one.
MAX_SECONDS_PER_TOKEN = 0.01
MAX_SAVED_SECONDS = 0.25
# Wrong drafts have an account of their own, this share of that one, so that they can never fail a request.
WASTED_SHARE = 0.1


@dataclass
class CompiledGrammar:
    field: str
    matcher: Any  # stays at the start
    mask: bytes
    saved_seconds: float = MAX_SAVED_SECONDS
    draft_seconds: float = WASTED_SHARE * MAX_SAVED_SECONDS


Compilation = CompiledGrammar | str  # or why it failed


class Guide:
    """One request's place in its grammar."""

    def __init__(self, compiled: CompiledGrammar, mask_bytes: int) -> None:
        self._compiled = compiled
        self._matcher = compiled.matcher
        self._to_replay: list[int] = []  # tokens that the matcher has yet to take in again
        self._draft_costs: list[float] = []  # in seconds, for the drafts that are neither accepted nor undone
        self.mask = compiled.mask[:mask_bytes]  # a bit for each token that may come next

    def allows(self, token: int) -> bool:
        """Whether it may be drafted now."""
        return self._compiled.draft_seconds > 0 and bool(self.mask[token // 8] >> token % 8 & 1)

    def observe(self, token: int) -> bool:
        """Takes in a final token, and returns whether the grammar can go on."""
        self._earn_time()
        self._compiled.saved_seconds -= self._advance(token)
        if self._matcher.is_error():
            problem = f"cannot be followed further: {_brief(self._matcher.get_error())}"
            raise InvalidRequestError(self._compiled.field, problem)
        return not self._matcher.is_stopped()

    def consume(self, token: int) -> bool:
        """Takes in a draft. False if that completes the grammar, or breaks it."""
        self._draft_costs.append(seconds := self._advance(token))
        self._compiled.draft_seconds -= seconds
        return not self._matcher.is_stopped()

    def accept(self) -> None:
        """The oldest draft is final, so its time counts as it would have in `observe`."""
        self._compiled.draft_seconds += (seconds := self._draft_costs.pop(0))
        self._earn_time()
        self._compiled.saved_seconds -= seconds

    def undo(self, mask: bytes, tokens: list[int], prompt_length: int) -> None:
        """Goes back one draft, to where `mask` applied after `tokens`."""
        self.mask = mask
        self._draft_costs.pop()
        # It cannot roll back after an error, or with `stop=` or `max_tokens=` in the grammar.
        if self._matcher is self._compiled.matcher or not self._matcher.rollback(1):
            self._matcher, self._to_replay = self._compiled.matcher, tokens[prompt_length:]

    def _earn_time(self) -> None:
        compiled = self._compiled
        compiled.saved_seconds = min(MAX_SAVED_SECONDS, compiled.saved_seconds + MAX_SECONDS_PER_TOKEN)
        earned = compiled.draft_seconds + WASTED_SHARE * MAX_SECONDS_PER_TOKEN
        compiled.draft_seconds = min(WASTED_SHARE * MAX_SAVED_SECONDS, earned)
        if compiled.saved_seconds < 0:
            problem = f"is too slow to follow; the limit is {MAX_SECONDS_PER_TOKEN} s for a token, on average"
            raise InvalidRequestError(compiled.field, problem)

    def _advance(self, token: int) -> float:
        """Returns the CPU time that the token took."""
        start = time.thread_time()
        if self._matcher is self._compiled.matcher:  # not sooner, as a copy can take megabytes and the queue is long
            self._matcher = self._matcher.deep_copy()
            if self._to_replay:
                self._matcher.consume_tokens(self._to_replay)
                self._compiled.draft_seconds -= time.thread_time() - start
                start = time.thread_time()
        self._matcher.consume_token(token)
        self.mask = self._matcher.compute_bitmask()[: len(self.mask)]
        return time.thread_time() - start


class Grammars:
    """Compiles and remembers grammars, for any thread. Compiling releases the GIL, so it does not hold up the batch."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._mask_bytes = -(-vocab_size // 32) * 4  # a tokenizer can have more tokens than its model
        self._quick_trial, self._slow_trial = GrammarTrial(QUICK_COMPILE_SECONDS), GrammarTrial()
        # Apart, so that bad grammars do not evict good ones. None marks one that is too slow for a quick trial.
        self._usable: OrderedDict[tuple[str, str], Compilation | None] = OrderedDict()
        self._others: OrderedDict[tuple[str, str], Compilation | None] = OrderedDict()
        self._lock = threading.Lock()

    def cached(self, params: SamplingParams) -> Compilation | None:
        key = _source(params)
        with self._lock:
            if key in self._usable:
                self._usable.move_to_end(key)
            return self._usable.get(key) or self._others.get(key)

    def compile(self, params: SamplingParams, *, quick: bool) -> Compilation | None:
        """None if it cannot be done quickly."""
        key = _source(params)
        if (result := self.cached(params)) is not None or (quick and key in self._others):
            return result
        try:
            result = _compile(self._tokenizer, self._quick_trial if quick else self._slow_trial, *key)
        except Exception as error:  # not the grammar's fault, so it is not remembered
            return f"cannot be checked: {describe(error)}"
        if isinstance(result, str):
            result = None if quick and result == TOO_SLOW else f"cannot be used: {_brief(result)}"
        with self._lock:
            cache = self._usable if isinstance(result, CompiledGrammar) else self._others
            self._others.pop(key, None)
            cache[key] = result
            if len(cache) > CACHED_GRAMMARS:
                cache.popitem(last=False)
        return result

    def guide(self, params: SamplingParams, compiled: Compilation) -> Guide:
        if isinstance(compiled, str):
            raise InvalidRequestError(_source(params)[0], compiled)
        return Guide(compiled, self._mask_bytes)

    def close(self) -> None:
        self._quick_trial.close()
        self._slow_trial.close()


def _source(params: SamplingParams) -> tuple[str, str]:
    field = "grammar" if params.json_schema is None else "json_schema"
    return field, getattr(params, field)


def _compile(tokenizer: Tokenizer, trial: GrammarTrial, field: str, source: str) -> Compilation:
    from llguidance import LLMatcher, LLParserLimits

    if (vocabulary := tokenizer.vocabulary()) is None:
        return "it needs a byte-level or SentencePiece tokenizer.json"
    try:
        grammar = schema_grammar(source) if field == "json_schema" else source
    except ValueError as error:
        return str(error)
    if (problem := trial.problem(grammar)) is not None:
        return problem
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    mask = matcher.compute_bitmask()
    return matcher.get_error() if matcher.is_error() else CompiledGrammar(field, matcher, mask)


def _brief(error: str) -> str:
    """Without the lines that it quotes from the grammar, which a front end may have written."""
    cause = re.split(r"\n *\d+ \| |<non-verbose/>", error, maxsplit=1)[0].replace("NoExtensionBias", "no text fits it")
    return " ".join(cause.split())[:MAX_ERROR_CHARACTERS]
