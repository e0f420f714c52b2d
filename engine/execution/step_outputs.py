"""Writes what a backend sampled into the requests."""

import logging
import time
from collections.abc import Iterable
from itertools import pairwise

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
    now = time.monotonic()
    tokens, targets, wants_log_prob = sampled.tokens.tolist(), rows.target.tolist(), rows.wants_log_prob.tolist()
    exported = dict(zip(rows.exported_rows.tolist(), sampled.logits, strict=True))

    def record_rows(request: Request, first: int, last: int, new: list[int]) -> FinishReason | None:
        for row in range(first, last):
            is_new, position = targets[row] == SAMPLE, inputs.row_positions[row]
            if row in exported:
                _record_logits(request, exported[row].copy(), position, rows, row)
            # A write to the context can turn scoring on behind a chunk that was launched without it.
            is_unscored = not is_new and len(request.prompt_log_probs.chosen) == position < request.prompt_length - 1
            if wants_log_prob[row] and (is_new or is_unscored):
                ids, values = sampled.top_tokens[row, : rows.top_n[row]], sampled.top_log_probs[row, : rows.top_n[row]]
                top = dict(zip(ids.tolist(), values.tolist(), strict=True))
                request.record_log_prob(None if is_new else position, sampled.log_probs.item(row), top)
            if is_new:
                token = tokens[row]
                is_stop_token = token in builder.termination_ids(request) or token in request.stop_token_ids
                reason = request.record_token(token, now, is_stop_token)
                new.append(token)
                if reason is not None:
                    return reason
        return "length" if not request.max_new_tokens and request.computed == request.prompt_length else None

    outcomes = []
    for (request, count), (first, last) in zip(inputs.chunks.items(), pairwise(inputs.row_starts), strict=True):
        if request.row < 0:  # it ended while this step was in flight
            continue
        if request.drafts:
            rejected = _count_rejected(request, tokens[first:last])
            scheduler.rewind(request, rejected)
            if tokens[first] == FAILED:  # a draft's values may have overflowed, which spoils the rows before it too
                request.may_draft = False
                outcomes.append(Outcome(request, []))
                continue
            count, last = count - rejected, last - rejected
        if FAILED in tokens[first:last]:
            outcomes.append(Outcome(request, [], "error", _no_token_error(request.params)))
            continue
        scheduler.advance(request, count)
        new: list[int] = []
        try:
            outcomes.append(Outcome(request, new, record_rows(request, first, last, new)))
        except InvalidRequestError as error:  # a grammar that cannot be followed
            outcomes.append(Outcome(request, new, "error", error.with_traceback(None)))
        except Exception as cause:  # a tokenizer that cannot decode a token, say
            outcomes.append(fail([request], cause)[0]._replace(tokens=new))
    return outcomes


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
