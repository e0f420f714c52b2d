"""What the rows of an input ask for, and what is wrong with them, found before anything is sent."""

import logging
from typing import Any

from deploy.bulk.errors import BulkError, RowError
from deploy.bulk.formats.openai_batch import CustomIds
from deploy.bulk.options import Options
from deploy.bulk.requests import CHAT, Request, RequestBuilder
from deploy.bulk.row_settings import setting_columns
from deploy.bulk.rows import Row, folded, structured

_NAMED_ROWS = 5
_PROMPT_PARTS = {"tools", "system", "system_prompt", "system_message"}
_log = logging.getLogger(__name__)


class Survey:
    def __init__(self, name: str, builder: RequestBuilder, options: Options) -> None:
        self.is_batch = False
        self.needs_model = False  # some request names none
        self._name = name
        self._builder = builder
        self._options = options
        self._rows = self._unusable = 0
        self._problems: list[str] = []
        self._ignored_fields: set[str] = set()
        self._warnings: dict[str, None] = {}
        self._custom_ids = CustomIds()

    def add(self, row: Row) -> None:
        self._rows += 1
        try:
            request = self._builder.build(row)
        except RowError as error:
            self._unusable += 1
            if self._unusable <= _NAMED_ROWS:
                self._problems.append(f"{self._name}, {row.place}: {error}")
            return
        if self._rows > self._unusable + 1 and request.is_batch != self.is_batch:
            raise BulkError(f"{self._name}, {row.place}: batch requests and other rows cannot share a file")
        self.is_batch = request.is_batch
        self.needs_model |= "model" not in request.body and not request.adapter
        if request.is_batch and (earlier := self._custom_ids.add(row)):
            raise BulkError(f"{self._name}, {row.place}: custom_id {row.fields['custom_id']!r:.80} is on {earlier} too")
        self._note_what_is_ignored(row, request)

    def report(self) -> None:
        if self._problems and self._unusable == self._rows:
            is_not_json = "not valid JSON" in self._problems[0] and self._options.input_format == "auto"
            advice = ". If this is CSV or plain text, give --input_format" if is_not_json else ""
            raise BulkError(f"no row can be used: {self._problems[0]}{advice}")
        warnings = [f"{problem}; this row will fail" for problem in self._problems]
        if self._unusable > _NAMED_ROWS:
            warnings.append(f"{self._unusable} of {self._rows} rows will fail in all")
        if not self._rows:
            warnings.append(f"{self._name} has no rows to run")
        if self._ignored_fields:
            warnings.append(
                f"the rows' {', '.join(sorted(self._ignored_fields))} will be copied and not sent. "
                "Give --row_settings to send them, or --no-row_settings if they are plain data"
            )
        for warning in (*warnings, *self._warnings):
            _log.warning("warning: %s", warning)

    def close(self) -> None:
        self._custom_ids.close()

    def _note_what_is_ignored(self, row: Row, request: Request) -> None:
        if request.is_batch:
            self._note_batch_fields(row)
        else:
            self._note_fields(row, request)
        if isinstance(tools := request.body.get("tools"), list) and any(map(_has_damaged_properties, tools)):
            self._warn("a tool has null or text for a parameter's schema, as `datasets` can write it: use Parquet")
        if request.body.get("n", 1) != 1 and request.body.get("temperature") == 0:
            self._warn("at temperature 0, the n samples of a row are all the same: give --temperature")

    def _note_batch_fields(self, row: Row) -> None:
        if (model := self._options.model) and structured(row.fields["body"]).get("model", model) != model:
            self._warn(f"--model {model} replaces the model that the batch requests name")
        if self._options.row_settings is not False:
            for _, field in setting_columns(row):
                self._warn(f"a batch request's {field} is sent only if it is in the body")

    def _note_fields(self, row: Row, request: Request) -> None:
        body, options, in_prompt = request.body, self._options, self._builder.columns_in_prompt
        if options.row_settings is None:
            self._ignored_fields.update(
                field for column, field in setting_columns(row) if folded(column) not in in_prompt
            )
        if options.row_settings is False:  # the user has said that other fields are plain data
            return
        unused = {name: row.fields[row.names[name][0]] for name in row.names.keys() & _PROMPT_PARTS - in_prompt}
        if "tools" not in body and isinstance(tools := structured(unused.pop("tools", None)), list) and tools:
            advice = "give --endpoint_type chat" if request.route != CHAT else "a template sends none"
            self._warn(f"the rows' tools will be copied and not sent: {advice}")
        has_system = options.system_message is not None or (
            request.route == CHAT and body["messages"][0]["role"] == "system"
        )
        for name, text in unused.items():
            if name != "tools" and isinstance(text, str) and text.strip() and not has_system:
                self._warn(f"the rows' {name} will be copied and not sent: put {{{name}}} in --prompt_config's system")

    def _warn(self, text: str) -> None:
        self._warnings[text] = None


def _has_damaged_properties(tool: Any) -> bool:
    match tool:
        case {"function": {"parameters": {"properties": properties}}}:
            return isinstance(properties, str) or (isinstance(properties, dict) and None in properties.values())
    return False
