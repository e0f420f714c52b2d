"""An engine's figures in Prometheus's text format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from deploy.health import Health

if TYPE_CHECKING:
    from engine import InferenceEngine, InferenceRequest

_READY = "1 while the model takes new requests"
_OUTCOMES = ("stop", "length", "abort", "timeout", "error")
# From a GPU's token to the default request timeout.
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_PROCESS = ProcessCollector(registry=None)


class Metrics:
    """Counts the requests that end from now on, whichever front end they came through."""

    def __init__(self, engine: "InferenceEngine", health: Health | None = None) -> None:
        self._engine = engine
        self._health = health or Health(engine)
        self._registry = registry = CollectorRegistry()
        ended = Counter("tideloop_requests", "Requests that ended", ["outcome"], registry=registry)
        self._ended = {outcome: ended.labels(outcome) for outcome in _OUTCOMES}
        self._prompt_tokens = Counter("tideloop_prompt_tokens", "Prompt tokens of ended requests", registry=registry)
        self._new_tokens = Counter("tideloop_generated_tokens", "New tokens of ended requests", registry=registry)
        self._first_token = self._histogram("time_to_first_token", "From submission to the first token")
        self._per_token = self._histogram("time_per_token", "A request's mean time between two tokens")
        self._duration = self._histogram("request_duration", "From submission to the end")
        registry.register(self)
        engine.add_observer(self._record)

    def render(self) -> bytes:
        return _page(self.families())

    def families(self) -> list[Metric]:
        return list(self._registry.collect())

    def collect(self) -> Iterator[Metric]:
        """The figures that the engine keeps itself. The registry calls this at each scrape."""
        stats = self._engine.stats()
        for name, meaning, value in (
            ("ready", _READY, self._health.unready_reason() is None),
            ("stalled_seconds", "Time with work to do and no finished step", self._engine.stalled_seconds),
            ("replicas", "Copies of the model that are up", stats.replicas),
            ("adapters", "LoRA adapters that requests can choose", len(self._engine.adapters)),
            ("weights_version", "Updates of the weights since the start", self._engine.weights_version),
            ("requests_running", "Requests in the batch", stats.running),
            ("requests_waiting", "Requests in the queue", stats.waiting),
            ("kv_blocks_used", "KV cache blocks that live requests hold", stats.used_kv_blocks),
            ("kv_blocks_cached", "KV cache blocks that keep a prefix for reuse", stats.cached_kv_blocks),
            ("kv_blocks_capacity", "KV cache blocks in all", stats.total_kv_blocks),
        ):
            yield GaugeMetricFamily(f"tideloop_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Passes through the model", stats.steps),
            ("replica_deaths", "Copies of the model that died", stats.replica_deaths),
            ("preemptions", "Requests sent back to the queue for lack of KV cache", stats.preemptions),
            ("prefix_hit_tokens", "Prompt tokens that were found in the cache", stats.prefix_hit_tokens),
            ("drafted_tokens", "Tokens that were guessed ahead and scored", stats.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that were right", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(f"tideloop_{name}", meaning, value)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"tideloop_{name}_seconds", meaning, buckets=_BUCKETS_S, registry=self._registry)

    def _record(self, result: "InferenceRequest") -> None:
        self._ended[result.finish_reason or "error"].inc()
        self._prompt_tokens.inc(len(result.prompt_tokens))
        self._new_tokens.inc(result.generated_length)
        if result.ttft is not None:
            self._first_token.observe(result.ttft)
        if result.latency is not None:
            self._duration.observe(result.latency)
        if len(times := result.token_times) > 1:
            self._per_token.observe((times[-1] - times[0]) / (len(times) - 1))


def render_labelled(by_model: Mapping[str, Metrics | None]) -> bytes:
    """Several models on one page, told apart by the label `model`. None is one that could not be loaded."""
    merged: dict[str, Metric] = {}
    for label, metrics in by_model.items():
        for family in metrics.families() if metrics else [GaugeMetricFamily("tideloop_ready", _READY, 0)]:
            samples = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples
            samples.extend(each._replace(labels={"model": label, **each.labels}) for each in family.samples)
    return _page(list(merged.values()))


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _page(families: list[Metric]) -> bytes:
    return generate_latest(_Collected(families)) + generate_latest(_PROCESS)
