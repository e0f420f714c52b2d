"""The manual's commands for a running Triton, as written but for the ports and the model."""

import os
import subprocess
import sys
from pathlib import Path

from engine import DynamicInferenceEngine
from tests.serving import examples, serve
from tests.waiting import TIMEOUT_S


def test_the_client_commands_get_answers(tiny_model):
    script = "".join(examples("serving.md", "sh") + examples("tensors.md", "sh")).replace("\\\n", "")
    commands = [line for line in script.splitlines() if "serve_triton" not in line]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with DynamicInferenceEngine.from_pretrained(tiny_model, num_threads=1) as engine, serve(engine) as client:
        for command in commands:
            if "127.0.0.1" not in command:
                command += " --url 127.0.0.1:8000"
            command = command.replace(":8000", f":{client.ports.http}").replace(":8001", f":{client.ports.grpc}")
            printed = subprocess.check_output(command, shell=True, env=environment, timeout=TIMEOUT_S)
            assert printed.strip() and b'"error"' not in printed, command
    assert len(commands) == 4
