"""What `test_ray.py` runs in the sandbox. Nothing that could reach Ray is tried anywhere else."""

import atexit
import concurrent.futures
import contextlib
import functools
import json
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from engine import DynamicInferenceEngine, EngineUnavailableError, SamplingParams
from engine.errors import EngineError
from engine.replicas import ray_replicas
from tests.engine.replicas.ray_cluster import ADDRESS, HEAD, Cluster
from tests.serving import Client, fetch, is_gone, launch
from tests.waiting import TIMEOUT_S, pause, wait_until

PROMPTS = [f"Story number {number}:" for number in range(6)]
TOKENS = 48
SHORT_WAITS = {"CONNECT_TIMEOUT": 1, "JOIN_TIMEOUT": 1}


def assert_refused(model, error, message, **options):
    with pytest.raises(error, match=message):
        DynamicInferenceEngine.from_pretrained(model, **{"ray_address": ADDRESS} | options)


def check_refusals(model):
    refused = functools.partial(assert_refused, model)
    for address in ("local", f"ray://{ADDRESS}", f"{HEAD}:99999"):
        refused(ValueError, "must be 'auto' or the head node's host:port", ray_address=address)
    refused(ValueError, "Ray chooses the GPUs", device="cuda:1")
    refused(EngineUnavailableError, f"cannot join the Ray cluster at {HEAD}:1 .*refused", ray_address=f"{HEAD}:1")
    refused(ValueError, "room for 1 of 2 replicas: each needs .CPUs: 2", data_parallel_size=2, tensor_parallel_size=2)
    with socket.create_server((HEAD, 2), backlog=0), mock.patch.multiple(ray_replicas, **SHORT_WAITS):
        refused(EngineUnavailableError, "silent for 1 s", ray_address=f"{HEAD}:2")
        refused(EngineUnavailableError, "timed out", ray_address=f"{HEAD}:2")  # the first try filled its backlog
    assert "ray" not in sys.modules
    with mock.patch.dict(sys.modules, ray=None):
        refused(EngineUnavailableError, r"tideloop\[ray\]")


@contextlib.contextmanager
def served_without(replica, client, expected):
    """Freezes a replica until the other has answered a request. The block must get the rest under way."""
    pause(replica)
    calls = [client.start([prompt], max_length=TOKENS) for prompt in PROMPTS]
    answered, stuck = concurrent.futures.wait([call.texts for call in calls], TIMEOUT_S, "FIRST_COMPLETED")
    assert answered and stuck
    yield
    assert [call.result()[0] for call in calls] == expected


def answers_without_ray(model):
    with DynamicInferenceEngine.from_pretrained(model, num_threads=1) as local:
        results = local.generate(PROMPTS, SamplingParams(num_tokens_to_generate=TOKENS, top_k=1))
    return [result.generated_text for result in results]


def check_serving(model, cluster, expected):
    environment = {"NCCL_DEBUG": "WARN", "UNLISTED": "private"}
    with launch(model, f"--ray_address={ADDRESS}", "--data_parallel_size=2", environment=environment) as launcher:
        atexit.register(lambda: print(launcher.output))  # pytest shows it after a failure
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

        with mock.patch.object(ray_replicas, "PLACEMENT_TIMEOUT", 1):  # the launcher holds every CPU
            assert_refused(model, EngineError, r"no Ray node had .CPUs: 1, GPUs: 0. free in 1 s")
        launcher.process.kill()
    wait_until(lambda: cluster.replicas() == {"head": [], "worker": []})


def replicas_up(launcher):
    return float(re.search(r"^tideloop_replicas (.+)", fetch(launcher.ports.openai, "/metrics")[1], re.MULTILINE)[1])


def check_bulk_job_on_a_tensor_parallel_group(model, cluster, expected):
    questions, answers = Path("/dev/shm/questions.jsonl"), Path("/dev/shm/answers.jsonl")  # gone with the sandbox
    questions.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    job = [f"--input_file={questions}", f"--output_file={answers}", f"--tokens_to_generate={TOKENS}"]
    engine = [f"--hf_model_id_path={model}", "--ray_address=auto", "--tensor_parallel_size=2"]
    with subprocess.Popen([sys.executable, "-m", "deploy.bulk", *job, *engine]) as bulk:
        wait_until(lambda: bulk.poll() is not None or any(actor.children() for actor in cluster.replicas()["head"]))
        (actor,) = cluster.replicas()["head"]
        wait_until(lambda: len(actor.children()) == 2)
        processes = [actor, *actor.children()]
    assert bulk.returncode == 0
    assert [json.loads(line)["generation"] for line in answers.read_text().splitlines()] == expected
    wait_until(lambda: all(map(is_gone, processes)))


if __name__ == "__main__":
    two_nodes = Cluster(head_cpus=2, worker_cpus=1)
    folder = sys.argv[1]
    check_refusals(folder)
    texts = answers_without_ray(folder)
    with mock.patch("tests.waiting.TIMEOUT_S", 300):  # four interpreters start one after another
        check_serving(folder, two_nodes, texts)
        check_bulk_job_on_a_tensor_parallel_group(folder, two_nodes, texts)
