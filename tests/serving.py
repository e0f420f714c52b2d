"""Real Triton clients and launcher processes for the serving tests."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from deploy import DeployPyTriton
from engine import InferenceEngine
from tests.waiting import TIMEOUT_S, wait_until
from triton_models import LLMDeployable

REPOSITORY = Path(__file__).parent.parent
LAUNCHER = (sys.executable, "-m", "deploy.serve_triton")
PROTOCOLS = ("http", "grpc")


@dataclass(frozen=True)
class Ports:
    http: int
    grpc: int
    metrics: int
    openai: int

    @classmethod
    def free(cls) -> "Ports":
        with contextlib.ExitStack() as stack:
            listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
            return cls(*(listener.getsockname()[1] for listener in listeners))

    @property
    def flags(self) -> list[str]:
        return [
            f"--triton_port={self.http}",
            f"--grpc_port={self.grpc}",
            f"--metrics_port={self.metrics}",
            f"--server_port={self.openai}",
        ]


def fetch(port: int, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> tuple[int, str]:
    """The status and text of a GET, or with a body of a JSON POST."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **(headers or {})}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
    try:
        reply = urllib.request.urlopen(request, timeout=TIMEOUT_S)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def request_tensors(prompts: Sequence[str | bytes], **parameters: Any) -> dict[str, np.ndarray]:
    """Tensors as NeMo's clients send them. A parameter is one value, or a list with one per prompt."""
    encoded = [[prompt.encode() if isinstance(prompt, str) else prompt] for prompt in prompts]
    tensors = {"prompts": np.array(encoded, dtype=object)}
    for name, value in parameters.items():
        column = np.array(value if isinstance(value, list) else [value] * len(prompts))
        column = column.astype(np.float32) if column.dtype == np.float64 else column
        tensors[name] = column.reshape(len(prompts), -1)
    return tensors


@dataclass(frozen=True)
class Call:
    """A gRPC call in flight."""

    texts: Future[list[str]]
    cancel: Callable[[], object]

    def result(self) -> list[str]:
        return self.texts.result(TIMEOUT_S)


class Client:
    """Asks one model for text, through `tritonclient`."""

    def __init__(self, ports: Ports, model_name: str = "llm") -> None:
        self.ports = ports
        self.model_name = model_name
        self.grpc = tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{ports.grpc}")

    def http(self) -> tritonclient.http.InferenceServerClient:
        return tritonclient.http.InferenceServerClient(f"127.0.0.1:{self.ports.http}", network_timeout=TIMEOUT_S)

    def ask(self, prompts: Sequence[str | bytes], protocol: str = "grpc", **parameters: Any) -> list[str]:
        if protocol == "grpc":
            return self.start(prompts, **parameters).result()
        with self.http() as client:
            return _texts(client.infer(self.model_name, triton_inputs(tritonclient.http, prompts, parameters)))

    def start(self, prompts: Sequence[str | bytes], **parameters: Any) -> Call:
        texts: Future[list[str]] = Future()

        def finish(result: Any, error: Exception | None) -> None:
            if error is None:
                texts.set_result(_texts(result))
            else:
                texts.set_exception(error)

        call = self.grpc.async_infer(self.model_name, triton_inputs(tritonclient.grpc, prompts, parameters), finish)
        return Call(texts, call.cancel)


def triton_inputs(protocol: Any, prompts: Sequence[str | bytes], parameters: dict[str, Any]) -> list[Any]:
    return [
        protocol.InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype)).set_data_from_numpy(tensor)
        for name, tensor in request_tensors(prompts, **parameters).items()
    ]


def _texts(result: Any) -> list[str]:
    return [row[0].decode() for row in result.as_numpy("sentences")]


def examples(page: str, language: str) -> list[str]:
    """The code blocks of a page of the manual."""
    return re.findall(f"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)


class Launcher:
    """`python -m deploy.serve_triton`, in a process group of its own as under a shell."""

    def __init__(
        self,
        model: str,
        *flags: str,
        ports: Ports | None = None,
        command: Sequence[str] = LAUNCHER,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.ports = ports or Ports.free()
        self.openai_url = f"http://127.0.0.1:{self.ports.openai}/v1"
        self._lines: list[str] = []
        self.process = subprocess.Popen(
            [*command, "-hp", str(model), *self.ports.flags, *flags],
            cwd=REPOSITORY,
            env={**os.environ, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def output(self) -> str:
        return "".join(self._lines)

    def read_until(self, text: str) -> None:
        wait_until(lambda: text in self.output or not self._reader.is_alive())
        assert text in self.output, f"the launcher ended without printing {text!r}:\n{self.output}"

    def wait_until_ready(self) -> None:
        self.read_until("Ctrl-C stops the server.")

    def descendants(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait(self) -> int:
        status = self.process.wait(TIMEOUT_S)
        self._reader.join(TIMEOUT_S)
        return status

    def _read(self) -> None:
        with self.process.stdout as lines:
            for line in lines:
                self._lines.append(line)


@contextlib.contextmanager
def launch(model: str, *flags: str, **options: Any) -> Iterator[Launcher]:
    launcher = Launcher(model, *flags, **options)
    try:
        yield launcher
    finally:
        launcher.process.send_signal(signal.SIGINT)
        try:
            launcher.wait()
        finally:
            launcher.process.kill()


def is_gone(process: psutil.Process) -> bool:
    try:
        # An orphan stays a zombie in a container whose first process reaps nothing.
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def serve(engine: InferenceEngine, **options: Any) -> Iterator[Client]:
    """Serves an engine of this process as the launcher would, so a test can watch both ends."""
    ports = Ports.free()
    server = DeployPyTriton("llm", model=LLMDeployable(engine), http_port=ports.http, grpc_port=ports.grpc, **options)
    server.deploy()
    try:
        server.run()
        yield Client(ports)
    finally:
        server.stop()
