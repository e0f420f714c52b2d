"""`export --format triton` writes a repository that the `tritonserver` in PyTriton's wheel serves."""

import contextlib
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype

from deploy.export import ExportError, export, main
from engine import ModelLoadError
from tests.engine.models.megatron.support import FIXTURES, TOKENIZER, expected
from tests.serving import Ports, examples, fetch
from tests.triton_models.support import vllm_tensors
from tests.waiting import TIMEOUT_S, wait_until

MODEL = FIXTURES / "tp2_pp2_untied"
TRUTH = expected(MODEL.name)


def manual(word, ports):
    (script,) = [block for block in examples("serving.md", "bash") if word in block]
    return script.replace("8000", str(ports.http)).replace("8001", str(ports.grpc))


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    """Of the manual's command, on a repository that has been moved since its export."""
    folder, ports = tmp_path_factory.mktemp("stock triton"), Ports.free()
    flags = ["--tokenizer-id-path", str(TOKENIZER), "--torch-dtype", "float32", "--num-threads", "1", "-q"]
    draft = export(MODEL, folder / "draft", progress=False, tokenizer=TOKENIZER)
    main(["--format", "triton", str(MODEL), str(folder / "exported"), *flags, "--draft-model", os.path.relpath(draft)])
    shutil.rmtree(draft)
    (folder / "exported").rename(folder / "repository")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    log = folder / "log"
    with log.open("w") as output:
        server = subprocess.Popen(
            ["bash", "-ec", manual("bin/tritonserver", ports)],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        wait_until(lambda: "Started HTTPService" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        yield ports
        os.kill(server.pid, signal.SIGINT)
        assert server.wait(TIMEOUT_S) == 0, log.read_text()
        assert "successfully unloaded 'llm_generate'" in log.read_text() and "Traceback" not in log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextlib.contextmanager
def stream(ports):
    """Gives a function that sends a request, and the queue of replies. Leaving cancels what is left."""
    replies = queue.SimpleQueue()
    with grpc.InferenceServerClient(f"127.0.0.1:{ports.grpc}") as client:
        client.start_stream(lambda result, error: replies.put(error or result))

        def send(parameters, **switches):
            tensors = vllm_tensors(None, parameters, **switches) | {"input_ids": np.array(TRUTH["prompt"], np.int32)}
            inputs = [
                grpc.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)).set_data_from_numpy(each)
                for name, each in tensors.items()
            ]
            client.async_stream_infer("llm_generate", inputs)

        yield send, replies
        client.stop_stream(cancel_requests=True)


def stats(ports):
    body = {"text_input": "a", "return_engine_stats": True, "parameters": {"max_tokens": 1}}
    return json.loads(json.loads(fetch(ports.http, "/v2/models/llm_generate/generate", body)[1])["engine_stats"])


def test_a_stream_gives_megatrons_tokens_and_a_bad_request_fails_alone(ports):
    with stream(ports) as (send, replies):
        send({"top_p": 7})
        assert "top_p" in str(replies.get(timeout=TIMEOUT_S))
        send({"max_tokens": 12, "temperature": 0}, stream=True, return_output_ids=True)
        tokens = []
        while len(tokens) < 12:
            tokens += replies.get(timeout=TIMEOUT_S).as_numpy("output_ids")[0].tolist()
    assert tokens == TRUTH["generated"]


def test_the_manuals_request_is_streamed(ports):
    command = manual("generate_stream", ports).replace("curl", "curl --noproxy '*'")
    events = subprocess.check_output(command, shell=True, text=True, timeout=TIMEOUT_S).strip().split("\n\n")
    body = {"text_input": "The capital of France is", "exclude_input_in_output": True}
    _, whole = fetch(ports.http, "/v2/models/llm_generate/generate", body | {"max_tokens": 8, "temperature": 0})
    streamed = "".join(json.loads(event.removeprefix("data: "))["text_output"] for event in events)
    assert streamed == json.loads(whole)["text_output"] != ""


def test_requests_share_the_batch_and_a_cancel_frees_them(ports):
    batches, length = 32, 200
    with stream(ports) as (send, replies):
        for _ in range(4 * (batches + 8)):
            send({"max_tokens": length, "ignore_eos": True, "n": 16}, stream=True, return_engine_stats=True)
        before = {"waiting": 0}
        while before["waiting"] < 64 * batches or before["running"] <= 16:
            before = json.loads(replies.get(timeout=TIMEOUT_S).as_numpy("engine_stats")[0])
    wait_until(lambda: (now := stats(ports))["running"] == now["waiting"] == 0)
    assert stats(ports)["steps"] - before["steps"] < batches * length / 2


def test_options_are_stored_and_a_unary_format_is_declared_as_one(tmp_path):
    out = export(MODEL, tmp_path / "out", "triton", progress=False, primary_format="nemo", dtype=torch.float32)
    settings = json.loads((out / "llm/1/model.json").read_text())
    assert settings == {"primary_format": "nemo", "engine": "dynamic", "request_timeout": 600, "dtype": "float32"}
    config = (out / "llm/config.pbtxt").read_text()
    assert "max_batch_size: 64" in config and "decoupled" not in config and "dynamic_batching" not in config


@pytest.mark.parametrize(
    ("format", "options", "named"),
    [
        ("triton", {"max_seq_len": 257}, "this model's limit is 256"),
        ("triton", {"max_batch_size": 0}, "max_batch_size"),
        ("triton", {"primary_format": "onnx"}, "primary_format"),
        ("triton", {"triton_model_name": "../up"}, "triton_model_name"),
        ("triton", {"colour": "red"}, "no option colour"),
        ("hf", {"max_seq_len": 9}, "max_seq_len cannot apply"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(tmp_path, format, options, named):
    with pytest.raises(ValueError, match=named):
        export(MODEL, tmp_path / "out", format, progress=False, **options)
    assert not list(tmp_path.iterdir())


def test_the_draft_model_moves_with_the_repository(ports):
    assert stats(ports)["drafters"] == ["lookup", "model"]


def test_a_draft_model_is_checked_at_export_and_never_overwritten(tiny_ids_model, tmp_path):
    with pytest.raises(ModelLoadError, match=r"draft_model .* another vocabulary"):
        export(MODEL, tmp_path / "out", "triton", progress=False, draft_model=tiny_ids_model)
    out = export(tiny_ids_model, tmp_path / "out", "triton", progress=False, draft_model=Path(tiny_ids_model))
    with pytest.raises(ExportError, match="which the export reads"):
        export(tiny_ids_model, out, "triton", overwrite=True, draft_model=out / "llm_generate/1/draft_weights")
