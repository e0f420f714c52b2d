"""What the rows of an input ask for, and what is wrong with them, found before anything is sent."""

import logging

from deploy.bulk.errors import BulkError, RowError
from deploy.bulk.formats.openai_batch import CustomIds
from deploy.bulk.options import Options
from deploy.bulk.requests import CHAT, Request, RequestBuilder
from deploy.bulk.row_settings import setting_columns
from deploy.bulk.rows import Row

_NAMED_ROWS = 5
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
        body, model = request.body, self._options.model
        if request.is_batch:
            if model and isinstance(own := row.fields["body"], dict) and own.get("model", model) != model:
                self._warnings[f"--model {model} replaces the model that the batch requests name"] = None
        elif self._options.row_settings is None:
            in_prompt = self._builder.layout.columns or ()
            self._ignored_fields.update(field for column, field in setting_columns(row) if column not in in_prompt)
        if not request.is_batch and request.route != CHAT and isinstance(row.fields.get("tools"), list):
            self._warnings["a prompt that is continued as text has no tools: give --endpoint_type chat"] = None
        if body.get("n", 1) != 1 and body.get("temperature") == 0:
            self._warnings["at temperature 0, the n samples of a row are all the same: give --temperature"] = None
