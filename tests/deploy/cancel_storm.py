"""gRPC calls, unary and streamed, that are cancelled or run out of time at random moments.

`python -m tests.deploy.cancel_storm [CALLS]` runs a storm against a launcher with SmolLM2.
"""

import asyncio
import random
import sys
from collections import Counter

import grpc
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.checkpoints import SMOLLM
from tests.serving import Client, fetch, launch, triton_inputs
from tests.waiting import TIMEOUT_S, wait_until

CALLS_AT_ONCE = 100


def read_metrics(port):
    """Each sample's value, by name followed by its label values."""
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value for each in families for sample in each.samples
    }


def is_idle(ports):
    metrics = read_metrics(ports.openai)
    return not any(metrics[f"tideloop_{name}"] for name in ("requests_running", "requests_waiting", "kv_blocks_used"))


def storm(ports, calls, seed=0):
    """How the calls ended. Returns once the server has nothing left running and has answered as it did before."""
    client = Client(ports)
    before = client.ask(["Hello"], max_length=4)
    endings = asyncio.run(_storm(ports.grpc, calls, random.Random(seed)))
    wait_until(lambda: is_idle(ports))
    assert client.ask(["Hello"], max_length=4) == before
    client.grpc.close()
    return endings


async def _storm(port, calls, rng):
    slots = asyncio.Semaphore(CALLS_AT_ONCE)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        service = service_pb2_grpc.GRPCInferenceServiceStub(channel)

        async def one(streams, fate, delay):
            async with slots:
                return await _call(service, streams, fate, delay)

        # From before the request reaches Triton to well into its answer.
        plans = [
            (
                rng.random() < 0.5,
                rng.choice(["cancel", "cancel", "deadline", "deadline", "finish"]),
                10 ** rng.uniform(-4, -0.3),
            )
            for _ in range(calls)
        ]
        return Counter(await asyncio.gather(*(one(*plan) for plan in plans)))


async def _call(service, streams, fate, delay):
    inputs = triton_inputs(tritonclient.grpc, ["Hello"], {"max_length": 2 if fate == "finish" else 400})
    request = service_pb2.ModelInferRequest(
        model_name="llm_stream" if streams else "llm",
        inputs=[each._get_tensor() for each in inputs],
        raw_input_contents=[each._get_content() for each in inputs],
    )
    timeout = delay if fate == "deadline" else TIMEOUT_S
    call = (
        service.ModelStreamInfer([request], timeout=timeout)
        if streams
        else service.ModelInfer(request, timeout=timeout)
    )
    # These wait for their first reply, so that they reach the engine however busy the machine is.
    cancels_late = fate == "cancel" and streams and delay > 0.005
    if fate == "cancel" and not cancels_late:
        asyncio.get_running_loop().call_later(delay, call.cancel)
    try:
        if not streams:
            await call
        else:
            async for reply in call:
                if reply.error_message:
                    return fate, reply.error_message
                if cancels_late:
                    call.cancel()
    except (grpc.aio.AioRpcError, asyncio.CancelledError):
        pass
    status = (await call.code()).name
    # gRPC reports a passed deadline in three ways, by which side saw it first and whether a write was under way.
    cut_short = fate != "finish" and status in ("CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL")
    return fate, "cut short" if cut_short else status


if __name__ == "__main__":
    with launch(SMOLLM, "--no_request_log") as launcher:
        launcher.wait_until_ready()
        print(dict(storm(launcher.ports, int(sys.argv[1]) if sys.argv[1:] else 2000)))
