import importlib.util
import subprocess
import sys

import pytest

from engine.config import EngineConfig
from engine.replicas.ray_replicas import Resources, replica_resources
from tests.engine.replicas.ray_cluster import ENVIRONMENT, SANDBOX, why_impossible
from tests.engine.support import ROOT


@pytest.mark.timeout(600)
def test_two_nodes_serve_triton_and_survive_losing_the_worker(tiny_model):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if reason := why_impossible():
        pytest.skip(f"Ray runs only in network namespaces with no route out, and none can be made here: {reason}")
    command = [*SANDBOX, sys.executable, "-m", "tests.engine.replicas.ray_scenario", tiny_model]
    assert subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, timeout=570).returncode == 0


@pytest.mark.parametrize(
    ("options", "gpus_in_cluster", "expected"),
    [
        ({}, 0, (1, 0)),
        ({"num_threads": 8}, 0, (8, 0)),
        ({"tensor_parallel_size": 4}, 8, (4, 4)),
        ({"device": "cpu"}, 8, (1, 0)),
        ({"quantization": "int8"}, 8, (1, 0)),
        ({"device": "cuda"}, 0, (1, 1)),
    ],
)
def test_what_a_replica_reserves(options, gpus_in_cluster, expected):
    nodes = [Resources(cpus=4, gpus=0), Resources(cpus=16, gpus=gpus_in_cluster)]
    assert replica_resources(EngineConfig(**options), nodes) == expected
