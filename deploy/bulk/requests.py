"""A row becomes an OpenAI request, which is what every target takes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from deploy.bulk.errors import RowError
from deploy.bulk.formats import openai_batch
from deploy.bulk.options import Options
from deploy.bulk.prompts import PromptReader
from deploy.bulk.row_settings import read_settings
from deploy.bulk.rows import Row, folded
from deploy.bulk.templates import Template

Body = dict[str, Any]
CHAT, TEXT = "chat/completions", "completions"
_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens"}


class Request(NamedTuple):
    route: str
    body: Body
    adapter: str | None = None
    is_batch: bool = False
    # What the answer is cut at, and checked against.
    stop_phrases: Sequence[str] = ()
    response_format: Any = None


class RequestBuilder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._prompts = prompts = PromptReader(options)
        self.layout = prompts.layout
        self.columns_in_prompt = set(map(folded, self.layout.columns or ()))
        self.columns_in_prompt.update(map(folded, prompts.system.columns if prompts.system else ()))
        self._cache_key = Template("prompt_cache_key", options.prompt_cache_key) if options.prompt_cache_key else None
        self._shared = {route: _shared_fields(options, route, is_batch=False) for route in (CHAT, TEXT)}
        self._batch_shared = {route: _shared_fields(options, route, is_batch=True) for route in (CHAT, TEXT)}
        settings = {
            **self._shared[CHAT],
            "templates": [template and template.text for template in (prompts.user, prompts.system)],
            **{name: getattr(options, name) for name in ("system_message", "endpoint_type", "generation_key")},
            **{name: getattr(options, name) for name in ("prompt_column", "row_settings") if getattr(options, name)},
        }
        try:
            self.settings: dict[str, Any] = json.loads(json.dumps(settings, allow_nan=False))  # as they are stored
        except (TypeError, ValueError) as error:
            raise ValueError(f"extra_body and response_format must hold only JSON values: {error}") from None

    def is_batch(self, row: Row) -> bool:
        return self.layout.columns is None and openai_batch.is_request(row)

    def build(self, row: Row) -> Request:
        if row.problem:
            raise RowError(row.problem)
        options, is_batch = self._options, self.is_batch(row)
        if is_batch:
            route, own = self._batch_fields(row)
            shared = self._batch_shared.get(route, options.extra_body or {})
        else:
            own = self._prompts.read(row) | (_row_fields(row) if options.row_settings else {})
            route = CHAT if "messages" in own else TEXT
            shared = self._shared[route]
        body = {**shared, **({"prompt_cache_key": self._cache_key.fill(row.fields)} if self._cache_key else {})}
        if not _TOKEN_LIMITS.isdisjoint(own):  # the row's limit replaces the job's, under either name
            body = {name: value for name, value in body.items() if name not in _TOKEN_LIMITS}
        body = {name: value for name, value in (body | own).items() if value is not None}
        adapter = body.pop("lora_name", None)
        if is_batch:  # its answer is written as it comes
            return Request(route, body, adapter, is_batch)
        response_format = own.get("response_format", options.response_format)
        return Request(route, body, adapter, False, own.get("stop", options.stop_phrase), response_format)

    def _batch_fields(self, row: Row) -> tuple[str, Body]:
        options = self._options
        route, body = openai_batch.read_request(row)
        if options.stream:
            raise RowError("a batch request cannot be streamed: leave out --stream")
        if options.endpoint_type != "auto" and route != (CHAT if options.endpoint_type == "chat" else TEXT):
            raise RowError(f"endpoint_type {options.endpoint_type} cannot send to /v1/{route}")
        given = {name for name, value in self._batch_shared[CHAT].items() if value is not None}
        if route not in (CHAT, TEXT) and (unusable := given - {"model", *(options.extra_body or ())}):
            raise RowError(f"the job's {min(unusable)} cannot be added to /v1/{route}: use --extra_body")
        if options.system_message is not None:
            messages = body.get("messages")
            if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
                raise RowError("system_message needs a body with messages")
            body = body | {"messages": self._prompts.with_system_message(messages, row)}
        return route, body | ({"model": options.model} if options.model else {})


def _row_fields(row: Row) -> Body:
    fields = read_settings(row)
    if "response_format" in fields:
        fields["response_format"] = _response_format(fields["response_format"])
    if fields.get("top_k") == 0:
        fields["top_k"] = -1
    return fields


def _shared_fields(options: Options, route: str, is_batch: bool) -> Body:
    """A batch request is whole, so it takes none of the job's defaults."""
    wants_logprobs, chat = options.top_logprobs is not None, route == CHAT
    return {
        "model": options.model,
        "max_tokens": options.tokens_to_generate,
        "temperature": options.given("temperature") if is_batch else float(options.temperature),
        "top_p": options.given("top_p") if is_batch else float(options.top_p),
        "seed": options.given("random_seed") if is_batch else int(options.random_seed),
        "stop": list(options.stop_phrase) or None,
        # OpenAI's own servers refuse these three, so they are sent only if they were given.
        "top_k": -1 if options.given("top_k") == 0 else options.given("top_k"),  # SGLang refuses 0
        "min_p": options.given("min_p"),
        "repetition_penalty": options.given("repetition_penalty"),
        "logprobs": (wants_logprobs or None) if chat else options.top_logprobs,
        "top_logprobs": options.top_logprobs if chat else None,
        "response_format": _response_format(options.response_format),
        **({"n": options.n} if options.n else {}),
        **({"stream": True, "stream_options": {"include_usage": True}} if options.stream and options.base_url else {}),
        **(options.extra_body or {}),
    }


def _response_format(wanted: Any) -> Body | None:
    if wanted is None:
        return None
    if hasattr(wanted, "model_json_schema"):
        from openai import pydantic_function_tool  # slow to import, and knows what a strict schema must have

        schema = pydantic_function_tool(wanted)["function"]["parameters"]
        name = re.sub(r"[^A-Za-z0-9_-]", "_", wanted.__name__)
        return {"type": "json_schema", "json_schema": {"name": name, "schema": schema, "strict": True}}
    if not isinstance(wanted, Mapping):
        raise ValueError(f"response_format must be a JSON schema or a Pydantic model, got {wanted!r}")
    if wanted.get("type") in ("json_schema", "json_object", "text"):
        return dict(wanted)
    # OpenAI's playground saves a schema inside this envelope, which, read as a schema, would allow anything.
    envelope = wanted if isinstance(wanted.get("schema"), Mapping) else {"schema": dict(wanted)}
    return {"type": "json_schema", "json_schema": {"name": "response", **envelope}}
