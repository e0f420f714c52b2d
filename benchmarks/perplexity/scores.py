"""The log-probs of windows of tokens in one weight format, from tideloop or llama.cpp."""

import json
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.harness.engines import ENGINES, LLAMACPP
from benchmarks.peers import worker_environment
from engine import DynamicInferenceEngine, SamplingParams
from engine.config import EngineConfig
from engine.execution.loading import load_model

Windows = list[list[int]]


@dataclass(frozen=True)
class Scores:
    engine: str
    weight_format: str
    weight_bytes: int
    log_probs: np.ndarray  # by window, of each token after its first

    @property
    def perplexity(self) -> float:
        return float(np.exp(-self.log_probs.mean()))

    def rise_over(self, reference: "Scores") -> tuple[float, float]:
        """The relative rise in perplexity and its standard error, over windows, as their tokens are not independent."""
        losses = (reference.log_probs - self.log_probs).mean(axis=1)
        ratio = float(np.exp(losses.mean()))
        return ratio - 1, ratio * float(losses.std(ddof=1) / np.sqrt(len(losses)))


def score_with_tideloop(folder: Path, weight_format: str, windows: Windows) -> Scores:
    quantization = None if weight_format == "bfloat16" else weight_format
    config = EngineConfig(device="cpu", dtype="bfloat16", quantization=quantization, speculation="off")
    model = load_model(folder, config)
    with DynamicInferenceEngine(model, config) as engine:
        results = engine.generate(windows, SamplingParams(num_tokens_to_generate=0, return_log_probs=True))
    if error := next((result.error for result in results if result.error), None):
        raise RuntimeError(f"tideloop could not score a window: {error}")
    log_probs = np.array([result.prompt_log_probs for result in results])
    return Scores("tideloop", weight_format, model.backend.weight_bytes, log_probs)


def score_with_llamacpp(model: str, folder: Path, weight_format: str, windows: Windows) -> Scores:
    peer = replace(ENGINES[LLAMACPP], weight_format=weight_format)
    files = peer.model_files(model, folder)
    command = [peer.python, "-m", "benchmarks.perplexity.llamacpp_scorer", str(files), weight_format]
    environment = worker_environment(peer.peer)
    scorer = subprocess.run(command, input=json.dumps(windows), env=environment, capture_output=True, text=True)
    if scorer.returncode:
        raise RuntimeError(f"llama.cpp could not score {files}: {scorer.stderr[-1000:]}")
    file_bytes = (files / "model.gguf").stat().st_size
    return Scores("llama.cpp", weight_format, file_bytes, np.array(json.loads(scorer.stdout)))
