"""The examples of docs/openai.md, as written but for the port and the model."""

import json
import re
import subprocess

from deploy.openai.bodies import ChatBody, CompletionBody, TokenizeBody
from deploy.openai.responses.body import ResponsesBody
from tests.checkpoints import SMOLLM
from tests.deploy.openai.support import load, serving
from tests.engine.support import ROOT

PAGE = (ROOT / "docs/openai.md").read_text()


def test_the_examples_run(tiny_model, capsys):
    with load(tiny_model, max_seq_len=512) as engine, serving(engine) as api:
        page = PAGE.replace("http://127.0.0.1:8080", api.url).replace(SMOLLM, tiny_model)
        [curl] = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
        reply = json.loads(subprocess.run(curl, shell=True, capture_output=True, check=True).stdout)
        assert reply["choices"][0]["message"]["content"]
        printed = []
        for program in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(program, {"__name__": "example"})
            printed.append(capsys.readouterr().out)
    streamed, parsed, called, continued, own_server = printed
    assert streamed and continued
    assert re.fullmatch(r"mood='(good|bad)' would_return=(True|False)\n", parsed)
    assert '{"city": "' in called and "name='get_weather'" in called
    assert own_server.startswith("http://127.0.0.1:")


def test_the_page_names_only_flags_that_exist():
    source = "".join(path.read_text() for path in (ROOT / "deploy/launcher").glob("*.py"))
    assert [flag for flag in re.findall(r"`(--\w+)", PAGE) if f'"{flag}"' not in source] == []


def test_the_page_names_every_field():
    fields = {name for body in (ChatBody, CompletionBody, ResponsesBody, TokenizeBody) for name in body.model_fields}
    assert [name for name in fields if not re.search(f"`{name}[`.]", PAGE)] == []
