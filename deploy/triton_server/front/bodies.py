"""Reads a request's body within bounds. Triton inflates without one, parses JSON recursively, and can take fifty
times a message's size to parse it.
"""

import json
import re
import reprlib
import zlib
from http import HTTPStatus
from typing import Any

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from deploy.triton_server.front.checks import MAX_ENTRIES, MAX_STRINGS
from deploy.triton_server.front.gate import Refusal

MAX_JSON_DEPTH = 64
# Once parsed, a value takes about this much memory, here and again in Triton.
BYTES_PER_VALUE = 32
# A larger body is read on a thread, since the server's loop serves every other request.
SMALL_BODY_BYTES = 2**16

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS
_MAX_SUBMESSAGES = 16 * MAX_ENTRIES
_VARINT, _LENGTH_DELIMITED = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}
# The types that take no more memory when parsed than they do on the wire.
_COMPACT_TYPES = (
    *(FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_STRING),
    *(FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_BOOL),
)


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
    max_values = _max_values(max_request_bytes)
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


def read_protobuf(message_type: Any, data: bytes, max_request_bytes: int) -> Any:
    try:
        if len(data) > SMALL_BODY_BYTES:
            _count_fields(message_type.DESCRIPTOR, data, _max_values(max_request_bytes))
        return message_type.FromString(data)
    except (DecodeError, LookupError):
        raise Refusal(f"the request is not a valid {message_type.DESCRIPTOR.name}") from None


def _count_fields(descriptor: Descriptor, data: bytes, max_values: int) -> None:
    """Walks the wire format, since protobuf's own parser has no bound on what it builds."""
    limits = {"fields": 2 * MAX_STRINGS, "nested messages": _MAX_SUBMESSAGES, "bytes of integers": max_values}
    counts = dict.fromkeys(limits, 0)

    def count(what: str, amount: int) -> None:
        counts[what] += amount
        if counts[what] > limits[what]:
            raise Refusal(f"the request has over {limits[what]} {what}. Send large tensors as raw_input_contents")

    unread = [(descriptor, 0, len(data))]
    while unread:
        descriptor, position, end = unread.pop()
        while position < end:
            count("fields", 1)
            key, position = _varint(data, position)
            if (wire_type := key & 7) not in (_VARINT, _LENGTH_DELIMITED):
                position += _FIXED_BYTES[wire_type]
                continue
            length, position = _varint(data, position)
            if wire_type == _LENGTH_DELIMITED:
                field = descriptor.fields_by_number.get(key >> 3)
                if field is not None and field.message_type is not None:
                    count("nested messages", 1)
                    unread.append((field.message_type, position, min(position + length, end)))
                elif field is not None and field.type not in _COMPACT_TYPES:
                    count("bytes of integers", length)
                position += length


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[position + index] & 0x7F) << 7 * index
        if data[position + index] < 0x80:
            return value, position + index + 1
    raise DecodeError


def _max_values(max_request_bytes: int) -> int:
    return max(max_request_bytes // BYTES_PER_VALUE, MAX_ENTRIES)


def _openings(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")
