"""A whole table saved as one JSON object, as pandas' `to_json` does."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from deploy.bulk.formats.layout import Layout
from deploy.bulk.parsing import DocumentError
from deploy.bulk.rows import Origin, Row

Records = Iterable[dict[str, Any]]
_AMBIGUOUS = (
    "line 1: the only object may be one row or the columns of many, as {}. "
    "Save one object for each row, or give --input_format jsonl if it is one"
)


def unpacked(rows: Iterator[Row], layout: Layout) -> Iterator[Row]:
    head = list(islice(rows, 2))
    if len(head) == 1 and (records := _records(head[0].fields, layout)) is not None:
        return (Row.of(number, fields, Origin.RECORD) for number, fields in enumerate(records, 1))
    return chain(head, rows)


def _records(table: dict[str, Any], layout: Layout) -> Records | None:
    """None if the object is itself a row."""
    names, values = list(table), list(table.values())
    has_columns = layout.is_satisfied_by(names)
    numbered = [name for name, each in table.items() if isinstance(each, dict) and each and _are_numbers(each)]
    if not values or (has_columns and not numbered and (layout.reads_inside_columns or layout.columns == ())):
        return None
    if all(isinstance(each, dict) for each in values):
        if not has_columns and (layout.is_satisfied_by(list(values[0])) or _are_numbers(names)):  # orient="index"
            return _labelled(names, values)
        labels = list({label: None for column in values for label in column})
        if _are_numbers(labels) or all(len(column) == len(labels) for column in values):  # orient="columns"
            return _labelled(labels, ({name: table[name].get(label) for name in names} for label in labels))
    if numbered and layout.is_satisfied_by(numbered) and layout.columns != ():
        raise DocumentError(_AMBIGUOUS.format(f"{numbered[0]} has numbered values, and another field has none"))
    if has_columns:
        return _from_lists(table, layout)
    match table:
        case {"columns": list(columns), "data": list(data)} if _are_rows_of(data, columns):  # orient="split"
            records = (dict(zip(map(str, columns), each, strict=True)) for each in data)
            index = table.get("index")
            return _labelled(index, records) if isinstance(index, list) and len(index) == len(data) else records
    # orient="table", and any object that wraps the list of rows
    lists = [each for each in values if isinstance(each, list) and each and all(isinstance(x, dict) for x in each)]
    usable = [each for each in lists if layout.is_satisfied_by(list(each[0]))]
    return usable[0] if len(usable) == 1 else None


def _from_lists(table: dict[str, Any], layout: Layout) -> Records | None:
    values = list(table.values())
    if not all(isinstance(each, list) and each and len(each) == len(values[0]) for each in values):
        return None
    if any(isinstance(each[0], dict) and each[0].keys() & {"role", "from"} for each in values):  # one conversation
        return None
    if layout.columns is not None:
        raise DocumentError(_AMBIGUOUS.format("every field is a list"))
    return (dict(zip(table, each, strict=True)) for each in zip(*values, strict=True))


def _are_numbers(labels: Iterable[str]) -> bool:
    return all(map(str.isdecimal, labels))


def _are_rows_of(data: list[Any], columns: list[Any]) -> bool:
    is_distinct = len(set(map(str, columns))) == len(columns)
    return is_distinct and all(isinstance(each, list) and len(each) == len(columns) for each in data)


def _labelled(labels: list[Any], records: Records) -> Records:
    """An index that only counts the rows says nothing."""
    if all(str(label) == str(number) for number, label in enumerate(labels)):
        return records
    return ({"index": label, **record} for label, record in zip(labels, records, strict=True))
