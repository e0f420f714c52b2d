"""What a client can send to Triton's ports: each bad request is refused with its cause, by the same Triton."""

import contextlib
import gzip
import http.client
import json
import logging
import queue
import resource
import socket
import subprocess
import sys
import time
import zlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from hypothesis import given, settings
from hypothesis import strategies as st
from pytriton.model_config import Tensor
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, shared_memory

from deploy import log_limit
from deploy.triton_server.calls import MAX_UNDELIVERED_REPLIES
from deploy.triton_server.front import bodies, gate
from tests.deploy.cancel_storm import read_metrics
from tests.deploy.echo import PROMPTS, SENTENCES, Echo, running
from tests.serving import PROTOCOLS, REPOSITORY, fetch, triton_inputs
from tests.waiting import TIMEOUT_S, wait_until

LIMIT = 8 * 2**20
INFER, GENERATE = "/v2/models/llm/infer", "/v2/models/llm/generate"
JSON_LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def served():
    model = Echo(with_stream=True)
    model.get_triton_input = (*PROMPTS, Tensor(name="ids", shape=(-1,), dtype=np.int64, optional=True))
    model.get_triton_output = (*SENTENCES, Tensor(name="scores", shape=(-1,), dtype=np.float32))
    with running(model, max_request_bytes=LIMIT, admin_routes=True) as started:
        # An allocation of what a request declares would then fail, and not take the machine's memory.
        triton = started[2][0]
        triton.rlimit(resource.RLIMIT_AS, (triton.memory_info().vms + 2 * 2**30,) * 2)
        yield started


@pytest.fixture
def client(served):
    _, client, processes = served
    yield client
    assert [client.ask(["alive"], protocol) for protocol in PROTOCOLS] == [["alive"]] * 2
    assert all(process.is_running() for process in processes)


def post(client, path, body, headers=None, **options):
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", client.ports.http, timeout=TIMEOUT_S)
    ) as connection:
        connection.request("POST", path, body, headers or {}, **options)
        reply = connection.getresponse()
        return reply.status, reply.read().decode(errors="replace")


def infer_body(shape=(1, 1), data=(1,), datatype="INT64", **more):
    prompts = {"name": "prompts", "shape": [1, 1], "datatype": "BYTES", "data": ["fine"]}
    return json.dumps(
        {"inputs": [prompts, {"name": "ids", "shape": shape, "datatype": datatype, "data": data}], **more}
    )


HUGE = infer_body([1, 10**15]).encode()
DEEP = b"[" * 200_000 + b"]" * 200_000
BAD_REQUESTS = {
    "huge shape": (INFER, HUGE, {}, 400, "[1, 1000000000000000], declares more values"),
    "in a version": ("/v2/models/llm/versions/1/infer", HUGE, {}, 400, "declares more values"),
    "in an escaped path": ("/v2/models/llm/%69nfer?x=1", HUGE, {}, 400, "declares more values"),
    "in gzip": (INFER, gzip.compress(HUGE), {"Content-Encoding": "gzip"}, 400, "declares more values"),
    "in deflate": (INFER, zlib.compress(HUGE), {"Content-Encoding": "deflate"}, 400, "declares more values"),
    "before binary data": (INFER, HUGE + b"\0" * 8, {JSON_LENGTH: len(HUGE)}, 400, "declares more values"),
    "in a repeated key": (INFER, HUGE.replace(b'"data": [1]', b'"shape": [1, 1], "data": [1]'), {}, 400, "declares"),
    "in an escaped key": (INFER, HUGE.replace(b'"shape"', b'"sh\\u0061pe"'), {}, 400, "declares more values"),
    "overflowing shape": (INFER, infer_body([2**62, 4]), {}, 400, "declares more values"),
    "negative size": (INFER, infer_body([1, -1]), {}, 400, "must be a list of at most 32 sizes"),
    "no rows": (INFER, infer_body([0, 1], []), {}, 400, "at least one row"),
    "no inputs": (INFER, '{"inputs": []}', {}, 400, "no inputs"),
    "no fields": (GENERATE, "{}", {}, 400, "no inputs"),
    "no prompts": (GENERATE, '{"prompts": []}', {}, 400, "'prompts' must not be an empty list"),
    "many outputs": (INFER, infer_body(outputs=[{"name": "x"}] * 1025), {}, 400, "1025 outputs; the limit is 1024"),
    "many values": (INFER, infer_body(data=[0] * 2**18), {}, 400, "the limit is 262144"),
    "many strings": (
        INFER,
        (head := infer_body([1, 2**20], [], "BYTES").encode()) + bytes(2**22),
        {JSON_LENGTH: len(head)},
        400,
        "strings; the limit is 1048576",
    ),
    **{
        f"deep at {path}": (path, b'{"inputs": %b}' % DEEP, {}, 400, "200001 levels deep; the limit is 64")
        for path in (INFER, GENERATE, "/v2/models/llm_stream/generate_stream", "/v2/logging", "/v2/repository/index")
    },
    "deep in gzip": (GENERATE, gzip.compress(DEEP), {"Content-Encoding": "gzip"}, 400, "the limit is 64"),
    "large": (INFER, bytes(LIMIT + 1), {}, 413, f"the limit is {LIMIT} bytes"),
    "large in gzip": (INFER, gzip.compress(bytes(LIMIT + 1)), {"Content-Encoding": "gzip"}, 413, f"is {LIMIT} bytes"),
    "bad gzip": (INFER, b"plain", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
    "other encoding": (INFER, b"plain", {"Content-Encoding": "br"}, 415, "gzip or deflate"),
    "bad JSON length": (INFER, HUGE, {JSON_LENGTH: "5x"}, 400, "must be from 0 to"),
    "no object": (GENERATE, "[1]", {}, 400, "must be a JSON object"),
    "classified text": (
        INFER,
        infer_body(outputs=[{"name": "sentences", "parameters": {"classification": 1}}]),
        {},
        400,
        "classification needs a numeric output",
    ),
    "classified nothing": (
        INFER,
        infer_body(outputs=[{"name": "scores", "parameters": {"classification": 1}}]).replace("fine", "scores 0"),
        {},
        400,
        "the output scores has none",
    ),
    "output cut at NUL": (
        INFER,
        infer_body(outputs=[{"name": "sentences\0x"}]),
        {},
        400,
        "unexpected inference output",
    ),
    "wrong JSON type": (INFER, infer_body(id=3), {}, 400, "Unable to parse 'id'"),
    "null prompt": (GENERATE, '{"prompts": null}', {}, 400, "Unable to parse"),
    "unknown model": ("/v2/models/llm%00/infer", infer_body(), {}, 404, "unknown model: 'llm\\x00'"),
    "long path": ("/v2/models/" + "a" * 9000, "", {}, 404, "Not Found"),
    "no route": ("/v2/models/llm/infer/", HUGE, {}, 404, "Not Found"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_http_request_is_refused_with_its_cause(client, case):
    *request, status, cause = BAD_REQUESTS[case]
    got_status, text = post(client, *request)
    assert (got_status, cause in json.loads(text)["error"]) == (status, True), text


@pytest.mark.parametrize("header", [{"Accept-Encoding": "br;q=1e999, gzip;q=0"}, {"tracestate": "x" * 20_000}])
def test_a_header_that_triton_cannot_take_is_not_passed_on(client, header):
    status, text = post(client, INFER, infer_body(), header)
    assert (status, json.loads(text)["outputs"][0]["data"]) == (200, ["fine"])


def test_numbers_can_be_classified_over_grpc_and_nothing_else(client):
    def classify(prompt, output):
        outputs = [tritonclient.grpc.InferRequestedOutput(output, class_count=1)]
        return client.grpc.infer("llm", triton_inputs(tritonclient.grpc, [prompt], {}), outputs=outputs).as_numpy(
            output
        )

    assert classify("scores 3", "scores").tolist() == [[b"2.000000:2"]]
    for request in (("scores 0", "scores"), ("fine", "sentences")):
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT\] classification needs"):
            classify(*request)


def test_dropping_a_connection_frees_a_request_that_has_another_behind_it(served, client):
    request = b'POST %b HTTP/1.1\r\nContent-Length: 19\r\n\r\n{"prompts": "hold"}' % GENERATE.encode()
    with socket.create_connection(("127.0.0.1", client.ports.http), TIMEOUT_S) as connection:
        connection.sendall(request * 2)
        wait_until(lambda: served[0].model.held == 1)
    wait_until(lambda: served[0].model.held == 0)
    with socket.create_connection(("127.0.0.1", client.ports.http), TIMEOUT_S) as connection:
        connection.sendall(request * 200)
        with contextlib.suppress(ConnectionResetError):
            assert connection.recv(1) == b""


def test_brackets_in_a_string_are_text(client):
    prompt = '[{\\"' * 1000
    assert json.loads(fetch(client.ports.http, GENERATE, {"prompts": prompt})[1])["sentences"] == prompt


def test_a_body_in_tiny_chunks_is_served_and_an_endless_one_is_refused(client):
    body = b'{"prompts": "fine"}'.ljust(700_000)
    chunked = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    status, text = post(client, GENERATE, chunked, {"Transfer-Encoding": "chunked"})
    assert (status, json.loads(text)["sentences"]) == (200, "fine")
    assert post(client, INFER, (bytes(2**20) for _ in range(20)))[0] == 413


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_tritons_clients_can_compress(client, compression):
    with client.http() as api:
        options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
        replies = [api.infer("llm", triton_inputs(tritonclient.http, ["潮"], {}), **options)]
    inputs = triton_inputs(tritonclient.grpc, ["潮"], {})
    replies.append(client.grpc.infer("llm", inputs, compression_algorithm=compression))
    assert [reply.as_numpy("sentences")[0, 0].decode() for reply in replies] == ["潮"] * 2


def grpc_request(shape, content=b"", name="ids", datatype="INT64"):
    inputs = [
        {"name": "prompts", "datatype": "BYTES", "shape": [1, 1]},
        {"name": name, "datatype": datatype, "shape": shape},
    ]
    return service_pb2.ModelInferRequest(model_name="llm", inputs=inputs, raw_input_contents=[b"\1\0\0\0a", content])


@pytest.fixture(scope="module")
def service(served):
    with grpc.insecure_channel(f"127.0.0.1:{served[1].ports.grpc}") as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.mark.parametrize(
    ("shape", "cause"), [([1, 10**15], "declares more values"), ([0, 1], "at least one row"), ([1, -1], "sizes")]
)
def test_a_bad_grpc_request_is_refused_and_a_stream_goes_on(client, service, shape, cause):
    with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{cause}"):
        service.ModelInfer(grpc_request(shape), timeout=TIMEOUT_S)
    bad, good = service.ModelStreamInfer(iter([grpc_request(shape), grpc_request([1, 1], bytes(8))]), timeout=TIMEOUT_S)
    assert cause in bad.error_message and good.infer_response.raw_output_contents == [b"\1\0\0\0a"]


@pytest.mark.parametrize(("compression", "cause"), [(None, LIMIT), (grpc.Compression.Gzip, "larger than max")])
def test_a_large_grpc_request_is_refused(client, service, compression, cause):
    with pytest.raises(grpc.RpcError, match=f"(?s)RESOURCE_EXHAUSTED.*{cause}"):
        service.ModelInfer(grpc_request([1, LIMIT // 4], bytes(2 * LIMIT)), timeout=TIMEOUT_S, compression=compression)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x2a\x00" * 2**21, "over 16384 nested messages"),
        (b"\x2a\x80\x80\x08" + b"\x22\x00" * 2**16, "over 16384 nested messages"),
        (
            service_pb2.ModelInferRequest(inputs=[{"shape": [1] * 2**19}]).SerializeToString(),
            "over 262144 bytes of int",
        ),
        (b"\xff" * 2**17, "not a valid ModelInferRequest"),
        (service_pb2.ModelInferRequest(model_name="llm\0").SerializeToString(), "unknown model"),
    ],
    ids=range(5),
)
def test_a_grpc_message_that_swells_when_parsed_is_refused_before_that(client, data, cause):
    with grpc.insecure_channel(f"127.0.0.1:{client.ports.grpc}") as channel, pytest.raises(grpc.RpcError, match=cause):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(data, timeout=TIMEOUT_S)


def test_typed_contents_are_served(client, service):
    prompts = {"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "contents": {"bytes_contents": [b"x" * 2**20]}}
    ids = {"name": "ids", "datatype": "INT64", "shape": [1, 999], "contents": {"int64_contents": range(999)}}
    reply = service.ModelInfer(
        service_pb2.ModelInferRequest(model_name="llm", inputs=[prompts, ids]), timeout=TIMEOUT_S
    )
    assert reply.raw_output_contents[0][4:] == b"x" * 2**20


@pytest.mark.parametrize(
    ("prompt", "shape", "status"),
    [(b"busy", [1, 1], "UNAVAILABLE.*busy"), (b"fine", [0, 1], "INVALID_ARGUMENT.*row"), (b"fine", [1], "INVALID_ARG")],
)
def test_a_stream_that_asks_to_end_at_its_first_error_does(served, client, service, prompt, shape, status):
    def requests():
        for model, text, dims in (("llm_stream", b"drip", [1]), ("llm", prompt, shape)):
            inputs = [{"name": "prompts", "datatype": "BYTES", "shape": dims}]
            yield service_pb2.ModelInferRequest(
                model_name=model, inputs=inputs, raw_input_contents=[b"\4\0\0\0" + text]
            )

    with pytest.raises(grpc.RpcError, match=f"(?s){status}"):
        list(service.ModelStreamInfer(requests(), metadata=[("triton_grpc_error", "true")], timeout=TIMEOUT_S))
    wait_until(lambda: served[0].model.held == 0)


def test_one_stream_may_mix_models_that_stream_with_models_that_do_not(client, service):
    kinds = [("llm_stream", "", [1]), ("llm", "", [1, 1]), ("llm_stream", "7", [1])]
    requests = [
        service_pb2.ModelInferRequest(
            id=str(number),
            model_name=model,
            model_version=version,
            inputs=[{"name": "prompts", "datatype": "BYTES", "shape": shape}],
            raw_input_contents=[b"\7\0\0\0a b c d"],
        )
        for number, (model, version, shape) in enumerate(kinds * 200)
    ]
    replies = {request.id: [] for request in requests}
    for reply in service.ModelStreamInfer(iter(requests), timeout=TIMEOUT_S):
        texts = [each[4:].decode() for each in reply.infer_response.raw_output_contents]
        replies[reply.infer_response.id] += ["version" in reply.error_message] if reply.error_message else texts
    assert list(replies.values()) == [["a", "b", "c", "d"], ["a b c d"], [True]] * 200


SIZES = st.sampled_from([0, 1, 1, 2, -1, 2**31, 2**32, 2**62, 2**63 - 1])


@settings(max_examples=80)
@given(
    st.lists(SIZES, max_size=3),
    st.sampled_from(["ids", "prompts", "other"]),
    st.sampled_from(["INT64", "BYTES", "FP16", "BF16", "INVALID", ""]),
    st.binary(max_size=16) | st.just(b"\xff" * 8),
)
def test_any_declared_tensor_gets_a_reply_from_the_same_triton(served, service, shape, name, datatype, content):
    _, client, processes = served
    try:
        service.ModelInfer(grpc_request(shape, content, name, datatype), timeout=TIMEOUT_S)
    except grpc.RpcError as error:
        assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
    request = json.loads(infer_body())
    request["inputs"][1] = {"name": name, "datatype": datatype, "shape": shape}
    for data, tail in (({"data": list(content)}, b""), ({"parameters": {"binary_data_size": len(content)}}, content)):
        head = json.dumps({"inputs": [request["inputs"][0], request["inputs"][1] | data]}).encode()
        assert post(client, INFER, head + tail, {JSON_LENGTH: len(head)})[0] in (200, 400)
    assert all(process.is_running() for process in processes)


TEXTS = st.text('[]{}"\\,a', max_size=5)


@settings(max_examples=50)
@given(st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=6))
def test_json_is_refused_exactly_past_the_depth_limit(value):
    def depth(each):
        inner = each.values() if isinstance(each, dict) else each
        return 1 + max(map(depth, inner), default=0) if isinstance(each, list | dict) else 0

    for _ in range(bodies.MAX_JSON_DEPTH - 1 - depth(value)):
        value = [value]
    assert bodies.read_json(json.dumps({"a": value}).encode(), LIMIT) == {"a": value}
    with pytest.raises(gate.Refusal, match="65 levels"):
        bodies.read_json(json.dumps({"a": [value]}).encode(), LIMIT)


def test_the_bytes_of_open_requests_are_bounded_and_given_back(served, client, service, monkeypatch):
    echo, large = served[0].model, "hold " + "x" * (LIMIT // 2)
    monkeypatch.setattr(gate, "MAX_HELD_BYTES", 0)  # which leaves room for two requests of the largest size
    inputs = triton_inputs(tritonclient.grpc, [large], {})
    replies = queue.SimpleQueue()
    client.grpc.start_stream(lambda result, error: replies.put(error))
    for _ in range(3):
        client.grpc.async_stream_infer("llm", inputs)
    wait_until(lambda: echo.held == 3)
    for protocol in PROTOCOLS:
        with pytest.raises(InferenceServerException, match=f"would hold over {2 * LIMIT} bytes"):
            client.ask([large], protocol)
    echo.released.set()
    assert [replies.get(timeout=TIMEOUT_S) for _ in range(3)] == [None] * 3
    assert client.ask([large]) == [large]
    client.grpc.stop_stream()
    echo.released.clear()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stream_stops_when_its_reader_does(served, client, protocol):
    echo = served[0].model
    before = echo.parts_made
    with stalled_reader(client.ports, protocol):
        wait_until(lambda: echo.parts_made >= before + MAX_UNDELIVERED_REPLIES)

        def has_stopped():
            made = echo.parts_made
            time.sleep(0.3)
            return echo.parts_made == made

        wait_until(has_stopped)
        assert echo.held == 1 and echo.parts_made - before < 200  # of 100 kB each, most in the kernel's buffers
    wait_until(lambda: echo.held == 0)


@contextlib.contextmanager
def stalled_reader(ports, protocol):
    if protocol == "http":
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ports.http, timeout=TIMEOUT_S)) as connection:
            connection.request("POST", "/v2/models/llm_stream/generate_stream", '{"prompts": "flood"}')
            yield
        return
    inputs = [{"name": "prompts", "datatype": "BYTES", "shape": [1]}]
    request = service_pb2.ModelInferRequest(
        model_name="llm_stream", inputs=inputs, raw_input_contents=[b"\5\0\0\0flood"]
    )
    with grpc.insecure_channel(f"127.0.0.1:{ports.grpc}", [("grpc.http2.bdp_probe", 0)]) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
        yield
        call.cancel()


def test_a_stalled_reader_is_dropped_at_the_timeout(monkeypatch):
    monkeypatch.setattr("deploy.triton_server.deploy_pytriton.LONGEST_REQUEST_S", 1)
    with running(Echo(with_stream=True)) as (server, client, _):
        with stalled_reader(client.ports, "http"), stalled_reader(client.ports, "grpc"):
            wait_until(lambda: server.model.held == 2)
            wait_until(lambda: server.model.held == server.requests_in_flight == 0)
        with pytest.raises(InferenceServerException, match="took longer than 1 s"):
            client.ask(["hold"])


def test_statistics_and_metrics_have_the_real_times_and_outcomes(served, client):
    echo = served[0].model

    def figures():
        with client.http() as api:
            (over_http,) = api.get_inference_statistics("llm")["model_stats"]
        (over_grpc,) = client.grpc.get_inference_statistics("llm").model_stats
        stats, metrics = over_http["inference_stats"], read_metrics(client.ports.metrics)
        assert (over_grpc.inference_stats.success.ns, over_grpc.inference_stats.fail.count) == (
            stats["success"]["ns"],
            stats["fail"]["count"],
        )
        assert metrics["nv_inference_request_duration_us_total llm 1"] == stats["success"]["ns"] // 1000
        assert metrics["nv_inference_request_success_total llm 1"] == stats["success"]["count"]
        counts = [stats["success"]["count"], stats["fail"]["count"], over_http["inference_count"]]
        failures = metrics["nv_inference_request_failure_total llm BACKEND 1"]
        return np.array([*counts, failures, stats["compute_infer"]["ns"], stats["success"]["ns"]])

    before, began = figures(), time.monotonic_ns()
    call = client.start(["hold", "hold"])
    wait_until(lambda: echo.held == 1)
    time.sleep(0.3)
    echo.released.set()
    call.result()
    echo.released.clear()
    with pytest.raises(InferenceServerException, match="refused"):
        client.ask(["refuse"])
    *counts, compute_ns, total_ns = figures() - before
    assert counts == [1, 1, 2, 1]
    assert 0.3e9 <= compute_ns <= total_ns <= time.monotonic_ns() - began


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_switch_opens_shared_memory_and_the_index_but_not_model_control(client, protocol):
    module = getattr(tritonclient, protocol)
    key = f"/tideloop-test-{client.ports.http}"
    region = shared_memory.create_shared_memory_region("region", key, 8)
    with module.InferenceServerClient(f"127.0.0.1:{getattr(client.ports, protocol)}") as api:
        try:
            shared_memory.set_shared_memory_region(region, [np.frombuffer(b"\4\0\0\0here", np.uint8)])
            api.register_system_shared_memory("region", key, 8)
            prompts = module.InferInput("prompts", [1, 1], "BYTES").set_shared_memory("region", 8)
            assert api.infer("llm", [prompts]).as_numpy("sentences")[0, 0] == b"here"
            api.unregister_system_shared_memory()
        finally:
            shared_memory.destroy_shared_memory_region(region)
        assert "llm_stream" in str(api.get_model_repository_index())
        assert "trace_level" in str(api.get_trace_settings())
        with pytest.raises(InferenceServerException, match="its own models"):
            api.unload_model("llm")


FEW_FILES = """
import logging, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
from tests.deploy.echo import Echo, running
logging.basicConfig()
with running(Echo(), api_key="key") as (_, client, processes):
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
    print(client.ports.http, client.ports.grpc, client.ports.metrics, flush=True)
    sys.stdin.read()
    assert all(process.is_running() for process in processes)
"""


def test_more_connections_than_open_files_are_refused_and_the_server_recovers(client):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FEW_FILES], cwd=REPOSITORY, text=True, **pipes) as server:
        http_port, grpc_port, metrics_port = map(int, server.stdout.readline().split())
        with contextlib.ExitStack() as stack:
            connections = [
                stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT_S))
                for port in (grpc_port, http_port)
                for _ in range(1100)
            ]
            assert b"limit of 1024 open files" in connections[-1].recv(1000)
            assert "nv_inference_count" in fetch(metrics_port, "/metrics")[1]
            # The key is checked before the body is read.
            connections[1100].sendall(b"POST %b HTTP/1.1\r\nContent-Length: 524288000\r\n\r\n" % INFER.encode())
            assert connections[1100].recv(1000).startswith(b"HTTP/1.1 403")

        def has_recovered():
            with (
                contextlib.suppress(OSError, InferenceServerException),
                tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as api,
            ):
                status, _ = fetch(http_port, GENERATE, {"prompts": "back"}, {"triton-access-token": "key"})
                return status == 200 and api.is_model_ready("llm")

        wait_until(has_recovered)
        _, log = server.communicate(timeout=TIMEOUT_S)
    assert server.returncode == 0, log
    assert 0 < log.count("Refused a connection") <= log.count("\n") <= 4 * log_limit.MAX_WARNINGS


def test_warnings_past_the_rate_limit_are_counted(caplog, monkeypatch):
    logger = log_limit.rate_limited("tests.rate_limit")
    for _ in range(log_limit.MAX_WARNINGS + 7):
        logger.warning("again")
    later = time.monotonic() + log_limit.PERIOD_S
    with monkeypatch.context() as patch:
        patch.setattr(log_limit, "time", type("Clock", (), {"monotonic": lambda: later}))
        logger.log(logging.ERROR, "later")
    assert caplog.messages == ["again"] * log_limit.MAX_WARNINGS + ["later (7 earlier warnings were left out)"]
