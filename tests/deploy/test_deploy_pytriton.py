"""The proxy and the server's life cycle, on a real Triton and a model whose timing the test controls."""

import asyncio
import contextlib
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from pytriton.decorators import batch
from pytriton.model_config import Tensor
from tritonclient.utils import InferenceServerException

from deploy import DeployPyTriton, ServerError
from tests.serving import PATIENCE_S, PROTOCOLS, Client, Ports, is_gone, wait_until
from triton_models import ErrorCode, NonBlockingDeployable, NonBlockingModel, TritonError

MAX_IN_FLIGHT = 200


class Echo(NonBlockingDeployable):
    """Returns its prompts, except for a few that ask it to wait or to fail."""

    get_triton_input = (Tensor(name="prompts", shape=(-1,), dtype=bytes),)
    get_triton_output = (Tensor(name="sentences", shape=(-1,), dtype=bytes),)
    failure = None

    def __init__(self):
        self.released = threading.Event()
        self.held = 0

    @batch
    def triton_infer_fn(self, prompts):
        return {"sentences": prompts}

    def non_blocking_models(self, name):
        return [
            NonBlockingModel(name, self.get_triton_input, self.get_triton_output, self.echo),
            NonBlockingModel(f"{name}_upper", self.get_triton_input, self.get_triton_output, self.upper),
        ]

    async def upper(self, inputs):
        return {"sentences": np.array([[inputs["prompts"][0, 0].upper()]], dtype=object)}

    async def echo(self, inputs):
        command, _, argument = inputs["prompts"][0, 0].decode().partition(" ")
        if command == "hold":
            self.held += 1
            try:
                while not self.released.is_set():
                    await asyncio.sleep(0.05)
            finally:
                self.held -= 1
        elif command == "refuse":
            raise TritonError(f"refused {argument}")
        elif command == "busy":
            raise TritonError("busy", ErrorCode.UNAVAILABLE)
        elif command == "crash":
            raise KeyError("a bug")
        elif command == "give_up":
            raise asyncio.CancelledError
        elif command == "list":
            return {"sentences": ["not", "an", "array"]}
        return {"sentences": inputs["prompts"]}


def deploy(model, ports, **options):
    server = DeployPyTriton(
        "llm", model=model, http_port=ports.http, grpc_port=ports.grpc, metrics_port=ports.metrics, **options
    )
    server.deploy()
    return server


@contextlib.contextmanager
def running(model, **options):
    """A server, its client, and the processes that it started: Triton first."""
    ports = Ports.free()
    earlier = set(psutil.Process().children(recursive=True))
    server = deploy(model, ports, **options)
    try:
        # A stock PyTriton dies with the thread that started it.
        with ThreadPoolExecutor() as short_lived:
            short_lived.submit(server.run).result()
        (triton,) = set(psutil.Process().children()) - earlier
        yield server, Client(ports), [triton, *triton.children(recursive=True)]
    finally:
        server.stop()


@pytest.fixture(scope="module")
def shared():
    with running(Echo(), max_requests_in_flight=MAX_IN_FLIGHT) as started:
        yield started


@pytest.fixture
def client(shared):
    return shared[1]


@pytest.fixture
def echo(shared):
    model = shared[0].model
    yield model
    model.released.set()
    wait_until(lambda: model.held == 0)
    model.released.clear()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_text_survives_the_round_trip(client, protocol):
    prompts = ["plain", "", "nul\0inside", "trailing nuls\0\0", "naïve 潮 🌊", "long" * 500_000]
    assert client.ask(prompts, protocol) == prompts
    assert client.ask([""], protocol) == [""]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_request_is_answered_while_an_earlier_one_still_runs(client, echo, protocol):
    slow = client.start(["hold"])
    wait_until(lambda: echo.held == 1)
    assert client.ask(["quick"], protocol) == ["quick"]
    assert not slow.texts.done()
    echo.released.set()
    assert slow.result() == ["hold"]


def test_one_server_offers_several_models(client):
    assert Client(client.ports, "llm_upper").ask(["shout"]) == ["SHOUT"]


def test_requests_past_the_limit_are_refused_and_the_rest_get_their_own_answers(client, echo):
    calls = [client.start([f"hold {index}"]) for index in range(MAX_IN_FLIGHT)]
    wait_until(lambda: echo.held == MAX_IN_FLIGHT)
    with pytest.raises(InferenceServerException, match=f"UNAVAILABLE.*limit of {MAX_IN_FLIGHT} requests"):
        client.ask(["one too many"])
    echo.released.set()
    assert [call.result() for call in calls] == [[f"hold {index}"] for index in range(MAX_IN_FLIGHT)]
    assert client.ask(["room again"]) == ["room again"]


def test_a_grpc_cancel_cancels_only_its_own_task(client, echo):
    # More in all than the limit in flight, so a cancelled request that kept its place would show.
    for _ in range(3):
        kept, *dropped = [client.start(["hold"]) for _ in range(MAX_IN_FLIGHT // 2)]
        wait_until(lambda: echo.held == MAX_IN_FLIGHT // 2)
        for call in dropped:
            call.cancel()
        wait_until(lambda: echo.held == 1)
        echo.released.set()
        assert kept.result() == ["hold"]
        echo.released.clear()


@pytest.mark.parametrize(
    ("prompt", "http_status", "grpc_status", "message"),
    [
        ("refuse 潮\0!", "400", "INVALID_ARGUMENT", "refused 潮\\0!"),
        ("busy", "503", "UNAVAILABLE", "busy"),
        ("crash", "500", "INTERNAL", "KeyError: 'a bug'"),
        ("give_up", "500", "INTERNAL", "CancelledError"),
        ("list", "500", "INTERNAL", "the model's outputs are not valid tensors"),
    ],
)
def test_an_error_has_its_status_and_fails_one_request(client, echo, prompt, http_status, grpc_status, message):
    bystander = client.start(["hold"])
    wait_until(lambda: echo.held == 1)
    for protocol, status in (("http", http_status), ("grpc", f"StatusCode.{grpc_status}")):
        with pytest.raises(InferenceServerException) as raised:
            client.ask([prompt], protocol)
        assert raised.value.status() == status
        assert raised.value.message().startswith(message)
    echo.released.set()
    assert bystander.result() == ["hold"]


def test_it_listens_only_on_loopback_and_on_the_given_ports(shared, client):
    listening = {
        (connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port)
        for process in shared[2]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {("127.0.0.1", port) for port in vars(client.ports).values()}


def test_shared_memory_cannot_outlive_the_server(shared):
    mappings = Path(f"/proc/{shared[2][0].pid}/maps").read_text().splitlines()
    regions = [mapping for mapping in mappings if "/dev/shm/" in mapping]
    assert regions
    assert all(region.endswith("(deleted)") for region in regions)


def test_clients_cannot_administer_the_server(client):
    with client.http() as http:
        for api in (http, client.grpc):
            with pytest.raises(InferenceServerException, match="not allowed"):
                api.unload_model("llm")
            for call in (api.get_log_settings, api.get_trace_settings, api.get_system_shared_memory_status):
                with pytest.raises(InferenceServerException, match="restricted"):
                    call()


def test_stop_fails_waiting_clients_and_leaves_nothing_behind(tmp_path, monkeypatch):
    # Longer than a Unix socket's address may be.
    temporary = tmp_path / ("long" * 30)
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with running(Echo()) as (server, client, processes), ThreadPoolExecutor() as threads:
        serving = threads.submit(server.serve)
        waiting = [threads.submit(client.ask, ["hold"], protocol) for protocol in PROTOCOLS]
        wait_until(lambda: server.model.held == 2)
        server.stop()
        assert serving.result(PATIENCE_S) is None
        for call in waiting:
            with pytest.raises(InferenceServerException, match="shutting down"):
                call.result(PATIENCE_S)
    assert server.model.held == 0
    assert all(is_gone(process) for process in processes)
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("victim", "message"),
    [("triton", "killed by signal 9"), ("proxy", "Python process exited"), ("model", "out of order")],
)
def test_serve_raises_when_a_part_fails_and_no_client_is_left_waiting(victim, message):
    with running(Echo()) as (server, client, processes):
        waiting = client.start(["hold"])
        wait_until(lambda: server.model.held == 1)
        if victim == "model":
            server.model.failure = RuntimeError("out of order")
        else:
            processes[0 if victim == "triton" else 1].kill()
        with pytest.raises(ServerError, match=message):
            server.serve()
        with pytest.raises(InferenceServerException):
            waiting.result()
    wait_until(lambda: all(is_gone(process) for process in processes))


def test_a_model_that_triton_rejects_is_an_error_with_tritons_reason():
    model = Echo()
    model.get_triton_input = (Tensor(name="prompts", shape=(-7,), dtype=bytes),)
    with pytest.raises(ServerError, match=r"Triton exited with status 1: .*dimension"):
        deploy(model, Ports.free()).run()


def test_a_port_in_use_is_named():
    ports = Ports.free()
    with (
        socket.create_server(("127.0.0.1", ports.grpc)),
        pytest.raises(ServerError, match=f"gRPC on 127.0.0.1:{ports.grpc}: the port is in use"),
    ):
        deploy(Echo(), ports)


def test_either_protocol_can_be_turned_off():
    with running(Echo(), allow_http=False) as (_, client, _):
        assert client.ask(["still here"]) == ["still here"]
        with pytest.raises(ConnectionRefusedError):
            client.ask(["not here"], "http")
    with pytest.raises(ValueError, match="at least one of HTTP and gRPC"):
        deploy(Echo(), Ports.free(), allow_http=False, allow_grpc=False)
