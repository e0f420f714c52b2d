"""The engines that can be measured, and the model files that each one needs."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.machine import has_bf16_arithmetic
from benchmarks.peers import (
    GGUF_DRAFT_FORMAT,
    IK_SERVER_VARIABLE,
    peer_program,
    peers_folder,
    ready_marker,
    worker_environment,
)
from benchmarks.workloads import NATURAL_WORKLOADS, WORKLOAD_NAMES, WORKLOADS

OURS = "tideloop"
OURS_AUTO = "tideloop-auto"
OURS_INT8 = "tideloop-int8"
OURS_W8A8 = "tideloop-w8a8"
OURS_INT4 = "tideloop-int4"
OURS_THROUGH_TRITON = "tideloop-triton"
OURS_THROUGH_TRITON_HTTP = "tideloop-triton-http"
OURS_THROUGH_OPENAI = "tideloop-openai"
TRANSFORMERS = "transformers"
VLLM = "vllm"
LLAMACPP = "llamacpp"
LLAMACPP_Q8 = "llamacpp-q8"
IK = "ik"


@dataclass(frozen=True)
class Engine:
    name: str
    runner: str  # "module:class"
    weight_format: str
    bits: int = 16  # the class it competes in, even where a wider format runs faster
    peer: str | None = None  # whose environment it runs in, if not ours
    file_type: str | None = None  # what `benchmarks.peers.to_<file_type>` writes, if it cannot load a checkpoint
    workloads: tuple[str, ...] = WORKLOAD_NAMES
    device: str = "cpu"
    speculates: bool = False
    draft_format: str | None = None  # of a copy of the model that it loads as its draft model

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(OURS)

    @property
    def is_ik(self) -> bool:
        return self.name.partition("-")[0] == IK

    @property
    def missing(self) -> str | None:
        """What the user must do before it can run."""
        if self.is_ik and not os.path.isfile(os.environ.get(IK_SERVER_VARIABLE, "")):
            return f"set {IK_SERVER_VARIABLE} to the path of ik_llama.cpp's llama-server"
        if self.peer and not ready_marker(self.peer).exists():
            return f"run `python -m benchmarks.install_peers {self.peer}`"
        return None

    @property
    def python(self) -> str:
        return str(peer_program(self.peer)) if self.peer else sys.executable

    def model_files(self, model: str, source: Path) -> Path:
        """The folder to load, converted on first use. That of a draft model lies beside it."""
        if self.file_type is None:
            return source
        if self.draft_format:
            self._convert(model, source, self.draft_format)
        return self._convert(model, source, self.weight_format)

    def _convert(self, model: str, source: Path, weight_format: str) -> Path:
        folder = peers_folder() / "models" / model / f"{self.file_type}-{weight_format}"
        if not folder.exists():
            print(f"Converting {model} to {folder.name}", file=sys.stderr)
            unfinished = folder.with_suffix(".partial")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            converter = f"benchmarks.peers.to_{self.file_type}"
            command = [self.python, "-m", converter, str(source), str(unfinished), weight_format]
            subprocess.run(command, env=worker_environment(self.peer), check=True)
            unfinished.rename(folder)
        return folder


def _runner(name: str, variant: str = "") -> str:
    return f"benchmarks.runners.{name.lower()}_runner:{name}Runner{variant}"


def _speculating(peer: Engine, drafter: str, draft_format: str | None = None) -> Engine:
    """An entry beside the plain one, so that the peer is credited with whichever is faster on each workload."""
    return replace(
        peer,
        name=f"{peer.name}-{drafter}",
        runner=f"{peer.runner}With{drafter.title()}",
        workloads=tuple(NATURAL_WORKLOADS),
        speculates=True,
        draft_format=draft_format,
    )


def _engines() -> list[Engine]:
    # Without bf16 instructions PyTorch emulates that type, several times slower than it runs fp32.
    torch_dtype, gguf_type = ("bfloat16", "bf16") if has_bf16_arithmetic() else ("float32", "f16")
    llamacpp = Engine(LLAMACPP, _runner("LlamaCpp"), gguf_type, peer=LLAMACPP, file_type="gguf")
    ik = replace(llamacpp, name=IK, runner=_runner("Ik"))  # it reads the files that llama.cpp writes
    openvino = Engine("openvino", _runner("OpenVino"), "fp16", peer="openvino", file_type="openvino")
    vllm = Engine(VLLM, _runner("Vllm"), torch_dtype, peer="vllm")
    return [
        Engine(OURS, _runner("Tideloop"), "bfloat16"),
        Engine(OURS_AUTO, _runner("Tideloop", "WithSpeculation"), "bfloat16", speculates=True),
        Engine(OURS_INT8, _runner("Tideloop"), "int8", bits=8),
        Engine(OURS_W8A8, _runner("Tideloop"), "w8a8", bits=8),
        Engine(OURS_INT4, _runner("Tideloop"), "int4", bits=4),
        Engine(OURS_THROUGH_TRITON, _runner("Triton"), "bfloat16", workloads=("mixed",)),
        Engine(OURS_THROUGH_TRITON_HTTP, _runner("Triton", "OverHttp"), "bfloat16", workloads=("mixed",)),
        Engine(OURS_THROUGH_OPENAI, _runner("OpenAI"), "bfloat16", workloads=("mixed",)),
        Engine(TRANSFORMERS, _runner("Transformers"), torch_dtype, workloads=tuple(WORKLOADS)),
        llamacpp,
        # Intel's bf16 instructions are slow, so there either type can win.
        *([replace(llamacpp, name="llamacpp-f16", weight_format="f16")] if gguf_type == "bf16" else []),
        _speculating(llamacpp, "lookup"),
        replace(llamacpp, name=LLAMACPP_Q8, weight_format="q8_0", bits=8),
        replace(llamacpp, name="llamacpp-q4", weight_format="q4_0", bits=4),
        ik,
        _speculating(ik, "lookup"),
        _speculating(ik, "draft", GGUF_DRAFT_FORMAT),
        replace(ik, name="ik-q8", weight_format="q8_0", bits=8),
        replace(ik, name="ik-q4", weight_format="q4_0", bits=4),
        openvino,
        _speculating(openvino, "lookup"),
        replace(openvino, name="openvino-int8", weight_format="int8", bits=8),
        vllm,
        _speculating(vllm, "lookup"),
    ]


ENGINES = {engine.name: engine for engine in _engines()}


def engines_on(device: str) -> dict[str, Engine]:
    """On a GPU, the peers come from our own environment."""
    if device == "cpu":
        return ENGINES
    names = [OURS, TRANSFORMERS, VLLM] if find_spec("vllm") else [OURS, TRANSFORMERS]
    return {name: replace(ENGINES[name], weight_format="bfloat16", peer=None, device=device) for name in names}
