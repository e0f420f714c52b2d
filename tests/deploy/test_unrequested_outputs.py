import json

from pytriton.decorators import batch
from pytriton.model_config import Tensor

from deploy import DeployPyTriton
from tests.serving import Ports, fetch
from triton_models import ITritonDeployable


class Twice(ITritonDeployable):
    get_triton_input = (Tensor(name="x", shape=(-1,), dtype=bytes),)
    get_triton_output = tuple(Tensor(name=name, shape=(-1,), dtype=bytes) for name in ("asked", "other"))

    @batch
    def triton_infer_fn(self, x):
        return {"asked": x, "other": x}


def test_a_client_may_leave_out_a_string_output():
    """If Triton is left to free that tensor, its stub crashes on Python 3.12. On 3.11 the harm goes unseen."""
    ports = Ports.free()
    server = DeployPyTriton(
        "twice", model=Twice(), http_port=ports.http, grpc_port=ports.grpc, metrics_port=ports.metrics
    )
    server.deploy()
    server.run()
    request = {"inputs": [{"name": "x", "shape": [1, 1], "datatype": "BYTES", "data": ["a"]}]}
    try:
        status, reply = fetch(ports.http, "/v2/models/twice/infer", {**request, "outputs": [{"name": "asked"}]})
    finally:
        server.stop()
    assert status == 200
    assert [(output["name"], output["data"]) for output in json.loads(reply)["outputs"]] == [("asked", ["a"])]
