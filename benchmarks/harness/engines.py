"""The engines that can be measured, and the model files that each one needs."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.machine import has_bf16_arithmetic
from benchmarks.peers import peer_program, peers_folder, ready_marker, worker_environment
from benchmarks.workloads import WORKLOADS

OURS = "tideloop"
OURS_INT8 = "tideloop-int8"
OURS_THROUGH_TRITON = "tideloop-triton"
OURS_THROUGH_TRITON_HTTP = "tideloop-triton-http"
OURS_THROUGH_OPENAI = "tideloop-openai"
TRANSFORMERS = "transformers"
VLLM = "vllm"
LLAMACPP_Q8 = "llamacpp-q8"


@dataclass(frozen=True)
class Engine:
    name: str
    runner: str  # "module:class"
    weight_format: str
    bits: int = 16  # the class it competes in, even where a wider format runs faster
    peer: str | None = None  # whose environment it runs in, if not ours
    converter: str | None = None
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    device: str = "cpu"

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(OURS)

    @property
    def is_installed(self) -> bool:
        return self.peer is None or ready_marker(self.peer).exists()

    @property
    def python(self) -> str:
        return str(peer_program(self.peer)) if self.peer else sys.executable

    def model_files(self, model: str, source: Path) -> Path:
        """The folder to load, converted on first use."""
        if self.converter is None:
            return source
        folder = peers_folder() / "models" / model / f"{self.peer}-{self.weight_format}"
        if not folder.exists():
            print(f"Converting {model} for {self.name}", file=sys.stderr)
            unfinished = folder.with_suffix(".partial")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            command = [self.python, "-m", self.converter, str(source), str(unfinished), self.weight_format]
            subprocess.run(command, env=worker_environment(self.peer), check=True)
            unfinished.rename(folder)
        return folder


def _runner(name: str) -> str:
    return f"benchmarks.runners.{name.lower()}_runner:{name}Runner"


def _engines() -> list[Engine]:
    to_gguf, to_openvino = "benchmarks.peers.to_gguf", "benchmarks.peers.to_openvino"
    # Without bf16 instructions PyTorch emulates that type, several times slower than it runs fp32.
    torch_dtype, gguf_type = ("bfloat16", "bf16") if has_bf16_arithmetic() else ("float32", "f16")
    return [
        Engine(OURS, _runner("Tideloop"), "bfloat16"),
        Engine(OURS_INT8, _runner("Tideloop"), "int8", bits=8),
        Engine(OURS_THROUGH_TRITON, _runner("Triton"), "bfloat16", workloads=("mixed",)),
        Engine(OURS_THROUGH_TRITON_HTTP, _runner("Triton") + "OverHttp", "bfloat16", workloads=("mixed",)),
        Engine(OURS_THROUGH_OPENAI, _runner("OpenAI"), "bfloat16", workloads=("mixed",)),
        Engine(TRANSFORMERS, _runner("Transformers"), torch_dtype),
        Engine("llamacpp", _runner("LlamaCpp"), gguf_type, peer="llamacpp", converter=to_gguf),
        Engine(LLAMACPP_Q8, _runner("LlamaCpp"), "q8_0", bits=8, peer="llamacpp", converter=to_gguf),
        Engine("openvino", _runner("OpenVino"), "fp16", peer="openvino", converter=to_openvino),
        Engine("openvino-int8", _runner("OpenVino"), "int8", bits=8, peer="openvino", converter=to_openvino),
        Engine(VLLM, _runner("Vllm"), torch_dtype, peer="vllm"),
    ]


ENGINES = {engine.name: engine for engine in _engines()}


def engines_on(device: str) -> dict[str, Engine]:
    """On a GPU, the peers come from our own environment."""
    if device == "cpu":
        return ENGINES
    names = [OURS, TRANSFORMERS, VLLM] if find_spec("vllm") else [OURS, TRANSFORMERS]
    return {name: replace(ENGINES[name], weight_format="bfloat16", peer=None, device=device) for name in names}
