"""`DeployPyTriton` with deployables that were written for NeMo and PyTriton, and know nothing of us."""

import asyncio
import json
import threading

import numpy as np
import pytest
from pytriton.client import DecoupledModelClient
from pytriton.decorators import batch, fill_optionals
from pytriton.model_config import Tensor
from tritonclient.utils import InferenceServerException

from deploy import DeployPyTriton
from tests.checkpoints import SMOLLM
from tests.deploy.echo import PROMPTS, SENTENCES, running
from tests.serving import PROTOCOLS, Client, Ports, examples, fetch, request_tensors
from tests.waiting import TIMEOUT_S, wait_until


class Shout:
    get_triton_input = (*PROMPTS, Tensor(name="times", shape=(-1,), dtype=np.int64, optional=True))
    get_triton_output = SENTENCES

    def __init__(self):
        self.batches = []
        self.released = threading.Event()

    # Both the decorator and the tuple need the context that `Triton.bind` gives.
    @fill_optionals(times=np.array([1]))
    @batch
    def triton_infer_fn(self, prompts, times):
        self.batches.append(len(prompts))
        if b"hold" in prompts:
            self.released.wait(TIMEOUT_S)
        if b"bad" in prompts:
            raise ValueError("a bad prompt")
        if b"exit" in prompts:
            raise SystemExit
        return (np.char.multiply(np.char.upper(prompts.astype(bytes)), times),)

    @batch
    def triton_infer_fn_streaming(self, prompts):
        for word in prompts[0, 0].split():
            if word == b"bad":
                raise ValueError("a bad word")
            yield {"sentences": np.array([[word.upper()]])}


@pytest.fixture(scope="module")
def served():
    with running(Shout(), max_batch_size=4) as (server, client, _):
        yield server, client


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_batch_function_is_served(served, protocol):
    _, client = served
    assert client.ask(["a", "bc"], protocol) == ["A", "BC"]
    assert client.ask(["a", "bc"], protocol, times=[3, 2]) == ["AAA", "BCBC"]
    with pytest.raises(InferenceServerException, match="SystemExit"):
        client.ask(["exit"], protocol)


def test_waiting_requests_are_merged_and_a_bad_one_fails_alone(served):
    server, client = served
    server.model.batches.clear()
    calls = {}
    for prompt in ("hold", "a", "b", "c", "d", "bad", "e"):
        calls[prompt] = client.start([prompt])
        wait_until(lambda: server.requests_in_flight == len(calls) and server.model.batches)
    server.model.released.set()
    with pytest.raises(InferenceServerException, match="ValueError: a bad prompt"):
        calls.pop("bad").result()
    assert [call.result() for call in calls.values()] == [[prompt.upper()] for prompt in calls]
    assert server.model.batches == [1, 4, 2, 1, 1]


def test_a_streaming_function_is_served_on_the_given_port():
    with (
        running(Shout(), streaming=True) as (_, client, _),
        DecoupledModelClient(f"grpc://127.0.0.1:{client.ports.grpc}", "llm") as streams,
    ):
        replies = streams.infer_batch(**request_tensors(["one two three"]))
        assert [reply["sentences"][0, 0] for reply in replies] == [b"ONE", b"TWO", b"THREE"]
        with pytest.raises(Exception, match="a bad word"):
            list(streams.infer_batch(**request_tensors(["one bad"])))


def test_an_async_function_is_served():
    class Async(Shout):
        async def triton_infer_fn(self, requests):
            if b"give up" in requests[0]["prompts"]:
                raise asyncio.CancelledError
            return [{"sentences": request["prompts"]} for request in requests]

    with running(Async()) as (_, client, _):
        with pytest.raises(InferenceServerException, match="CancelledError"):
            client.ask(["give up"])
        assert client.ask(["same"]) == ["same"]


def test_a_deployable_that_lacks_a_part_is_refused_by_name():
    class Unary:
        get_triton_input, get_triton_output, triton_infer_fn = PROMPTS, SENTENCES, print

    with pytest.raises(TypeError, match="triton_infer_fn_streaming"):
        DeployPyTriton("llm", model=Unary(), streaming=True)
    with pytest.raises(TypeError, match="get_triton_input"):
        DeployPyTriton("llm", model="a model's name")


def test_the_manuals_servers_answer(tiny_model):
    ports = Ports.free()

    def answer_of(example, ask):
        def served(server):
            try:
                server.run()
                return ask()
            finally:
                server.stop()

        example = example.replace(SMOLLM, tiny_model).replace("server.serve()", "answer = served(server)")
        names = {"served": served}
        exec(example.replace("model=", f"http_port={ports.http}, grpc_port={ports.grpc}, model="), names)
        return names["answer"]

    with_engine, guarded, double = examples("deployables.md", "python")
    assert answer_of(with_engine, lambda: Client(ports).ask(["Hello"], max_length=2)) != [""]
    refused = answer_of(guarded, lambda: fetch(ports.http, "/v2/models/llm/generate", {"prompts": "my password"}))
    assert refused == (400, '{"error":"prompts must not mention passwords"}')
    body = {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 4]}]}
    _, reply = answer_of(double, lambda: fetch(ports.http, "/v2/models/double/infer", body))
    assert json.loads(reply)["outputs"][0]["data"] == [2, 8]
