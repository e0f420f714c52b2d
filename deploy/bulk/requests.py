"""A row becomes the body of an OpenAI request, which is what every target takes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from deploy.bulk.errors import RowError
from deploy.bulk.options import Options
from deploy.bulk.rows import Row
from deploy.bulk.templates import Template, read_prompt_config

Body = dict[str, Any]
_ROLE = re.compile(r"[a-z][a-z0-9_-]*")


class RequestBuilder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._user = self._system = self._cache_key = None
        if options.prompt_config is not None:
            self._user, self._system = read_prompt_config(options.prompt_config)
        elif options.prompt_template is not None:
            self._user = Template("prompt_template", options.prompt_template)
        if self._system and options.endpoint_type == "text":
            raise ValueError("endpoint_type text has no place for the system template")
        if options.prompt_cache_key:
            self._cache_key = Template("prompt_cache_key", options.prompt_cache_key)
        self._chat_fields = _shared_fields(options, chat=True)
        self._text_fields = _shared_fields(options, chat=False)
        settings = {
            **self._chat_fields,
            "templates": [template and template.text for template in (self._user, self._system)],
            **{name: getattr(options, name) for name in ("system_message", "endpoint_type", "generation_key")},
        }
        try:
            self.settings: dict[str, Any] = json.loads(json.dumps(settings, allow_nan=False))  # as they are stored
        except (TypeError, ValueError) as error:
            raise ValueError(f"extra_body and response_format must hold only JSON values: {error}") from None

    def build(self, row: Row) -> Body:
        if row.problem:
            raise RowError(row.problem)
        prompt = self._prompt(row.fields)
        if isinstance(prompt, str):
            body = {**self._text_fields, "prompt": prompt}
        else:
            body = {**self._chat_fields, "messages": self._with_system_message(prompt, row.fields)}
            if not self._user and isinstance(tools := row.fields.get("tools"), list) and tools:
                body["tools"] = tools
        if self._cache_key:
            body["prompt_cache_key"] = self._cache_key.fill(row.fields)
        return {name: value for name, value in body.items() if value is not None}

    def _prompt(self, fields: dict[str, Any]) -> str | list[Any]:
        endpoint = self._options.endpoint_type
        key = "prompt" if fields.get("messages") is None else "messages"
        prompt = self._user.fill(fields) if self._user else fields.get(key)
        if prompt is None:
            names = ", ".join(name for name in list(fields)[:10] if fields[name] is not None) or "none"
            raise RowError(
                f"the row's messages and prompt are missing or null; its fields, for --prompt_template, are: {names}"
            )
        if isinstance(prompt, str) and (self._user or key == "prompt"):
            if not prompt:
                raise RowError("the prompt is empty")
            wants_chat = endpoint == "chat" or (endpoint == "auto" and (self._user or self._options.system_message))
            return [{"role": "user", "content": prompt}] if wants_chat else prompt
        if not isinstance(prompt, list) or not prompt or not all(isinstance(message, dict) for message in prompt):
            raise RowError(f"{key} must be {'text or ' if key == 'prompt' else ''}a list of objects with a role")
        for message in prompt:
            # A chat template would take "User" for an unknown speaker, and say nothing.
            if not isinstance(role := message.get("role"), str) or not _ROLE.fullmatch(role):
                raise RowError(f"a message's role must be a lower-case word such as 'user', got {role!r}")
        if endpoint == "text":
            raise RowError("endpoint_type text cannot send messages")
        return prompt

    def _with_system_message(self, messages: list[Any], fields: dict[str, Any]) -> list[Any]:
        system = self._options.system_message
        if system is None and self._system:
            system = self._system.fill(fields)
        if system is None:
            return messages
        others = messages[1:] if messages[0]["role"] == "system" else messages
        return [{"role": "system", "content": system}, *others] if system else others


def _shared_fields(options: Options, chat: bool) -> Body:
    wants_logprobs = options.top_logprobs is not None
    return {
        "model": options.model,
        "max_tokens": options.tokens_to_generate,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "seed": options.random_seed,
        "stop": list(options.stop_phrase) or None,
        # OpenAI's own servers refuse these three, so they are sent only when they are on.
        "top_k": options.top_k if options.top_k > 0 else None,
        "min_p": options.min_p or None,
        "repetition_penalty": options.repetition_penalty if options.repetition_penalty != 1 else None,
        "logprobs": (wants_logprobs or None) if chat else options.top_logprobs,
        "top_logprobs": options.top_logprobs if chat else None,
        "response_format": _response_format(options.response_format),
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
