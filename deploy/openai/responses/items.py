"""The items of a response's output, and the events that build each in a stream."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic_core import from_json

from deploy.openai.log_probs import LogProbFormat, Position
from deploy.openai.reply import Json
from engine.chat.result import new_call_id

Events = Iterator[tuple[str, Json]]  # the type, less "response.", and the other fields


class OutputItem(ABC):
    type: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self.status = "in_progress"
        self._index = index
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def json(self, with_log_probs: bool = True) -> Json:
        return {"id": self.id, "type": self.type, "status": self.status, **self._fields(with_log_probs)}

    def open(self) -> Events:
        yield "output_item.added", {"output_index": self._index, "item": self.json()}

    @abstractmethod
    def add(self, text: str) -> Events: ...

    def close(self, status: str) -> Events:
        self.status = status
        yield "output_item.done", {"output_index": self._index, "item": self.json()}

    @abstractmethod
    def _fields(self, with_log_probs: bool) -> Json: ...

    def _event(self, kind: str, **fields: Any) -> tuple[str, Json]:
        return kind, {"item_id": self.id, "output_index": self._index, **fields}


class Call(OutputItem):
    type, id_prefix = "function_call", "fc"

    def __init__(self, index: int, name: str) -> None:
        super().__init__(index)
        self._name = name
        self._call_id = new_call_id()

    def add(self, text: str) -> Events:
        self._pieces.append(text)
        yield self._event("function_call_arguments.delta", delta=text)

    def close(self, status: str) -> Events:
        yield self._event("function_call_arguments.done", name=self._name, arguments=self.text)
        try:
            from_json(self.text)
        except ValueError:  # it was cut short, or turned out to be broken after its start had been sent
            status = "incomplete"
        yield from super().close(status)

    def _fields(self, with_log_probs: bool) -> Json:
        return {"call_id": self._call_id, "name": self._name, "arguments": self.text}


class _TextItem(OutputItem):
    """An item with one part, which holds its text."""

    part_type: ClassVar[str]
    part_events = "content_part"
    text_events: ClassVar[str]
    index_field = "content_index"

    def open(self) -> Events:
        yield from super().open()
        yield self._event(f"{self.part_events}.added", part=self._part())

    def add(self, text: str) -> Events:
        self._pieces.append(text)
        yield self._event(f"{self.text_events}.delta", delta=text, **self._log_probs(only_new=True))

    def close(self, status: str) -> Events:
        yield self._event(f"{self.text_events}.done", text=self.text, **self._log_probs())
        yield self._event(f"{self.part_events}.done", part=self._part())
        yield from super().close(status)

    def _parts(self, with_log_probs: bool) -> list[Json]:
        return [] if self.status == "in_progress" else [self._part(with_log_probs)]

    def _part(self, with_log_probs: bool = True) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _log_probs(self, only_new: bool = False) -> Json:
        return {}

    def _event(self, kind: str, **fields: Any) -> tuple[str, Json]:
        return super()._event(kind, **{self.index_field: 0}, **fields)


class Thought(_TextItem):
    type, id_prefix = "reasoning", "rs"
    part_type = text_events = "reasoning_text"

    def _fields(self, with_log_probs: bool) -> Json:
        return {"summary": [], "content": self._parts(with_log_probs)}


class ThoughtAsSummary(_TextItem):
    """Some clients show only summaries. The whole thought serves as its own."""

    type, id_prefix = "reasoning", "rs"
    part_type, text_events = "summary_text", "reasoning_summary_text"
    part_events, index_field = "reasoning_summary_part", "summary_index"

    def _fields(self, with_log_probs: bool) -> Json:
        return {"summary": self._parts(with_log_probs)}


class Message(_TextItem):
    type, id_prefix = "message", "msg"
    part_type = text_events = "output_text"

    def __init__(self, index: int, log_probs: LogProbFormat) -> None:
        super().__init__(index)
        self.positions: list[Position] = []
        self._format = log_probs
        self._sent = 0

    def _fields(self, with_log_probs: bool) -> Json:
        return {"role": "assistant", "content": self._parts(with_log_probs)}

    def _part(self, with_log_probs: bool = True) -> Json:
        return {**super()._part(), "annotations": [], **(self._log_probs() if with_log_probs else {})}

    def _log_probs(self, only_new: bool = False) -> Json:
        positions = self.positions[self._sent if only_new else 0 :]
        self._sent = len(self.positions) if only_new else self._sent
        return {"logprobs": self._format.entries(positions)}
