"""Refuses what would end or hang Triton. It allocates whatever a shape declares, parses JSON recursively, inflates
without a bound, and never answers a request that has no rows.
"""

import json
import math
import re
import reprlib
import zlib
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

import numpy as np

from deploy.triton_server.front.gate import Refusal

MAX_JSON_DEPTH = 64
# Parsed, a JSON value takes about this much memory, here and again in Triton.
BYTES_PER_JSON_VALUE = 32
MAX_DIMENSIONS = 32
MAX_STRINGS = 2**20
# Of a request's inputs, of its outputs, and of its parameters.
MAX_ENTRIES = 1024

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS


class DeclaredTensor(NamedTuple):
    name: object
    datatype: object
    shape: Sequence[Any]
    in_shared_memory: bool


def too_large(limit: int) -> Refusal:
    message = f"the request is too large; the limit is {limit} bytes (max_request_bytes)"
    return Refusal(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        message = f"Content-Encoding must be gzip or deflate, got {reprlib.repr(encoding)}"
        raise Refusal(message, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
    try:
        body = zlib.decompressobj(_ZLIB_OR_GZIP).decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(f"the body is not valid {encoding}: {error}") from None
    if len(body) > limit:
        raise too_large(limit)
    return body


def read_json(text: bytes, max_request_bytes: int) -> dict[str, Any]:
    """The object as Triton will read it: of two equal keys the first counts, and a string may hold any bytes."""
    max_values = max(max_request_bytes // BYTES_PER_JSON_VALUE, MAX_ENTRIES)
    if _openings(text) > MAX_JSON_DEPTH or text.count(b",") > max_values:
        structure = _JSON_STRING.sub(b"", text)
        if (values := structure.count(b",") + _openings(structure)) > max_values:
            raise Refusal(f"the JSON has {values} values; the limit is {max_values}. Send large tensors as binary data")
        depths = np.frombuffer(structure.translate(_DEPTH_STEPS, _ALL_BUT_BRACKETS), np.int8).cumsum()
        if (depth := depths.max(initial=0)) > MAX_JSON_DEPTH:
            raise Refusal(f"the JSON nests {depth} levels deep; the limit is {MAX_JSON_DEPTH}")
    try:
        value = json.loads(text.decode("latin-1"), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    except ValueError as error:
        raise Refusal(f"failed to parse the request JSON buffer: {error}") from None
    if not isinstance(value, dict):
        raise Refusal("the request must be a JSON object")
    return value


def check_infer_json(request: dict[str, Any], request_bytes: int, batched: bool) -> None:
    inputs = request.get("inputs")
    if not isinstance(inputs, list) or not all(isinstance(each, dict) for each in inputs):
        raise Refusal("inputs must be a list of tensors")
    check_counts(inputs=inputs, outputs=request.get("outputs"), parameters=request.get("parameters"))
    tensors = []
    for each in inputs:
        parameters = each.get("parameters")
        shared = isinstance(parameters, dict) and "shared_memory_region" in parameters and "data" not in each
        tensors.append(DeclaredTensor(each.get("name"), each.get("datatype"), each.get("shape"), shared))
    check_tensors(tensors, request_bytes, batched)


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


def _openings(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")
