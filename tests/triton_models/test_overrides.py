"""What a subclass overrides is what runs, on a real server, and its calls still overlap."""

import asyncio
import contextlib
import json
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytriton.client import DecoupledModelClient
from pytriton.decorators import batch, fill_optionals
from pytriton.model_config import Tensor
from pytriton.triton import Triton
from tritonclient.utils import InferenceServerException

from deploy import DeployPyTriton
from engine import InferenceEngine
from tests.deploy.echo import PROMPTS, SENTENCES, running
from tests.serving import fetch, request_tensors
from tests.triton_models.support import PROMPT, is_idle, run, texts, vllm_tensors
from tests.waiting import TIMEOUT_S, wait_until
from triton_models import Call, HuggingFaceLLMDeploy, LLMDeployable, TritonError, overlapping


class Guarded(LLMDeployable):
    def __init__(self, engine):
        super().__init__(engine)
        self.holding, self.released = threading.Event(), threading.Event()

    def triton_infer_fn(self, requests):
        if b"secret" in requests[0]["prompts"]:
            raise TritonError("not allowed")
        if b"hold" in requests[0]["prompts"]:
            self.holding.set()
            self.released.wait(TIMEOUT_S)
        return super().triton_infer_fn(requests)


class GuardedAndStreaming(Guarded):
    def triton_infer_fn_streaming(self, requests):
        for (reply,) in super().triton_infer_fn_streaming(requests):
            yield [{"sentences": reply["sentences"] + b"!"}]


class InNemosStyle(HuggingFaceLLMDeploy):
    get_triton_input = (*PROMPTS, Tensor(name="length", shape=(-1,), dtype=np.int64, optional=True))
    get_triton_output = SENTENCES

    @fill_optionals(length=np.array([6]))
    @batch
    def triton_infer_fn(self, **inputs):
        length = int(inputs["length"][0, 0])
        answers = self.generate(text_inputs=texts(inputs["prompts"]), max_new_tokens=length, min_new_tokens=length)
        return (np.array([[f"<{answer}>".encode()] for answer in answers]),)


class Bracketing(HuggingFaceLLMDeploy):
    def generate(self, **options):
        if "secret" in options["text_inputs"][0]:
            return ["No."] * len(options["text_inputs"])
        output = super().generate(**options)
        if isinstance(output, dict):
            return output | {"sentences": [f"<{text}>" for text in output["sentences"]]}
        return [f"<{text}>" for text in output]


@pytest.fixture(scope="module")
def own(engine):
    """Builds a deployable on the shared engine, where it would load one."""

    def build(subclass):
        deployable = subclass.__new__(subclass)
        LLMDeployable.__init__(deployable, engine)
        return deployable

    return build


def stream(client, prompt, **inputs):
    with DecoupledModelClient(f"grpc://127.0.0.1:{client.ports.grpc}", "llm_stream") as streams:
        return [texts(reply["sentences"])[0] for reply in streams.infer_batch(**request_tensors([prompt], **inputs))]


def ask(deployable, name, tensors):
    """The replies of one model, without a server."""
    (model,) = [each for each in deployable.non_blocking_models("llm") if each.name == name]

    async def collect():
        return [reply async for reply in model.answer(Call(tensors))]

    return asyncio.run(collect())


@contextlib.contextmanager
def a_waiting_call(server, client):
    """One that waits throughout for an engine that has paused. At the end a cancel aborts it."""
    engine, paused, resumed, results = server.model.engine, threading.Event(), threading.Event(), []
    with ThreadPoolExecutor() as threads:
        threads.submit(engine.run_on_engine_thread, lambda: (paused.set(), resumed.wait(TIMEOUT_S)))
        try:
            assert paused.wait(TIMEOUT_S)
            engine.add_observer(results.append)
            call = client.start([PROMPT])
            wait_until(lambda: engine.stats().waiting == 1)
            yield
            call.cancel()
            wait_until(lambda: server.requests_in_flight == 0 and not any(map(runs_an_override, threading.enumerate())))
        finally:
            resumed.set()
    wait_until(lambda: results and is_idle(engine))
    assert {result.finish_reason for result in results} == {"abort"}


def runs_an_override(thread):
    return thread.name.startswith("override")


def test_the_unary_model_is_bound_to_a_batch_callable_that_calls_generate_inside_the_loop(engine, monkeypatch):
    deployable, bound, calls = LLMDeployable(engine), {}, []
    bind, generate = Triton.bind, InferenceEngine.generate

    def recording_bind(triton, model_name, infer_func, **options):
        bound[model_name] = infer_func
        bind(triton, model_name, infer_func, **options)

    def recording_generate(*arguments, **options):
        calls.append(
            (asyncio.get_running_loop(), [(frame.filename, frame.name) for frame in traceback.extract_stack()])
        )
        return generate(*arguments, **options)

    expected = run(engine).generated_text
    monkeypatch.setattr(Triton, "bind", recording_bind)
    monkeypatch.setattr(InferenceEngine, "generate", recording_generate)
    with running(deployable, sibling_models=False) as (server, client, _):
        assert client.ask([PROMPT], max_length=6) == [expected]
        assert server.model_names == ["llm"] and not client.grpc.is_model_ready("llm_vllm")
        threads = threading.active_count()
        with a_waiting_call(server, client):
            others = [client.start([PROMPT]) for _ in range(200)]
            wait_until(lambda: engine.stats().waiting == 201)
            assert threading.active_count() < threads + 20
            for other in others:
                other.cancel()
    assert bound == {"llm": deployable.triton_infer_fn}
    assert any(file.endswith("pytriton/decorators.py") and name == "batch" for file, name in calls[0][1])


def test_overrides_that_call_super_run_and_overlap(engine, caplog):
    expected = run(engine).generated_text
    with running(GuardedAndStreaming(engine)) as (server, client, _):
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT\] not allowed"):
            client.ask(["secret"])
        held = client.start(["hold"], max_length=2)
        assert server.model.holding.wait(TIMEOUT_S)
        assert client.ask([PROMPT], "http", max_length=6) == [expected]
        assert stream(client, PROMPT, max_length=6)[-1] == f"{expected}!"
        assert not held.texts.done()
        server.model.released.set()
        assert held.result() == [run(engine, "hold", 2).generated_text]
        with a_waiting_call(server, client), pytest.raises(InferenceServerException, match="not allowed"):
            client.ask(["secret"])
    warned = [message.split()[2] for message in caplog.messages if "sibling_models=False" in message]
    assert warned == ["llm_vllm", "llm_generate"]
    assert "GuardedAndStreaming's triton_infer_fn_streaming or triton_infer_fn" in caplog.text


def test_a_batch_override_with_its_own_tensors_runs_and_guards_the_stream_too(engine, own):
    expected = [f"<{run(engine, length=length, min_tokens=length).generated_text}>" for length in (6, 2)]
    with running(own(InNemosStyle)) as (server, client, _):
        assert client.ask([PROMPT]) + client.ask([PROMPT], length=2) == expected
        assert stream(client, PROMPT) == expected[:1]
        with a_waiting_call(server, client):
            other = client.start([PROMPT])
            wait_until(lambda: engine.stats().waiting == 2)
            other.cancel()


def test_an_override_of_generate_answers_every_model(engine, own, caplog):
    whole, short = (run(engine, length=length).generated_text for length in (6, 2))
    with running(own(Bracketing)) as (server, client, _):
        assert client.ask([PROMPT] * 3, max_length=[6, 2, 6]) == [f"<{whole}>", f"<{short}>", f"<{whole}>"]
        assert stream(client, PROMPT, max_length=6) == [f"<{whole}>"]
        for model, body in (("llm_vllm", {"prompts": "a secret"}), ("llm_generate", {"text_input": "a secret"})):
            assert 'No."' in fetch(client.ports.http, f"/v2/models/{model}/generate", body)[1]
        with pytest.raises(InferenceServerException, match=r"log_probs cannot be returned: .* gave only text"):
            client.ask(["a secret"], compute_logprob=True)
        with a_waiting_call(server, client):
            assert client.ask(["a secret"]) == ["No."]
        assert server.model.ray_infer_fn({"prompts": [PROMPT], "max_tokens": 2})["sentences"] == [f"<{short}>"]
    assert "does not go through" not in caplog.text


@pytest.mark.parametrize(
    "inputs",
    [
        {"top_k": 0, "seed": 3, "temperature": 0.7, "repetition_penalty": 1.5, "n_top_logprobs": 2, "echo": True},
        {"apply_chat_template": True, "output_logits": True, "return_output_ids": True},
    ],
)
def test_an_override_of_generate_loses_no_setting_and_no_output(engine, own, inputs):
    class PassingOn(HuggingFaceLLMDeploy):
        def generate(self, **options):
            return super().generate(**options)

    tensors = request_tensors([json.dumps([{"role": "user", "content": "<|im_end|>"}])], max_length=4, **inputs)
    (through,), (direct,) = (ask(each, "llm", tensors) for each in (own(PassingOn), LLMDeployable(engine)))
    np.testing.assert_equal(through, direct)


@pytest.mark.parametrize("prompts", [["password", "hi"], ["hi", "password"]])
def test_an_overrides_error_ends_the_other_rows_at_once(engine, own, ended, prompts):
    paused, resumed = threading.Event(), threading.Event()

    class Refusing(HuggingFaceLLMDeploy):
        def generate(self, **options):
            if options["text_inputs"] == ["password"]:
                wait_until(lambda: engine.stats().waiting == 1)
                raise TritonError("not allowed")
            return super().generate(**options)

    with ThreadPoolExecutor() as threads:
        threads.submit(engine.run_on_engine_thread, lambda: (paused.set(), resumed.wait(TIMEOUT_S)))
        assert paused.wait(TIMEOUT_S)
        try:
            with pytest.raises(TritonError, match="not allowed"):
                ask(own(Refusing), "llm", request_tensors(prompts, max_length=[5, 6]))
        finally:
            resumed.set()
    assert [result.finish_reason for result in ended()] == ["abort"]


@pytest.mark.parametrize("spare", [0, 2])
def test_the_rows_of_one_call_take_no_more_threads_than_are_spare(engine, own, monkeypatch, spare):
    monkeypatch.setattr(overlapping, "_spare_threads", threading.Semaphore(spare))
    used = set()

    class Counting(HuggingFaceLLMDeploy):
        def generate(self, **options):
            used.add(threading.current_thread())
            return super().generate(**options)

    tensors = vllm_tensors(sampling_parameters={"n": 16, "seed": 1, "max_tokens": 2})
    (through,), (direct,) = (ask(each, "llm_generate", tensors) for each in (own(Counting), LLMDeployable(engine)))
    assert texts(through["text_output"]) == texts(direct["text_output"])
    assert len(used) <= max(spare, 1)


def test_an_override_of_apply_chat_template_makes_the_prompt_and_streams_stay_streams(engine, own):
    class Templating(HuggingFaceLLMDeploy):
        def apply_chat_template(self, messages, add_generation_prompt=True):
            return messages[0]["content"]

    chat, whole = json.dumps([{"role": "user", "content": PROMPT}]), run(engine).generated_text
    for name in ("llm", "llm_stream"):
        replies = ask(own(Templating), name, request_tensors([chat], max_length=6, apply_chat_template=True))
        assert texts(replies[-1]["sentences"]) == [whole]
    (model,) = [each for each in own(Templating).non_blocking_models("llm") if each.name == "llm_stream"]
    assert not isinstance(model.answer, overlapping.OnThreads)


def test_an_async_override_that_calls_super_does_not_block_the_loop(engine):
    class Async(LLMDeployable):
        async def triton_infer_fn(self, requests):
            await asyncio.sleep(0)
            return super().triton_infer_fn(requests)

    async def two_at_once():
        model = Async(engine).non_blocking_models("llm")[0]
        calls = [
            asyncio.ensure_future(anext(model.answer(Call(request_tensors([PROMPT], max_length=6))))) for _ in "ab"
        ]
        await asyncio.to_thread(wait_until, lambda: engine.stats().waiting == 2)
        await engine.async_wake_up()
        return [texts(reply["sentences"])[0] for reply in await asyncio.gather(*calls)]

    engine.sleep()
    assert asyncio.run(two_at_once()) == [run(engine).generated_text] * 2


def test_calls_past_the_limit_on_threads_wait_for_one(engine, monkeypatch):
    monkeypatch.setattr(overlapping, "MAX_THREADS", 1)
    deployable = Guarded(engine)

    async def second_waits():
        model = deployable.non_blocking_models("llm")[0]

        async def call(prompt):
            return [reply async for reply in model.answer(Call(request_tensors([prompt], max_length=2)))]

        first = asyncio.create_task(call("hold"))
        await asyncio.to_thread(deployable.holding.wait, TIMEOUT_S)
        first.cancel()
        done, (second,) = await asyncio.wait([asyncio.create_task(call(PROMPT))], timeout=0.2)
        deployable.released.set()
        return done, texts((await second)[0]["sentences"])

    assert asyncio.run(second_waits()) == (set(), [run(engine, length=2).generated_text])


def test_a_streaming_override_that_the_bare_name_cannot_use_is_named(engine, caplog):
    class StreamingOnly(LLMDeployable):
        def triton_infer_fn_streaming(self, requests):
            yield [{"text_output": np.array([b"mine"])}]

    DeployPyTriton("llm", model=StreamingOnly(engine), sibling_models=False)
    assert caplog.messages == [
        "The model llm does not go through StreamingOnly's triton_infer_fn_streaming. "
        "Override triton_infer_fn too, or pass streaming=True."
    ]
    (reply,) = ask(StreamingOnly(engine, primary_format="vllm_backend"), "llm_generate", vllm_tensors())
    assert texts(reply["text_output"]) == ["mine"]
