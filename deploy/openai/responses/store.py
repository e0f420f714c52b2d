"""The latest responses, in memory, for the requests that refer to them."""

import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_STORED_RESPONSES = 10_000
MAX_STORED_BYTES = 256 * 2**20


class Stored(NamedTuple):
    """All as JSON, which takes little room and gives the garbage collector nothing to visit."""

    response: bytes
    messages: bytes  # the conversation so far, with the answer and without the instructions
    items: dict[str, bytes]  # of the output, by id

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages) + sum(map(len, self.items.values()))


class ResponseStore:
    """Past a limit, it forgets the responses that were used least recently. Any thread may call it."""

    def __init__(self) -> None:
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._response_of_item: dict[str, str] = {}
        self._bytes = 0
        self._lock = threading.RLock()

    def add(self, response_id: str, stored: Stored) -> None:
        if stored.size > MAX_STORED_BYTES:  # it would only push out all the others
            return
        with self._lock:
            self._responses[response_id] = stored
            self._response_of_item |= dict.fromkeys(stored.items, response_id)
            self._bytes += stored.size
            while len(self._responses) > MAX_STORED_RESPONSES or self._bytes > MAX_STORED_BYTES:
                self.remove(next(iter(self._responses)))

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            if response_id in self._responses:
                self._responses.move_to_end(response_id)
            return self._responses.get(response_id)

    def item(self, item_id: str) -> bytes | None:
        with self._lock:
            stored = self.get(self._response_of_item.get(item_id, ""))
            return None if stored is None else stored.items[item_id]

    def remove(self, response_id: str) -> bool:
        with self._lock:
            if (stored := self._responses.pop(response_id, None)) is None:
                return False
            self._bytes -= stored.size
            for item_id in stored.items:
                del self._response_of_item[item_id]
            return True
