import contextlib
import dataclasses

import pytest

from deploy.verify import checks
from deploy.verify.__main__ import main
from engine import DynamicInferenceEngine
from tests.checkpoints import save_tiny
from tests.engine.support import LONG_CONTEXT, OPTIONS
from tests.serving import Ports, serve

SHAPE = {"vocab_size": 49152, "max_position_embeddings": LONG_CONTEXT}


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm):
    return save_tiny(tmp_path_factory.mktemp("served"), tokenizer=smollm, **SHAPE)


@pytest.fixture(scope="module")
def ports(model):
    with DynamicInferenceEngine.from_pretrained(model, **OPTIONS) as engine, serve(engine) as client:
        yield client.ports


@pytest.fixture
def verify(ports, model, capsys):
    """The exit status, and the names of the checks that failed."""

    def verify(*flags, model=model, url=f"grpc://127.0.0.1:{ports.grpc}"):
        with pytest.raises(SystemExit) as stop:
            main(["--url", url, "--hf_model_id_path", model, "--max_output_len=8", *flags])
        rows = capsys.readouterr().out.splitlines()
        assert len(rows) == 5
        return stop.value.code, [row[6:29].strip() for row in rows if not row.startswith("pass")]

    return verify


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_good_server_passes(verify, ports, protocol):
    assert verify(url=f"{protocol}://127.0.0.1:{getattr(ports, protocol)}") == (0, [])


@pytest.mark.parametrize("other", [{"initializer_range": 0.16}, {"vocab_size": 49152 + 64}], ids=["near", "unrelated"])
def test_other_weights_fail(verify, tmp_path, smollm, other):
    status, failed = verify(model=save_tiny(tmp_path, tokenizer=smollm, **{**SHAPE, **other}))
    assert status == 1 and "log-probs" in failed and set(failed) <= {"tokens", "log-probs"}


def test_a_stream_that_loses_text_and_a_cancel_that_goes_nowhere_fail(verify, monkeypatch):
    ask = checks.Checks._ask

    async def lossy(self, client, prompt, stream):
        answer = await ask(self, client, prompt, stream)
        return dataclasses.replace(answer, text=answer.text[1:]) if stream else answer

    left_open = []
    monkeypatch.setattr(checks.Checks, "_ask", lossy)
    monkeypatch.setattr(checks, "aclosing", lambda call: left_open.append(call) or contextlib.nullcontext(call))
    monkeypatch.setattr(checks, "CANCEL_TIMEOUT_S", 0.5)
    assert verify() == (1, ["streamed equals unary", "cancel frees the slot"])


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_wrong_address_or_name_is_one_line(ports, model, capsys, protocol):
    for port, name, cause in [
        (Ports.free().http, "llm", "refused"),
        (getattr(ports, protocol), "other", "other_generate"),
    ]:
        with pytest.raises(SystemExit, match="1"):
            main([f"--url={protocol}://127.0.0.1:{port}", "-mn", name, "-hp", model])
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ") and cause in line
