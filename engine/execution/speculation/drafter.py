"""Adds drafts to a step, a token at a time, for as long as the next is likely to save more time than it takes."""

import logging
import math
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from engine.backends.protocol import (
    DRAFT_PROMPT_TOKENS,
    DRAFTING_STEP_TOKENS,
    MAX_DRAFTS,
    DraftingBackend,
    OverlappedBackend,
)
from engine.errors import describe
from engine.execution.speculation.guesses import AcceptanceRates, Guess, Kind, Lookup, forced_guess
from engine.execution.step_cost import StepCost
from engine.execution.step_inputs import InputBuilder
from engine.request import Request
from engine.sampling.rows import FAILED
from engine.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)

# Prices are in tokens: those that the same time would give otherwise, which is this many times plain decoding's.
SPEED_UP = 1.4
FIXED_ROW_PRICE, FIXED_MODEL_PRICE = 0.1, 0.3  # where the user chose the drafter, load and timing have no say
FIRST_MODEL_RATE, FIRST_MODEL_COST = 0.85, 0.35  # until they have been measured; the cost is a share of a plain step
GOOD_RATE = 0.7  # a free guess that is right this often is better than asking the model
CONFIDENCE_LEVELS = 6
RETRY_STEPS = 100  # a model that has not been worth asking is measured again this often
CATCH_UP_TOKENS = 64  # of a prompt, in each step, for a draft model with a cache of its own
OVERLAP_PRICE = 0.25  # for each request, of a step that the host prepares while the GPU waits


@dataclass
class _Progress:
    """What the drafter knows of one request."""

    lookup: Lookup = field(default_factory=Lookup)
    computed: int = 0  # leading tokens that the draft model has keys and values for
    start: int = 0  # the position of the first of `guesses`
    guesses: list[Guess] = field(default_factory=list)  # the latest step's drafts, and then one that it passed over
    chance: float = 1  # that all of this step's drafts are right


class Drafter:
    def __init__(
        self,
        sources: tuple[str, ...],
        backend: DraftingBackend,
        scheduler: Scheduler[Request],
        builder: InputBuilder,
        cost: StepCost | None,
    ) -> None:
        """`sources` are some of "lookup", and "self" or "model". With no `cost`, prices are fixed."""
        self.sources, self._backend, self._scheduler, self._builder = sources, backend, scheduler, builder
        self._cost = cost
        self._step_tokens, self._catch_up_tokens = scheduler.max_step_tokens, CATCH_UP_TOKENS
        if isinstance(backend, OverlappedBackend):
            self._step_tokens, self._catch_up_tokens = min(self._step_tokens, DRAFTING_STEP_TOKENS), DRAFT_PROMPT_TOKENS
        self._rates = AcceptanceRates()
        self._model_costs: dict[int, float] = {}  # by the bit length of the batch's size
        self._steps_without_model = 0
        self._progress: WeakKeyDictionary[Request, _Progress] = WeakKeyDictionary()

    def forget(self, request: Request) -> None:
        """For a request that has new blocks."""
        self._progress.pop(request, None)

    def add_drafts(self, chunks: dict[Request, int]) -> None:
        """Lengthens the chunks of decoding requests, with the tokens and blocks that the plan left over."""
        self._chunks, self._budget = chunks, self._step_tokens - sum(chunks.values())
        try:
            self._add_drafts(chunks)
        finally:
            self._chunks = {}  # or an idle engine would keep its last requests, and their logits

    def expects_drafts(self) -> bool:
        """Whether the step after the one that is being sampled is worth planning late, when it can have drafts."""
        running = self._scheduler.running
        if 2 * len(running) > self._step_tokens:
            return False
        if "model" in self.sources:
            return True
        gain = 0.0
        for request in running:
            if request.is_decoding and request.may_draft:
                progress = self._begin(request)
                if (guess := self._free_guess(request, progress)) is not None:
                    progress.guesses.append(guess)  # so that the rates are learned from steps with no drafts too
                    gain += self._rate(guess) ** 2  # this guess must be right, and then the first draft
        return gain >= OVERLAP_PRICE * len(running)

    def _add_drafts(self, chunks: dict[Request, int]) -> None:
        if self._cost is None and len(chunks) >= self._step_tokens:
            return
        decoding = [request for request in chunks if request.is_decoding]
        if self._cost is not None:
            self._plain_work = self._work = self._cost.work(chunks)
            if len(decoding) < len(chunks) or not self._cost.is_measured or self._row_price() >= 1:
                return
        drafting = {request: self._begin(request) for request in decoding if request.may_draft}
        self._steps_without_model += 1
        while drafting := {request: progress for request, progress in drafting.items() if self._has_room(request)}:
            guesses = {request: self._free_guess(request, progress) for request, progress in drafting.items()}
            unsure = [request for request, guess in guesses.items() if guess is None or self._rate(guess) < GOOD_RATE]
            guesses |= self._ask_model({request: drafting[request] for request in unsure})
            drafting = {request: drafting[request] for request, guess in guesses.items() if self._take(request, guess)}
        for request in decoding:
            self._scheduler.rewind(request, 0)  # frees the blocks that no draft took

    def _begin(self, request: Request) -> _Progress:
        """Learns from its last guesses, up to the first that was wrong."""
        progress = self._progress.get(request) or self._progress.setdefault(request, _Progress())
        for (token, kind, prior), actual in zip(progress.guesses, request.token_ids[progress.start :], strict=False):
            self._rates.observe(kind, prior, token == actual)
            if kind[0] in ("greedy", "sampled"):
                self._rates.observe(_any_confidence(request), FIRST_MODEL_RATE, token == actual)
            if token != actual:
                break
        has_own_cache = "model" in self.sources
        progress.computed = min(progress.computed, request.computed) if has_own_cache else request.computed
        progress.start, progress.guesses, progress.chance = len(request.token_ids), [], 1
        return progress

    def _has_room(self, request: Request) -> bool:
        limit = min(MAX_DRAFTS, request.max_new_tokens - request.num_generated - 1)
        return self._budget > 0 and len(request.drafts) < limit and self._scheduler.reserve(request, 1) > 0

    def _free_guess(self, request: Request, progress: _Progress) -> Guess | None:
        return forced_guess(request) or (progress.lookup.guess(request) if "lookup" in self.sources else None)

    def _rate(self, guess: Guess) -> float:
        return self._rates.of(guess.kind, guess.prior)

    def _take(self, request: Request, guess: Guess | None) -> bool:
        if guess is None:
            return False
        progress = self._progress[request]
        progress.guesses.append(guess)
        progress.chance *= self._rate(guess)
        if not self._budget or progress.chance <= self._row_price() or not request.add_draft(guess.token):
            return False
        self._chunks[request] += 1
        self._budget -= 1
        if self._cost is not None:
            self._work += self._cost.token_work(request.computed)
        return True

    def _row_price(self) -> float:
        """Of scoring one more draft in this step."""
        if self._cost is None:
            return FIXED_ROW_PRICE
        batch, seconds = len(self._chunks), self._cost.seconds
        extra = seconds(self._work + self._plain_work / batch) - seconds(self._work)
        return SPEED_UP * batch * extra / seconds(self._plain_work)

    def _model_price(self) -> float:
        if self._cost is None:
            return FIXED_MODEL_PRICE
        batch = len(self._chunks)
        return SPEED_UP * batch * self._model_costs.get(batch.bit_length(), FIRST_MODEL_COST)

    def _ask_model(self, drafting: dict[Request, _Progress]) -> dict[Request, Guess]:
        """Its guesses for those requests, if they are worth a step of it."""
        if not drafting or self.sources == ("lookup",):
            return {}
        row_price, gains = self._row_price(), {}
        always = self._cost is None or (self._steps_without_model > RETRY_STEPS and row_price < 0.5)
        for request, progress in drafting.items():
            steps_to_catch_up = (request.computed - progress.computed) // self._catch_up_tokens
            if steps_to_catch_up >= request.max_new_tokens - request.num_generated:
                continue
            rate = self._rates.of(_any_confidence(request), FIRST_MODEL_RATE)
            if (gain := math.inf if always and not request.drafts else progress.chance * rate - row_price) > 0:
                gains[request] = gain
        if sum(gains.values()) <= self._model_price():
            return {}
        try:
            is_ready = self._backend.prepare_draft()
            return self._run_model({request: drafting[request] for request in gains}) if is_ready else {}
        except MemoryError as error:  # no request needs the model, so none should fail for it
            logger.warning("Speculation goes on with lookup alone: %s", describe(error))
            self.sources = ("lookup",)
            return {}

    def _run_model(self, drafting: dict[Request, _Progress]) -> dict[Request, Guess]:
        started, spans, spare = time.perf_counter(), {}, self._catch_up_tokens
        for request, progress in drafting.items():
            if count := min(len(request.token_ids) - progress.computed, 1 + spare):
                spans[request] = range(progress.computed, progress.computed + count)
                progress.computed, spare = progress.computed + count, spare - (count - 1)
        inputs = self._builder.draft_inputs(spans)
        rows = self._builder.rows(inputs)
        rows = rows._replace(wants_log_prob=np.ones_like(rows.wants_log_prob), top_n=np.zeros_like(rows.top_n))
        sampled = self._backend.draft_step(inputs.batch, rows)
        if inputs.row_owners:  # until it has caught up, there is nothing to judge it by
            self._steps_without_model = 0
        if self._cost is not None and len(inputs.batch.tokens) == len(self._chunks):
            self._measure_model((time.perf_counter() - started) / self._cost.seconds(self._plain_work))
        answers = zip(inputs.row_owners, sampled.tokens.tolist(), np.exp(sampled.log_probs).tolist(), strict=True)
        return {
            request: Guess(token, (_any_confidence(request)[0], int(chance * CONFIDENCE_LEVELS)), math.sqrt(chance))
            for request, token, chance in answers
            if token != FAILED
        }

    def _measure_model(self, cost: float) -> None:
        size = len(self._chunks).bit_length()
        known = self._model_costs.get(size, FIRST_MODEL_COST)
        self._model_costs[size] = known + (min(cost, 1.5 * known) - known) / 8  # one stall says little


def _any_confidence(request: Request) -> Kind:
    """The kind that all of the model's guesses for it count toward."""
    return "greedy" if request.params.top_k == 1 or not request.params.temperature else "sampled", -1
