"""`LLMDeployable` on a real engine: its model names, its limits, and how a call ends."""

import asyncio

import pytest

from engine import DynamicInferenceEngine, StaticInferenceEngine
from tests.serving import REPOSITORY, request_tensors
from tests.triton_models.support import PROMPT, answer, is_idle, refusal, replies, run, texts, vllm_tensors
from tests.waiting import wait_until
from triton_models import LLMDeployable, TritonError

# Long enough to be still running when the test has made its next move.
LONG = {"max_length": 2000, "min_length": 2000}


def first_input_and_mode(deployable, **options):
    models = deployable.non_blocking_models("m", **options)
    return {model.name: (model.inputs[0].name, len(model.outputs), model.decoupled) for model in models}


@pytest.mark.parametrize(
    ("primary", "streaming", "same_as"),
    [
        ("nemo_stream", False, "m_stream"),
        ("nemo_vllm", False, "m_vllm"),
        ("vllm_backend", False, "m_generate"),
        ("nemo", True, "m_stream"),
    ],
)
def test_the_bare_name_can_go_to_any_format_and_none_is_lost(engine, primary, streaming, same_as):
    usual = first_input_and_mode(LLMDeployable(engine))
    assert list(usual) == ["m", "m_stream", "m_vllm", "m_generate"]
    models = first_input_and_mode(LLMDeployable(engine, primary_format=primary), streaming=streaming)
    assert models == {**usual, "m": usual[same_as], "m_nemo": usual["m"]}


@pytest.mark.parametrize("stream", [False, True])
def test_the_blocking_forms_speak_the_primary_format(engine, stream):
    tensors = vllm_tensors(PROMPT, {"temperature": 0, "max_tokens": 6}, stream=stream, exclude_input_in_output=True)
    steps = LLMDeployable(engine, primary_format="vllm_backend").triton_infer_fn_streaming([tensors])
    assert "".join(texts(reply["text_output"])[0] for (reply,) in steps) == run(engine).generated_text
    deployable = LLMDeployable(engine, primary_format="nemo_vllm")
    (reply,) = deployable.triton_infer_fn([request_tensors([PROMPT])])
    assert texts(reply["sentences"]) == [run(engine, length=16).generated_text]


def test_the_reference_names_every_tensor(engine):
    page = (REPOSITORY / "docs/tensors.md").read_text()
    models = LLMDeployable(engine).non_blocking_models("llm")
    names = {tensor.name for model in models for tensor in (*model.inputs, *model.outputs)}
    assert [name for name in names if f"`{name}`" not in page] == []


def test_bad_options_are_refused(engine):
    with pytest.raises(ValueError, match="primary_format"):
        LLMDeployable(engine, primary_format="openai")
    with pytest.raises(ValueError, match="no streamed form"):
        LLMDeployable(engine, primary_format="nemo_vllm").non_blocking_models("m", streaming=True)


@pytest.mark.parametrize(
    ("model", "prompts", "inputs", "expected"),
    [
        ("llm", [PROMPT, "a" * 65537], {}, "prompts[1] has 65537 bytes; the limit is 65536"),
        ("llm", [PROMPT], {"output_logits": True, "max_length": 1366}, "output_logits could make the reply 268566528"),
        ("llm", [PROMPT] * 6, {"output_scores": [True] + [False] * 5}, "output_scores could"),
        ("llm_stream", [PROMPT] * 3, {"output_scores": True, "all_probs": True}, "all_probs and output_scores could"),
        ("llm", ["word " * 700] * 2, {"output_context_logits": True}, "output_context_logits could"),
        ("llm", [PROMPT] * 16, {"n_top_logprobs": 128, "max_length": 2000}, "n_top_logprobs could"),
        ("llm_vllm", ["word " * 2000] * 16, {"n_prompt_log_probs": 128}, "n_prompt_log_probs could"),
    ],
    ids=range(7),
)
def test_a_call_past_a_limit_never_reaches_the_engine(engine, ended, model, prompts, inputs, expected):
    assert refusal(engine, model, request_tensors(prompts, **inputs)).startswith(expected)
    assert ended() == []


@pytest.mark.parametrize("form", ["llm", "llm_stream", "triton_infer_fn", "triton_infer_fn_streaming"])
def test_an_error_in_one_prompt_frees_the_others(engine, ended, form):
    tensors = request_tensors([PROMPT, "word " * 3000, PROMPT], **LONG)
    with pytest.raises(TritonError, match=r"prompts\[1\] is too long"):
        replies(engine, form, tensors) if "llm" in form else list(getattr(LLMDeployable(engine), form)([tensors]))
    assert sorted(result.finish_reason for result in ended()) == ["abort", "abort", "error"]


@pytest.mark.parametrize(
    ("model", "tensors", "count"),
    [
        ("llm", request_tensors([PROMPT] * 3, **LONG), 3),
        ("llm_stream", request_tensors([PROMPT] * 3, **LONG), 3),
        ("llm_generate", vllm_tensors(PROMPT, {"max_tokens": 2000, "ignore_eos": True}, stream=True), 1),
    ],
    ids=["unary", "streams", "one stream"],
)
def test_a_cancel_frees_every_prompt(engine, ended, model, tensors, count):
    async def cancel():
        async def read():
            async for _ in answer(engine, model, tensors):
                pass

        task = asyncio.create_task(read())
        await asyncio.to_thread(wait_until, lambda: engine.stats().running == count)
        task.cancel()
        return await asyncio.to_thread(ended)

    assert [result.finish_reason for result in asyncio.run(cancel())] == ["abort"] * count


@pytest.mark.parametrize("model", ["llm", "llm_stream"])
def test_a_timeout_is_an_error_and_not_a_short_answer(engine, model):
    with pytest.raises(TritonError, match=r"prompts\[0\].*0\.01") as raised:
        replies(engine, model, request_tensors([PROMPT], **LONG), request_timeout=0.01)
    assert raised.value.code == "UNAVAILABLE"


def test_a_full_queue_refuses_the_whole_call(tiny_model):
    options = {"max_batch_size": 1, "max_queued_requests": 2, "num_threads": 1}
    with DynamicInferenceEngine.from_pretrained(tiny_model, **options) as engine:
        engine.sleep()  # so that nothing leaves the queue
        with pytest.raises(TritonError, match="queue is full") as raised:
            replies(engine, "llm_stream", request_tensors([PROMPT] * 3))
        assert raised.value.code == "UNAVAILABLE"
        wait_until(lambda: is_idle(engine))


def test_the_static_engine_gives_the_same_answers_in_every_form(engine, tiny_model):
    tensors = request_tensors([PROMPT] * 2, max_length=[6, 2])
    expected = [run(engine, length=length).generated_text for length in (6, 2)]
    with StaticInferenceEngine.from_pretrained(tiny_model, num_threads=1) as static:
        deployable = LLMDeployable(static)
        *_, (streamed,) = deployable.triton_infer_fn_streaming([tensors])
        finals = [replies(static, model, tensors)[-1] for model in ("llm", "llm_stream")]
        for reply in (streamed, *deployable.triton_infer_fn([tensors]), *finals):
            assert texts(reply["sentences"]) == expected
