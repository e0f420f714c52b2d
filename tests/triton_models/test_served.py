"""All four models on one real server, asked by NeMo's own clients, `tritonclient` and plain HTTP."""

import contextlib
import json
import queue
import re
import urllib.error
import urllib.request

import numpy as np
import pytest
import torch
import tritonclient.grpc
from pytriton.client import DecoupledModelClient, ModelClient
from pytriton.client.exceptions import PyTritonClientInferenceServerError
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.checkpoints import load_reference, save_adapter
from tests.serving import PROTOCOLS, fetch, request_tensors, serve
from tests.triton_models.support import PROMPT, import_nemo, run, texts, vllm_tensors
from tests.waiting import TIMEOUT_S, wait_until

PROMPTS = [PROMPT, "naïve 潮 🌊"]
LONG = {"max_length": 2000, "min_length": 2000}
pytestmark = pytest.mark.filterwarnings("ignore::pytriton.client.warnings.NotSupportedTimeoutWarning")


@pytest.fixture(scope="module")
def client(engine):
    with serve(engine) as started:
        yield started


@pytest.fixture(scope="module")
def reference(tiny_model):
    return load_reference(tiny_model)


@pytest.fixture(params=PROTOCOLS)
def nemo(request, client):
    """Makes one of NeMo's clients, and gives its `query_llm`."""
    clients = import_nemo("nemo_deploy.llm")
    return lambda kind, model="llm": getattr(clients, kind)(url(client, request.param), model).query_llm


def url(client, protocol):
    return f"{protocol}://127.0.0.1:{getattr(client.ports, protocol)}"


def post(client, route, body):
    request = urllib.request.Request(f"{url(client, 'http')}/v2/models/{route}", json.dumps(body).encode())
    with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
        return [json.loads(line.removeprefix(b"data: ")) for line in response if line.strip()]


@contextlib.contextmanager
def grpc_stream(client, model, tensors, **options):
    """The replies. Leaving the block cancels what is unfinished."""
    inputs = [
        tritonclient.grpc.InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype)).set_data_from_numpy(tensor)
        for name, tensor in tensors.items()
    ]
    received = queue.SimpleQueue()

    def read():
        while (reply := received.get(timeout=TIMEOUT_S)).get_response().outputs:
            yield reply

    client.grpc.start_stream(lambda result, error: received.put(error or result))
    try:
        client.grpc.async_stream_infer(model, inputs, enable_empty_final_response=True, **options)
        yield read()
    finally:
        client.grpc.stop_stream(cancel_requests=True)


@torch.inference_mode()
def reference_logits(reference, result):
    return reference(torch.tensor([result.prompt_tokens + result.generated_tokens])).logits[0]


def column(results):
    return [[result.generated_text] for result in results]


def test_one_greedy_prompt_gives_one_text_everywhere(engine, client):
    prompt, answers = PROMPTS[1], {}
    tensors = request_tensors([prompt], max_tokens=24)
    for model in ("llm", "llm_vllm"):
        for protocol in PROTOCOLS:
            with ModelClient(url(client, protocol), model) as unary:
                (answers[model, protocol],) = texts(unary.infer_batch(**tensors)["sentences"])
        (reply,) = post(client, f"{model}/generate", {"prompts": prompt, "max_tokens": 24})
        answers[model, "generate"] = reply["sentences"]
    with DecoupledModelClient(url(client, "grpc"), "llm_stream") as streaming:
        *_, last = streaming.infer_batch(**tensors)
    (answers["llm_stream", "grpc"],) = texts(last["outputs"])
    last = post(client, "llm_stream/generate_stream", {"prompts": prompt, "max_tokens": 24})[-1]
    answers["llm_stream", "http"] = last["outputs"]
    sampling = {"temperature": 0, "max_tokens": 24}
    for stream, route in ((False, "generate"), (True, "generate_stream")):
        switches = {"stream": stream, "exclude_input_in_output": True}
        events = post(client, f"llm_generate/{route}", {"text_input": prompt, "parameters": sampling | switches})
        answers[route, "http"] = "".join(event["text_output"] for event in events)
        with grpc_stream(client, "llm_generate", vllm_tensors(prompt, sampling, **switches)) as replies:
            answers[route, "grpc"] = "".join(texts(reply.as_numpy("text_output"))[0] for reply in replies)
    assert len(answers) == 12
    assert answers == dict.fromkeys(answers, run(engine, prompt, 24).generated_text)


def test_nemo_query_llm(engine, reference, nemo):
    query = nemo("NemoQueryLLM")
    assert query(PROMPTS, max_output_len=6).tolist() == column(run(engine, prompt) for prompt in PROMPTS)

    sampling = {"top_k": 5, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    ours = {**sampling, "seed": 3, "add_BOS": True, "bad_words": ["the", "a"]}
    stop = run(engine, **ours).generated_text[-3:]
    expected = [run(engine, prompt, stop_words=[stop], **ours) for prompt in PROMPTS]
    assert expected[0].finish_reason == "stop"
    reply = query(
        PROMPTS,
        **sampling,
        stop_words_list=["@@@", stop],
        bad_words_list=["the", "a"],
        end_strings=["###", "$$$"],
        min_output_len=1,
        max_output_len=6,
        random_seed=3,
        lora_uids=["-1"],
        use_greedy=False,
        add_BOS=True,
        all_probs=True,
        compute_logprob=True,
        openai_format_response=True,
        output_context_logits=True,
        output_generation_logits=True,
    )
    (choice,) = reply["choices"]
    assert choice["text"].tolist() == column(expected)
    for index, result in enumerate(expected):
        logits, length = reference_logits(reference, result), len(result.prompt_tokens)
        np.testing.assert_allclose(choice["context_logits"][index, :length], logits[:length], atol=1e-3)
        generated = choice["generation_logits"][index, : result.generated_length]
        np.testing.assert_allclose(generated, logits[length - 1 : -1], atol=1e-3)
    with pytest.raises(PyTritonClientInferenceServerError, match="lora_uids"):
        query(PROMPTS, lora_uids=["0"])


def test_nemo_query_llm_pytorch(engine, reference, nemo):
    query = nemo("NemoQueryLLMPyTorch")
    options = {"use_greedy": True, "top_k": 1, "top_p": 0.0, "temperature": 0.0, "repetition_penalty": 1.0}
    options |= {"add_BOS": False, "all_probs": False, "end_strings": ["@@@", "###"], "min_length": 1, "max_length": 6}
    (choice,) = query(PROMPTS, compute_logprob=True, n_top_logprobs=3, echo=True, **options)["choices"]
    for index, prompt in enumerate(PROMPTS):
        result = run(engine, prompt)
        assert choice["text"][index, 0] == prompt + result.generated_text
        tokens = (result.prompt_tokens + result.generated_tokens)[1:]
        log_probs = reference_logits(reference, result)[:-1].log_softmax(-1)
        chosen = choice["logprobs"]["token_logprobs"][index]
        np.testing.assert_allclose(chosen[: len(tokens)], log_probs[range(len(tokens)), tokens], atol=1e-3)
        assert not chosen[len(tokens) :].any()
        best = [next(iter(top.values())) for top in choice["logprobs"]["top_logprobs"][index]]
        np.testing.assert_allclose(best, log_probs.max(-1).values, atol=1e-3)

    chat = [{"role": "user", "content": "Hi"}]
    (choice,) = query([json.dumps(chat)], apply_chat_template=True, max_length=6)["choices"]
    assert choice.keys() == {"text"}
    assert choice["text"].tolist() == column([run(engine, engine.tokenizer.apply_chat_template(chat))])


def test_nemo_query_llm_hf(engine, reference, nemo):
    query = nemo("NemoQueryLLMHF")
    options = {"use_greedy": False, "repetition_penalty": 1.0, "add_BOS": False, "all_probs": False, "top_p": 0.0}
    options |= {"end_strings": ["@@@"], "min_length": 0, "max_length": 1, "top_k": 3, "temperature": 0.5}
    reply = query([PROMPT], output_logits=True, output_scores=True, **options)
    logits = reference_logits(reference, run(engine, length=0))[-1:]
    np.testing.assert_allclose(reply["logits"], logits[None], atol=1e-3)
    top = logits.topk(3)
    scores = torch.full_like(logits, -torch.inf).scatter(1, top.indices, top.values / 0.5)
    np.testing.assert_allclose(reply["scores"], scores[None], atol=1e-3)
    assert reply["choices"][0]["text"][0, 0] in map(engine.tokenizer.token_text, top.indices[0].tolist())
    sampled = query([PROMPT] * 4, top_k=0, max_length=4)["choices"][0]["text"]
    assert len(set(sampled.flat)) == 4


def test_nemo_query_vllm(engine, nemo):
    sampling = {"min_tokens": 2, "seed": 3, "top_k": 5, "top_p": 0.9, "temperature": 0.7}
    reply = nemo("NemoQueryvLLM", "llm_vllm")(PROMPTS, max_tokens=6, n_log_probs=5, n_prompt_log_probs=1, **sampling)
    expected = [run(engine, prompt, return_log_probs=True, top_n_logprobs=5, **sampling) for prompt in PROMPTS]
    assert reply["choices"][0]["text"].tolist() == column(expected)
    assert [list(map(json.loads, row)) for row in reply["log_probs"]] == [
        result.generated_top_n_logprobs for result in expected
    ]
    assert [np.count_nonzero(row != "0") for row in reply["prompt_log_probs"]] == [
        len(result.prompt_tokens) - 1 for result in expected
    ]


def test_generate_gives_the_extra_outputs_and_names_a_bad_parameter(engine, client):
    extras = {"return_finish_reason": True, "return_num_input_tokens": True, "return_num_output_tokens": True}
    body = {"text_input": PROMPT, "parameters": {"temperature": "0", "max_tokens": 6, **extras}}
    assert post(client, "llm_generate/generate", body) == [
        {
            "model_name": "llm_generate",
            "model_version": "1",
            "text_output": PROMPT + run(engine).generated_text,
            "finish_reason": "length",
            "num_input_tokens": 4,
            "num_output_tokens": 6,
        }
    ]
    for route in ("generate", "generate_stream"):
        with pytest.raises(urllib.error.HTTPError, match="400") as raised:
            post(client, f"llm_generate/{route}", {"text_input": PROMPT, "parameters": {"top_p": 1.5}})
        assert b'{"error":"top_p must' in raised.value.read()


@pytest.mark.parametrize("model", ["llm", "llm_vllm"])
def test_generate_refuses_a_key_that_is_no_input(client, model):
    with pytest.raises(urllib.error.HTTPError, match="400") as raised:
        post(client, f"{model}/generate", {"prompts": PROMPT, "max_new_tokens": 1})
    assert b"no input 'max_new_tokens'" in raised.value.read()


def test_grpc_request_parameters_stand_in_for_the_tensor(engine, client):
    tensors, parameters = vllm_tensors(return_num_input_tokens=True), {"temperature": "0", "max_tokens": 6}
    with grpc_stream(client, "llm_generate", tensors, parameters=parameters) as replies:
        (reply,) = replies
    assert texts(reply.as_numpy("text_output")) == [PROMPT + run(engine).generated_text]
    assert reply.as_numpy("num_input_tokens").tolist() == 4


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_text_reaches_the_engine_unchanged_and_an_answer_may_be_empty(engine, client, protocol):
    prompts, lengths = ["a\0b", "a\0", "a", PROMPT], [6, 6, 6, 0]
    expected = [run(engine, *row).generated_text for row in zip(prompts, lengths, strict=True)]
    assert client.ask(prompts, protocol, max_length=lengths) == expected
    assert len(set(expected)) == 4


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_bad_call_fails_alone(engine, client, protocol):
    good = client.start([PROMPT], max_length=200)
    for prompts, inputs, expected in [
        ([PROMPT, b"caf\xe9"], {}, "prompts[1] is not valid UTF-8"),
        ([PROMPT], {"temperature": np.nan}, "temperature[0]"),
        ([PROMPT], {"beam_width": 2}, "beam_width"),
        ([PROMPT] * 129, {}, "must be <= 128"),
    ]:
        with pytest.raises(InferenceServerException, match=re.escape(expected)) as raised:
            client.ask(prompts, protocol, **inputs)
        assert raised.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    assert good.result() == [run(engine, length=200).generated_text]


def test_unary_and_streamed_calls_share_the_batch_and_a_cancel_frees_them(engine, client, ended):
    unary = client.start([PROMPT] * 4, **LONG)
    with grpc_stream(client, "llm_stream", request_tensors([PROMPT] * 4, **LONG)) as replies:
        next(replies)
        wait_until(lambda: engine.stats().running == 8)
        client.ask([PROMPT], max_length=2)
        unary.cancel()
    assert [result.finish_reason for result in ended()] == ["length"] + ["abort"] * 8


@pytest.fixture(scope="module")
def tuned(engine, tiny_model, tmp_path_factory):
    """The engine's answer with the adapter "7", whose name must not become a number."""
    save_adapter(tiny_model, folder := tmp_path_factory.mktemp("adapter"), target_modules="all-linear", lora_alpha=40)
    engine.load_adapter("7", folder)
    text = run(engine, lora_name="7").generated_text
    assert text != run(engine).generated_text
    return text


def test_nemos_client_chooses_an_adapter_for_all_prompts_or_for_each(engine, tuned, nemo):
    query, plain = nemo("NemoQueryLLM"), run(engine).generated_text
    for uids, answers in ((["7"], [tuned, tuned]), (["-1", "7"], [plain, tuned])):
        assert query([PROMPT] * 2, max_output_len=6, lora_uids=uids)[:, 0].tolist() == answers


def test_every_model_takes_an_adapter_and_reports_the_weights_version(engine, reference, tuned, client):
    version = engine.update_weights({"model.norm.weight": reference.model.norm.weight})
    for route in ("llm/generate", "llm_vllm/generate", "llm_stream/generate_stream"):
        last = post(
            client, route, {"prompts": PROMPT, "max_tokens": 6, "lora_uids": "7", "return_weights_version": True}
        )[-1]
        assert (last["sentences"], last["weights_version"]) == (tuned, version)
    parameters = {"max_tokens": 6, "temperature": 0, "lora_name": "7", "stream": True, "return_weights_version": True}
    replies = post(client, "llm_generate/generate_stream", {"text_input": PROMPT, "parameters": parameters})
    assert ("".join(reply["text_output"] for reply in replies), replies[-1]["weights_version"]) == (tuned, version)


def test_an_unknown_adapter_is_not_found_and_the_names_are_listed(tuned, client):
    uids = {"name": "lora_uids", "datatype": "BYTES", "shape": [1, 1], "data": ["8"]}
    for route, body, name in (
        ("llm/infer", {"inputs": [uids, uids | {"name": "prompts"}]}, "lora_uids[0]"),
        ("llm_vllm/generate", {"prompts": "a", "lora_uids": "8"}, "lora_uids[0]"),
        ("llm_generate/generate", {"text_input": "a", "lora_name": "8"}, "lora_name"),
        ("llm_generate/generate_stream", {"text_input": "a", "lora_name": "8", "stream": True}, "lora_name"),
    ):
        status, text = fetch(client.ports.http, f"/v2/models/{route}", body)
        assert status == 404 and f"{name} '8' is unknown; the loaded adapters are '7'" in text, route
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*lora_uids\[0\]"):
        client.ask(["a"], lora_uids=b"8")
