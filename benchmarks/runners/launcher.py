"""Our launcher as a child process, for the runners that call it over loopback."""

import subprocess
import sys
from pathlib import Path

from benchmarks.runners.loopback import LOOPBACK, free_ports, wait_until_healthy
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS

MODEL_NAME = "llm"


class Launcher:
    """Ready for requests once built."""

    def __init__(self, folder: Path | str, weight_format: str, device: str) -> None:
        http_port, grpc_port, metrics_port, openai_port = free_ports(4)
        self.triton_ports = {"http": http_port, "grpc": grpc_port}
        self.openai_url = f"http://{LOOPBACK}:{openai_port}/v1"
        flags = {
            "hf_model_id_path": folder,
            "torch_dtype": weight_format,
            "device": device,
            "max_batch_size": MAX_CONCURRENT_REQUESTS,
            "speculation": "off",  # these two as in the runner that it is set against
            "prefix_cache_bytes": 0,
            "triton_model_name": MODEL_NAME,
            "triton_port": http_port,
            "grpc_port": grpc_port,
            "metrics_port": metrics_port,
            "server_port": openai_port,
        }
        command = [sys.executable, "-m", "deploy.serve_triton", *(f"--{k}={v}" for k, v in flags.items())]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        wait_until_healthy(self._process, f"{self.openai_url}/health")  # it answers for Triton too

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
