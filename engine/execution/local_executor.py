"""Runs requests on the model in this process. Each step is planned, run and recorded."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from engine.backends.protocol import (
    AdapterBackend,
    DraftingBackend,
    GpuBackend,
    InvariantBackend,
    OverlappedBackend,
    RemoteBackend,
)
from engine.backends.trial import warm_up
from engine.concurrency.engine_thread import EngineThread
from engine.config import EngineConfig
from engine.errors import ModelLoadError
from engine.execution.context import InferenceContext
from engine.execution.executor import AWAKE, CACHE_LEVEL, WEIGHTS_LEVEL, Deliver, Executor, Outcome, with_adapter
from engine.execution.loading import LoadedModel
from engine.execution.speculation.drafter import Drafter
from engine.execution.step_cost import StepCost
from engine.execution.step_inputs import InputBuilder, StepInputs
from engine.execution.step_outputs import fail, record
from engine.models.lora import Lora
from engine.models.versions import WeightVersion
from engine.models.weights import DecoderWeights
from engine.request import Request
from engine.result import EngineStats
from engine.scheduling.scheduler import Plan, Scheduler

PREFILL_SLOWDOWN = 4.0


class LocalExecutor(Executor):
    def __init__(self, model: LoadedModel, config: EngineConfig, scheduler_type: type[Scheduler[Any]]) -> None:
        self.backend, self.preparer, self.description = model.backend, model.preparer, model.backend.description
        self.version: WeightVersion = model.version
        self._staged: WeightVersion | None = None
        self._model, self._draft_model, self._limits = model.model, model.draft_model, model.limits
        self.scheduler: Scheduler[Request] = scheduler_type(model.pool, model.max_batch_size, model.limits.tokens)
        self.context = InferenceContext(model.max_batch_size, model.preparer.max_seq_len, self.stats)
        self._builder = InputBuilder(self.context, model.preparer.eos_ids, model.preparer.vocab_size)
        self._slowdown = config.prefill_slowdown or PREFILL_SLOWDOWN
        self._cost = StepCost(self.backend.attention_balance) if isinstance(self.backend, InvariantBackend) else None
        self._drafter: Drafter | None = None
        if isinstance(self.backend, DraftingBackend) and model.drafters:
            cost = self._cost if config.speculation == "auto" else None
            self._drafter = Drafter(model.drafters, self.backend, self.scheduler, self._builder, cost)
        self._overlapped = self.backend if isinstance(self.backend, OverlappedBackend) else None
        self._launched: StepInputs | None = None  # its forward pass is queued, and its sampling is not
        self._after_launch: Callable[[], None] = lambda: None
        self._steps = self._prefill_tokens = self._drafted_tokens = self._accepted_tokens = 0
        self._keeps_stepping = self._step_is_posted = False

    def step(self) -> list[Outcome]:
        return self._run(None if self._launched else self._chunks(self.scheduler.plan()), launch_ahead=True)

    def _free_step(self) -> list[Outcome]:
        """Where nobody counts steps, one may have drafts, and timing may size those and the prompt chunks."""
        cost, drafter, chunks, drafts = self._cost, self._drafter, None, 0
        if self._launched is None:
            tokens = cost.step_tokens(self.scheduler.running, self._slowdown) if cost else None
            if not (chunks := self._chunks(self.scheduler.plan(tokens))):
                return []
        try:
            if drafter is not None and chunks:
                planned = sum(chunks.values())
                drafter.add_drafts(chunks)
                drafts = sum(chunks.values()) - planned
            # Drafts follow from the newest token, so a step that is to have some cannot be launched ahead.
            launch_ahead = self._overlapped is not None and not drafts and not (drafter and drafter.expects_drafts())
        except Exception as cause:
            return fail(self.scheduler.running, cause)
        work = cost.work(chunks) if cost and chunks else 0
        prefill_tokens, started = self._prefill_tokens, time.perf_counter()
        outcomes = self._run(chunks, launch_ahead)
        if cost and self._prefill_tokens == prefill_tokens:  # a prompt's tokens skip the head, so they would mislead
            cost.observe(work, time.perf_counter() - started)
        if drafts:
            self._drafted_tokens += drafts
            self._accepted_tokens += sum([len(outcome.tokens[1:]) for outcome in outcomes])
        return outcomes

    def _run(self, chunks: dict[Request, int] | None, launch_ahead: bool) -> list[Outcome]:
        """An overlapped backend also starts the next step's forward pass, which runs while the host does the rest.

        Sampling is never started ahead, so penalties and writes to the context apply as they do without overlap.
        """
        # The chunks say who runs how many tokens. Add their blocks, and how each row of logits is sampled.
        launched, self._launched = self._launched, None
        if (inputs := launched or (self._builder.inputs(chunks) if chunks else None)) is None:
            return []
        self._steps += 1
        self._prefill_tokens += inputs.prefill_tokens
        rows, following = self._builder.rows(inputs), None
        if self._overlapped is not None and launch_ahead:
            ahead = self._chunks(self.scheduler.plan_ahead(inputs.chunks))
            following = self._builder.inputs_after(inputs, ahead) if ahead else None

        # Run: one flat batch goes in, and a token comes out for each row.
        try:
            if self._overlapped is None:
                sampled = self.backend.step(inputs.batch, rows)
            else:
                if launched is None:
                    self._overlapped.launch(None, inputs.forward)
                self._overlapped.launch(rows, following.forward if following else None)
                self._after_launch()
                sampled = self._overlapped.collect()
        except Exception as cause:
            return fail(self.scheduler.running, cause)
        self._launched = following

        # Record: wrong drafts are taken back, tokens become text, and stops are found.
        return record(inputs, rows, sampled, self.scheduler, self._builder)

    def _chunks(self, plan: Plan[Request]) -> dict[Request, int]:
        for request in plan.preempted:
            self.context.evict(request)
        for request in plan.admitted:
            self.context.add(request)
            if self._drafter is not None:
                self._drafter.forget(request)
        return plan.chunks

    def keep_stepping(self, wanted: bool) -> None:
        self._keeps_stepping = wanted
        if wanted and not self._step_is_posted:
            self._step_is_posted = True
            # As a timer that is due, it runs after the inbox and after every deadline that has passed.
            self._thread.loop.call_later(0, self._thread.guard, self._step_if_wanted)

    def _step_if_wanted(self) -> None:
        self._step_is_posted = False
        if self._keeps_stepping:
            self._deliver(self._free_step())

    def attach(self, thread: EngineThread, deliver: Deliver) -> None:
        self._thread, self._deliver = thread, deliver
        if isinstance(self.backend, RemoteBackend):
            self.backend.watch(lambda error: thread.post(thread.crash, error))

    def warm_up(self) -> None:
        if self.backend.name == "cuda" and isinstance(self.backend, GpuBackend) and self.backend.device.is_gpu:
            warm_up(self.backend, self._limits, self.preparer.vocab_size, self.scheduler.pool.num_blocks)

    def call_after_launch(self, function: Callable[[], None]) -> bool:
        self._after_launch = function
        return self._launched is not None

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def remove(self, request: Request, *, tainted: bool) -> None:
        """Its blocks are free at once, even in flight: the device runs their next user's step after this one."""
        self.scheduler.remove(request, tainted=tainted)
        if request.row >= 0:
            self.context.remove(request)
        if not self.scheduler.running:
            self._launched = None

    def set_sleep_level(self, level: int) -> None:
        if level < self.sleep_level == WEIGHTS_LEVEL:
            self._load_again()
            self.sleep_level = CACHE_LEVEL
        if level < self.sleep_level == CACHE_LEVEL:
            self.backend.allocate_cache(self.scheduler.pool.num_blocks)
        if level > self.sleep_level == AWAKE:
            self._launched = None
            while self.scheduler.running:
                self.context.evict(self.scheduler.preempt_newest())
            self.forget_prefixes()
            self.backend.release_cache()
        if level == WEIGHTS_LEVEL > self.sleep_level:
            self.backend.release_weights()
        self.sleep_level = level

    def change_adapter(self, adapter: int, lora: Lora | None) -> None:
        if not isinstance(weights := self._model.weights, DecoderWeights):
            raise ModelLoadError(f"lora_adapters need our own decoder, and this model runs on {self.description}")
        if lora is not None:
            lora.check_fit(weights.architecture)
        self._use_adapters(with_adapter(self.adapters, adapter, lora))

    def use_weights(self, version: WeightVersion) -> None:
        try:
            self.stage_weights(version)
        except Exception:
            self.commit_weights(False)
            raise
        self.commit_weights(True)

    def stage_weights(self, version: WeightVersion) -> None:
        """Loads them beside the old ones, in the cache's place. `commit_weights` must follow, even if this raises."""
        if self.sleep_level == AWAKE:
            self._launched = None
            self.forget_prefixes()
            self.backend.release_cache()
        weights = self._model.weights_like(version.open())
        if self.sleep_level != WEIGHTS_LEVEL:
            self.backend.stage_weights(weights)
        self._staged = version

    def commit_weights(self, adopt: bool) -> None:
        staged, self._staged = self._staged, None
        if self.sleep_level != WEIGHTS_LEVEL:
            self.backend.commit_weights(adopt)
        if adopt and staged is not None:
            self.version = staged
        if self.sleep_level == AWAKE:
            self.backend.allocate_cache(self.scheduler.pool.num_blocks)

    def catch_up(self, version: WeightVersion, adapters: Mapping[int, Lora], sleep_level: int) -> None:
        """For a new replica, which has loaded what the model's path holds now."""
        self.set_sleep_level(max(sleep_level, self.sleep_level))
        if not version.has_weights_of(self.version):
            self.use_weights(version)
        self.version = version
        if adapters.keys() != self.adapters.keys():
            self._use_adapters(adapters)
        self.set_sleep_level(sleep_level)

    def _use_adapters(self, adapters: Mapping[int, Lora]) -> None:
        assert isinstance(self.backend, AdapterBackend)
        if self.sleep_level != WEIGHTS_LEVEL:
            self._launched = None  # a GPU captures its graphs again, so that step is run again
            try:
                self.backend.use_adapters(adapters)
            except Exception:
                self.backend.use_adapters(self.adapters)  # some ranks may have changed
                raise
        self.adapters, self._builder.has_adapters = adapters, bool(adapters)

    def _load_again(self) -> None:
        weights = self._model.weights_like(self.version.open())
        if isinstance(self.backend, DraftingBackend) and self._draft_model is not None:
            self.backend.use_draft_model(self._draft_model.reread())
        self.backend.load_weights(weights)
        if isinstance(self.backend, AdapterBackend) and self.adapters:
            self.backend.use_adapters(self.adapters)

    def forget_prefixes(self) -> None:
        self.scheduler.pool.forget_all()

    def stats(self) -> EngineStats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        return EngineStats(
            running=len(scheduler.running),
            waiting=0,
            used_kv_blocks=pool.num_used,
            cached_kv_blocks=pool.num_cached,
            total_kv_blocks=pool.num_blocks,
            kv_block_bytes=self.backend.block_bytes,
            preemptions=scheduler.preemptions,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            prefill_tokens=self._prefill_tokens,
            steps=self._steps,
            backend=self.backend.name,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            drafters=self._drafter.sources if self._drafter else (),
        )

    def close(self, *, crashed: bool) -> None:
        if isinstance(self.backend, RemoteBackend):
            self.backend.close()
        else:
            self.backend.release_cache()
            self.backend.release_weights()
        if not crashed:
            self.forget_prefixes()
