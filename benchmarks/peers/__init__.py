"""Where the peers live, and the environment that keeps them quiet and on loopback.

Each `to_*` module writes a checkpoint in a peer's format, given `SOURCE DESTINATION FORMAT`.
"""

import os
from ctypes.util import find_library
from pathlib import Path

from benchmarks.machine import CORES_VARIABLE, usable_cores

CHECKOUT = Path(__file__).resolve().parents[2]
IK_SERVER_VARIABLE = "TIDELOOP_IK_SERVER"  # the path of ik_llama.cpp's `llama-server`, which no registry has
GGUF_DRAFT_FORMAT = "q4_0"

PRIVATE_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def peers_folder() -> Path:
    return Path(os.environ.get("TIDELOOP_PEERS", CHECKOUT / ".peers")).resolve()


def peer_program(peer: str, program: str = "python") -> Path:
    return peers_folder() / peer / "bin" / program


def ready_marker(peer: str) -> Path:
    """Written last, so that a half-installed peer, whose telemetry may still be on, is never run."""
    return peers_folder() / peer / "ready"


def worker_environment(peer: str | None) -> dict[str, str]:
    """For a process that runs our engine or a peer. Its model is already on disk."""
    environment = {**os.environ, **PRIVATE_ENVIRONMENT, "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(CHECKOUT)}
    environment[CORES_VARIABLE] = str(usable_cores())
    if peer == "llamacpp":  # its weights get transparent huge pages, as ours do
        environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    return environment | _vllm_environment() if peer == "vllm" else environment


def _vllm_environment() -> dict[str, str]:
    folder = peers_folder() / "vllm"
    # vLLM's CPU guide asks for both; tcmalloc comes from the system (Debian: libtcmalloc-minimal4).
    libraries = [find_library("tcmalloc_minimal"), *map(str, folder.glob("lib/libiomp5.so"))]
    return {
        "LD_PRELOAD": ":".join(filter(None, libraries)),
        # One process, so that no core is set aside for a front end that polls.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "OMP_NUM_THREADS": str(usable_cores()),
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache" / "inductor"),
    }
