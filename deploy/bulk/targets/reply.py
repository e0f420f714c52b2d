"""An HTTP reply, plain or streamed, becomes an answer or the right kind of failure."""

import contextlib
import json
import math
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from deploy.bulk.errors import BulkError, Cause, NotFound, Rejection, RowError, ServerFault
from deploy.bulk.generation import Generation, error_message

MAX_REPLY_BYTES = 512 * 2**20


class Reply:
    def __init__(self, url: object, status: int, headers: Mapping[str, str]) -> None:
        self._url = str(url).partition("?")[0]  # messages end up in the output, and a query can hold a key
        self._status = status
        self._headers = headers
        self._is_stream = status == 200 and "event-stream" in headers.get("content-type", "")
        self._answer = Generation()
        self._unread = bytearray()
        self._event: list[bytes] = []
        self._size = 0
        self._saw_end = False

    def feed(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            raise RowError(f"the reply is longer than {MAX_REPLY_BYTES:,} bytes")
        self._unread += data
        if self._is_stream and b"\n" in data:
            lines, _, self._unread = self._unread.rpartition(b"\n")
            for line in bytes(lines).split(b"\n"):
                self._read_line(line.rstrip(b"\r"))

    def finish(self) -> Generation:
        if self._status != 200:
            raise failure(self._url, self._status, self._headers, bytes(self._unread))
        if not self._is_stream:
            self._add(self._unread)
            return self._answer
        self.feed(b"\n\n")
        if not self._saw_end and not all(self._answer.finish_reasons or [None]):
            raise ServerFault(f"the stream from {self._url} ended before the answer did")
        return self._answer

    def _read_line(self, line: bytes) -> None:
        if line.startswith(b"data:"):
            self._event.append(line[5:])
        elif not line and self._event:
            data = b"\n".join(self._event).strip()
            self._event.clear()
            if data == b"[DONE]":
                self._saw_end = True
            elif data:
                self._add(data)

    def _add(self, data: bytes | bytearray) -> None:
        try:
            reply = json.loads(data.decode())
        except (ValueError, RecursionError):
            raise ServerFault(f"the reply from {self._url} is not JSON: {bytes(data[:100])!r}") from None
        self._answer.add(reply)


def failure(url: str, status: int, headers: Mapping[str, str], content: bytes) -> Exception:
    said = content.decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        said = json.loads(said)
    message = f"HTTP {status} from {url}: {error_message(said)}"
    if status == 401:
        return BulkError(f"the server rejects the API key: {message}")
    if status in (408, 409, 429) or status >= 500:
        return ServerFault(message, retry_after=_retry_after(headers))
    if status == 404:
        return NotFound(message)
    if status in (402, 403, 405, 407) or status < 400:
        return ServerFault(message, Cause.REFUSED)
    return Rejection(message)


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with contextlib.suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) / per_second):
                return max(0.0, seconds)
    with contextlib.suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0
