"""One step of either engine: plan, run, record."""

import logging
import time
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Batch
from engine.context import InferenceContext
from engine.errors import EngineError, StepError, describe
from engine.loading import LoadedModel
from engine.request import LogProbs, Request
from engine.result import FinishReason
from engine.sampling.draws import uniform_draw
from engine.sampling.penalties import LogitEdits
from engine.sampling.rows import FAILED, SAMPLE, Sampled, SamplingRows
from engine.scheduler import Scheduler

logger = logging.getLogger(__name__)

Chunks = list[tuple[Request, int]]


class Outcome(NamedTuple):
    """What a step did to one request."""

    request: Request
    finish_reason: FinishReason | None = None
    exception: EngineError | None = None


@dataclass
class _Work:
    batch: Batch
    rows: SamplingRows
    row_starts: list[int]  # chunk i has the sampling rows from row_starts[i] to row_starts[i + 1]


def _int32(values: "list[int] | array[int]") -> np.ndarray:
    return np.array(values, np.int32)


class Runner:
    def __init__(self, model: LoadedModel, scheduler: Scheduler[Request]) -> None:
        self.backend = model.backend
        self.scheduler = scheduler
        self.context = InferenceContext(scheduler.max_batch_size)
        self.steps = 0
        self._tokenizer = model.preparer.tokenizer
        self._eos_ids = model.preparer.eos_ids
        self._vocab_size = model.preparer.vocab_size

    def step(self) -> list[Outcome]:
        chunks = self._plan()
        if not chunks:
            return []
        self.steps += 1
        work = self._build(chunks)
        try:
            sampled = self.backend.step(work.batch, work.rows)
        except Exception as cause:
            logger.exception("A step failed, and its %d requests with it", len(chunks))
            error = StepError(f"the model failed: {describe(cause)}")
            return [Outcome(request, "error", error) for request, _ in chunks]
        return self._record(chunks, work, sampled)

    def remove(self, request: Request, *, tainted: bool) -> None:
        self.scheduler.remove(request, tainted=tainted)
        if request.row >= 0:
            self.context.remove(request)

    def _plan(self) -> Chunks:
        plan = self.scheduler.plan()
        for request in plan.preempted:
            self.context.remove(request)
        for request in plan.admitted:
            self.context.add(request)
        return plan.chunks

    def _build(self, chunks: Chunks) -> _Work:
        tokens: list[int] = []
        positions: list[int] = []
        blocks = array("i")
        token_starts, block_starts, row_starts, edit_starts = [0], [0], [0], [0]
        logit_rows: list[int] = []
        targets: list[int] = []
        owners: list[Request] = []
        draws: list[float] = []
        edits = LogitEdits()
        for request, count in chunks:
            start, end = request.computed, request.computed + count
            offset = len(tokens) - start
            tokens += request.token_ids[start:end]
            positions += range(start, end)
            blocks += request.blocks
            for position in self._positions_with_logits(request, start, end):
                is_last = position + 1 == len(request.token_ids)
                if is_last:
                    self._write_edits(request, edits)
                logit_rows.append(offset + position)
                targets.append(SAMPLE if is_last else request.token_ids[position + 1])
                owners.append(request)
                draws.append(uniform_draw(request.seed, position))
                edit_starts.append(len(edits.tokens))
            token_starts.append(len(tokens))
            block_starts.append(len(blocks))
            row_starts.append(len(logit_rows))

        columns = self.context.columns
        context_rows = np.array([request.row for request in owners], np.intp)
        rows = SamplingRows(
            target=_int32(targets),
            temperature=columns["temperature"][context_rows],
            top_k=columns["top_k"][context_rows],
            top_p=columns["top_p"][context_rows],
            min_p=np.array([request.params.min_p for request in owners], np.float32),
            draw=np.array(draws, np.float64),
            wants_log_prob=columns["return_log_probs"][context_rows],
            top_n=columns["top_n_logprobs"][context_rows],
            edit_starts=_int32(edit_starts),
            edit_tokens=_int32(edits.tokens),
            edit_scales=np.array(edits.scales, np.float32),
            edit_biases=np.array(edits.biases, np.float32),
        )
        batch = Batch(*map(_int32, (tokens, positions, token_starts, blocks, block_starts, logit_rows)))
        return _Work(batch, rows, row_starts)

    def _positions_with_logits(self, request: Request, start: int, end: int) -> list[int]:
        """Prompt positions not yet scored, if that was asked for, and the one that yields a new token."""
        positions = []
        if request.scores_prompt and start < request.prompt_length - 1:
            columns, scored = self.context.columns, len(request.prompt_log_probs.chosen)
            wanted = columns["return_log_probs"][request.row] and not columns["skip_prompt_log_probs"][request.row]
            if wanted and start <= scored:
                positions += range(scored, min(end, request.prompt_length - 1))
        if end == len(request.token_ids) and request.max_new_tokens:
            positions.append(end - 1)
        return positions

    def _write_edits(self, request: Request, edits: LogitEdits) -> None:
        if request.penalties is not None:
            request.penalties.write(request.token_ids, edits)
        if request.num_generated < request.params.min_tokens:
            edits.ban(self._stop_tokens(request))

    def _stop_tokens(self, request: Request) -> tuple[int, ...]:
        """The model's first EOS id stands for all of them."""
        termination_id = self.context.columns["termination_id"].item(request.row)
        if self._eos_ids and termination_id == self._eos_ids[0]:
            ids = self._eos_ids
        else:
            ids = (termination_id,) if 0 <= termination_id < self._vocab_size else ()
        return (*ids, *request.params.stop_token_ids) if request.params.stop_token_ids else ids

    def _record(self, chunks: Chunks, work: _Work, sampled: Sampled) -> list[Outcome]:
        now = time.monotonic()
        tokens, targets = sampled.tokens.tolist(), work.rows.target.tolist()
        wants_log_prob = work.rows.wants_log_prob.tolist()
        outcomes = []
        for (request, count), first, last in zip(chunks, work.row_starts, work.row_starts[1:], strict=False):
            if FAILED in tokens[first:last]:
                error = StepError("no token can be chosen: the logits are not finite, or all are banned")
                outcomes.append(Outcome(request, "error", error))
                continue
            self.scheduler.advance(request, count)
            reason: FinishReason | None = None
            for row in range(first, last):
                is_new = targets[row] == SAMPLE
                if wants_log_prob[row]:
                    log_probs = request.log_probs if is_new else request.prompt_log_probs
                    self._record_log_probs(log_probs, sampled, row, work.rows.top_n.item(row))
                if is_new:
                    reason = self._record_token(request, tokens[row], now)
            if not request.max_new_tokens and request.computed == request.prompt_length:
                reason = "length"
            outcomes.append(Outcome(request, reason))
        return outcomes

    def _record_log_probs(self, log_probs: LogProbs, sampled: Sampled, row: int, top_n: int) -> None:
        log_probs.chosen.append(sampled.log_probs.item(row))
        if top_n:
            ids, values = (
                sampled.top_tokens[row, :top_n].tolist(),
                sampled.top_log_probs[row, :top_n].tolist(),
            )
            by_id = dict(zip(ids, values, strict=True))
            by_text: dict[str, float] = {}
            for token, value in by_id.items():
                by_text.setdefault(self._tokenizer.token_text(token), value)
            log_probs.top_ids.append(by_id)
            log_probs.top_texts.append(by_text)

    def _record_token(self, request: Request, token: int, now: float) -> FinishReason | None:
        assert request.text is not None
        count = request.num_generated + 1
        is_stop_token = token in self._stop_tokens(request)
        is_last = count == request.max_new_tokens
        request.token_ids.append(token)
        request.token_times.append(now)
        if request.penalties is not None:
            request.penalties.observe(request.token_ids)
        may_stop = count >= request.params.min_tokens
        piece = request.text.push(token, may_stop=may_stop, is_last=is_last, is_stop_token=is_stop_token)
        request.pieces.append(piece)
        if is_stop_token or request.text.stopped:
            return "stop"
        return "length" if is_last else None
