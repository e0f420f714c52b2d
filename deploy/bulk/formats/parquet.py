"""Parquet, a few rows at a time."""

import base64
import math
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from deploy.bulk.formats.layout import Layout
from deploy.bulk.formats.table import Results, as_text, table_rows
from deploy.bulk.parsing import DocumentError
from deploy.bulk.rows import DECODER, DIGEST_KEY, Origin, Row

_READ_ROWS = 128
_READ_BUFFER_BYTES = 2**20
_GROUP_ROWS = 4096
_GROUP_CHARACTERS = 2**23
_MAX_STRUCT_FIELDS = 64
_MAX_NESTING = 12
_JSON_TYPE = "arrow.json"  # Hugging Face's `datasets` stores objects whose keys vary in this way
_LARGE_INT = "an integer that a float would round"
_SCALARS = {None: pa.null(), bool: pa.bool_(), int: pa.int64(), _LARGE_INT: pa.int64(), float: pa.float64()}

# Of the values of a column: None, a scalar's type, `_LARGE_INT`, a list of one shape, or a dict of shapes.
Shape = Any


class _Irregular(Exception):
    """No one Parquet type holds these values, so their column is written as JSON text."""


def read(file: IO[bytes], layout: Layout) -> Iterator[Row]:
    numbers = count(1)
    try:
        table = pq.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        if not layout.is_satisfied_by(names):
            raise DocumentError(layout.missing_column(names))
        if twice := [name for name in names if names.count(name) > 1]:
            raise DocumentError(f"two columns are named {twice[0]!r}")
        for group in range(table.num_row_groups):  # a reader of all the groups keeps what it has read
            for batch in table.iter_batches(_READ_ROWS, [group], use_threads=False):
                for index, values in enumerate(zip(*map(_values, batch.columns), strict=True)):
                    row = Row.of(next(numbers), dict(zip(names, values, strict=True)), Origin.RECORD)
                    row.arrow = batch.slice(index, 1)
                    if any(value is not None for value in values):
                        yield row
    except DocumentError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise DocumentError(f"from row {next(numbers)}: not valid Parquet: {' '.join(str(error).split())}") from None


def write(file: IO[bytes], results: Results) -> None:
    shapes: dict[str, Shape] = {}
    irregular: set[str] = set()
    copied: dict[str, pa.DataType] | None = None  # the unchanged columns of a Parquet input keep their types
    for row, result in table_rows(results):
        if copied is None:
            copied = {field.name: field.type for field in row.arrow.schema} if row.arrow is not None else {}
        copied = {name: kind for name, kind in copied.items() if row.keeps(name, result)}
        for name in result.keys() - irregular if result.keys() <= shapes.keys() else list(result):
            try:
                shapes[name] = _widened(shapes.setdefault(name), result[name], name, _MAX_NESTING)
            except _Irregular:
                irregular.add(name)
    copied = copied or {}
    irregular = {name for name, shape in shapes.items() if name in irregular or _has_empty_struct(shape)}
    types = {name: pa.string() if name in irregular else _arrow_type(shape) for name, shape in shapes.items()}
    types.pop(DIGEST_KEY, None)
    schema = pa.schema({**types, **copied, DIGEST_KEY: pa.string()})

    def column(field: pa.Field, group: list[tuple[Row, dict[str, Any]]]) -> Any:
        if field.name in copied:
            return pa.chunked_array([row.arrow[field.name] for row, _ in group]).combine_chunks()
        values = [result.get(field.name) for _, result in group]
        return pa.array(list(map(as_text, values)) if field.name in irregular else values, field.type)

    with pq.ParquetWriter(file, schema) as writer:
        for group in _row_groups(results):
            writer.write_table(pa.Table.from_arrays([column(field, group) for field in schema], schema=schema))


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_temporal(column.type):  # Python's own types have no nanoseconds
        column = column.cast(pa.string())
    kind = column.type if _JSON_TYPE in str(column.type) else None  # following the types is slow
    return [_as_json(value, kind) for value in column.to_pylist()]


def _as_json(value: Any, kind: pa.DataType | None) -> Any:
    match value:
        case str() if getattr(kind, "extension_name", None) == _JSON_TYPE:
            return DECODER.decode(value)
        case str() | int() | None:
            return value
        case float():
            return None if math.isnan(value) else value
        case dict():  # a struct has every field that any row has
            kinds = {field.name: field.type for field in kind} if isinstance(kind, pa.StructType) else {}
            return {key: _as_json(each, kinds.get(key)) for key, each in value.items() if each is not None}
        case list() | tuple():
            return [_as_json(each, getattr(kind, "value_type", None)) for each in value]
        case bytes():
            try:
                return value.decode()  # some writers do not mark text as such
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
    return str(value)


def _widened(shape: Shape, value: Any, name: str, depth: int) -> Shape:
    """The shape that holds `value` as well."""
    if value is None:
        return shape
    if depth == 0 or name == "top_logprobs":  # whose keys are tokens
        raise _Irregular
    if isinstance(value, list) and isinstance(shape, list | None):
        (item,) = shape or [None]
        for each in value:
            item = _widened(item, each, name, depth - 1)
        return [item]
    if isinstance(value, dict) and isinstance(shape, dict | None):
        shape = shape or {}
        shape = shape | {key: _widened(shape.get(key), each, key, depth - 1) for key, each in value.items()}
        if len(shape) > _MAX_STRUCT_FIELDS:
            raise _Irregular
        return shape
    kind: Any = type(value)
    if kind is int and abs(value) > 2**53:
        kind = _LARGE_INT if -(2**63) <= value < 2**63 else object
    if kind in (str, *_SCALARS) and shape in (None, kind):
        return kind
    for wider in (float, _LARGE_INT):
        if (shape, kind) in ((int, wider), (wider, int)):
            return wider
    raise _Irregular


def _has_empty_struct(shape: Shape) -> bool:
    inner = shape.values() if isinstance(shape, dict) else shape if isinstance(shape, list) else ()
    return shape == {} or any(map(_has_empty_struct, inner))


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pa.struct({key: _arrow_type(each) for key, each in shape.items()})
    return _SCALARS.get(shape, pa.string())


def _row_groups(results: Results) -> Iterator[list[tuple[Row, dict[str, Any]]]]:
    group, size = [], 0
    for row, result in table_rows(results):
        group.append((row, result))
        size += len(repr(result))
        if len(group) == _GROUP_ROWS or size > _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group
