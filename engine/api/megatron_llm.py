"""Megatron's high-level classes, over one of our engines."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from engine.api.base import Params, Prompt
from engine.api.step_api import SteppableEngine
from engine.concurrency.sync_async import Closeable
from engine.result import InferenceRequest


class _LLM(Closeable):
    is_primary_rank = True  # ranks are the engine's own processes, so the program has only one

    def __init__(self, engine: SteppableEngine) -> None:
        """Closing this closes the engine."""
        self.engine = engine
        self.context = engine.context

    def close(self) -> None:
        self.engine.close()

    async def aclose(self) -> None:
        await self.engine.aclose()


class MegatronLLM(_LLM):
    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[InferenceRequest]:
        """One prompt gives a list of one result."""
        return self.engine.generate(_as_list(prompts), sampling_params)


class MegatronAsyncLLM(_LLM):
    async def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> InferenceRequest | list[InferenceRequest]:
        """One prompt gives its result alone."""
        results = await self.engine.async_generate(listed := _as_list(prompts), sampling_params)
        return results if listed is prompts else results[0]


def _as_list(prompts: Any) -> Any:
    is_ids = isinstance(prompts, list | tuple) and prompts and isinstance(prompts[0], Integral)
    return [prompts] if isinstance(prompts, str) or is_ids else prompts
