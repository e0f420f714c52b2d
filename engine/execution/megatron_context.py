"""What Megatron's programs read from an engine's context, besides the request metadata."""

from collections.abc import Callable
from types import SimpleNamespace

from engine.result import EngineStats


class MegatronContext:
    # Megatron's modes that we do not have: unified memory, graphs listed by shape, and asynchronous scheduling.
    unified_memory_level = async_sched_step_count = async_sched_compaction_step_count = 0
    cuda_graph_batch_dimensions_list = ()

    def __init__(self, max_requests: int, max_tokens: int, stats: Callable[[], EngineStats]) -> None:
        self.max_requests = max_requests
        self.max_tokens = max_tokens  # the longest prompt, as any prompt runs in chunks
        self._stats = stats
        self._steps_before = self._prefill_tokens_before = 0

    @property
    def step_count(self) -> int:
        return self._stats().steps - self._steps_before

    @property
    def lifetime_prefill_token_count(self) -> int:
        return self._stats().prefill_tokens - self._prefill_tokens_before

    @property
    def kv_block_allocator(self) -> SimpleNamespace:
        """Megatron's pool counts one block that no request can use."""
        return SimpleNamespace(pool_size=self._stats().total_kv_blocks + 1)

    def reset_counters(self) -> None:
        stats = self._stats()
        self._steps_before, self._prefill_tokens_before = stats.steps, stats.prefill_tokens
