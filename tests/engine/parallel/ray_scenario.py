"""What `test_ray.py` runs in the sandbox. Nothing that could reach Ray is tried anywhere else."""

import concurrent.futures
import contextlib
import re
import sys
import urllib.request
from unittest import mock

import pytest

from engine import DynamicInferenceEngine, EngineUnavailableError, SamplingParams
from tests.engine.parallel.ray_cluster import ADDRESS, HEAD, Cluster
from tests.serving import PATIENCE_S, Client, launch, wait_until

PROMPTS = [f"Story number {number}:" for number in range(6)]
TOKENS = 48


def check_refusals(model):
    def refused(error, message, **options):
        with pytest.raises(error, match=message):
            DynamicInferenceEngine.from_pretrained(model, **{"ray_address": ADDRESS} | options)

    for address in ("local", f"ray://{ADDRESS}", f"{HEAD}:99999"):
        refused(ValueError, "must be 'auto' or the head node's host:port", ray_address=address)
    refused(ValueError, "Ray chooses the GPUs", device="cuda:1")
    refused(EngineUnavailableError, f"cannot join the Ray cluster at {HEAD}:1 .*refused", ray_address=f"{HEAD}:1")
    refused(ValueError, "room for 1 of 2 replicas: each needs .CPUs: 2", data_parallel_size=2, tensor_parallel_size=2)
    assert "ray" not in sys.modules
    with mock.patch.dict(sys.modules, ray=None):
        refused(EngineUnavailableError, r"tideloop\[ray\]")


@contextlib.contextmanager
def served_without(replica, client, expected):
    """Freezes a replica until the other has answered a request. The block must get the rest under way."""
    replica.suspend()
    calls = [client.start([prompt], max_length=TOKENS) for prompt in PROMPTS]
    answered, stuck = concurrent.futures.wait([call.texts for call in calls], PATIENCE_S, "FIRST_COMPLETED")
    assert answered and stuck
    yield
    assert [call.result()[0] for call in calls] == expected


def check_serving(model, cluster):
    with DynamicInferenceEngine.from_pretrained(model, num_threads=1) as local:
        results = local.generate(PROMPTS, SamplingParams(num_tokens_to_generate=TOKENS, top_k=1))
    expected = [result.generated_text for result in results]

    environment = {"NCCL_DEBUG": "WARN", "UNLISTED": "private"}
    with launch(model, f"--ray_address={ADDRESS}", "--data_parallel_size=2", environment=environment) as launcher:
        launcher.wait_until_ready()
        client = Client(launcher.ports)
        (on_head,), (on_worker,) = cluster.replicas().values()
        for variables in (on_head.environ(), on_worker.environ()):
            assert variables["NCCL_DEBUG"] == "WARN" and "UNLISTED" not in variables

        with served_without(on_head, client, expected):
            on_head.resume()
        with served_without(on_worker, client, expected):
            cluster.lose_worker()

        wait_until(lambda: len(cluster.replicas()["head"]) == 2 and replicas_up(launcher) == 2)
        with served_without(on_head, client, expected):
            on_head.resume()
    wait_until(lambda: cluster.replicas() == {"head": [], "worker": []})


def replicas_up(launcher):
    with urllib.request.urlopen(f"http://127.0.0.1:{launcher.ports.openai}/metrics", timeout=PATIENCE_S) as reply:
        return float(re.search(r"^tideloop_replicas (.+)", reply.read().decode(), re.MULTILINE)[1])


if __name__ == "__main__":
    two_nodes = Cluster(head_cpus=2, worker_cpus=1)
    check_refusals(sys.argv[1])
    with mock.patch("tests.serving.PATIENCE_S", 300):  # four interpreters start one after another
        check_serving(sys.argv[1], two_nodes)
