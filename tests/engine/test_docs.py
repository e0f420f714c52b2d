import dataclasses
import re

import pytest

from engine import EngineStats, InferenceRequest, SamplingParams
from engine.config import EngineConfig
from tests.checkpoints import SMOLLM, save_tiny
from tests.engine.support import LONG_CONTEXT, ROOT, run_python


def test_the_examples_on_threads_run(smollm, tmp_path):
    model = save_tiny(tmp_path, tokenizer=smollm, vocab_size=49152, max_position_embeddings=LONG_CONTEXT)
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/threads.md").read_text(), re.DOTALL))
    assert SMOLLM in program
    assert run_python("-c", program.replace(SMOLLM, model))


@pytest.mark.parametrize("described", [SamplingParams, EngineConfig, InferenceRequest, EngineStats])
def test_the_reference_names_every_field(described):
    page = (ROOT / "docs/engine.md").read_text()
    assert [field.name for field in dataclasses.fields(described) if f"`{field.name}`" not in page] == []
