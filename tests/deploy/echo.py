"""A model whose timing a test controls, and a real Triton to run it on."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from pytriton.model_config import Tensor

from deploy import DeployPyTriton
from tests.serving import Client, Ports, is_gone
from triton_models import ErrorCode, NonBlockingDeployable, NonBlockingModel, TritonError

PROMPTS = (Tensor(name="prompts", shape=(-1,), dtype=bytes),)
SENTENCES = (Tensor(name="sentences", shape=(-1,), dtype=bytes),)


class Echo(NonBlockingDeployable):
    """Returns its prompts, except for a few that ask it to wait or to fail."""

    get_triton_input = PROMPTS
    get_triton_output = SENTENCES
    triton_infer_fn = None
    failure = None

    def __init__(self, with_stream=False):
        self.with_stream = with_stream
        self.released = threading.Event()
        self.held = 0
        self.parts_made = 0

    def non_blocking_models(self, name, streaming=False):
        unary = NonBlockingModel(name, self.get_triton_input, self.get_triton_output, self.echo)
        stream = NonBlockingModel(f"{name}_stream", PROMPTS, SENTENCES, self.stream, decoupled=True, batched=False)
        return [unary, stream] if self.with_stream else [unary]

    async def echo(self, call):
        command, _, argument = call.inputs["prompts"][0, 0].decode(errors="replace").partition(" ")
        if command == "hold":
            with self._holding():
                while not self.released.is_set():
                    await asyncio.sleep(0.05)
        elif command == "refuse":
            raise TritonError(f"refused {argument}")
        elif command == "busy":
            raise TritonError("busy", ErrorCode.UNAVAILABLE)
        elif command == "crash":
            raise KeyError("a bug")
        elif command == "give_up":
            raise asyncio.CancelledError
        elif command == "list":
            yield {"sentences": ["not", "an", "array"]}
        elif command == "scores":
            yield {"scores": np.arange(int(argument), dtype=np.float32)[None]}
        elif command == "bytes":
            yield {"sentences": np.array([[b"x" * int(argument)]], dtype=object)}
        yield {"sentences": call.inputs["prompts"]}

    async def stream(self, call):
        """One reply per word."""
        for word in call.inputs["prompts"][0].decode().split():
            if word == "refuse":
                raise TritonError("refused")
            if word in ("drip", "flood"):
                with self._holding():
                    while not self.released.is_set():
                        self.parts_made += 1
                        yield _sentence(word if word == "drip" else "x" * 100_000)
                        await asyncio.sleep(0.02 if word == "drip" else 0)
            yield _sentence(f"{call.id} {call.parameters['size']!r}" if word == "call" else word)

    @contextlib.contextmanager
    def _holding(self):
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1


def _sentence(text):
    return {"sentences": np.array([text.encode()], dtype=object)}


def deploy(model, ports, **options):
    server = DeployPyTriton(
        "llm", model=model, http_port=ports.http, grpc_port=ports.grpc, metrics_port=ports.metrics, **options
    )
    server.deploy()
    return server


@contextlib.contextmanager
def running(model, ports=None, **options):
    """A server, its client, and the processes that it started: Triton, its Python processes, the watchdog."""
    ports = ports or Ports.free()
    earlier = set(psutil.Process().children())
    server = deploy(model, ports, **options)
    try:
        # A stock PyTriton dies with the thread that started it.
        with ThreadPoolExecutor() as short_lived:
            short_lived.submit(server.run).result()
        started = set(psutil.Process().children()) - earlier
        (triton,) = [process for process in started if process.name() == "tritonserver"]
        processes = [triton, *triton.children(), *(started - {triton})]
        regions = [Path(file.path) for file in triton.memory_maps() if file.path.startswith("/dev/shm/")]
        yield server, Client(ports), processes
    finally:
        server.stop()
    assert all(is_gone(process) for process in processes)
    assert regions and not any(region.exists() for region in regions)
