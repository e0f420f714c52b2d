"""One step of either engine: plan, run, record."""

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import FROM_HOST, Forward, OverlappedBackend
from engine.backends.torch.device import DeviceLostError
from engine.errors import EngineError, InvalidRequestError, StepError, describe
from engine.execution.context import InferenceContext
from engine.execution.loading import LoadedModel
from engine.execution.step_inputs import Chunks, Work, WorkBuilder
from engine.request import Request
from engine.result import FinishReason
from engine.sampling.reference import scores
from engine.sampling.rows import FAILED, SAMPLE, Sampled, SamplingRows
from engine.scheduling.scheduler import Plan, Scheduler

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What a step did to one request."""

    request: Request
    finish_reason: FinishReason | None = None
    exception: EngineError | None = None


def _goes_on(request: Request) -> bool:
    return request.num_generated + 1 < request.max_new_tokens


def _forward(work: Work, previous: Work | None) -> Forward:
    """A request that the previous step samples a token for goes on from that token."""
    sources = np.full_like(work.batch.tokens, FROM_HOST)
    if previous is not None:
        sampled_in = {
            request: row
            for row, (request, position) in enumerate(zip(previous.row_owners, previous.row_positions, strict=True))
            if position + 1 == len(request.token_ids)
        }
        sources[work.batch.token_starts[:-1]] = [sampled_in.get(request, FROM_HOST) for request, _ in work.chunks]
    return Forward(work.batch, sources)


class Runner:
    def __init__(self, model: LoadedModel, scheduler: Scheduler[Request]) -> None:
        self.backend = model.backend
        self.scheduler = scheduler
        self.context = InferenceContext(scheduler.max_batch_size)
        self.steps = 0
        self._tokenizer = model.preparer.tokenizer
        self._builder = WorkBuilder(self.context, model.preparer.eos_ids, model.preparer.vocab_size)
        self._overlapped = self.backend if isinstance(self.backend, OverlappedBackend) else None
        self._launched: Work | None = None  # its forward pass is queued, and its sampling is not

    def step(self) -> list[Outcome]:
        if self._overlapped is not None:
            return self._overlapped_step(self._overlapped)
        chunks = self._apply(self.scheduler.plan())
        if not chunks:
            return []
        self.steps += 1
        work = self._builder.work(chunks, {})
        rows = self._builder.rows(work)
        try:
            sampled = self.backend.step(work.batch, rows)
        except Exception as cause:
            return self._fail((request for request, _ in chunks), cause)
        return self._record(work, rows, sampled)

    def remove(self, request: Request, *, tainted: bool) -> None:
        """Its blocks are free at once, even in flight: the device runs their next user's step after this one."""
        self.scheduler.remove(request, tainted=tainted)
        if request.row >= 0:
            self.context.remove(request)
        if not self.scheduler.running:
            self._launched = None

    def _overlapped_step(self, backend: OverlappedBackend) -> list[Outcome]:
        """Samples this step and launches the next one's forward pass, which runs while the host does the rest.

        Sampling is never launched ahead, so penalties and writes to the context apply as without overlap.
        """
        work, self._launched = self._launched, None
        first = None
        if work is None:
            chunks = self._apply(self.scheduler.plan())
            if not chunks:
                return []
            work = self._builder.work(chunks, {})
            first = _forward(work, None)
        self.steps += 1
        rows = self._builder.rows(work)
        in_flight = dict(work.chunks)
        chunks = self._apply(self.scheduler.plan_ahead(in_flight, _goes_on))
        following = self._builder.work(chunks, in_flight) if chunks else None
        forward = None if following is None else _forward(following, work)
        try:
            if first is not None:
                backend.launch(None, first)
            backend.launch(rows, forward)
            sampled = backend.collect()
        except Exception as cause:
            return self._fail(self.scheduler.running, cause)  # each is in one of the two steps
        self._launched = following
        return self._record(work, rows, sampled)

    def _apply(self, plan: Plan[Request]) -> Chunks:
        for request in plan.preempted:
            self.context.remove(request)
        for request in plan.admitted:
            self.context.add(request)
        return plan.chunks

    @staticmethod
    def _fail(requests: Iterable[Request], cause: Exception) -> list[Outcome]:
        if isinstance(cause, DeviceLostError):
            raise cause  # which ends the engine
        error = StepError(f"the model failed: {describe(cause)}")
        outcomes = [Outcome(request, "error", error) for request in requests]
        logger.error("A step failed, and its %d requests with it", len(outcomes), exc_info=cause)
        return outcomes

    def _record(self, work: Work, rows: SamplingRows, sampled: Sampled) -> list[Outcome]:
        now = time.monotonic()
        tokens, targets = sampled.tokens.tolist(), rows.target.tolist()
        wants_log_prob = rows.wants_log_prob.tolist()
        exported = dict(zip(rows.exported_rows.tolist(), sampled.logits, strict=True))

        def record_rows(request: Request, first: int, last: int) -> FinishReason | None:
            for row in range(first, last):
                is_new, position = targets[row] == SAMPLE, work.row_positions[row]
                if row in exported:
                    self._record_logits(request, exported[row].copy(), position, rows, row)
                # A write to the context can turn scoring on behind a chunk that was launched without it.
                is_next_to_score = len(request.prompt_log_probs.chosen) == position < request.prompt_length - 1
                if wants_log_prob[row] and (is_new or is_next_to_score):
                    log_probs = request.log_probs if is_new else request.prompt_log_probs
                    index = request.num_generated if is_new else position
                    log_probs.record(index, sampled.log_probs.item(row), *self._top(sampled, row, rows.top_n.item(row)))
                if is_new:
                    is_stop_token = tokens[row] in self._builder.stop_tokens(request)
                    return request.record_token(tokens[row], now, is_stop_token=is_stop_token)
            return "length" if not request.max_new_tokens and request.computed == request.prompt_length else None

        outcomes = []
        for (request, count), first, last in zip(work.chunks, work.row_starts, work.row_starts[1:], strict=False):
            if request.row < 0:  # it ended while this step was in flight
                continue
            if FAILED in tokens[first:last]:
                error = StepError("no token can be chosen: the logits are not finite, or all are banned")
                outcomes.append(Outcome(request, "error", error))
                continue
            self.scheduler.advance(request, count)
            try:
                outcomes.append(Outcome(request, record_rows(request, first, last)))
            except InvalidRequestError as error:  # a grammar that cannot be followed
                outcomes.append(Outcome(request, "error", error.with_traceback(None)))
            except Exception as cause:  # a tokenizer that cannot decode a token, say
                outcomes += self._fail([request], cause)
        return outcomes

    @staticmethod
    def _record_logits(request: Request, logits: np.ndarray, position: int, rows: SamplingRows, row: int) -> None:
        params, is_new = request.params, rows.target[row] == SAMPLE
        if params.return_prompt_logits and len(request.prompt_logits) == position < request.prompt_length:
            request.prompt_logits.append(logits)
        if params.return_logits and is_new:
            request.logits.append(logits)
        if params.return_scores and is_new:
            request.scores.append(scores(logits, rows, row))

    def _top(self, sampled: Sampled, row: int, top_n: int) -> tuple[dict[int, float], dict[str, float]]:
        ids, values = sampled.top_tokens[row, :top_n].tolist(), sampled.top_log_probs[row, :top_n].tolist()
        by_id = dict(zip(ids, values, strict=True))
        by_text: dict[str, float] = {}
        for token, value in by_id.items():
            by_text.setdefault(self._tokenizer.token_text(token), value)
        return by_id, by_text
