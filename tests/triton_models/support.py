"""Calls to a deployable's models, with and without a server, and NeMo's own package."""

import asyncio
import importlib
import json
import os
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from engine import SamplingParams
from tests.waiting import TIMEOUT_S
from triton_models import LLMDeployable, TritonError
from triton_models.deployable import Call

PROMPT = "Once upon a time"
NEMO = Path(sys.prefix) / "nemo"


def nemo_environment():
    if not (NEMO / "nemo_deploy").is_dir():
        pytest.fail(
            f"NeMo's clients are not in {NEMO}. Run `make install`, or: pip install --no-deps "
            f"--ignore-requires-python --target {NEMO} nemo-export-deploy==0.7.1"
        )
    return {"NO_VCS_VERSION": "1", "PYTHONPATH": str(NEMO)}


def import_nemo(module):
    with (
        mock.patch.dict(os.environ, nemo_environment()),
        mock.patch.object(sys, "path", [*sys.path, str(NEMO)]),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        return importlib.import_module(module)


def run(engine, prompt=PROMPT, length=6, **parameters):
    """What the engine itself answers; greedy unless told otherwise."""
    (result,) = engine.generate([prompt], SamplingParams(num_tokens_to_generate=length, **{"top_k": 1, **parameters}))
    assert result.error is None
    return result


def vllm_tensors(prompt=PROMPT, sampling_parameters=None, **switches):
    tensors = {name: np.array([value]) for name, value in switches.items()}
    for name, value in {"text_input": prompt, "sampling_parameters": sampling_parameters}.items():
        if value is not None:
            text = value if isinstance(value, str | bytes) else json.dumps(value)
            tensors[name] = np.array([text.encode() if isinstance(text, str) else text], dtype=object)
    return tensors


def answer(engine, model_name, tensors, parameters=None, **options):
    """The replies of one model, as the server takes them."""
    (model,) = [each for each in LLMDeployable(engine, **options).non_blocking_models("llm") if each.name == model_name]
    assert tensors.keys() <= {tensor.name for tensor in model.inputs}
    return model.answer(Call(tensors, parameters or {}))


def replies(*arguments, **options):
    async def collect():
        return [reply async for reply in answer(*arguments, **options)]

    return asyncio.run(collect())


def replies_in_parts(engine, *arguments):
    """A late reader would get a whole answer at once, so steps pause after ten tokens until it has had a reply."""
    executor, has_read = engine._core.executor, threading.Event()
    step = executor._free_step

    def held_step():
        if any(request.num_generated >= 10 for request in executor.scheduler.running):
            has_read.wait(TIMEOUT_S)
        return step()

    async def collect():
        return [has_read.set() or reply async for reply in answer(engine, *arguments)]

    with mock.patch.object(executor, "_free_step", held_step):
        return asyncio.run(collect())


def refusal(*arguments, **options):
    with pytest.raises(TritonError) as raised:
        replies(*arguments, **options)
    assert raised.value.code == "INVALID_ARG"
    assert "\n" not in str(raised.value)
    return str(raised.value)


def texts(tensor):
    return [cell.decode() for cell in tensor.flat]


def is_idle(engine):
    stats = engine.stats()
    return stats.running == stats.waiting == stats.used_kv_blocks == 0
