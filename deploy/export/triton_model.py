"""The model of an exported repository. It runs in the process of Triton's Python backend, with the engine beside it.

`execute` hands each request to an event loop and returns, so Triton sends the next at once and the engine batches them.
"""

import asyncio
import contextlib
import json
import logging
import threading
from pathlib import Path
from typing import Any

from deploy.export.triton_settings import SETTINGS_FILE, WEIGHTS_FOLDER, ServedSettings
from deploy.triton_server.proxy.model import OpenRequests
from engine import DynamicInferenceEngine, StaticInferenceEngine
from engine.models.files import read_json
from triton_models import Call, LLMDeployable, TritonError
from triton_models.deployable import Tensors
from triton_models.llm import FORMATS
from triton_models.wire_format import decode_json

logger = logging.getLogger(__name__)

# Triton tells a Python model of a cancel only when asked.
CANCEL_CHECK_INTERVAL_S = 0.1


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        settings = _read_settings(folder / SETTINGS_FILE, json.loads(args["model_config"]))
        engine_class = DynamicInferenceEngine if settings.engine == "dynamic" else StaticInferenceEngine
        self._engine = engine_class.from_pretrained(folder / WEIGHTS_FOLDER, **settings.options_in(folder))
        deployable = LLMDeployable(self._engine, settings.request_timeout, settings.primary_format)
        self._model, *_ = deployable.non_blocking_models(args["model_name"])
        self._engine.tokenizer.vocabulary()  # built later, it would hold up every request
        self._open = OpenRequests()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._unloading = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._watch(),), daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in self._open.add(requests):
            self._loop.call_soon_threadsafe(self._start, *request)

    def finalize(self) -> None:
        self._unloading = True
        self._thread.join()
        self._loop.close()
        self._engine.close()

    def _start(self, request_id: int, inputs: Tensors, parameters: str, client_id: str) -> None:
        self._tasks[request_id] = task = asyncio.create_task(self._answer(request_id, inputs, parameters, client_id))
        # Not in the task itself, which may be cancelled before it has begun.
        task.add_done_callback(lambda _: self._end(request_id))

    async def _answer(self, request_id: int, inputs: Tensors, parameters: str, client_id: str) -> None:
        call = Call(inputs, decode_json(parameters or "{}", "the request's parameters cannot be read"), client_id)
        async with contextlib.aclosing(self._model.answer(call)) as replies:
            async for reply in replies:
                self._open.reply(request_id, reply, final=not self._model.decoupled)
                await asyncio.sleep(0)  # the other requests need their turn
        if self._model.decoupled:
            self._open.reply(request_id, None, final=True)

    def _end(self, request_id: int) -> None:
        task = self._tasks.pop(request_id)
        if task.cancelled() and self._unloading:
            self._open.fail(request_id, "UNAVAILABLE", "the model is being unloaded")
        elif task.cancelled():
            self._open.fail(request_id, "CANCELLED", "the request was cancelled")
        elif isinstance(error := task.exception(), TritonError):
            self._open.fail(request_id, error.code.value, str(error))
        elif error is not None:
            logger.error("A request to %s failed unexpectedly", self._model.name, exc_info=error)
            self._open.fail(request_id, "INTERNAL", f"{type(error).__name__}: {error}")

    async def _watch(self) -> None:
        """Cancels the requests whose clients have left, and at the end all the others."""
        while not self._unloading:
            await asyncio.sleep(CANCEL_CHECK_INTERVAL_S)
            for request_id, task in list(self._tasks.items()):
                if not task.cancelling() and not self._open.is_wanted(request_id):
                    task.cancel()
                await asyncio.sleep(0)  # each question is a call to Triton's process
        while self._tasks:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.wait(list(self._tasks.values()))


def _read_settings(path: Path, model_config: dict[str, Any]) -> ServedSettings:
    try:
        settings = ServedSettings.checked(read_json(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    wire = FORMATS[settings.primary_format]
    is_decoupled = model_config.get("model_transaction_policy", {}).get("decoupled", False)
    declared = {each["name"] for each in model_config["input"]}
    if is_decoupled != wire.decoupled or not declared <= {each.name for each in wire.inputs}:
        raise ValueError(f"{path}: config.pbtxt was not written for {settings.primary_format}; export the model again")
    return settings
