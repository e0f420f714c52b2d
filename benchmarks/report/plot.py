"""Results as a picture: a panel per model and workload, a bar per engine."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness.engines import ENGINES
from benchmarks.harness.results import Results
from benchmarks.workloads import WORKLOAD_NAMES, WORKLOADS

OUR_COLOR, PEER_COLOR = "#0b7285", "#adb5bd"
HATCHES = {8: "//", 4: "xx"}  # by bits


def save_plot(results: Results, path: Path) -> None:
    measured = [series for series in results.series if series.rounds]
    if not measured:
        return
    models = list(dict.fromkeys(series.model for series in measured))
    workloads = [name for name in WORKLOAD_NAMES if any(series.workload == name for series in measured)]
    engines = [name for name in ENGINES if any(series.engine == name for series in measured)]
    engines.sort(key=lambda name: -ENGINES[name].bits)

    size = (max(8, 1.2 + 2.6 * len(workloads)), 0.8 + len(models) * (0.8 + 0.25 * len(engines)))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(models), len(workloads), sharey=True, squeeze=False)
    for row, model in zip(panels, models, strict=True):
        for panel, workload in zip(row, workloads, strict=True):
            _draw_panel(panel, results, model, workload, engines)
    legend = "Generated tokens/s, median and range. Hatched: 8 bits. Crossed: 4 bits. Dashed: the limit at 16 bits."
    figure.suptitle(f"{legend}\n{results.hardware}", fontsize=10)
    figure.savefig(path, dpi=130)


def _draw_panel(panel: Axes, results: Results, model: str, workload: str, engines: list[str]) -> None:
    panel.set_yticks(range(len(engines)), engines)
    panel.set_ylim(len(engines) - 0.4, -0.6)
    panel.set_title(f"{model}, {workload}", fontsize=10)
    panel.spines[["top", "right"]].set_visible(False)
    measured = results.measured(model, workload)
    if not measured:
        panel.set_xticks([])
        panel.text(0.5, 0.5, "not measured", ha="center", color="gray", transform=panel.transAxes)
        return
    for name, series in measured.items():
        bar = panel.barh(
            engines.index(name),
            series.speed,
            xerr=[[series.speed - min(series.speeds)], [max(series.speeds) - series.speed]],
            color=OUR_COLOR if ENGINES[name].is_ours else PEER_COLOR,
            hatch=HATCHES.get(ENGINES[name].bits),
            edgecolor="white",
        )
        panel.bar_label(bar, [f"{series.speed:.{0 if series.speed >= 100 else 1}f}"], padding=3, fontsize=8)
    if workload in WORKLOADS:
        panel.axvline(results.limit(model, workload, bits=16), color="gray", linestyle="--", linewidth=1)
    panel.margins(x=0.15)
