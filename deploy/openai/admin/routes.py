"""Adapters, sleep, new weights and the prefix cache, under vLLM's paths."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from fastapi import Depends, FastAPI, Query, Request
from fastapi.responses import PlainTextResponse

from deploy.openai.admin.bodies import (
    LoadAdapterBody,
    ModelQuery,
    ResetQuery,
    SleepQuery,
    UnloadAdapterBody,
    UpdateWeightsBody,
    WakeQuery,
)
from deploy.openai.admin.folder import AdminFolder
from deploy.openai.errors import ApiError, from_engine, invalid
from deploy.openai.reply import Json
from deploy.served_models import ServedModel, ServedModels
from deploy.settings import NO_ADAPTER
from engine import EngineError, ModelLoadError

logger = logging.getLogger("deploy.admin")

T = TypeVar("T")

MAX_CHANGES = 16  # under way at once


class AdminRoutes:
    def __init__(self, models: ServedModels, request_timeout: float, enabled: bool, folder: AdminFolder | None) -> None:
        self._models = models
        self._request_timeout = request_timeout
        self._enabled = enabled
        self._folder = folder
        self._threads = ThreadPoolExecutor(MAX_CHANGES, "tideloop-admin")
        # Those under way, each with the name of the adapter that it loads, if any.
        self._changes: dict[asyncio.Future[Any], str | None] = {}

    def add_to(self, app: FastAPI) -> None:
        with_body = [Depends(self._check_enabled), Depends(_refuse_query)]
        with_query = [Depends(self._check_enabled), Depends(_refuse_body)]
        app.post("/v1/load_lora_adapter", dependencies=with_body, response_class=PlainTextResponse)(self.load_adapter)
        app.post("/v1/unload_lora_adapter", dependencies=with_body, response_class=PlainTextResponse)(
            self.unload_adapter
        )
        app.post("/update_weights", dependencies=with_body)(self.update_weights)
        app.post("/sleep", dependencies=with_query)(self.sleep)
        app.post("/wake_up", dependencies=with_query)(self.wake_up)
        app.post("/reset_prefix_cache", dependencies=with_query)(self.reset_prefix_cache)
        app.get("/is_sleeping", dependencies=with_query)(self.is_sleeping)
        app.get("/weight_info", dependencies=with_query)(self.weight_info)

    async def load_adapter(self, body: LoadAdapterBody, request: Request) -> str:
        name, folder = body.lora_name, self._required_folder()
        owner = self._models.with_adapter(name)
        model = owner if owner and body.model is None else self._model(body.model)
        if name == NO_ADAPTER or any(name in each.names for each in self._models):
            raise invalid("lora_name", f"cannot be {name!r}, which already means a model without an adapter")
        if name in self._changes.values():
            raise ApiError(409, f"an adapter named {name!r} is being loaded", "lora_name")
        if owner is not None and not (owner is model and body.load_inplace):
            advice = "set load_inplace" if owner is model else "choose another name"
            raise invalid("lora_name", f"{name!r} is loaded already, on {owner.label}; unload it, or {advice}")

        def load() -> None:
            model.engine.load_adapter(name, folder.checked("lora_path", body.lora_path), replace=body.load_inplace)

        await self._change(request, model, f"loaded the adapter {name!r}", load, "lora_path", name)
        return f"Success: the adapter {name!r} is loaded."

    async def unload_adapter(self, body: UnloadAdapterBody, request: Request) -> str:
        name = body.lora_name
        model = self._models.with_adapter(name) if body.model is None else self._model(body.model)
        if model is None:
            names = ", ".join(each.name for each in self._models.selections() if each.adapter) or "none"
            raise ApiError(404, f"lora_name {name!r} is unknown; the adapters are: {names}", "lora_name")
        await self._change(request, model, f"unloaded the adapter {name!r}", lambda: model.engine.unload_adapter(name))
        return f"Success: the adapter {name!r} is unloaded."

    async def update_weights(self, body: UpdateWeightsBody, request: Request) -> Json:
        model, folder = self._model(body.model), self._required_folder()

        def update() -> int:
            return model.engine.update_weights(folder.checked("path", body.path))

        version = await self._change(request, model, f"took the weights in {body.path!r}", update, "path")
        return {"message": "Weights updated", "weights_version": version}

    async def sleep(self, query: Annotated[SleepQuery, Query()], request: Request) -> Json:
        model = self._model(query.model)
        await self._change(request, model, f"is asleep at level {query.level}", lambda: model.engine.sleep(query.level))
        return {"status": "sleeping", "level": query.level}

    async def wake_up(self, query: Annotated[WakeQuery, Query()], request: Request) -> Json:
        model = self._model(query.model)
        outcome = "holds its weights" if set(query.tags) == {"weights"} else "is awake"
        await self._change(request, model, outcome, lambda: model.engine.wake_up(query.tags))
        return {"status": "sleeping" if model.engine.is_sleeping() else "awake", "tags": query.tags or None}

    async def reset_prefix_cache(self, query: Annotated[ResetQuery, Query()], request: Request) -> Json:
        model = self._model(query.model)
        if query.reset_running_requests:
            raise invalid("reset_running_requests", "is not supported; running requests keep their cache")
        await self._change(request, model, "forgot its cached prefixes", model.engine.reset_prefix_cache)
        return {"success": True}

    async def is_sleeping(self, query: Annotated[ModelQuery, Query()]) -> Json:
        return {"is_sleeping": self._model(query.model).engine.is_sleeping()}

    async def weight_info(self, query: Annotated[ModelQuery, Query()]) -> Json:
        version = self._model(query.model).engine.weights_version
        return {"weights_version": version, "weight_version": str(version)}  # the second is vLLM's

    async def _check_enabled(self) -> None:
        if not self._enabled:
            raise ApiError(403, "this route is closed unless the server is started with --admin_routes")

    def _required_folder(self) -> AdminFolder:
        if self._folder is None:
            raise ApiError(403, "this route reads files, so the server must be started with --admin_folder")
        return self._folder

    def _model(self, name: str | None) -> ServedModel:
        """Never a guess, nor a whole model in place of one of its adapters."""
        if name is None and len(self._models) > 1:
            raise invalid("model", f"is required, as this server has {', '.join(each.label for each in self._models)}")
        model, _, adapter = self._models.find(name)
        if adapter is not None:
            raise invalid("model", f"is an adapter; name its base model, {model.label}")
        return model

    async def _change(
        self,
        request: Request,
        model: ServedModel,
        outcome: str,
        work: Callable[[], T],
        path_field: str | None = None,
        new_adapter: str | None = None,
    ) -> T:
        """Once begun it goes on to its end, also past the deadline or when the client leaves."""
        if model.health.draining:
            raise ApiError(503, "the server is shutting down")
        if len(self._changes) >= MAX_CHANGES:
            raise ApiError(429, f"{MAX_CHANGES} changes are under way, which is the limit")

        def forget(change: asyncio.Future[T]) -> None:
            del self._changes[change]
            if error := change.exception():
                logger.warning("%s is unchanged, as %s failed: %a", model.label, request.scope["path"], str(error))
            else:
                logger.info("%s %s", model.label, outcome)

        change = asyncio.get_running_loop().run_in_executor(self._threads, work)
        self._changes[change] = new_adapter
        change.add_done_callback(forget)
        await asyncio.wait([change], timeout=request.state.arrival + self._request_timeout - time.monotonic())
        if not change.done():
            raise ApiError(504, f"the change is still under way after {self._request_timeout:g} s", code="timeout")
        try:
            return change.result()
        except EngineError as error:
            if isinstance(error, ModelLoadError) and path_field is not None:
                raise ApiError(400, str(error), path_field) from None
            raise from_engine(error, {"name": "lora_name"}) from None


async def _refuse_query(request: Request) -> None:
    for name in request.query_params:
        raise invalid(name, "is not a query parameter here: this route takes a JSON body")


async def _refuse_body(request: Request) -> None:
    if (await request.body()).strip() not in (b"", b"{}"):
        raise ApiError(400, f"{request.scope['path']} takes query parameters, and no body")
