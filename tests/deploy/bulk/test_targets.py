import asyncio
import json
import re
import subprocess
from contextlib import nullcontext

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from deploy import DeployPyTriton, bulk
from deploy.bulk import BulkError, FailedRowsError
from deploy.openai import OpenAIServer
from engine import DynamicInferenceEngine, SamplingParams
from tests.checkpoints import save_adapter
from tests.deploy.bulk.support import Job, batch_row, closed_port, numbered, read_rows
from tests.serving import REPOSITORY, Ports
from tests.waiting import wait_until
from triton_models import LLMDeployable

KEY = "a-key-for-the-tests"
ROWS = [
    {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
    {"prompt": "Un café, s'il vous"},
]
each_target = pytest.mark.parametrize("target", ["openai", "triton", "engine"])


@pytest.fixture(scope="module")
def engine(smollm):
    with DynamicInferenceEngine.from_pretrained(smollm, num_threads=1, max_seq_len=2048) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def targets(engine):
    ports = Ports.free()
    model = LLMDeployable(engine)
    triton = DeployPyTriton("llm", model=model, http_port=ports.http, grpc_port=ports.grpc, api_key=KEY)
    api = OpenAIServer(engine, model_names=["llm", "smollm"], address="127.0.0.1", port=0, api_key=KEY)
    triton.deploy()
    try:
        triton.run()
        api.start()
        url = f"http://127.0.0.1:{api.port}/v1"
        yield {
            "openai": {"base_url": url, "api_key": KEY},
            "streamed": {"base_url": url, "api_key": KEY, "stream": True},
            "triton": {"triton_url": f"127.0.0.1:{ports.grpc}", "api_key": KEY},
            "engine": {"engine": engine},
        }
    finally:
        api.stop()
        triton.stop()


def test_every_target_gives_the_engines_greedy_text(engine, targets, tmp_path):
    params = SamplingParams(top_k=1, num_tokens_to_generate=9, return_log_probs=True)
    results = engine.generate([engine.tokenizer.apply_chat_template(ROWS[0]["messages"]), ROWS[1]["prompt"]], params)
    assert "Paris" in results[0].generated_text
    for options in targets.values():
        rows = Job(tmp_path, **options).run(ROWS, tokens_to_generate=9, top_logprobs=2, overwrite=True)
        for row, result in zip(rows, results, strict=True):
            assert (row["generation"], row["finish_reason"]) == (result.generated_text, result.finish_reason)
            assert row["num_generated_tokens"] == result.generated_length
            assert row["usage"]["prompt_tokens"] == len(result.prompt_tokens)
            assert "".join(row["tokens"]).startswith(result.generated_text)
            assert row["logprobs"][:5] == pytest.approx(result.generated_log_probs[:5], abs=1e-4)
            assert [len(top) for top in row["top_logprobs"]] == [2] * len(row["tokens"])


@each_target
def test_a_schema_is_followed_and_a_row_too_long_fails_alone(targets, tmp_path, target):
    job = Job(tmp_path, **targets[target])
    with pytest.raises(FailedRowsError, match=r"1 of 2 .* line 2: .*limit") as failure:
        job.run([ROWS[0], {"prompt": "a " * 3000}], response_format={"enum": ["Oslo"]})
    assert json.loads(job.rows[0]["generation"]) == "Oslo"
    assert failure.value.summary.retries == 0


@each_target
def test_tools_are_called(targets, tmp_path, target):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    tool = {"name": "weather", "parameters": parameters | {"additionalProperties": False}, "strict": True}
    row = {**ROWS[0], "tools": [tool], "tool_choice": "required"}
    job = Job(tmp_path, **targets[target], row_settings=True, extra_body={"parallel_tool_calls": False})
    (row,) = job.run([row], tokens_to_generate=60)
    (function,) = (call["function"] for call in row["tool_calls"])
    assert (function["name"], json.loads(function["arguments"])) == ("weather", {"city": "Paris"})
    assert (row["generation"], row["finish_reason"]) == ("", "tool_calls")


def test_every_target_keeps_the_same_samples(engine, targets, tmp_path):
    params = [
        SamplingParams(temperature=1.5, top_p=0.95, seed=7 + index, num_tokens_to_generate=4) for index in range(3)
    ]
    expected = [result.generated_text for result in engine.generate([ROWS[1]["prompt"]] * 3, params)]
    assert len(set(expected)) == 3
    for options in targets.values():
        job = Job(tmp_path, **options, row_settings=True, overwrite=True)
        (row,) = job.run([{**ROWS[1], "temperature": 1.5, "seed": 7, "max_tokens": 4}], n=3)
        assert [sample["generation"] for sample in row["samples"]] == expected
        assert (row["generation"], row["num_generated_tokens"]) == (expected[0], 12)


@each_target
def test_a_batch_file_gets_openais_responses(targets, tmp_path, target):
    chat = batch_row("a", ROWS[0]["messages"][0]["content"], temperature=0, max_completion_tokens=9, logprobs=True)
    text = {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "1, 2, 3,", "temperature": 0, "stop": "6"}}
    other = {"custom_id": "c", "url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 16}}
    job = Job(tmp_path, **targets[target], model="llm")
    with pytest.raises(FailedRowsError, match="no /v1/responses") if target == "triton" else nullcontext():
        job.run([chat, text, other])
    first, second, third = (row["response"] and row["response"]["body"] for row in job.rows)
    (choice,) = ChatCompletion.model_validate(first).choices
    assert "Paris" in choice.message.content
    assert 0 < len(choice.logprobs.content) <= 9
    assert Completion.model_validate(second).choices[0].text == " 4, 5, "
    assert target == "triton" or third["object"] == "response"


@each_target
def test_a_setting_that_is_rejected_in_every_row_stops_the_job(targets, tmp_path, target):
    job = Job(tmp_path, **targets[target], max_concurrent_requests=2)
    with pytest.raises(BulkError, match=r"the first 10 requests were all rejected.*colour"):
        job.run(numbered(50), extra_body={"colour": "red"})


@pytest.fixture(scope="module")
def adapter(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(smollm, folder, target_modules=["v_proj", "up_proj"], lora_alpha=400)  # enough to change any answer
    return folder


@each_target
@pytest.mark.parametrize("is_batch", [False, True])
def test_each_row_chooses_its_adapter(engine, targets, adapter, tmp_path, target, is_batch):
    names, prompt = ["misspelt", "noise", None], ROWS[1]["prompt"]
    rows = [{"prompt": prompt, "adapter": name} for name in names]
    if is_batch:
        bodies = [{"prompt": prompt, "model": name or "llm"} for name in names]
        rows = [{"custom_id": body["model"], "url": "/v1/completions", "body": body} for body in bodies]
    job = Job(tmp_path, **targets[target], row_settings=True, tokens_to_generate=4, temperature=0)
    engine.load_adapter("noise", adapter)
    try:
        params = [SamplingParams(top_k=1, num_tokens_to_generate=4, lora_name=name) for name in names[1:]]
        expected = [result.generated_text for result in engine.generate([prompt] * 2, params)]
        with pytest.raises(FailedRowsError, match=r"1 of 3 .* line 1: .*misspelt"):
            job.run(rows, max_concurrent_requests=1)
    finally:
        engine.unload_adapter("noise")
    texts = [row["response"]["body"]["choices"][0]["text"] if is_batch else row["generation"] for row in job.rows[1:]]
    assert texts == expected
    assert expected[0] != expected[1]


def test_a_server_with_several_names_answers_with_its_first(targets, tmp_path, caplog):
    (row,) = Job(tmp_path, **targets["openai"]).run([batch_row("a", "Hi", model=None, max_tokens=1)])
    assert row["response"]["body"]["model"] == "llm"
    assert "warning" not in caplog.text


def test_an_engine_without_adapters_answers_for_any_model(engine, tmp_path, caplog):
    (row,) = Job(tmp_path, engine=engine).run([batch_row("a", "Hi", model="gpt-4o", max_tokens=1)])
    assert row["response"]["body"]["model"] == "llm"
    assert "rows ask for the model gpt-4o" in caplog.text


@each_target
def test_cancelling_frees_the_requests(engine, targets, tmp_path, target):
    job = Job(tmp_path, **targets[target], tokens_to_generate=2000, extra_body={"ignore_eos": True})
    job.write(numbered(2))

    async def cancel():
        task = asyncio.create_task(bulk.run_async(**job.options))
        await asyncio.to_thread(wait_until, lambda: engine.stats().running == 2 or task.done())
        task.cancel()
        await task

    steps = engine.stats().steps
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    wait_until(lambda: engine.stats().running == 0)
    assert engine.stats().steps - steps < 1000


@pytest.mark.parametrize("target", ["openai", "triton"])
def test_a_server_that_turns_requests_away_stops_the_job(engine, targets, tmp_path, target):
    job = Job(tmp_path, **targets[target], max_consecutive_errors=1, max_retries=1)
    engine.sleep()
    try:
        with pytest.raises(BulkError, match="--skip_filled to resume"):
            job.run(ROWS)
    finally:
        engine.wake_up()


@pytest.mark.parametrize("target", ["openai", "triton"])
@pytest.mark.parametrize(("wrong", "message"), [({"api_key": "wrong"}, "API key"), ({"model": "other"}, "other")])
def test_a_wrong_key_or_model_stops_the_job(targets, tmp_path, target, wrong, message):
    job = Job(tmp_path, **targets[target])
    with pytest.raises(BulkError, match=message):
        job.run(ROWS, **wrong)
    assert not job.output.exists()


def test_a_triton_that_is_down_stops_the_job(tmp_path):
    with closed_port() as dead, pytest.raises(BulkError, match="the server is down"):
        Job(tmp_path, triton_url=f"grpc://127.0.0.1:{dead.getsockname()[1]}").run(ROWS)


def test_the_command_loads_a_model_and_outlasts_its_queue(tiny_model, tmp_path):
    job = Job(tmp_path, hf_model_id_path=tiny_model, num_threads=1, max_batch_size=2, max_queued_requests=2)
    job.write(numbered(20))
    bulk.main([*job.flags, "--tokens_to_generate=2", "--max_retries=0"])
    assert [row["num_generated_tokens"] for row in job.rows] == [2] * 20


def test_the_manuals_command_runs_on_two_replicas(smollm, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/bulk.md").read_text(), re.DOTALL)
    make_input, flags = example.replace("\\\n", "").replace(smollm, tiny_model).split("python -m deploy.bulk")
    subprocess.run(make_input, shell=True, check=True)
    bulk.main([*flags.split(), "--data_parallel_size=2"])
    assert [(row["id"], row["num_generated_tokens"]) for row in read_rows(tmp_path / "answers.jsonl")] == [(1, 64)]


def test_the_manuals_example_runs(smollm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/bulk.md").read_text(), re.DOTALL)
    exec(example, {})
    assert [row["correct"] for row in read_rows(tmp_path / "answers.jsonl")] == [True, True]
