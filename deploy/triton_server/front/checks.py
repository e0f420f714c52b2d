"""Refuses a request whose tensors would end or hang Triton. It allocates whatever a shape declares, never answers
a request that has no rows, and divides by zero when it classifies text.
"""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from deploy.triton_server.front.gate import Refusal
from triton_models.deployable import NonBlockingModel

MAX_DIMENSIONS = 32
MAX_STRINGS = 2**20
# Of a request's inputs, of its outputs, and of its parameters.
MAX_ENTRIES = 1024


class DeclaredTensor(NamedTuple):
    name: object
    datatype: object
    shape: Sequence[Any]
    in_shared_memory: bool


def check_infer_json(request: dict[str, Any], request_bytes: int, model: NonBlockingModel) -> set[str]:
    """Returns what `classified_outputs` does."""
    inputs, outputs = request.get("inputs", []), request.get("outputs", [])
    for name, entries in (("inputs", inputs), ("outputs", outputs)):
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise Refusal(f"{name} must be a list of tensors")
        if not all(isinstance(each.get("parameters", {}), dict) for each in entries):
            raise Refusal(f"the parameters of each of the {name} must be an object")
    check_counts(inputs=inputs, outputs=outputs, parameters=request.get("parameters"))
    tensors = []
    for each in inputs:
        shared = "shared_memory_region" in each.get("parameters", {}) and "data" not in each
        tensors.append(DeclaredTensor(each.get("name"), each.get("datatype"), each.get("shape"), shared))
    check_tensors(tensors, request_bytes, model.batched)
    return classified_outputs([(each.get("name"), each.get("parameters", {})) for each in outputs], model)


def classified_outputs(requested: Sequence[tuple[Any, Mapping[str, Any]]], model: NonBlockingModel) -> set[str]:
    """Of the outputs that a request names with their parameters, those that Triton is to classify."""
    declared = {each.name or f"OUTPUT_{number}": each for number, each in enumerate(model.outputs, 1)}
    for name, parameters in requested:
        if not isinstance(name, str) or name not in declared:
            raise Refusal(f"unexpected inference output {reprlib.repr(name)} for model '{model.name}'")
        if "classification" in parameters and np.dtype(declared[name].dtype).kind in "OSU":
            raise Refusal(f"classification needs a numeric output, and {name} holds text")
    return {name for name, parameters in requested if "classification" in parameters}


def check_generate_json(request: dict[str, Any]) -> None:
    parameters = request.get("parameters")
    check_counts(fields=request, parameters=parameters)
    fields = [*request.items(), *(parameters.items() if isinstance(parameters, dict) else ())]
    if not request:
        raise Refusal("the request has no inputs")
    for name, value in fields:
        if value == []:
            raise Refusal(f"{reprlib.repr(name)} must not be an empty list")
    _check_strings(sum(len(value) for _, value in fields if isinstance(value, list) and isinstance(value[0], str)))


def check_counts(**collections: Any) -> None:
    for name, collection in collections.items():
        if hasattr(collection, "__len__") and len(collection) > MAX_ENTRIES:
            raise Refusal(f"the request has {len(collection)} {name}; the limit is {MAX_ENTRIES}")


def check_tensors(tensors: Sequence[DeclaredTensor], request_bytes: int, batched: bool) -> None:
    if not tensors:
        raise Refusal("the request has no inputs")
    declared = strings = 0
    for name, datatype, shape, in_shared_memory in tensors:
        subject = f"the shape of {reprlib.repr(name)}"
        if not isinstance(shape, list) or len(shape) > MAX_DIMENSIONS or any(map(_is_no_size, shape)):
            raise Refusal(f"{subject} must be a list of at most {MAX_DIMENSIONS} sizes, got {reprlib.repr(shape)}")
        if batched and shape[:1] == [0]:
            raise Refusal(f"{subject} must have at least one row, got {shape}")
        # A size of 0 must not hide the others, as the model may loop over them.
        declared += 0 if in_shared_memory else math.prod(size or 1 for size in shape)
        if declared > request_bytes:
            raise Refusal(f"{subject}, {shape}, declares more values than a request of {request_bytes} bytes can hold")
        strings += math.prod(shape) if datatype == "BYTES" else 0
    _check_strings(strings)


def _check_strings(count: int) -> None:
    if count > MAX_STRINGS:
        raise Refusal(f"the request has {count} strings; the limit is {MAX_STRINGS}")


def _is_no_size(value: Any) -> bool:
    return type(value) is not int or not 0 <= value < 2**63
