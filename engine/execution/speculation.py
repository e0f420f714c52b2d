"""Drafts are guesses at a request's next tokens. A step samples after each, and keeps those that it drew itself."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from engine.request import Request
from engine.sampling.rows import FAILED
from engine.scheduling.scheduler import Scheduler


@runtime_checkable
class Drafter(Protocol):
    """Optional for a backend. Its cache must let a later step write a position again."""

    max_draft_tokens: int

    def draft(self, limits: Mapping[Request, int]) -> list[list[int]]:
        """Guesses for each request, up to its limit. Its blocks have room for them."""


def add_drafts(drafter: Drafter, scheduler: Scheduler[Request], chunks: dict[Request, int]) -> None:
    """Lengthens the chunks of decoding requests, with the tokens and blocks that the plan left over."""
    budget, limits = scheduler.max_step_tokens - sum(chunks.values()), {}
    for request in chunks:
        if request.num_generated and request.computed + 1 == len(request.token_ids):
            wanted = min(drafter.max_draft_tokens, request.max_new_tokens - request.num_generated - 1, budget)
            limits[request] = scheduler.reserve(request, wanted)
            budget -= limits[request]
    for (request, limit), tokens in zip(limits.items(), drafter.draft(limits), strict=True):
        request.add_drafts(tokens[:limit])
        chunks[request] += len(request.drafts)
        scheduler.rewind(request, 0)  # frees the blocks that no draft took


def count_rejected(request: Request, sampled: list[int]) -> int:
    """`sampled` has a token for each draft and one more. A failure after a draft is left for the next step to meet."""
    accepted, drafts = 0, request.token_ids[-len(request.drafts) :]
    while accepted < len(drafts) and sampled[accepted] == drafts[accepted] and sampled[accepted + 1] != FAILED:
        accepted += 1
    return len(drafts) - accepted
