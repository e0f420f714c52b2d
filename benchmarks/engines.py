"""The engines that can be measured, and the model files that each one needs."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.machine import has_bf16_arithmetic
from benchmarks.models import model_folder
from benchmarks.peers import peer_program, peers_folder, ready_marker, worker_environment
from benchmarks.workloads import WORKLOADS

OURS = "tideloop"
OURS_INT8 = "tideloop-int8"
OURS_THROUGH_TRITON = "tideloop-triton"
OURS_THROUGH_OPENAI = "tideloop-openai"
TRANSFORMERS = "transformers"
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

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(OURS)

    @property
    def is_installed(self) -> bool:
        return self.peer is None or ready_marker(self.peer).exists()

    @property
    def python(self) -> str:
        return str(peer_program(self.peer)) if self.peer else sys.executable

    def model_files(self, model: str) -> Path:
        """The folder to load, converted on first use."""
        source = model_folder(model)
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


def _engines() -> list[Engine]:
    ours = "benchmarks.runners.tideloop_runner:TideloopRunner"
    triton = "benchmarks.runners.triton_runner:TritonRunner"
    openai = "benchmarks.runners.openai_runner:OpenAIRunner"
    transformers = "benchmarks.runners.transformers_runner:TransformersRunner"
    llamacpp = "benchmarks.runners.llamacpp_runner:LlamaCppRunner"
    openvino = "benchmarks.runners.openvino_runner:OpenVinoRunner"
    vllm = "benchmarks.runners.vllm_runner:VllmRunner"
    to_gguf, to_openvino = "benchmarks.converters.to_gguf", "benchmarks.converters.to_openvino"
    # Without bf16 instructions PyTorch emulates that type, several times slower than it runs fp32.
    torch_dtype, gguf_type = ("bfloat16", "bf16") if has_bf16_arithmetic() else ("float32", "f16")
    return [
        Engine(OURS, ours, "bfloat16"),
        Engine(OURS_INT8, ours, "int8", bits=8),
        Engine(OURS_THROUGH_TRITON, triton, "bfloat16", workloads=("mixed",)),
        Engine(OURS_THROUGH_OPENAI, openai, "bfloat16", workloads=("mixed",)),
        Engine(TRANSFORMERS, transformers, torch_dtype),
        Engine("llamacpp", llamacpp, gguf_type, peer="llamacpp", converter=to_gguf),
        Engine(LLAMACPP_Q8, llamacpp, "q8_0", bits=8, peer="llamacpp", converter=to_gguf),
        Engine("openvino", openvino, "fp16", peer="openvino", converter=to_openvino),
        Engine("openvino-int8", openvino, "int8", bits=8, peer="openvino", converter=to_openvino),
        Engine("vllm", vllm, torch_dtype, peer="vllm"),
    ]


ENGINES = {engine.name: engine for engine in _engines()}
