"""Our launcher as a child process, for the runners that call it over loopback."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.workloads import MAX_CONCURRENT_REQUESTS

LOOPBACK = "127.0.0.1"
MODEL_NAME = "llm"


class Launcher:
    """Ready for requests once built."""

    def __init__(self, folder: Path | str, weight_format: str, device: str) -> None:
        http_port, grpc_port, metrics_port, openai_port = _free_ports(4)
        self.triton_ports = {"http": http_port, "grpc": grpc_port}
        self.openai_url = f"http://{LOOPBACK}:{openai_port}/v1"
        flags = {
            "hf_model_id_path": folder,
            "torch_dtype": weight_format,
            "device": device,
            "max_batch_size": MAX_CONCURRENT_REQUESTS,
            "triton_model_name": MODEL_NAME,
            "triton_port": http_port,
            "grpc_port": grpc_port,
            "metrics_port": metrics_port,
            "server_port": openai_port,
        }
        command = [sys.executable, "-m", "deploy.serve_triton", *(f"--{k}={v}" for k, v in flags.items())]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        self._wait_until_ready()

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _wait_until_ready(self) -> None:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self._process.poll() is None:
            with suppress(OSError), without_proxy.open(f"{self.openai_url}/health"):  # it answers for Triton too
                return
            time.sleep(0.1)
        raise RuntimeError(f"the launcher ended with status {self._process.returncode}")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
