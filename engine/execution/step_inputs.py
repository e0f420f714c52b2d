"""Turns a plan into the arrays that a backend reads."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np

from engine.backends.protocol import FROM_HOST, Batch, Forward
from engine.execution.context import InferenceContext
from engine.request import Request
from engine.sampling.draws import uniform_draws
from engine.sampling.penalties import BANNED, LogitEdits
from engine.sampling.rows import SAMPLE, SamplingRows

_NO_INTS, _NO_FLOATS = np.zeros(0, np.int32), np.zeros(0, np.float32)


@dataclass
class StepInputs:
    chunks: dict[Request, int]
    decodes: int  # this many chunks come first that are a request's newest token alone, and so one row each
    batch: Batch
    sources: np.ndarray  # as in `Forward`
    row_starts: list[int]  # chunk `decodes + i` has the sampling rows from row_starts[i] to row_starts[i + 1]
    row_owners: list[Request]
    row_positions: np.ndarray
    sampled_in: dict[Request, int]  # the row that gives a request its next token
    prefill_tokens: int

    @property
    def forward(self) -> Forward:
        return Forward(self.batch, self.sources)


def _int32(values: Sequence[int]) -> np.ndarray:
    return np.fromiter(values, np.int32, len(values))


def _joined(parts: list) -> np.ndarray:
    """Of any buffers of int32."""
    return np.frombuffer(bytearray().join(parts), np.int32)


def _gather(
    chunks: dict[Request, int],
    decodes: tuple[np.ndarray, np.ndarray, np.ndarray],
    starts: Iterable[int],
    with_logits: Callable[[Request, int, int], list[int]],
    sampled_before: Mapping[Request, int],
    has_adapters: bool,
) -> StepInputs:
    """`decodes` has the tokens, positions and sources of the first chunks, and `starts` the positions of the others."""
    leading = end_of_tokens = len(decodes[0])
    owners = list(islice(chunks, leading))
    sampled_in = dict(zip(owners, range(leading), strict=True))
    tokens, sources, token_starts, logit_rows = array("i"), array("i"), array("i"), array("i")
    positions: list[np.ndarray] = []
    row_starts, prefill_tokens = [leading], 0
    for start, (request, count) in zip(starts, islice(chunks.items(), leading, None), strict=False):
        end, offset = start + count, end_of_tokens - start
        sources += array("i", [sampled_before[request] if start == len(request.token_ids) else FROM_HOST]) * count
        tokens.fromlist(request.token_ids[start:end] or [0])
        positions.append(np.arange(start, end, dtype=np.int32))
        if start < request.prompt_length or (count > 1 and not request.drafts):
            prefill_tokens += count
        for position in with_logits(request, start, end):
            logit_rows.append(offset + position)
            owners.append(request)
            if position + 1 >= len(request.token_ids):
                sampled_in[request] = len(owners) - 1
        token_starts.append(end_of_tokens := end_of_tokens + count)
        row_starts.append(len(owners))

    counting = np.arange(leading + 1, dtype=np.int32)
    arrays = [*decodes, counting, counting[:leading]]
    if tokens:
        rest: tuple[list, ...] = [tokens], positions, [sources], [token_starts], [logit_rows]
        arrays = [_joined([first, *others]) for first, others in zip(arrays, rest, strict=True)]
    all_tokens, all_positions, all_sources, all_starts, all_rows = arrays
    tables = [request.blocks for request in chunks]
    block_starts = np.fromiter(accumulate(map(len, tables), initial=0), np.int32, len(tables) + 1)
    batch = Batch(all_tokens, all_positions, all_starts, _joined(tables), block_starts, all_rows)
    if has_adapters and any(adapters := [request.adapter for request in chunks]):
        batch = batch._replace(adapters=_int32(adapters))
    row_positions = all_positions[all_rows] if tokens else all_positions
    return StepInputs(
        chunks, leading, batch, all_sources, row_starts, owners, row_positions, sampled_in, prefill_tokens
    )


class InputBuilder:
    """Most of a large step is plain decodes. They cost a few look-ups each, and only the other chunks go one by one."""

    def __init__(self, context: InferenceContext, eos_ids: tuple[int, ...], vocab_size: int) -> None:
        self._context = context
        self._columns: Mapping[str, np.ndarray] = context.columns
        self._eos_ids = eos_ids
        self._vocab_size = vocab_size
        self.has_adapters = False  # while none is loaded, no step asks its requests for theirs

    def inputs(self, chunks: dict[Request, int]) -> StepInputs:
        """For a step after one that has been recorded."""
        tokens, positions = [], []
        for request, count in chunks.items():
            if count > 1 or not request.is_decoding:
                break
            tokens.append(request.token_ids[-1])
            positions.append(request.computed)
        decodes = _int32(tokens), _int32(positions), _int32([FROM_HOST] * len(tokens))
        starts = [request.computed for request in islice(chunks, len(tokens), None)]
        return _gather(chunks, decodes, starts, self._positions_with_logits, {}, self.has_adapters)

    def inputs_after(self, in_flight: StepInputs, chunks: dict[Request, int]) -> StepInputs:
        """For a step after one that is not recorded yet. Its decodes go on from the rows of that one."""
        rows: list = [*map(in_flight.sampled_in.get, chunks), None]
        sources = _int32(rows[: rows.index(None)])
        decodes = np.zeros(len(sources), np.int32), in_flight.row_positions[sources] + 1, sources
        starts = [request.computed + in_flight.chunks.get(request, 0) for request in islice(chunks, len(sources), None)]
        return _gather(chunks, decodes, starts, self._positions_with_logits, in_flight.sampled_in, self.has_adapters)

    def draft_inputs(self, spans: Mapping[Request, range]) -> StepInputs:
        """For a draft model, which samples only after a request's newest token."""

        def with_logits(request: Request, start: int, end: int) -> list[int]:
            return [end - 1] if end == len(request.token_ids) else []

        chunks = {request: len(span) for request, span in spans.items()}
        starts = [span.start for span in spans.values()]
        return _gather(chunks, (_NO_INTS,) * 3, starts, with_logits, {}, self.has_adapters)

    def rows(self, inputs: StepInputs) -> SamplingRows:
        """Reads the requests and the context as they are now, so every earlier step must have been recorded."""
        context, columns, count = self._context, self._columns, len(inputs.row_owners)
        # A request that ended while in flight has row -1. Any row's settings will do, as its token is dropped.
        context_rows = np.fromiter([request.row for request in inputs.row_owners], np.intp, count)
        targets = np.empty(count, np.int32)
        targets.fill(SAMPLE)
        rows = SamplingRows(
            targets,
            columns["temperature"][context_rows],
            columns["top_k"][context_rows],
            columns["top_p"][context_rows],
            context.min_p[context_rows],
            uniform_draws(context.draw_keys[context_rows], inputs.row_positions),
            columns["return_log_probs"][context_rows],
            columns["top_n_logprobs"][context_rows],
            np.zeros(count + 1, np.int32),
            _NO_INTS,
            _NO_FLOATS,
            _NO_FLOATS,
        )
        with_rules = context.has_rules[context_rows[: inputs.decodes]].nonzero()[0].tolist()
        if with_rules or inputs.decodes < count:
            return self._with_rules(inputs, rows, [*with_rules, *range(inputs.decodes, count)])
        return rows

    def _with_rules(self, inputs: StepInputs, rows: SamplingRows, listed: list[int]) -> SamplingRows:
        """Fills in the targets, edits, masks and exports of the listed rows."""
        edits, positions = LogitEdits(), inputs.row_positions.tolist()
        edit_ends: list[int] = []
        masks: dict[int, bytes] = {}
        exported: list[int] = []
        for row in listed:
            request, position = inputs.row_owners[row], positions[row]
            params = request.params
            following = len(request.token_ids) - position - 1  # known tokens, or drafts
            if following > len(request.drafts):
                rows.target[row] = request.token_ids[position + 1]
            elif request.max_new_tokens:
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
                rows.target[row] = 0  # only the logits of this row are read
            if (params.return_prompt_logits and position < request.prompt_length) or (
                (params.return_logits or params.return_scores) and following <= len(request.drafts)
            ):
                exported.append(row)
            edit_ends.append(len(edits.tokens))
        if not (edits.tokens or masks or exported):
            return rows
        rows.edit_starts[1:][listed] = edit_ends
        return rows._replace(
            edit_starts=np.maximum.accumulate(rows.edit_starts),
            edit_tokens=np.array(edits.tokens, np.int32),
            edit_scales=np.array(edits.scales, np.float32),
            edit_biases=np.array(edits.biases, np.float32),
            masked_rows=_int32(list(masks)),
            masks=np.array([np.frombuffer(mask, np.uint8) for mask in masks.values()], np.uint8)
            if masks
            else rows.masks,
            exported_rows=_int32(exported),
        )

    def possible_termination_ids(self) -> set[int]:
        """Those of any active request."""
        return {*self._eos_ids, *self._columns["termination_id"][: len(self._context)].tolist()}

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
