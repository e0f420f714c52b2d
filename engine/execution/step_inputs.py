"""Turns a plan into the arrays that a backend reads."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.backends.protocol import FROM_HOST, Batch, Forward
from engine.execution.context import InferenceContext
from engine.request import Request
from engine.sampling.draws import uniform_draw
from engine.sampling.penalties import BANNED, LogitEdits
from engine.sampling.rows import SAMPLE, SamplingRows


@dataclass
class StepInputs:
    chunks: dict[Request, int]
    batch: Batch
    row_starts: list[int]  # chunk i has the sampling rows from row_starts[i] to row_starts[i + 1]
    row_owners: list[Request]
    row_positions: list[int]
    prefill_tokens: int

    def forward(self, after: "StepInputs | None" = None) -> Forward:
        """A request that the step before samples a token for goes on from that token."""
        sources = np.full_like(self.batch.tokens, FROM_HOST)
        if after is not None:
            rows = enumerate(zip(after.row_owners, after.row_positions, strict=True))
            sampled_in = {request: row for row, (request, position) in rows if position + 1 == len(request.token_ids)}
            sources[self.batch.token_starts[:-1]] = [sampled_in.get(request, FROM_HOST) for request in self.chunks]
        return Forward(self.batch, sources)


def _int32(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int32)


def _gather(spans: Mapping[Request, range], with_logits: Callable[[Request, int, int], list[int]]) -> StepInputs:
    chunks: dict[Request, int] = {}
    tokens: list[int] = []
    positions: list[int] = []
    blocks = array("i")
    token_starts, block_starts, row_starts = [0], [0], [0]
    logit_rows: list[int] = []
    owners: list[Request] = []
    row_positions: list[int] = []
    prefill_tokens = 0
    for request, span in spans.items():
        start, end, offset = span.start, span.stop, len(tokens) - span.start
        count = chunks[request] = end - start
        tokens += request.token_ids[start:end] or [0]  # a placeholder for the token that is being sampled
        positions += span
        if start < request.prompt_length or (count > 1 and not request.drafts):
            prefill_tokens += count
        blocks += request.blocks
        for position in with_logits(request, start, end):
            logit_rows.append(offset + position)
            owners.append(request)
            row_positions.append(position)
        token_starts.append(len(tokens))
        block_starts.append(len(blocks))
        row_starts.append(len(logit_rows))
    batch = Batch(*map(_int32, (tokens, positions, token_starts, blocks, block_starts, logit_rows)))
    return StepInputs(chunks, batch, row_starts, owners, row_positions, prefill_tokens)


class InputBuilder:
    def __init__(self, context: InferenceContext, eos_ids: tuple[int, ...], vocab_size: int) -> None:
        self._columns: Mapping[str, np.ndarray] = context.columns
        self._eos_ids = eos_ids
        self._vocab_size = vocab_size

    def inputs(self, chunks: dict[Request, int], in_flight: Mapping[Request, int]) -> StepInputs:
        """`in_flight` counts the tokens that were launched but are not recorded yet."""
        spans = {
            request: range(start := request.computed + in_flight.get(request, 0), start + count)
            for request, count in chunks.items()
        }
        return _gather(spans, self._positions_with_logits)

    def draft_inputs(self, spans: Mapping[Request, range]) -> StepInputs:
        """For a draft model, which samples only after a request's newest token."""
        return _gather(spans, lambda request, _, end: [end - 1] if end == len(request.token_ids) else [])

    def rows(self, inputs: StepInputs) -> SamplingRows:
        """Reads the requests and the context as they are now, so every earlier step must have been recorded."""
        targets: list[int] = []
        draws: list[float] = []
        edits, edit_starts = LogitEdits(), [0]
        masks: dict[int, bytes] = {}
        exported: list[int] = []
        owners = inputs.row_owners
        for row, (request, position) in enumerate(zip(owners, inputs.row_positions, strict=True)):
            params = request.params
            following = len(request.token_ids) - position - 1  # known tokens, or drafts
            if following > len(request.drafts):
                targets.append(request.token_ids[position + 1])
            elif request.max_new_tokens:
                targets.append(SAMPLE)
                if following > 0:
                    edits.extend(request.drafts[-following].edits)
                elif request.penalties is not None:
                    request.penalties.write(request.token_ids, edits)
                if params.min_tokens and position + 1 - request.prompt_length < params.min_tokens:
                    edits.add(self.termination_ids(request), BANNED)
                    edits.add(request.stop_token_ids, BANNED)
                if request.guide is not None:
                    masks[row] = request.drafts[-following].mask if following > 0 else request.guide.mask
            else:
                targets.append(0)  # only the logits of this row are read
            if (params.return_prompt_logits and position < request.prompt_length) or (
                (params.return_logits or params.return_scores) and following <= len(request.drafts)
            ):
                exported.append(row)
            draws.append(uniform_draw(request.seed, position))
            edit_starts.append(len(edits.tokens))

        columns = self._columns
        # A request that ended while in flight has row -1. Any row's settings will do, as its token is dropped.
        context_rows = np.array([request.row for request in owners], np.intp)
        return SamplingRows(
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
            masked_rows=_int32(list(masks)),
            masks=np.array([np.frombuffer(mask, np.uint8) for mask in masks.values()], np.uint8),
            exported_rows=_int32(exported),
        )

    def termination_ids(self, request: Request) -> tuple[int, ...]:
        """The model's first EOS id stands for all of them."""
        termination_id = self._columns["termination_id"].item(request.row)
        if self._eos_ids and termination_id == self._eos_ids[0]:
            return self._eos_ids
        return (termination_id,) if 0 <= termination_id < self._vocab_size else ()

    def _positions_with_logits(self, request: Request, start: int, end: int) -> list[int]:
        """Prompt positions not yet read, if that was asked for, and those that yield a new token."""
        positions: list[int] = []
        if start < request.prompt_length - 1 and request.scores_prompt:
            columns, scored = self._columns, len(request.prompt_log_probs.chosen)
            wanted = columns["return_log_probs"][request.row] and not columns["skip_prompt_log_probs"][request.row]
            if wanted and request.computed <= scored:
                positions += range(max(scored, start), min(end, request.prompt_length - 1))
        if end >= len(request.token_ids) and request.max_new_tokens:
            positions += range(end - 1 - len(request.drafts), end) if request.drafts else (end - 1,)
        if request.params.return_prompt_logits:
            unread = range(max(len(request.prompt_logits), start), min(end, request.prompt_length))
            positions = sorted({*positions, *unread})
        return positions
