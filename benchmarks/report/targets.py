"""Judges a run against the project's speed, start-up and memory targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from benchmarks.harness import engines
from benchmarks.harness.engines import (
    ENGINES,
    LLAMACPP_Q8,
    OURS,
    OURS_AUTO,
    OURS_INT4,
    OURS_INT8,
    OURS_W8A8,
    TRANSFORMERS,
    VLLM,
)
from benchmarks.harness.results import Results, Series
from benchmarks.workloads import WORKLOAD_NAMES

# The ratios are set for these models; on a larger one a lead is enough.
REFERENCE_MODELS = ("135m", "360m")
OVER_BEST_PEER = {"single": 1.3, "batch": 1.5, "mixed": 1.5, "long": 1.3}  # of all but ik_llama.cpp
OVER_BEST_PEER_BY_MODEL = {"gemma-1b": 1.3, "moe-1b": 1.3}
CHAT_OVER_BEST_PEER = 1.5
AUTO_OVER_OFF = {"chat": 1.3, "edit": 1.7, "chat-sampled": 1.15}
AUTO_OVER_OFF_ELSEWHERE = 0.97
INT4_OVER_Q4 = 1.4
W8A8_OVER_8_BITS = 1.7
W8A8_OVER_8_BITS_WITH_VNNI = 2.0
OVER_TRANSFORMERS = {"single": 2.0, "batch": 1.2, "mixed": 2.0}
GPT2_MIXED_OVER = {TRANSFORMERS: 1.5}  # not a model of our own decoder, so this tests only the scheduler
GPU_MIXED_OVER = {TRANSFORMERS: 3.0, VLLM: 1.2}
GPU_SHARE_OF_BANDWIDTH = 0.6
INT8_OVER_Q8 = 1.7
# A lead over every peer at this share of the limit also meets a 16-bit target on random ids.
SUFFICIENT_SHARE_OF_LIMIT = 0.7
SAMPLED_OVER_BATCH = 0.9
SERVED_OVER_IN_PROCESS = 0.9
FRONT_ENDS = {
    engines.OURS_THROUGH_TRITON: "Triton's gRPC",
    engines.OURS_THROUGH_TRITON_HTTP: "Triton's HTTP",
    engines.OURS_THROUGH_OPENAI: "the OpenAI API",
}
LAUNCH_SECONDS = 20
MEMORY_PER_WEIGHT_BYTE = 1.2
MEMORY_ALLOWANCE_BYTES = 800e6
DRAFT_COPY_BITS = 5

Status = Literal["met", "met at the limit", "missed"]


@dataclass(frozen=True)
class Verdict:
    name: str
    needed: str
    measured: str
    status: Status


def best_peer(measured: dict[str, Series], bits: int) -> Series | None:
    peers = (s for name, s in measured.items() if not ENGINES[name].is_ours and ENGINES[name].bits == bits)
    return max(peers, key=lambda series: series.speed, default=None)


def judge(results: Results, model: str) -> list[Verdict]:
    """One verdict for each target whose two sides were both measured."""
    if results.device == "cuda":
        return [*_on_mixed(results, model, GPU_MIXED_OVER), *_share_of_bandwidth(results, model)]
    if model == "gpt2":
        return list(_on_mixed(results, model, GPT2_MIXED_OVER))
    verdicts = [*_against_peers(results, model), *_against_ourselves(results, model)]
    return [verdict for verdict in verdicts if verdict] + list(_footprint(results, model))


def _on_mixed(results: Results, model: str, needed: dict[str, float]) -> Iterator[Verdict]:
    mixed = results.measured(model, "mixed")
    for peer, ratio in needed.items():
        if OURS in mixed and peer in mixed:
            yield _ratio(f"mixed ÷ {peer}", mixed[OURS], mixed[peer], ratio)


def _share_of_bandwidth(results: Results, model: str) -> Iterator[Verdict]:
    if ours := results.measured(model, "single").get(OURS):
        share = ours.speed * results.shapes[model].weight_bytes(16) / results.limits.bytes_per_second
        status: Status = "met" if share >= GPU_SHARE_OF_BANDWIDTH else "missed"
        yield Verdict("single, of the memory bandwidth", f"{GPU_SHARE_OF_BANDWIDTH:.0%}", f"{share:.0%}", status)


def _against_peers(results: Results, model: str) -> Iterator[Verdict | None]:
    def compare(name: str, ours: Series | None, peer: Series | None, needed: float) -> Verdict | None:
        if not (ours and peer):
            return None
        needed, remark = (
            needed if model in REFERENCE_MODELS else OVER_BEST_PEER_BY_MODEL.get(model, 1.0),
            f" {peer.engine}",
        )
        if ours.engine != OURS:
            return _ratio(name, ours, peer, needed, remark)
        fastest = best_peer(results.measured(model, ours.workload), bits=16) or peer
        share = ours.speed / results.limit(model, ours.workload, bits=16)
        at_limit = ours.speed > fastest.speed and share >= SUFFICIENT_SHARE_OF_LIMIT
        return _ratio(name, ours, peer, needed, f"{remark}, {share:.0%} of the limit", at_limit)

    for workload, needed in OVER_BEST_PEER.items():
        measured = results.measured(model, workload)
        peer = best_peer({name: series for name, series in measured.items() if not ENGINES[name].is_ik}, bits=16)
        yield compare(f"{workload} ÷ best peer but ik", measured.get(OURS), peer, needed)
    for workload, needed in OVER_TRANSFORMERS.items():
        measured = results.measured(model, workload)
        yield compare(f"{workload} ÷ transformers", measured.get(OURS), measured.get(TRANSFORMERS), needed)
    single, batch, chat = (results.measured(model, name) for name in ("single", "batch", "chat"))
    yield compare("chat ÷ best peer", chat.get(OURS_AUTO), best_peer(chat, bits=16), CHAT_OVER_BEST_PEER)
    yield compare("single, int8 ÷ llama.cpp Q8_0", single.get(OURS_INT8), single.get(LLAMACPP_Q8), INT8_OVER_Q8)
    yield compare("single, int4 ÷ best Q4_0", single.get(OURS_INT4), best_peer(single, bits=4), INT4_OVER_Q4)
    needed = W8A8_OVER_8_BITS_WITH_VNNI if "vnni" in results.hardware else W8A8_OVER_8_BITS
    yield compare("batch, w8a8 ÷ best 8-bit peer", batch.get(OURS_W8A8), best_peer(batch, bits=8), needed)


def _against_ourselves(results: Results, model: str) -> Iterator[Verdict | None]:
    for workload in WORKLOAD_NAMES:
        measured = results.measured(model, workload)
        if OURS_AUTO in measured and OURS in measured:
            needed = AUTO_OVER_OFF.get(workload, AUTO_OVER_OFF_ELSEWHERE)
            yield _ratio(f"{workload}, auto ÷ off", measured[OURS_AUTO], measured[OURS], needed)
    sampled, batch, mixed = (results.measured(model, name) for name in ("sampled", "batch", "mixed"))
    if OURS in sampled and OURS in batch:
        yield _ratio("sampled ÷ batch", sampled[OURS], batch[OURS], SAMPLED_OVER_BATCH)
    for engine, front_end in FRONT_ENDS.items():
        if engine in mixed and OURS in mixed:
            yield _ratio(f"mixed through {front_end} ÷ in process", mixed[engine], mixed[OURS], SERVED_OVER_IN_PROCESS)


def _ratio(name: str, ours: Series, other: Series, needed: float, remark: str = "", at_limit: bool = False) -> Verdict:
    ratio = ours.speed / other.speed
    measured = f"{ratio:.2f}x{remark}" + ("" if ours.run == other.run else " (separate runs)")
    if ours.run == other.run and len(ours.rounds) == len(other.rounds) > 1:
        by_round = [a / b for a, b in zip(ours.speeds, other.speeds, strict=True)]
        measured += f"; by round {min(by_round):.2f} to {max(by_round):.2f}"
    if ratio >= needed:
        return Verdict(name, f"{needed}x", measured, "met")
    return Verdict(name, f"{needed}x", measured, "met at the limit" if at_limit else "missed")


def _footprint(results: Results, model: str) -> Iterator[Verdict]:
    ours = [s for s in results.series if s.model == model and s.rounds and ENGINES[s.engine].is_ours]
    for engine in dict.fromkeys(series.engine for series in ours):
        own = [series for series in ours if series.engine == engine]
        workloads = {series.workload for series in own}
        # Taken from any of our rows, since a server's client cannot see the cache.
        kv_bytes = max(m.peak_kv_bytes for s in ours if s.workload in workloads for m in s.rounds)
        draft_bits = DRAFT_COPY_BITS if ENGINES[engine].speculates else 0
        weight_bytes = results.shapes[model].weight_bytes(ENGINES[engine].bits + draft_bits)
        allowed = MEMORY_PER_WEIGHT_BYTE * weight_bytes + kv_bytes + MEMORY_ALLOWANCE_BYTES
        used = max(measurement.peak_memory_bytes for series in own for measurement in series.rounds)
        yield _at_most(f"memory, {engine}", used / 1e6, allowed / 1e6, "MB")
        if engine == engines.OURS_THROUGH_TRITON and own[0].load_seconds:
            yield _at_most("launch to ready", own[0].load_seconds, LAUNCH_SECONDS, "s")


def _at_most(name: str, value: float, allowed: float, unit: str) -> Verdict:
    return Verdict(name, f"≤ {allowed:,.0f} {unit}", f"{value:,.0f} {unit}", "met" if value <= allowed else "missed")
