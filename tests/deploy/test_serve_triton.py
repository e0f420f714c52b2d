"""The launcher as a user runs it: a process, its output, its signals and its exit status."""

import json
import os
import shlex
import signal
import socket
import subprocess
import urllib.request

import pytest
from tritonclient.utils import InferenceServerException

from tests.serving import (
    PATIENCE_S,
    PROTOCOLS,
    REPOSITORY,
    Client,
    Ports,
    error_line,
    is_gone,
    launch,
    run_module,
    wait_until,
)


@pytest.fixture(scope="module", params=["dynamic", "static"])
def launcher(request, smollm):
    with launch(smollm, "--engine", request.param, "--max_seq_len=512", "--max_batch_size=4") as launched:
        launched.wait_until_ready()
        assert f"engine   {request.param}, 4 prompts at once, 512 tokens each" in launched.output
        yield launched


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_real_model_gives_sensible_text(launcher, protocol):
    client = Client(launcher.ports)
    chat = json.dumps([{"role": "user", "content": "What is the capital of Italy?"}])
    plain, answer = client.ask(
        ["The capital of France is", chat], protocol, max_length=[4, 12], apply_chat_template=[False, True]
    )
    assert plain.startswith(" Paris")
    assert answer.startswith("The capital of Italy is Rome")
    assert "<|im_end|>" not in answer


def test_the_printed_command_and_addresses_work(launcher):
    (command,) = [line for line in launcher.output.splitlines() if "deploy.query" in line]
    answer = subprocess.check_output(shlex.split(command), cwd=REPOSITORY, text=True, timeout=PATIENCE_S)
    assert answer.startswith(" Paris")

    assert f"grpc://127.0.0.1:{launcher.ports.grpc}\n" in launcher.output
    metrics_url = f"http://127.0.0.1:{launcher.ports.metrics}/metrics"
    assert metrics_url in launcher.output
    with urllib.request.urlopen(metrics_url, timeout=PATIENCE_S) as metrics:
        assert b'nv_inference_request_success{model="llm"' in metrics.read()


def test_the_limits_given_as_flags_reach_clients(launcher):
    client = Client(launcher.ports)
    with pytest.raises(InferenceServerException, match=r"prompts\[0\].*512"):
        client.ask(["word " * 600])
    with pytest.raises(InferenceServerException, match="batch-size must be <= 4"):
        client.ask(["Hello"] * 5)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(tiny_model, stop_signal, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with launch(tiny_model) as launcher:
        launcher.wait_until_ready()
        descendants = launcher.descendants()
        assert descendants
        # An open connection makes Triton run into its exit timeout.
        with Client(launcher.ports).http() as idle_client:
            assert idle_client.is_model_ready("llm")
            # To the whole group, as a terminal sends Ctrl-C.
            os.killpg(launcher.process.pid, stop_signal)
            status = launcher.wait()
            if stop_signal == signal.SIGKILL:
                wait_until(lambda: all(is_gone(process) for process in descendants))
            else:
                assert all(is_gone(process) for process in descendants)
                assert not list(tmp_path.glob("tideloop-*"))
                assert status == 0
                assert launcher.output.endswith("Ctrl-C stops the server.\nStopped.\n")


@pytest.mark.parametrize(
    ("stage", "stop_signal"),
    [("Loading", signal.SIGINT), ("Loading", signal.SIGTERM), ("Starting Triton", signal.SIGINT)],
)
def test_a_signal_during_start_up_leaves_no_process_behind(tiny_model, stage, stop_signal):
    with launch(tiny_model) as launcher:
        launcher.read_until(stage)
        if stage == "Starting Triton":
            wait_until(lambda: "tritonserver" in [process.name() for process in launcher.descendants()])
        descendants = launcher.descendants()
        os.killpg(launcher.process.pid, stop_signal)
        assert launcher.wait() == 0
        assert "Traceback" not in launcher.output
        assert all(is_gone(process) for process in descendants)


def test_the_launcher_fails_when_triton_dies(tiny_model):
    with launch(tiny_model) as launcher:
        launcher.wait_until_ready()
        descendants = launcher.descendants()
        next(process for process in descendants if process.name() == "tritonserver").kill()
        assert launcher.wait() == 1
        assert launcher.output.endswith("error: Triton was killed by signal 9\n")
        assert all(is_gone(process) for process in descendants)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--no_such_flag"], "--no_such_flag"),
        (["--engine", "turbo"], "--engine"),
        (["--max_batch_size", "0"], "--max_batch_size"),
        (["--request_timeout", "nan"], "--request_timeout"),
        (["--triton_port", "70000"], "HTTP port must be from 1 to 65535"),
        (["--triton_port", "8001", "--grpc_port", "8001"], "cannot share port 8001"),
        (["--triton_model_name", "../llm"], "triton_model_name"),
        (["--backend", "abacus"], "abacus"),
        (["--gpu_memory_utilization", "1.5"], "gpu_memory_utilization"),
    ],
)
def test_a_bad_flag_is_one_line(tiny_model, flags, named):
    finished = run_module("deploy.serve_triton", "-hp", tiny_model, *Ports.free().flags, *flags)
    assert named in error_line(finished)


def test_an_unknown_model_is_one_line(tmp_path):
    missing = str(tmp_path / "no-such-model")
    assert missing in error_line(run_module("deploy.serve_triton", "-hp", missing, *Ports.free().flags))


def test_a_port_in_use_is_one_line_before_the_model_loads(tiny_model):
    ports = Ports.free()
    with socket.create_server(("127.0.0.1", ports.http)):
        finished = run_module("deploy.serve_triton", "-hp", tiny_model, *ports.flags)
    assert f"127.0.0.1:{ports.http}: the port is in use" in error_line(finished)
    assert "Loading" not in finished.stdout
