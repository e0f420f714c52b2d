"""`LLMDeployable` behind our server: NeMo's format, its errors, and how requests share the engine."""

import json
import math

import pytest
from pytriton.client import ModelClient
from tritonclient.utils import InferenceServerException

from engine import DynamicInferenceEngine, SamplingParams, StaticInferenceEngine
from tests.serving import PROTOCOLS, request_tensors, serve, wait_until

PROMPT = "Once upon a time"
# Long enough to be still running when the test has made its next call.
LONG = 2000


@pytest.fixture(scope="module")
def engine(tiny_model):
    with DynamicInferenceEngine.from_pretrained(tiny_model) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def client(engine):
    with serve(engine) as started:
        yield started


def generate(engine, prompt, length, **parameters):
    (result,) = engine.generate([prompt], SamplingParams(num_tokens_to_generate=length, **parameters))
    return result.generated_text


def refusal(client, prompts, protocol="grpc", **parameters):
    with pytest.raises(InferenceServerException) as raised:
        client.ask(prompts, protocol, **parameters)
    assert raised.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    assert "\n" not in raised.value.message()
    return raised.value.message()


def test_the_default_is_256_greedy_tokens(engine, client):
    assert client.ask([PROMPT]) == [generate(engine, PROMPT, 256, top_k=1)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_row_has_its_own_parameters(engine, client, protocol):
    answers = client.ask(
        [PROMPT] * 5,
        protocol,
        max_length=[3, 8, 8, 8, 8],
        top_k=[1, 40, 0, 0, 0],
        top_p=[0.0, 0.0, 0.5, 0.0, 0.0],
        temperature=[1.0, 1.0, 1.0, 0.1, 1.0],
        random_seed=[0, 1, 2, 3, 4],
        use_greedy=[False, False, False, False, True],
    )
    assert answers == [
        generate(engine, PROMPT, 3, top_k=1),
        generate(engine, PROMPT, 8, top_k=40, seed=1),
        generate(engine, PROMPT, 8, top_p=0.5, seed=2),
        generate(engine, PROMPT, 8, temperature=0.1, seed=3),
        generate(engine, PROMPT, 8, top_k=1),
    ]
    assert len(set(answers)) == 5


@pytest.mark.parametrize(
    ("length", "seed"), [("max_length", "seed"), ("max_output_len", "random_seed"), ("max_tokens", "seed")]
)
def test_every_clients_names_for_length_and_seed_work(engine, client, length, seed):
    answers = client.ask([PROMPT], top_k=0, **{length: 5, seed: 7})
    assert answers == [generate(engine, PROMPT, 5, seed=7)]


def test_the_chat_template_applies_row_by_row(engine, client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 潮"}]
    text = json.dumps(messages)
    assert client.ask([text, text], max_length=6, apply_chat_template=[True, False]) == [
        generate(engine, engine.tokenizer.apply_chat_template(messages), 6, top_k=1),
        generate(engine, text, 6, top_k=1),
    ]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_text_reaches_the_engine_unchanged_and_an_answer_may_be_empty(engine, client, protocol):
    prompts = ["naïve 潮 🌊", "a\0b", "a\0", "a", PROMPT]
    lengths = [6, 6, 6, 6, 0]
    expected = [generate(engine, *row, top_k=1) for row in zip(prompts, lengths, strict=True)]
    assert client.ask(prompts, protocol, max_length=lengths) == expected
    assert len(set(expected)) == 5
    assert expected[-1] == ""


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pytritons_client_works_with_what_nemo_always_sends(engine, client, protocol):
    tensors = request_tensors(
        [PROMPT],
        max_output_len=4,
        apply_chat_template=False,
        output_context_logits=False,
        output_generation_logits=False,
    )
    with ModelClient(f"{protocol}://127.0.0.1:{getattr(client.ports, protocol)}", "llm") as model:
        outputs = model.infer_batch(**tensors)
    expected = [[generate(engine, PROMPT, 4, top_k=1).encode()]]
    assert {name: tensor.tolist() for name, tensor in outputs.items()} == {
        "sentences": expected,
        "outputs": expected,
    }


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"top_p": [0.5, 1.1]}, ["top_p[1]", "1.1"]),
        ({"top_k": -5}, ["top_k[0]", "0"]),
        ({"top_k": 2**40}, ["top_k[0]"]),
        ({"temperature": -1.0}, ["temperature[0]", "0"]),
        ({"temperature": math.nan}, ["temperature[0]"]),
        ({"max_length": -1}, ["max_length[0]", "0"]),
        ({"max_output_len": -1}, ["max_output_len[0]", "0"]),
        ({"max_length": 3, "max_tokens": [3, 4]}, ["max_length[1] and max_tokens[1]"]),
        ({"top_k": [[1, 2], [3, 4]]}, ["top_k must have shape [batch, 1], got [2, 2]"]),
        ({"output_context_logits": True}, ["output_context_logits[0] must be false"]),
        ({"output_generation_logits": True}, ["output_generation_logits[0] must be false"]),
        ({"all_probs": True}, ["all_probs"]),
    ],
)
def test_a_bad_parameter_is_refused_by_name(client, parameters, expected):
    message = refusal(client, [PROMPT, PROMPT], **parameters)
    assert all(part in message for part in expected), message


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("prompt", "is_chat", "expected"),
    [
        ("", False, "empty"),
        ("word " * 3000, False, "2048"),
        (b"caf\xe9", False, "UTF-8"),
        ("Hello", True, "JSON list of messages"),
        ('["Hello"]', True, "JSON list of messages"),
        ("[" * 100_000, True, "JSON list of messages"),
        ('[{"role": "user", "content": "\\ud800"}]', True, "surrogate"),
        ('[{"role": "user"}]', True, "content"),
    ],
    ids=["empty", "over-long", "latin-1", "not JSON", "not messages", "deep JSON", "surrogate", "no content"],
)
def test_a_bad_prompt_is_refused_with_its_row(client, protocol, prompt, is_chat, expected):
    message = refusal(client, [PROMPT, prompt], protocol, max_length=2, apply_chat_template=[False, is_chat])
    assert message.startswith("prompts[1]")
    assert expected in message


def test_bad_requests_do_not_harm_others(engine, client):
    good = [client.start([PROMPT], max_length=200)]
    for _ in range(5):
        refusal(client, [""])
        good.append(client.start([PROMPT], max_length=200))
        refusal(client, [PROMPT], top_p=2.0)
    assert [call.result() for call in good] == [[generate(engine, PROMPT, 200, top_k=1)]] * 6


def test_a_short_request_overtakes_a_long_one_on_the_dynamic_engine(engine, client):
    long = client.start([PROMPT], max_length=LONG)
    wait_until(lambda: engine.stats().running == 1)
    client.ask([PROMPT], max_length=5)
    assert engine.stats().running == 1
    assert not long.texts.done()
    long.cancel()
    wait_until(lambda: engine.stats().running == 0)


def test_a_short_request_waits_for_the_batch_on_the_static_engine(tiny_model):
    with StaticInferenceEngine.from_pretrained(tiny_model) as engine, serve(engine) as client:
        long = client.start([PROMPT], max_length=LONG)
        wait_until(lambda: engine.stats().running == 1)
        client.ask([PROMPT], max_length=5)
        assert engine.stats().running == 0
        assert long.result()


def test_a_full_queue_is_refused_and_a_grpc_cancel_frees_the_engine(smollm):
    # The real model needs minutes for its whole context, so only the cancel can end these requests.
    limits = {"max_batch_size": 1, "max_queued_requests": 1}
    with DynamicInferenceEngine.from_pretrained(smollm, **limits) as engine, serve(engine) as client:
        endless = {"max_length": 8000, "top_k": 0, "temperature": 100.0, "seed": 0}
        running = client.start([PROMPT], **endless)
        wait_until(lambda: engine.stats().running == 1)
        waiting = client.start([PROMPT], **endless)
        wait_until(lambda: engine.stats().waiting == 1)
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*queue"):
            client.ask([PROMPT])
        waiting.cancel()
        wait_until(lambda: engine.stats().waiting == 0)
        assert engine.stats().running == 1
        running.cancel()
        wait_until(lambda: engine.stats().running == 0)


def test_a_timeout_is_an_error_and_not_a_short_answer(engine):
    with (
        serve(engine, request_timeout=0.01) as client,
        pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*prompts\[0\].*0\.01"),
    ):
        client.ask([PROMPT], max_length=LONG)
