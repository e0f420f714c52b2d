"""The sampling settings that a model's `generation_config.json` recommends."""

from typing import Any, TypeVar

from deploy.openai.bodies import GenerationBody
from engine import InferenceEngine, InvalidRequestError, SamplingParams

B = TypeVar("B", bound=GenerationBody)

_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def sampling_defaults(engine: InferenceEngine) -> dict[str, Any]:
    config = engine.generation_config
    defaults = {name: config[name] for name in _FIELDS if config.get(name) is not None}
    return defaults | {"temperature": 0.0} if config.get("do_sample") is False else defaults


def checked_defaults(engine: InferenceEngine) -> dict[str, Any]:
    try:
        params = SamplingParams(**(defaults := sampling_defaults(engine)))
    except InvalidRequestError as error:
        raise ValueError(f"the model's generation_config.json cannot be used: {error}") from None
    return {name: getattr(params, name) for name in defaults}


def with_defaults(body: B, defaults: dict[str, Any]) -> B:
    unset = {name: value for name, value in defaults.items() if name not in body.model_fields_set}
    return body.model_copy(update=unset) if unset else body
