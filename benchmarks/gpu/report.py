"""The measurements as Markdown, with the targets beside them."""

from statistics import median

Rates = dict[str, dict[str, list[float]]]  # tokens per second, by engine, workload and round


def report(rates: Rates, workloads: list[str], step_bytes: int, bandwidth: float | None) -> str:
    lines = ["| Tokens/s: median (range) | " + " | ".join(workloads) + " |", "|-" * (len(workloads) + 1) + "|"]
    for engine, by_workload in rates.items():
        lines.append(f"| {engine} | " + " | ".join(_cell(by_workload.get(name)) for name in workloads) + " |")
    lines.append("")
    ours = rates.get("tideloop", {})
    for peer, target in (("transformers", "target 3"), ("vllm", "goal 1.2")):
        if "mixed" in ours and "mixed" in rates.get(peer, {}):
            lines.append(f"mixed: {median(ours['mixed']) / median(rates[peer]['mixed']):.2f} times {peer} ({target})")
    if bandwidth and "single" in ours:
        share = median(ours["single"]) * step_bytes / bandwidth
        lines.append(f"single: {share:.0%} of the memory bandwidth of {bandwidth / 1e9:.0f} GB/s (target 60%)")
    return "\n".join(lines)


def _cell(rounds: list[float] | None) -> str:
    return f"{median(rounds):.0f} ({min(rounds):.0f} to {max(rounds):.0f})" if rounds else "failed"
