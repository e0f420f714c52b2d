"""`LLMDeployable` bound by hand to an unmodified `pytriton.triton.Triton`."""

import pytest
from pytriton.model_config import DynamicBatcher, ModelConfig
from pytriton.triton import Triton, TritonConfig
from tritonclient.utils import InferenceServerException

from engine import DynamicInferenceEngine, SamplingParams, StaticInferenceEngine
from tests.serving import PATIENCE_S, PROTOCOLS, Client, Ports
from triton_models import LLMDeployable

ENGINES = {"dynamic": DynamicInferenceEngine, "static": StaticInferenceEngine}
PROMPT = "Once upon a time\0"
ROWS = 3


@pytest.fixture(scope="module")
def engines(tiny_model):
    loaded = {name: engine_class.from_pretrained(tiny_model) for name, engine_class in ENGINES.items()}
    yield loaded
    for engine in loaded.values():
        engine.close()


@pytest.fixture(scope="module")
def ports(engines):
    ports = Ports.free()
    config = TritonConfig(
        http_address="127.0.0.1",
        http_port=ports.http,
        grpc_address="127.0.0.1",
        grpc_port=ports.grpc,
        allow_metrics=False,
        exit_timeout_secs=5,
    )
    # Triton holds requests back until it has a full batch, so separate calls are certain to be merged.
    batcher = DynamicBatcher(max_queue_delay_microseconds=PATIENCE_S * 10**6, preferred_batch_size=[ROWS])
    with Triton(config=config) as triton:
        for name, engine in engines.items():
            model = LLMDeployable(engine)
            triton.bind(
                model_name=name,
                infer_func=model.triton_infer_fn,
                inputs=model.get_triton_input,
                outputs=model.get_triton_output,
                config=ModelConfig(max_batch_size=ROWS, batcher=batcher),
                strict=True,
            )
        yield ports


@pytest.mark.parametrize("name", ENGINES)
def test_requests_merged_into_one_batch_keep_their_own_parameters(engines, ports, name):
    rows = [(3, 1, 0), (8, 0, 1), (8, 0, 2)]
    client = Client(ports, name)
    calls = [client.start([PROMPT], max_length=length, top_k=k, seed=seed) for length, k, seed in rows]
    expected = engines[name].generate(
        [PROMPT] * ROWS,
        [SamplingParams(num_tokens_to_generate=length, top_k=k, seed=seed) for length, k, seed in rows],
    )
    answers = [call.result()[0] for call in calls]
    assert answers == [result.generated_text for result in expected]
    assert len(set(answers)) == ROWS


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_bad_row_is_an_error_and_the_server_goes_on(ports, protocol):
    client = Client(ports, "dynamic")
    with pytest.raises(InferenceServerException, match=r"prompts\[2\].*empty"):
        client.ask([PROMPT, PROMPT, ""], protocol, max_length=2)
    answers = client.ask([PROMPT] * ROWS, protocol, max_length=[0, 2, 2])
    assert [bool(answer) for answer in answers] == [False, True, True]
