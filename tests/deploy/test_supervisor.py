"""Triton and its Python processes die, freeze and pause, and the server goes on at the same ports."""

import gc
import http.client
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from deploy.triton_server import supervisor
from tests.deploy.echo import Echo, running
from tests.deploy.test_plain_deployables import Shout
from tests.serving import PROTOCOLS, fetch, is_gone
from tests.waiting import TIMEOUT_S, pause, wait_until


@pytest.fixture(scope="module")
def served():
    with running(Echo(with_stream=True)) as (server, client, _):
        yield server, client


@pytest.fixture(autouse=True)
def any_number_of_restarts(monkeypatch):
    monkeypatch.setattr(supervisor, "STABLE_AFTER_S", 0)


def triton_and_stubs():
    tritons = [process for process in psutil.Process().children() if process.name() == "tritonserver"]
    newest = max(tritons, key=lambda process: process.pid)
    return [newest, *newest.children()]


@pytest.mark.parametrize("fault", ["kill", "suspend"])
@pytest.mark.parametrize("victim", [0, 1], ids=["triton", "stub"])
def test_calls_in_flight_fail_and_triton_comes_back(served, victim, fault, monkeypatch, caplog):
    server, client = served
    if (victim, fault) == (0, "kill"):  # a crash with requests in flight is no restart loop
        monkeypatch.setattr(supervisor, "MAX_RESTARTS", 0)
    processes, stream_errors = triton_and_stubs(), queue.SimpleQueue()
    events = http.client.HTTPConnection("127.0.0.1", client.ports.http, timeout=TIMEOUT_S)
    events.request("POST", "/v2/models/llm_stream/generate_stream", '{"prompts": "drip"}')
    events = events.getresponse()
    client.grpc.start_stream(lambda result, error: error and stream_errors.put(error))
    drip = tritonclient.grpc.InferInput("prompts", [1], "BYTES").set_data_from_numpy(np.array([b"drip"], dtype=object))
    client.grpc.async_stream_infer("llm_stream", [drip])
    with ThreadPoolExecutor() as threads, monkeypatch.context() as patch:
        calls = [threads.submit(client.ask, ["hold"], protocol) for protocol in PROTOCOLS]
        wait_until(lambda: server.model.held == 4)
        getattr(processes[victim], fault)()
        if fault == "suspend":
            patch.setattr(supervisor, "UNREADY_AFTER_S", 0.5)
            wait_until(lambda: fetch(client.ports.http, "/v2/health/ready")[0] == 400 and not server.ready)
            assert not client.grpc.is_model_ready("llm")
            patch.setattr(supervisor, "FROZEN_AFTER_S", 1)
        errors = [*(call.exception(TIMEOUT_S) for call in calls), stream_errors.get(timeout=TIMEOUT_S)]
    assert [error.status() for error in errors] == ["503", "StatusCode.UNAVAILABLE", "StatusCode.UNAVAILABLE"]
    assert all("restarting" in message for message in (*map(str, errors), events.read().decode().splitlines()[-2]))
    client.grpc.stop_stream()

    wait_until(lambda: all(map(is_gone, processes)) and server.ready)
    assert [client.ask(["back"], protocol) for protocol in PROTOCOLS] == [["back"]] * 2
    assert server.model.held == server.requests_in_flight == 0 and server.failure is None
    causes = {"kill": ("killed by signal 9", "Python process exited")[victim], "suspend": "did not answer"}
    # A stub that dies while it holds a lock in shared memory makes Triton abort, which may be seen first.
    aborted = (victim, fault) == (1, "kill") and "throwing an instance of 'boost::i" in caplog.text
    assert ("Restarting Triton" if aborted else causes[fault]) in caplog.text


def test_a_stream_with_several_unary_calls_fails_once_and_leaves_no_error_unread(served, caplog):
    server, client = served
    errors = queue.SimpleQueue()
    hold = tritonclient.grpc.InferInput("prompts", [1, 1], "BYTES").set_data_from_numpy(np.array([[b"hold"]], object))
    client.grpc.start_stream(lambda result, error: errors.put(error))
    for _ in range(5):
        client.grpc.async_stream_infer("llm", [hold])
    wait_until(lambda: server.model.held == 5)
    processes = triton_and_stubs()
    processes[0].kill()
    assert errors.get(timeout=TIMEOUT_S).status() == "StatusCode.UNAVAILABLE"
    client.grpc.stop_stream()
    wait_until(lambda: all(map(is_gone, processes)) and server.ready and server.requests_in_flight == 0)
    gc.collect()  # which is when asyncio reports a future that nobody read
    assert errors.empty() and "never retrieved" not in caplog.text


def test_a_pause_of_the_stubs_costs_no_request(served):
    server, client = served
    triton, *stubs = triton_and_stubs()
    earlier = client.start(["hold"])
    wait_until(lambda: server.model.held == 1)
    time.sleep(0.5)  # the stub has yet to return from `execute`, where Triton forgives no pause
    with ThreadPoolExecutor() as threads:
        for stub in stubs:
            pause(stub)
        calls = [threads.submit(client.ask, [protocol], protocol) for protocol in PROTOCOLS]
        time.sleep(1.5)
        for stub in stubs:
            stub.resume()
        assert [call.result(TIMEOUT_S) for call in calls] == [[protocol] for protocol in PROTOCOLS]
    server.model.released.set()
    assert earlier.result() == ["hold"]
    server.model.released.clear()
    assert triton_and_stubs() == [triton, *stubs]


def test_a_stub_that_triton_gave_up_on_in_mid_batch_is_replaced():
    with running(Shout()) as (server, client, (triton, stub, *_)):
        call = client.start(["hold"])
        wait_until(lambda: server.model.batches)
        pause(stub)
        with pytest.raises(InferenceServerException, match=r"not healthy|health mutex"):
            call.result()
        server.model.released.set()
        wait_until(lambda: is_gone(triton) and server.ready)
        assert client.ask(["back"]) == ["BACK"]
