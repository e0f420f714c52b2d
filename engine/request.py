"""One request's state. Only the engine thread changes it, and its outputs only ever grow."""

import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from engine.errors import EngineError
from engine.params import SamplingParams
from engine.result import Event, EventType, FinishReason, InferenceRequest, RequestId, Status, TokenList
from engine.sampling.allowed_tokens import AllowedTokens
from engine.sampling.grammar import Compilation, Guide
from engine.sampling.penalties import Change, LogitEdits, Penalties
from engine.scheduling.scheduler import TokenSequence
from engine.text.detokenizer import NO_TEXTS
from engine.text.output import OutputText
from engine.text.top_log_probs import best_by_text


@dataclass
class LogProbs:
    chosen: list[float] = field(default_factory=list)
    top_ids: list[dict[int, float]] = field(default_factory=list)
    top_texts: list[dict[str, float]] = field(default_factory=list)


class Draft(NamedTuple):
    """What applied to the sampling of a draft's own position, and what the draft then changed."""

    edits: LogitEdits
    mask: bytes
    change: Change | None


def _own_copy(prompt: Any) -> Any:
    """The prompt is read later, on another thread, and by then the caller may have reused theirs."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    return list(prompt) if isinstance(prompt, list) else prompt


class Request(TokenSequence):
    __slots__ = ("_ready_texts", "drafts", "max_new_tokens", "pieces", "row", "stop_token_ids", "token_times")
    generates = True

    def __init__(self, request_id: RequestId, prompt: Any, params: SamplingParams, arrival: float) -> None:
        super().__init__([], params.priority)
        self.id = request_id
        self.prompt = _own_copy(prompt)
        self.params = params
        self.arrival = arrival
        self.deadline = None if params.timeout is None else arrival + params.timeout
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.row = -1  # in the context, while active
        self.metadata: dict[str, Any] = {}  # where its row differs from `params`
        self.adapter = 0  # its id, or 0 for none
        self.weights_version = 0
        self.grammar: Compilation | None = None  # set before its prompt is prepared

        # Known once the prompt is prepared.
        self.prompt_length = 0
        self.max_new_tokens = 0
        self.text: OutputText | None = None
        self.penalties: Penalties | None = None
        self.guide: Guide | AllowedTokens | None = None
        self.stop_token_ids: frozenset[int] = frozenset()
        self.vocab_size = 0

        self.drafts: list[Draft] = []  # during a step, for the last of `token_ids`
        self.may_draft = True
        self.pieces: list[str] = []  # the text that each generated token released
        self._ready_texts: Mapping[int, str] = NO_TEXTS  # of next tokens that need only be appended
        self.token_times: list[float] = []
        self.batch_changes: list[tuple[float, EventType]] = []  # when it joined the batch, and was evicted
        self.log_probs = LogProbs()
        self.prompt_log_probs = LogProbs()
        self.logits: list[np.ndarray] = []
        self.scores: list[np.ndarray] = []
        self.prompt_logits: list[np.ndarray] = []

    @property
    def num_generated(self) -> int:
        return len(self.pieces)

    @property
    def is_decoding(self) -> bool:
        """Between steps: whether its newest token is all that is left to compute."""
        return bool(self.pieces) and self.computed + 1 == len(self.token_ids)

    @property
    def scores_prompt(self) -> bool:
        return self.params.return_log_probs and not self.params.skip_prompt_log_probs

    @property
    def needs_model(self) -> bool:
        return bool(self.max_new_tokens or self.scores_prompt or self.params.return_prompt_logits)

    @property
    def has_rules(self) -> bool:
        """Whether sampling its next token takes more than its row of the context."""
        params = self.params
        exports = params.return_logits or params.return_scores
        return bool(self.penalties is not None or self.guide is not None or params.min_tokens or exports)

    @property
    def details(self) -> list[list[Any]]:
        """The outputs that grow beside the tokens, if they were asked for."""
        new, old = self.log_probs, self.prompt_log_probs
        log_probs: list[list[Any]] = [new.chosen, new.top_ids, new.top_texts, old.chosen, old.top_ids, old.top_texts]
        return [*log_probs, self.logits, self.scores, self.prompt_logits]

    def use_adapter(self, adapter: int) -> None:
        self.adapter, self.cache_salt = adapter, adapter.to_bytes(4) if adapter else b""

    def add_draft(self, token: int) -> bool:
        """Goes on as if it had been sampled, unless the grammar bans it or would end with it."""
        guide, penalties, edits = self.guide, self.penalties, LogitEdits()
        if guide is not None and not guide.allows(token):
            return False
        if penalties is not None:
            penalties.write(self.token_ids, edits)
        self.token_ids.append(token)
        change = penalties.observe(self.token_ids) if penalties else None
        self.drafts.append(Draft(edits, guide.mask if guide else b"", change))
        if guide is not None and not guide.consume(token):
            self.take_back_token()
            return False
        return True

    def take_back_token(self) -> None:
        """Undoes the last draft in the penalties and the grammar. `Scheduler.rewind` calls it."""
        token, (_, mask, change) = self.token_ids.pop(), self.drafts.pop()
        if self.penalties is not None and change is not None:
            self.penalties.undo(token, change)
        if self.guide is not None:
            self.guide.undo(mask, self.token_ids, self.prompt_length)

    def record_token(self, token: int, now: float, is_stop_token: bool) -> FinishReason | None:
        """Makes a token final. While drafts are left, it is the first of them."""
        count, is_complete, piece = len(self.pieces) + 1, False, self._ready_texts.get(token)
        if piece is not None and count < self.max_new_tokens and not is_stop_token and not self.drafts:
            self.token_ids.append(token)
            self.token_times.append(now)
            self.pieces.append(piece)
            return None
        assert self.text is not None
        if self.drafts:
            if self.guide is not None:
                self.guide.accept()
            del self.drafts[0]
        else:
            is_complete = self.guide is not None and not self.guide.observe(token)
            self.token_ids.append(token)
            if self.penalties is not None:
                self.penalties.observe(self.token_ids)
        is_last = is_complete or count == self.max_new_tokens
        self.token_times.append(now)
        may_stop = count >= self.params.min_tokens
        self.pieces.append(self.text.push(token, may_stop=may_stop, is_last=is_last, is_stop_token=is_stop_token))
        if self.guide is None and self.penalties is None:
            self._ready_texts = self.text.ready_texts
        if is_stop_token or is_complete or self.text.stopped:
            return "stop"
        return "length" if is_last else None

    def record_log_prob(self, prompt_position: int | None, chosen: float, top: dict[int, float]) -> None:
        """A write to the context can turn these on late. The tokens before then get NaN and no top."""
        assert self.text is not None
        into, index = self.log_probs, self.num_generated
        if prompt_position is not None:
            into, index = self.prompt_log_probs, prompt_position
        into.chosen += [*[math.nan] * (index - len(into.chosen)), chosen]
        if top:
            texts, skipped = map(self.text.tokenizer.token_text, top), range(index - len(into.top_ids))
            into.top_ids += [*({} for _ in skipped), top]
            into.top_texts += [*({} for _ in skipped), best_by_text(zip(texts, top.values(), strict=True))]

    def goes_on(self) -> bool:
        return len(self.pieces) + 1 < self.max_new_tokens

    def reusable_tokens(self) -> int:
        """The cache holds no logits, so it cannot stand in for positions whose logits are still to be read."""
        reusable, scored = super().reusable_tokens(), len(self.prompt_log_probs.chosen)
        if self.scores_prompt and scored < self.prompt_length - 1:
            reusable = scored
        if self.params.return_prompt_logits and len(self.prompt_logits) < self.prompt_length:
            reusable = min(reusable, len(self.prompt_logits))
        return reusable

    def snapshot(
        self, finish_reason: FinishReason | None = None, exception: EngineError | None = None
    ) -> InferenceRequest:
        """Safe from any thread: `pieces` grows last, so it counts the tokens that are fully recorded."""
        count, start = self.num_generated, self.prompt_length
        result = InferenceRequest(
            request_id=self.id,
            prompt=self.prompt if isinstance(self.prompt, str) else None,
            prompt_tokens=TokenList(self.token_ids[:start]),
            sampling_params=self.params,
            status=self._status(finish_reason),
            generated_text="".join(self.pieces[:count]),
            generated_tokens=TokenList(self.token_ids[start : start + count]),
            finish_reason=finish_reason,
            exception=exception,
            weights_version=self.weights_version,
            cached_tokens=self.cached_tokens or 0,
            ttft=self.token_times[0] - self.arrival if count else None,
            latency=time.monotonic() - self.arrival,
            token_times=self.token_times[:count],
        )
        result.events = self._events(result)
        if self.params.return_log_probs or self.log_probs.chosen:
            result.generated_log_probs = self.log_probs.chosen[:count]
        if self.params.top_n_logprobs or self.log_probs.top_ids:
            result.generated_top_n_ids = self.log_probs.top_ids[:count]
            result.generated_top_n_logprobs = self.log_probs.top_texts[:count]
        if self.scores_prompt:
            result.prompt_log_probs = self.prompt_log_probs.chosen[:]
        if self.scores_prompt and self.params.top_n_logprobs:
            result.prompt_top_n_ids = self.prompt_log_probs.top_ids[:]
            result.prompt_top_n_logprobs = self.prompt_log_probs.top_texts[:]
        if self.params.return_segments and self.text is not None:
            result.segments = list(map(self.text.tokenizer.token_text, self.token_ids[: start + count]))
        if self.params.return_logits:
            result.generated_logits = self._matrix(self.logits[:count])
        if self.params.return_scores:
            result.generated_scores = self._matrix(self.scores[:count])
        if self.params.return_prompt_logits:
            result.prompt_logits = self._matrix(self.prompt_logits[:])
        return result

    def _events(self, result: InferenceRequest) -> list[Event]:
        now = time.time()
        offset = now - time.monotonic()
        events = [Event(kind, at + offset) for at, kind in [(self.arrival, EventType.ADD_ENGINE), *self.batch_changes]]
        if tokens := result.generated_tokens:
            events.append(Event(EventType.GENERATED_TOKEN, self.token_times[0] + offset, {"token_id": tokens[0]}))
            events.sort(key=lambda event: event.timestamp)
        if result.finish_reason is not None:
            events.append(Event(EventType.FAIL if result.status is Status.FAILED else EventType.FINISH, now))
        return events

    def _matrix(self, rows: list[np.ndarray]) -> np.ndarray:
        return np.array(rows, np.float32).reshape(len(rows), self.vocab_size)

    def _status(self, finish_reason: FinishReason | None) -> Status:
        if finish_reason is not None:
            return Status.COMPLETED if finish_reason in ("stop", "length") else Status.FAILED
        if self.row >= 0:
            return Status.ACTIVE_AND_GENERATING_TOKENS
        preempted = self.cached_tokens is not None
        return Status.ACTIVE_BUT_NOT_GENERATING_TOKENS if preempted else Status.WAITING_IN_QUEUE
