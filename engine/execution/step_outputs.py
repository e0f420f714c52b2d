"""Writes what a backend sampled into the requests."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from engine.backends.torch.device import DeviceLostError
from engine.errors import EngineError, InvalidRequestError, StepError, describe
from engine.execution.executor import Outcome
from engine.execution.step_inputs import InputBuilder, StepInputs
from engine.params import SamplingParams
from engine.request import Request
from engine.result import FinishReason
from engine.sampling.reference import scores
from engine.sampling.rows import FAILED, SAMPLE, Sampled, SamplingRows
from engine.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)


def record(
    inputs: StepInputs, rows: SamplingRows, sampled: Sampled, scheduler: Scheduler[Request], builder: InputBuilder
) -> list[Outcome]:
    """Most rows are decodes whose token can neither stop nor fail their request, and those take a shorter way."""
    recorder = _Recorder(inputs, rows, sampled, scheduler, builder)
    now, block_size, outcomes = recorder.now, scheduler.pool.block_size, []
    unusual = {FAILED, *builder.possible_termination_ids()}
    has_details = recorder.wants_log_prob
    if recorder.exported:
        has_details = [wanted or row in recorder.exported for row, wanted in enumerate(has_details)]
    for row, request, token in zip(range(inputs.decodes), inputs.chunks, recorder.tokens, strict=False):
        if request.row < 0:  # it ended while this step was in flight
            continue
        if has_details[row] or token in unusual or token in request.stop_token_ids:
            outcomes.append(recorder.chunk(request, 1, row, row + 1))
            continue
        if (request.computed + 1) % block_size:  # the scheduler has nothing to do until a block is full
            request.computed += 1
        else:
            scheduler.advance(request, 1)
        try:
            outcomes.append(Outcome(request, [token], request.record_token(token, now, False)))
        except Exception as cause:
            outcomes.append(_failure(request, [], cause))
    others = islice(inputs.chunks.items(), inputs.decodes, None)
    for (first, last), (request, count) in zip(pairwise(inputs.row_starts), others, strict=False):
        if request.row >= 0:
            outcomes.append(recorder.chunk(request, count, first, last))
    return outcomes


class _Recorder:
    def __init__(
        self,
        inputs: StepInputs,
        rows: SamplingRows,
        sampled: Sampled,
        scheduler: Scheduler[Request],
        builder: InputBuilder,
    ) -> None:
        self._inputs, self._rows, self._sampled = inputs, rows, sampled
        self._scheduler, self._builder = scheduler, builder
        self.now = time.monotonic()
        self.tokens: list[int] = sampled.tokens.tolist()
        self.wants_log_prob: list[bool] = rows.wants_log_prob.tolist()
        self.exported = {row: place for place, row in enumerate(rows.exported_rows.tolist())}

    def chunk(self, request: Request, count: int, first: int, last: int) -> Outcome:
        """For `count` tokens, whose sampling rows are those from `first` to `last`."""
        tokens = self.tokens
        if request.drafts:
            rejected = _count_rejected(request, tokens[first:last])
            self._scheduler.rewind(request, rejected)
            if tokens[first] == FAILED:  # a draft's values may have overflowed, which spoils the rows before it too
                request.may_draft = False
                return Outcome(request, [])
            count, last = count - rejected, last - rejected
        if FAILED in tokens[first:last]:
            return Outcome(request, [], "error", _no_token_error(request.params))
        self._scheduler.advance(request, count)
        new: list[int] = []
        try:
            return Outcome(request, new, self._record_rows(request, first, last, new))
        except Exception as cause:
            return _failure(request, new, cause)

    def _record_rows(self, request: Request, first: int, last: int, new: list[int]) -> FinishReason | None:
        rows, sampled = self._rows, self._sampled
        for row in range(first, last):
            is_new, position = rows.target.item(row) == SAMPLE, self._inputs.row_positions.item(row)
            if row in self.exported:
                _record_logits(request, sampled.logits[self.exported[row]].copy(), position, rows, row)
            # A write to the context can turn scoring on behind a chunk that was launched without it.
            is_unscored = not is_new and len(request.prompt_log_probs.chosen) == position < request.prompt_length - 1
            if self.wants_log_prob[row] and (is_new or is_unscored):
                top = {}
                if top_n := rows.top_n.item(row):
                    ids, values = sampled.top_tokens[row, :top_n], sampled.top_log_probs[row, :top_n]
                    top = dict(zip(ids.tolist(), values.tolist(), strict=True))
                request.record_log_prob(None if is_new else position, sampled.log_probs.item(row), top)
            if is_new:
                token = self.tokens[row]
                is_stop_token = token in self._builder.termination_ids(request) or token in request.stop_token_ids
                reason = request.record_token(token, self.now, is_stop_token)
                new.append(token)
                if reason is not None:
                    return reason
        return "length" if not request.max_new_tokens and request.computed == request.prompt_length else None


def _failure(request: Request, new: list[int], cause: Exception) -> Outcome:
    if isinstance(cause, InvalidRequestError):  # a grammar that cannot be followed
        return Outcome(request, new, "error", cause.with_traceback(None))
    return replace(fail([request], cause)[0], tokens=new)  # a tokenizer that cannot decode a token, say


def fail(requests: Iterable[Request], cause: Exception) -> list[Outcome]:
    if isinstance(cause, DeviceLostError):
        raise cause  # which ends the engine
    error = StepError(f"the model failed: {describe(cause)}")
    outcomes = [Outcome(request, [], "error", error) for request in requests]
    logger.error("A step failed, and its %d requests with it", len(outcomes), exc_info=cause)
    return outcomes


def _count_rejected(request: Request, sampled: list[int]) -> int:
    """`sampled` has a token for each draft and one more. A failure after a draft is left for the next step to meet."""
    accepted, drafts = 0, request.token_ids[-len(request.drafts) :]
    while accepted < len(drafts) and sampled[accepted] == drafts[accepted] and sampled[accepted + 1] != FAILED:
        accepted += 1
    return len(drafts) - accepted


def _record_logits(request: Request, logits: np.ndarray, position: int, rows: SamplingRows, row: int) -> None:
    params, is_new = request.params, rows.target[row] == SAMPLE
    if params.return_prompt_logits and len(request.prompt_logits) == position < request.prompt_length:
        request.prompt_logits.append(logits)
    if params.return_logits and is_new:
        request.logits.append(logits)
    if params.return_scores and is_new:
        request.scores.append(scores(logits, rows, row))


def _no_token_error(params: SamplingParams) -> EngineError:
    """Where a request allows only some tokens and also bans some, the two have contradicted each other."""
    bans = [name for name in ("bad_words", "min_tokens", "no_repeat_ngram_size") if getattr(params, name)]
    if bans and (params.is_guided or params.allowed_token_ids):
        return InvalidRequestError(bans[0], "bans every token that may come next")
    return StepError("no token can be chosen: the logits are not finite, or all are banned")
