"""`LLMDeployable` served by NeMo's own `DeployPyTriton`, on an unmodified PyTriton."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytriton.client import DecoupledModelClient, ModelClient
from pytriton.model_config import DynamicBatcher, ModelConfig
from tritonclient.utils import InferenceServerException

from tests.serving import PROTOCOLS, Client, Ports, request_tensors
from tests.triton_models.support import PROMPT, import_nemo, run, texts
from tests.waiting import TIMEOUT_S
from triton_models import LLMDeployable

ROWS = 3
pytestmark = pytest.mark.filterwarnings("ignore::pytriton.client.warnings.NotSupportedTimeoutWarning")


@pytest.fixture(scope="module")
def ports(engine):
    ports, model = Ports.free(), LLMDeployable(engine)
    server = import_nemo("nemo_deploy").DeployPyTriton(
        model=model, triton_model_name="llm", address="127.0.0.1", http_port=ports.http, grpc_port=ports.grpc
    )
    with pytest.MonkeyPatch.context() as patch:
        # NeMo would leave the metrics listener on every address, at a fixed port.
        patch.setenv("PYTRITON_TRITON_CONFIG_ALLOW_METRICS", "")  # it is read with bool()
        patch.setenv("PYTRITON_TRITON_CONFIG_EXIT_TIMEOUT_SECS", "5")
        server.deploy()
    # Triton holds requests back until it has a full batch, so separate calls are certain to be merged.
    batcher = DynamicBatcher(max_queue_delay_microseconds=TIMEOUT_S * 10**6, preferred_batch_size=[ROWS])
    for name, function, config in (
        ("merged", model.triton_infer_fn, ModelConfig(max_batch_size=ROWS, batcher=batcher)),
        ("stream", model.triton_infer_fn_streaming, ModelConfig(decoupled=True)),  # as NeMo's streaming=True binds it
    ):
        server.triton.bind(name, function, model.get_triton_input, model.get_triton_output, config=config, strict=True)
    try:
        server.run()
        yield ports
    finally:
        server.stop()


def test_nemos_client_asks_nemos_server(engine, ports):
    client = import_nemo("nemo_deploy.llm").NemoQueryLLMHF(f"127.0.0.1:{ports.http}", "llm")
    reply = client.query_llm([PROMPT, "潮"], max_length=6, output_logits=True)
    expected = [run(engine, prompt) for prompt in (PROMPT, "潮")]
    assert reply["choices"][0]["text"].tolist() == [[result.generated_text] for result in expected]
    assert reply["logits"].argmax(-1).tolist() == [result.generated_tokens for result in expected]


def test_merged_requests_keep_their_own_inputs_and_outputs(engine, ports):
    whole = run(engine).generated_text

    def ask(inputs):
        with ModelClient(f"grpc://127.0.0.1:{ports.grpc}", "merged") as client:
            return client.infer_batch(**inputs)

    requests = [
        request_tensors([PROMPT], max_length=length, top_k=top_k, seed=1, compute_logprob=scored)
        | {"end_strings": np.array([[stop.encode()]])}
        for length, top_k, scored, stop in [(6, 1, True, "@@@"), (6, 1, False, whole[2:5]), (8, 0, False, "@@@")]
    ]
    with ThreadPoolExecutor(ROWS) as pool:
        replies = list(pool.map(ask, requests))
    sampled = run(engine, length=8, top_k=0, seed=1).generated_text
    assert [texts(reply["sentences"]) for reply in replies] == [[whole], [whole[:2]], [sampled]]
    assert ["log_probs" in reply for reply in replies] == [True, False, False]


def test_streaming(engine, ports):
    with DecoupledModelClient(f"grpc://127.0.0.1:{ports.grpc}", "stream") as client:
        *earlier, last = client.infer_batch(**request_tensors([PROMPT] * 2, max_output_len=[100, 2]))
    assert texts(last["outputs"]) == [run(engine, length=length).generated_text for length in (100, 2)]
    assert earlier
    assert all(last["outputs"][0, 0].startswith(reply["outputs"][0, 0]) for reply in earlier)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_bad_row_is_an_error_and_the_server_goes_on(engine, ports, protocol):
    client = Client(ports)
    with pytest.raises(InferenceServerException, match=r"prompts\[1\].*empty"):
        client.ask([PROMPT, ""], protocol)
    assert client.ask([PROMPT] * 2, protocol, max_length=[0, 6]) == ["", run(engine).generated_text]
