"""What programs may rely on. `python -m tests.public_api` adds what is new to the record, and removes nothing."""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
from pathlib import Path
from unittest import mock

from deploy.command import TOOLS
from deploy.openai import OpenAIServer
from engine import DynamicInferenceEngine
from engine.config import EngineConfig
from tests.checkpoints import SMOLLM
from triton_models import LLMDeployable
from triton_models.llm import FORMATS

RECORD = Path(__file__).with_name("public_api.txt")
PACKAGES = ("engine", "triton_models", "deploy", "deploy.openai", "deploy.bulk", "deploy.export")
REQUIRED = "!"


def read_record():
    lines = (line.split("\t") for line in RECORD.read_text().splitlines())
    return {name: parts for name, *parts in lines}


def breaks(recorded, current):
    """What a program that was written against `recorded` would trip over."""
    found = [f"{name} is gone" for name in recorded.keys() - current.keys()]
    for name in recorded.keys() & current.keys():
        old, new = set(recorded[name]), set(current[name])
        relaxed = {part.partition("=")[0] + REQUIRED for part in new}
        found += [f"{name} lost {part}" for part in old - new - relaxed]
        found += [f"{name} now requires {part}" for part in new - old if part.endswith(REQUIRED)]
    return sorted(found)


def describe(engine):
    """Each public thing by name, with its parts: `name!` is required, and `0:name=1` has a position and a default."""
    api = {"from_pretrained options": _parameters(EngineConfig), "engine attributes": _public(vars(engine))}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            api |= _python(f"{package.__name__}.{name}", getattr(package, name))
    for tool, (module, _) in TOOLS.items():
        api[f"tideloop {tool}"] = _flags(importlib.import_module(module).main)
    for primary in FORMATS:
        models = LLMDeployable(engine, primary_format=primary).non_blocking_models("llm")
        api[f"triton names with {primary}"] = [
            f"{model.name}:{model.inputs[0].name}:{model.decoupled}" for model in models
        ]
    for model in LLMDeployable(engine).non_blocking_models("llm"):
        api[f"triton {model.name} inputs"] = [_tensor(each) + REQUIRED * (not each.optional) for each in model.inputs]
        api[f"triton {model.name} outputs"] = list(map(_tensor, model.outputs))
    return api | _http(OpenAIServer(engine).app)


def _public(names):
    return [name for name in names if not name.startswith("_")]


def _python(name, thing):
    if not inspect.isclass(thing):
        return {name: _parameters(thing)}
    if issubclass(thing, enum.Enum):
        return {name: [f"{member.name}={member.value}" for member in thing]}
    ours = [base for base in thing.__mro__ if base.__module__.startswith(PACKAGES)]
    members = _public({member: None for base in ours for member in vars(base)})
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    bases = [f"is {base.__name__}" for base in thing.__mro__[1:-1] if issubclass(thing, Exception)]
    api = {name: [*dict.fromkeys([*fields, *members]), *bases]}
    # Users receive these, and do not build them.
    if not name.endswith(("Engine", "Stream", "StreamOutput", "EngineStats", "Summary", "Error")):
        api[f"{name}()"] = _parameters(thing)
    attributes = {member: getattr(thing, member) for member in members}
    methods = {member: each for member, each in attributes.items() if inspect.isroutine(each) and callable(each)}
    return api | {f"{name}.{member}()": parts for member, method in methods.items() if (parts := _parameters(method))}


def _parameters(function):
    parts = ["async"] * inspect.iscoroutinefunction(function)
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            parts.append("**" if each.kind is each.VAR_KEYWORD else "*")
            continue
        default = REQUIRED if each.default is each.empty else f"={each.default!r}"
        parts.append(f"{position}:" * (each.kind is not each.KEYWORD_ONLY) + each.name + default)
    return parts


def _flags(main):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main(["--help"])
    parts = []
    for action in print_help.call_args.args[0]._actions:
        parts += [flag + REQUIRED * action.required for flag in action.option_strings]
        parts += [f"{action.option_strings[-1]} {choice}" for choice in action.choices or ()]
    return parts


def _tensor(tensor):
    return f"{tensor.name}:{tensor.dtype.__name__}{list(tensor.shape)}"


def _http(app):
    api = {"routes": [f"{method} {route.path}" for route in app.routes for method in sorted(route.methods)]}
    document = app.openapi()
    for name, schema in document["components"]["schemas"].items():
        if name.endswith("Body"):
            required = schema.get("required", ())
            api[f"http {name}"] = [field + REQUIRED * (field in required) for field in schema["properties"]]
    return api


if __name__ == "__main__":
    with DynamicInferenceEngine.from_pretrained(SMOLLM) as loaded:
        api = describe(loaded)
    if RECORD.exists() and (found := breaks(read_record(), api)):
        raise SystemExit("\n".join(found))
    RECORD.write_text("".join("\t".join([name, *parts]) + "\n" for name, parts in sorted(api.items())))
