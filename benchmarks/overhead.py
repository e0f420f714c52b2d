"""Python's share of a decode step: all of the engine's time that is not inside the backend's call."""

import statistics
import time
from itertools import pairwise

from huggingface_hub.utils.tqdm import disable_progress_bars

from benchmarks.machine import describe_hardware
from benchmarks.models import model_folder, word_token_ids
from benchmarks.report import table
from benchmarks.runners.tideloop_runner import sampling_params
from benchmarks.workloads import Lengths, Workload
from engine import DynamicInferenceEngine
from engine.backends.protocol import Backend, Batch
from engine.config import EngineConfig
from engine.execution.loading import load_model
from engine.sampling.rows import Sampled, SamplingRows

BATCH_SIZES = (1, 8, 32, 128)
LENGTHS = Lengths(8, 32)


def record_steps(backend: Backend) -> list[tuple[int, float, float]]:
    """From now on, each step appends its number of tokens, start and end."""
    steps: list[tuple[int, float, float]] = []
    run_step = backend.step

    def timed_step(batch: Batch, rows: SamplingRows) -> Sampled:
        start = time.perf_counter()
        sampled = run_step(batch, rows)
        steps.append((len(batch.tokens), start, time.perf_counter()))
        return sampled

    backend.step = timed_step  # type: ignore[method-assign]
    return steps


def main() -> None:
    disable_progress_bars()
    folder = model_folder("135m")
    config = EngineConfig(device="cpu", max_batch_size=max(BATCH_SIZES), speculation="off")
    model = load_model(folder, config)
    steps, token_ids, rows = record_steps(model.backend), word_token_ids(folder), []
    with DynamicInferenceEngine(model, config) as engine:
        print(f"{describe_hardware()}; {engine.description}\n")
        for size in BATCH_SIZES:
            steps.clear()
            requests = Workload("overhead", (LENGTHS,) * size).requests(token_ids, str(size))
            engine.generate([request.prompt for request in requests], sampling_params(LENGTHS[1]))
            decodes = [(start, end) for tokens, start, end in steps if tokens == size]
            inside = statistics.median(end - start for start, end in decodes)
            outside = statistics.median(after[0] - before[1] for before, after in pairwise(decodes))
            share = outside / (inside + outside)
            rows.append([str(size), f"{inside * 1e3:.2f}", f"{outside * 1e3:.2f}", f"{share:.1%}"])
    print(table(("Requests", "Backend, ms", "Python, ms", "Python's share"), rows))


if __name__ == "__main__":
    main()
