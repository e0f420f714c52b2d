"""The launcher as a user runs it: a process, its output, its signals and its exit status."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from deploy import query
from deploy.launcher.flags import parse_flags
from deploy.verify import __main__ as verify
from tests.checkpoints import save_adapter
from tests.deploy.cancel_storm import read_metrics, storm
from tests.serving import PROTOCOLS, REPOSITORY, Client, Ports, examples, fetch, is_gone, launch
from tests.waiting import TIMEOUT_S, pause, wait_until

MODELS = ("llm", "llm_stream", "llm_vllm", "llm_generate")
PAUSABLE = (sys.executable, "-m", "tests.deploy.pausable_launcher")
ONE_THREAD = "--num_threads=1"


@pytest.fixture(scope="module")
def ports():
    """Each launcher starts where the one before it has just ended, however that came about."""
    return Ports.free()


def complete(ports, prompt="Hello", headers=None):
    body = {"model": "llm", "prompt": prompt, "max_tokens": 4, "temperature": 0}
    return fetch(ports.openai, "/v1/completions", body, headers)


def readiness(ports):
    routes = [(ports.http, f"/v2/models/{name}/ready") for name in MODELS]
    routes += [(ports.openai, "/health"), (ports.openai, "/v1/triton_health")]
    return {fetch(*route)[0] == 200 for route in routes}


def pause_with_two_requests(launcher, threads):
    """Returns a Triton call and an OpenAI call that wait for the engine."""
    pauses = launcher.output.count("Paused.")
    launcher.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: launcher.output.count("Paused.") > pauses)
    calls = (
        threads.submit(Client(launcher.ports).ask, ["Hello"], max_length=4),
        threads.submit(complete, launcher.ports),
    )
    wait_until(lambda: read_metrics(launcher.ports.openai)["tideloop_requests_waiting"] == 2)
    return calls


class TestARealModel:
    @pytest.fixture(scope="class")
    @staticmethod
    def launcher(smollm, ports):
        flags = ["-imsl", "512", "-mbs", "4", "-t", "text-generation", "-cg", ONE_THREAD]
        with launch(smollm, *flags, ports=ports) as launched:
            launched.wait_until_ready()
            yield launched

    def test_it_says_what_it_serves_and_what_it_ignores(self, launcher):
        assert "engine   dynamic, 4 prompts at once, 512 tokens each" in launcher.output
        assert "Note: --enable_cuda_graphs has no effect" in launcher.output
        assert readiness(launcher.ports) == {True}

    @pytest.mark.parametrize("protocol", PROTOCOLS)
    def test_it_gives_sensible_text(self, launcher, protocol):
        chat = json.dumps([{"role": "user", "content": "What is the capital of Italy?"}])
        plain, answer = Client(launcher.ports).ask(
            ["The capital of France is", chat], protocol, max_length=[4, 12], apply_chat_template=[False, True]
        )
        assert plain.startswith(" Paris")
        assert answer.startswith("The capital of Italy is Rome")
        assert "<|im_end|>" not in answer

    def test_the_printed_command_and_addresses_work(self, launcher):
        (command,) = [line for line in launcher.output.splitlines() if "deploy.query" in line]
        answer = subprocess.check_output(shlex.split(command), cwd=REPOSITORY, text=True, timeout=TIMEOUT_S)
        assert answer.startswith(" Paris")
        ports = launcher.ports
        for url in (f"grpc://127.0.0.1:{ports.grpc}", f"http://127.0.0.1:{ports.metrics}/metrics", launcher.openai_url):
            assert f"{url}\n" in launcher.output

    @pytest.mark.parametrize("page", ["serving.md", "operations.md", "tensors.md", "migrating.md", "verify.md"])
    def test_the_manuals_commands_work(self, launcher, ports, page, capsys):
        script = "".join(examples(page, "sh")).replace("\\\n", "").replace("/vllm_model/", "/llm_generate/")
        script = script.replace(":8000", f":{ports.http}").replace(":8001", f":{ports.grpc}")
        assert script
        for line in script.splitlines():
            match shlex.split(line.removeprefix("TIDELOOP_API_KEY=$(cat key.txt)")):
                case ["python", "-m", "deploy.serve_triton", *flags]:
                    assert parse_flags(flags, "serve").notes == []
                case ["python", "-m", "deploy.query", *flags]:
                    query.main([f"--url=127.0.0.1:{ports.http}", *flags, "--max_output_len=8"])
                    assert capsys.readouterr().out.strip()
                case ["tideloop", "verify", *flags]:
                    with pytest.raises(SystemExit, match="0"):
                        verify.main([*flags, "--max_output_len=2", "--prompt=The capital of France is"])
                case command:
                    reply = subprocess.check_output([*command, "--fail", "--noproxy", "*"], timeout=TIMEOUT_S)
                    assert b'"model_name"' in reply and b'"error"' not in reply

    def test_the_limits_given_as_flags_reach_clients(self, launcher):
        client = Client(launcher.ports)
        with pytest.raises(InferenceServerException, match=r"prompts\[0\].*512"):
            client.ask(["word " * 600])
        with pytest.raises(InferenceServerException, match="batch-size must be <= 4"):
            client.ask(["Hello"] * 5)

    def test_both_front_ends_are_counted_on_both_metrics_pages_and_logged_without_text(self, launcher):
        ports, prompt = launcher.ports, "Once upon a time, " * 8
        before = read_metrics(ports.metrics)
        (text,) = Client(ports).ask([prompt], max_length=4)
        status, reply = complete(ports, prompt, {"X-Request-Id": "my-own-id"})
        assert (status, json.loads(reply)["choices"][0]["text"]) == (200, text)
        growth = {
            "requests_total length": 2,
            "generated_tokens_total": 8,
            "prompt_tokens_total": 2 * json.loads(reply)["usage"]["prompt_tokens"],
            "prefix_hit_tokens_total": 32,
            "time_to_first_token_seconds_count": 2,
            "time_per_token_seconds_count": 2,
        }
        launcher.read_until("my-own-id")
        for port in (ports.metrics, ports.openai):
            after = read_metrics(port)
            assert {name: after[f"tideloop_{name}"] - before[f"tideloop_{name}"] for name in growth} == growth
        assert 'nv_inference_request_success{model="llm"' in fetch(ports.metrics, "/metrics")[1]
        assert "triton llm OK" in launcher.output
        assert "upon a time" not in launcher.output

    def test_the_dashboard_asks_only_for_metrics_that_exist(self, launcher):
        dashboard = json.loads((REPOSITORY / "docker/grafana/dashboard.json").read_text())
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        asked = [set(re.findall(r"\b(?:tideloop|process|nv)_\w+", query)) for query in queries]
        assert asked and all(asked)
        assert set.union(*asked) <= {name.split()[0] for name in read_metrics(launcher.ports.metrics)}

    def test_the_containers_health_check_follows_the_server(self, launcher):
        check = [sys.executable, REPOSITORY / "docker/healthcheck.py"]
        assert subprocess.run([*check, str(launcher.ports.openai)]).returncode == 0
        assert subprocess.run([*check, str(Ports.free().openai)]).returncode == 1

    def test_triton_is_restarted_beside_the_openai_api_until_it_keeps_failing(self, launcher):
        ports, seen = launcher.ports, set()
        answer = Client(ports).ask(["Hello"], max_length=4)

        def triton():
            seen.update(descendants := launcher.descendants())
            return next((each for each in descendants if not is_gone(each) and each.name() == "tritonserver"), None)

        pause(frozen := triton())
        wait_until(lambda: readiness(ports) == {False})
        assert json.loads(complete(ports)[1])["choices"][0]["text"] == answer[0]
        frozen.kill()
        launcher.read_until("Restarting Triton: Triton was killed by signal 9")
        wait_until(lambda: readiness(ports) == {True})
        assert Client(ports).ask(["Hello"], max_length=4) == answer

        def kill_any_triton():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process := triton():
                    process.kill()
            return launcher.process.poll() is not None

        wait_until(kill_any_triton)
        assert launcher.wait() == 1
        assert launcher.output.endswith(
            "error: Triton failed 5 times in a row, and is not restarted again: Triton was killed by signal 9\n"
        )
        assert all(is_gone(process) for process in seen)


class TestABusyServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def launcher(tiny_model, ports):
        flags = ["--stall_timeout=5", "--drain_timeout=100", ONE_THREAD]
        with launch(tiny_model, *flags, ports=ports, command=PAUSABLE) as launched:
            launched.wait_until_ready()
            yield launched

    def test_cancels_and_deadlines_leave_nothing_running(self, launcher):
        endings = storm(launcher.ports, 2000)
        expected = {("cancel", "cut short"), ("deadline", "cut short"), ("finish", "OK")}
        assert expected <= set(endings) <= expected | {("cancel", "OK"), ("deadline", "OK")}
        metrics = read_metrics(launcher.ports.openai)
        assert metrics["tideloop_requests_total abort"] > 100
        assert metrics["tideloop_requests_total error"] == metrics["tideloop_requests_total timeout"] == 0
        assert not re.search("Traceback|triton llm.* INTERNAL", launcher.output)

    def test_a_stall_is_not_ready_until_it_passes(self, launcher):
        with ThreadPoolExecutor() as threads:
            triton_call, openai_call = pause_with_two_requests(launcher, threads)
            try:
                wait_until(lambda: readiness(launcher.ports) == {False})
                launcher.read_until("Not ready: the engine has made no progress for over 5 s.")
            finally:
                launcher.process.send_signal(signal.SIGUSR2)
        assert triton_call.result() == [json.loads(openai_call.result()[1])["choices"][0]["text"]]
        wait_until(lambda: readiness(launcher.ports) == {True})
        assert Client(launcher.ports).ask(["Hello"], max_length=4) == triton_call.result()

    def test_sigterm_refuses_new_requests_and_finishes_those_in_flight(self, launcher):
        descendants = launcher.descendants()
        with ThreadPoolExecutor() as threads:
            triton_call, openai_call = pause_with_two_requests(launcher, threads)
            try:
                launcher.process.terminate()
                launcher.read_until("Draining: waiting up to 100 s for 2 requests")
                assert "shutting down" in complete(launcher.ports)[1]
                with pytest.raises(InferenceServerException, match="shutting down"):
                    Client(launcher.ports).ask(["Hello"])
                wait_until(lambda: readiness(launcher.ports) == {False})
            finally:
                launcher.process.send_signal(signal.SIGUSR2)
        assert triton_call.result() == [json.loads(openai_call.result()[1])["choices"][0]["text"]]
        assert launcher.wait() == 0
        assert launcher.output.endswith("Stopped.\n")
        assert all(is_gone(process) for process in descendants)


def test_a_killed_launcher_leaves_nothing_and_the_next_one_gives_up_on_a_stuck_drain(tiny_model, tmp_path, ports):
    environment = {"TMPDIR": str(tmp_path)}
    flags = ["--api_key", "s3cret", "--primary_format=vllm_backend", "--log_prompts", "--no_request_log", ONE_THREAD]
    save_adapter(tiny_model, tmp_path / "sql", target_modules=["q_proj"])
    flags += ["--admin_routes", f"--admin_folder={tmp_path}", f"--lora_adapters=first={tmp_path / 'sql'}"]
    with launch(tiny_model, *flags, ports=ports, environment=environment) as launcher:
        launcher.wait_until_ready()
        second, key = {"lora_name": "second", "lora_path": "sql"}, {"Authorization": "Bearer s3cret"}
        assert fetch(ports.openai, "/v1/load_lora_adapter", second, key)[0] == 200
        launcher.read_until("llm loaded the adapter 'second'")
        assert "adapters first\n" in launcher.output and read_metrics(ports.metrics)["tideloop_adapters"] == 2
        generate = (ports.http, "/v2/models/llm/generate", {"text_input": "To be logged".ljust(1001, ".")})
        assert (fetch(*generate)[0], complete(ports)[0]) == (403, 401)
        assert fetch(*generate, {"triton-access-token": "s3cret"})[0] == 200
        assert complete(ports, headers={"Authorization": "Bearer s3cret"})[0] == 200
        launcher.read_until("prompt='Hello'")
        assert f"prompt='{'To be logged'.ljust(1000, '.')}' " in launcher.output
        assert "triton llm" not in launcher.output
        descendants = launcher.descendants()
        processes = [descendants[0].parent(), *descendants]
        assert "s3cret" not in str([process.cmdline() for process in processes]) + launcher.output
        assert list(tmp_path.glob("tideloop-*"))
        launcher.process.kill()
        wait_until(lambda: all(is_gone(process) for process in descendants))
        assert not list(tmp_path.glob("tideloop-*"))

    flags = ["--engine=static", "--drain_timeout=0.5", ONE_THREAD]
    with launch(tiny_model, *flags, ports=ports, command=PAUSABLE) as launcher, ThreadPoolExecutor() as threads:
        launcher.wait_until_ready()
        assert complete(ports)[0] == 200
        triton_call, openai_call = pause_with_two_requests(launcher, threads)
        launcher.process.terminate()
        assert launcher.wait() == 0
        assert "Failing 2 unfinished requests." in launcher.output
        assert "shutting down" in str(triton_call.exception())
        assert openai_call.result()[0] == 503


def test_without_pytriton_the_openai_api_is_served_alone_until_ctrl_c(tiny_model, tmp_path, ports):
    (tmp_path / "pytriton.py").write_text("raise ModuleNotFoundError(\"No module named 'pytriton'\")")
    with launch(tiny_model, ONE_THREAD, ports=ports, environment={"PYTHONPATH": str(tmp_path)}) as launcher:
        launcher.wait_until_ready()
        assert "Serving the OpenAI API alone" in launcher.output and "nvidia-pytriton" in launcher.output
        assert complete(launcher.ports)[0] == fetch(launcher.ports.openai, "/health")[0] == 200
        assert fetch(launcher.ports.openai, "/v1/triton_health")[0] == 503
        # To the whole group, as a terminal sends it.
        os.killpg(launcher.process.pid, signal.SIGINT)
        assert launcher.wait() == 0
        assert launcher.output.endswith("Stopped.\n")


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_loading_ends_it_quietly(tiny_model, stop_signal):
    with launch(tiny_model) as launcher:
        launcher.read_until("Loading")
        with pytest.raises(OSError, match="refused"):
            readiness(launcher.ports)
        os.killpg(launcher.process.pid, stop_signal)
        assert launcher.wait() == 0
        assert "Traceback" not in launcher.output


def test_an_unreachable_hub_is_a_clear_exit(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        environment = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        with launch("someone/some-model", environment=environment) as launcher:
            assert launcher.wait() == 1
    assert re.fullmatch("error: .*someone/some-model.*", launcher.output.splitlines()[-1])
    assert "Traceback" not in launcher.output


@pytest.mark.parametrize("listener", ["http", "openai"])
def test_a_port_in_use_is_one_line_before_the_model_loads(listener):
    ports = Ports.free()
    with socket.create_server(("127.0.0.1", getattr(ports, listener))), launch("model", ports=ports) as launcher:
        assert launcher.wait() == 1
    assert re.fullmatch(f"error: .* 127.0.0.1:{getattr(ports, listener)}: the port is in use\n", launcher.output)
