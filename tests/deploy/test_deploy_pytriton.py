"""The proxy and the server's life cycle, on a real Triton and a model whose timing the test controls."""

import http.client
import inspect
import json
import logging
import queue
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from hypothesis import given, settings
from hypothesis import strategies as st
from pytriton.model_config import Tensor
from tritonclient.utils import InferenceServerException

from deploy import DeployPyTriton, ServerError
from deploy.triton_server import process as triton_process
from deploy.triton_server.workspace import Workspace
from tests.deploy.echo import Echo, deploy, running
from tests.serving import PROTOCOLS, REPOSITORY, Ports, fetch, triton_inputs
from tests.waiting import TIMEOUT_S, pause, wait_until

MAX_IN_FLIGHT = 200


@pytest.fixture(scope="module")
def shared():
    with running(Echo(with_stream=True), address="localhost", max_requests_in_flight=MAX_IN_FLIGHT) as started:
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


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.binary(), st.sampled_from([1, 1, 30_000])), min_size=1, max_size=4),
    st.text(),
    st.dictionaries(
        st.text().map("my ".__add__), st.text() | st.booleans() | st.integers(-(2**63), 2**63 - 1), max_size=3
    ),
)
def test_any_bytes_cross_the_channel_unchanged(shared, pieces, request_id, parameters):
    prompts = [b"any " + piece * times for piece, times in pieces]
    inputs = triton_inputs(tritonclient.grpc, prompts, {})
    reply = shared[1].grpc.infer("llm", inputs, request_id=request_id, parameters=parameters, client_timeout=TIMEOUT_S)
    assert reply.as_numpy("sentences")[:, 0].tolist() == prompts


def events(client, body):
    status, text = fetch(client.ports.http, "/v2/models/llm_stream/generate_stream", body)
    assert status == 200
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line]


def open_grpc_stream(client, words):
    replies = queue.SimpleQueue()
    client.grpc.start_stream(lambda result, error: replies.put(error or result))
    prompts = tritonclient.grpc.InferInput("prompts", [1], "BYTES").set_data_from_numpy(np.array([words], dtype=object))
    client.grpc.async_stream_infer("llm_stream", [prompts])
    return replies


def test_a_stream_gets_the_clients_id_and_parameters_and_gives_its_replies_in_order(client):
    replies = events(client, {"prompts": "a call c", "id": "mine", "parameters": {"size": 0.5}})
    assert [reply["sentences"] for reply in replies] == ["a", "mine 0.5", "c"]


def test_an_error_ends_a_stream(client):
    first, last = events(client, {"prompts": "a refuse c"})
    assert (first["sentences"], last) == ("a", {"error": "refused"})


def test_closing_a_grpc_stream_frees_its_request(client, echo):
    assert open_grpc_stream(client, "drip").get(timeout=TIMEOUT_S).as_numpy("sentences")[0] == b"drip"
    client.grpc.stop_stream(cancel_requests=True)
    wait_until(lambda: echo.held == 0)


def test_dropping_an_http_stream_frees_its_request(client, echo):
    connection = http.client.HTTPConnection("127.0.0.1", client.ports.http, timeout=TIMEOUT_S)
    connection.request("POST", "/v2/models/llm_stream/generate_stream", json.dumps({"prompts": "drip"}))
    with connection.getresponse() as reply:
        assert b"drip" in reply.readline()
    connection.close()
    wait_until(lambda: echo.held == 0)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("infer", {"inputs": [{"name": "prompts", "shape": [1, 1], "datatype": "BYTES", "data": ["hold"]}]}),
        ("generate", {"prompts": "hold"}),
    ],
)
def test_dropping_a_unary_http_call_frees_its_request(client, echo, route, body):
    connection = http.client.HTTPConnection("127.0.0.1", client.ports.http, timeout=TIMEOUT_S)
    connection.request("POST", f"/v2/models/llm/{route}", json.dumps(body))
    wait_until(lambda: echo.held == 1)
    connection.close()
    wait_until(lambda: echo.held == 0)


def test_a_grpc_deadline_frees_its_request(client, echo):
    errors = queue.SimpleQueue()
    inputs = triton_inputs(tritonclient.grpc, ["hold"], {})
    client.grpc.async_infer("llm", inputs, lambda result, error: errors.put(error), client_timeout=1.5)
    wait_until(lambda: echo.held == 1)
    assert errors.get(timeout=TIMEOUT_S).status() == "StatusCode.DEADLINE_EXCEEDED"
    wait_until(lambda: echo.held == 0)


def test_a_stream_waits_for_a_proxy_that_falls_behind(shared, client, echo):
    proxies = shared[2][0].children()
    open_grpc_stream(client, "flood")
    wait_until(lambda: echo.held == 1)
    try:
        for proxy in proxies:
            pause(proxy)
        before = echo.parts_made
        time.sleep(0.5)
        # Of 100 kB each, and the socket's buffer holds about 200 kB.
        assert echo.parts_made - before < 20
    finally:
        echo.released.set()
        for proxy in proxies:
            proxy.resume()
        client.grpc.stop_stream(cancel_requests=True)


def test_each_request_is_one_short_log_line_without_its_text(client, caplog):
    with caplog.at_level(logging.INFO, "deploy.triton_server.requests"):
        events(client, {"prompts": "private words", "id": "line\nbreak" + "x" * 5000})
        with pytest.raises(InferenceServerException):
            client.ask(["refuse private"])
        wait_until(lambda: "llm INVALID_ARG" in caplog.text)
    (line,) = [message for message in caplog.messages if "break" in message]
    assert line.startswith("triton llm_stream OK") and "id='line\\nbreak" in line and len(line) < 200
    assert "private" not in caplog.text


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
    status, text = fetch(client.ports.http, "/v2/models/llm/generate", {"prompts": prompt})
    assert status == 400 and json.loads(text)["error"].startswith(message)
    echo.released.set()
    assert bystander.result() == ["hold"]


def listening(processes):
    return {
        (connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port)
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def test_it_listens_only_on_loopback_and_on_the_given_ports_and_triton_on_none(shared, client):
    ports = {("127.0.0.1", port) for port in (client.ports.http, client.ports.grpc, client.ports.metrics)}
    ours = listening([psutil.Process()])
    assert ports <= ours and {address for address, _ in ours} == {"127.0.0.1"}
    assert listening(shared[2]) == set()


def test_each_model_is_loaded_once(shared):
    triton, *others = shared[2]
    assert set(triton.children()) == set(others[:2])


def assert_cannot_administer(api, headers=None):
    for call in (
        lambda headers: api.register_system_shared_memory("region", "/tideloop-no-such-region", 8, headers=headers),
        lambda headers: api.unload_model("llm", headers=headers),
        lambda headers: api.load_model("llm", headers=headers),
        api.get_model_repository_index,
        api.get_log_settings,
        api.get_trace_settings,
        api.get_system_shared_memory_status,
        api.unregister_system_shared_memory,
        api.get_cuda_shared_memory_status,
    ):
        with pytest.raises(InferenceServerException, match=r"restricted: .*(--triton_admin_routes|its own models)"):
            call(headers=headers)


def test_clients_cannot_administer_the_server(client):
    with client.http() as http_client:
        assert_cannot_administer(http_client)
    assert_cannot_administer(client.grpc)


def test_the_key_opens_inference_and_nothing_else_and_is_not_on_show():
    key = "s3cret:with=signs,too"
    with running(Echo(with_stream=True), api_key=key) as (_, client, processes), client.http() as http_client:
        for protocol, api, header in (
            (tritonclient.http, http_client, "triton-access-token"),
            (tritonclient.grpc, client.grpc, "triton-grpc-protocol-triton-access-token"),
        ):
            inputs = triton_inputs(protocol, ["hello"], {})
            for headers in (None, {header: "wrong"}, {header: "*" * len(key)}, {header: key[:-1]}):
                with pytest.raises(InferenceServerException, match="restricted"):
                    api.infer("llm", inputs, headers=headers)
            assert api.infer("llm", inputs, headers={header: key}).as_numpy("sentences")[0, 0] == b"hello"
            assert_cannot_administer(api, {header: key})
            assert api.is_model_ready("llm")
        for route in ("generate", "generate_stream"):
            request = (client.ports.http, f"/v2/models/llm_stream/{route}", {"prompts": "hello"})
            assert fetch(*request)[0] == 403
            assert fetch(*request, {"triton-access-token": key})[0] == 200
        errors = queue.SimpleQueue()
        client.grpc.start_stream(lambda result, error: errors.put(error))
        assert "restricted" in str(errors.get(timeout=TIMEOUT_S))
        client.grpc.stop_stream(cancel_requests=True)

        assert not any("restricted" in argument for argument in processes[0].cmdline())
        assert not any(key in " ".join(process.cmdline()) for process in processes)


def test_the_models_are_not_ready_during_a_problem_and_finish_what_they_have():
    problems = []
    health = SimpleNamespace(problem=lambda: next(iter(problems), None))
    with running(Echo(with_stream=True), health=health) as (server, client, _):

        def readiness():
            routes = {fetch(client.ports.http, path)[0] == 200 for path in ("/v2/health/ready", "/v2/models/llm/ready")}
            models = {client.grpc.is_model_ready(name) for name in server.model_names}
            return routes | models | {server.ready, client.grpc.is_server_ready()}

        assert readiness() == {True}
        assert [client.grpc.is_model_ready(*model) for model in (("llm", "1"), ("llm", "2"), ("other",))] == [1, 0, 0]
        assert fetch(client.ports.http, "/v2/models/llm/versions/2/ready")[0] == 400
        earlier = client.start(["hold"])
        wait_until(lambda: server.model.held == 1)
        problems.append("stuck")
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE\] stuck"):
            client.ask(["too late"])
        wait_until(lambda: readiness() == {False})
        with pytest.raises(InferenceServerException, match=r"503\] stuck"):
            client.ask(["much too late"], "http")
        assert client.grpc.is_server_live()
        problems.clear()
        wait_until(lambda: readiness() == {True})
        assert client.ask(["back"]) == ["back"]
        server.model.released.set()
        assert earlier.result() == ["hold"]
        assert server.failure is None


def test_the_arguments_are_nemos_in_nemos_order():
    parameters = inspect.signature(DeployPyTriton).parameters.values()
    assert [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == [
        ("triton_model_name", inspect.Parameter.empty),
        ("triton_model_version", 1),
        ("model", None),
        ("max_batch_size", 128),
        ("http_port", 8000),
        ("grpc_port", 8001),
        ("address", "127.0.0.1"),
        ("allow_grpc", True),
        ("allow_http", True),
        ("streaming", False),
        ("pytriton_log_verbose", 0),
    ]


def test_stop_fails_waiting_clients_and_leaves_nothing_behind(tmp_path, monkeypatch):
    # Longer than a Unix socket's address may be, and with spaces.
    temporary = tmp_path / ("so long" * 20)
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with running(Echo()) as (server, client, _), ThreadPoolExecutor() as threads:
        serving = threads.submit(server.serve)
        waiting = [threads.submit(client.ask, ["hold"], protocol) for protocol in PROTOCOLS]
        wait_until(lambda: server.model.held == 2)
        server.stop()
        assert serving.result(TIMEOUT_S) is None
        for call in waiting:
            with pytest.raises(InferenceServerException, match="shutting down"):
                call.result(TIMEOUT_S)
    assert server.model.held == 0
    assert not list(temporary.iterdir())


def test_serve_raises_when_the_model_fails_and_no_client_is_left_waiting():
    with running(Echo()) as (server, client, _):
        waiting = client.start(["hold"])
        wait_until(lambda: server.model.held == 1)
        server.model.failure = RuntimeError("out of order")
        with pytest.raises(ServerError, match="out of order"):
            server.serve()
        with pytest.raises(InferenceServerException):
            waiting.result()


def test_a_model_that_triton_rejects_is_an_error_with_tritons_reason():
    model = Echo()
    model.get_triton_input = (Tensor(name="prompts", shape=(-7,), dtype=bytes),)
    with pytest.raises(ServerError, match=r"Triton exited with status 1: .*dimension"):
        deploy(model, Ports.free()).run()


def test_a_python_process_that_cannot_start_is_an_error_with_its_reason(tmp_path, monkeypatch):
    (tmp_path / "libpython{}.{}.so.1.0".format(*sys.version_info)).touch()
    environment = triton_process.triton_environment()
    environment["LD_LIBRARY_PATH"] = f"{tmp_path}:{environment['LD_LIBRARY_PATH']}"
    monkeypatch.setattr(triton_process, "triton_environment", lambda: environment)
    with pytest.raises(ServerError, match=r"Python process exited as it started: .*libpython"):
        deploy(Echo(), Ports.free()).run()


def test_a_slow_start_is_given_up(monkeypatch):
    monkeypatch.setattr("deploy.triton_server.supervisor.LOAD_TIMEOUT_S", 0)
    with pytest.raises(ServerError, match="did not load its models within 0 s"):
        deploy(Echo(), Ports.free()).run()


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


def test_a_start_removes_abandoned_folders_and_spares_those_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    in_use = Workspace()
    (tmp_path / "tideloop-triton-abandoned" / "backends").mkdir(parents=True)
    new = Workspace()
    assert set(tmp_path.iterdir()) == {in_use.path, new.path}
    in_use.remove()
    new.remove()


SMALL_SHARED_MEMORY = """
import subprocess, pytest
from deploy import ServerError
from tests.deploy.echo import Echo, running

with pytest.raises(ServerError, match="needs 4 MiB in /dev/shm, which has 1 MiB free"), running(Echo()):
    pass
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", "/dev/shm"], check=True)
with running(Echo()) as (_, client, _):
    with pytest.raises(Exception, match="does not fit in the server's /dev/shm"):
        client.ask(["bytes 9000000"])
    with pytest.raises(Exception, match="shared memory"):
        client.ask(["x" * 9_000_000])
    for _ in range(3):
        assert client.ask(["bytes 4000000"]) == ["x" * 4_000_000]
    client.grpc.close()
"""


def test_too_little_shared_memory_is_a_clear_error_at_the_start_and_costs_one_request_later():
    mount = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    in_own_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run(["env", *in_own_namespace, "true"], capture_output=True).returncode != 0:
        pytest.skip("this system does not let us mount in a namespace of our own")
    subprocess.run(
        [*in_own_namespace, sys.executable, "-c", SMALL_SHARED_MEMORY], cwd=REPOSITORY, check=True, timeout=TIMEOUT_S
    )
