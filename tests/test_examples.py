"""The scripts in examples/, run as a user would."""

import os
import re
import signal
import socket
import subprocess
import sys

from tests.serving import REPOSITORY, Ports
from tests.triton_models.support import nemo_environment
from tests.waiting import TIMEOUT_S, wait_until


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_nemos_client_gets_an_answer_from_the_deploy_script(smollm):
    ports, nemo = Ports.free(), nemo_environment()
    deploy = [sys.executable, "examples/deploy_hf.py", "-hp", smollm, *ports.flags[:2]]
    query = [sys.executable, "examples/query_hf.py", f"--url=127.0.0.1:{ports.http}", "--max_output_len=2"]
    with subprocess.Popen(deploy, cwd=REPOSITORY) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_listening(ports.http))
            answer = subprocess.check_output(
                [*query, "--prompt=The capital of France is"], cwd=REPOSITORY, env=os.environ | nemo, timeout=TIMEOUT_S
            )
            server.send_signal(signal.SIGINT)
            status = server.wait(TIMEOUT_S)
        finally:
            server.kill()
    assert (answer, status) == (b" Paris.\n", 0)


def test_the_training_loops_log_probs_match_the_trainers(tiny_model):
    """The learning rate is so large that stale weights would be off by more than 0.1."""
    command = [
        sys.executable,
        "examples/train_and_update.py",
        "--model",
        tiny_model,
        "--rounds=3",
        "--learning_rate=0.01",
    ]
    printed = subprocess.check_output(command, cwd=REPOSITORY, text=True, timeout=TIMEOUT_S)
    rounds = re.findall(r"version (\d+): reward (\S+), log-probs within (\S+)", printed)
    assert [version for version, *_ in rounds] == ["0", "1", "2"]
    assert float(rounds[0][1]) > 0 and max(float(distance) for *_, distance in rounds) < 1e-3
