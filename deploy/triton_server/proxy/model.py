"""The model that Triton's Python backend loads: it forwards requests and never waits for a reply.

Replies go through each request's response sender, which works for a unary model too.
"""

import contextlib
import itertools
import json
import os
import shutil
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton_python_backend_utils as backend

from . import channel

# Triton's region of shared memory starts at 1 MiB, and grows by whole ones.
_SMALL_REPLY_BYTES = 2**17
_SHARED_MEMORY_MARGIN = 2 * 2**20


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self._max_in_flight = int(parameters["max_requests_in_flight"]["string_value"])
        self._request_ids = itertools.count()
        self._senders: dict[int, Any] = {}
        self._connected = True
        self._largest_reply = _SMALL_REPLY_BYTES
        self._senders_lock = threading.Lock()
        self._write_lock = threading.Lock()

        self._socket = socket.socket(socket.AF_UNIX)
        with channel.short_address(Path(parameters["socket"]["string_value"])) as address:
            self._socket.connect(address)
        self._reply_thread = threading.Thread(target=self._relay_replies, daemon=True)
        self._reply_thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
                call = (inputs, request.parameters(), request.request_id())
            except Exception as error:  # An id or a parameter that is not UTF-8, for one.
                _send(sender, _error_response("INVALID_ARG", f"the request cannot be read: {error}"))
                continue
            request_id = next(self._request_ids)
            if refusal := self._admit(request_id, sender):
                _send(sender, _error_response("UNAVAILABLE", refusal))
            else:
                self._write(channel.REQUEST, request_id, *call)

    def finalize(self) -> None:
        self._write(channel.UNLOADED)
        self._hang_up()
        self._reply_thread.join()

    def _admit(self, request_id: int, sender: Any) -> str | None:
        """Records the request as in flight, or returns why it is refused."""
        with self._senders_lock:
            if not self._connected:
                return "the server is shutting down"
            if len(self._senders) >= self._max_in_flight:
                return f"the server is at its limit of {self._max_in_flight} requests in flight; retry later"
            self._senders[request_id] = sender
        return None

    def _write(self, *message: Any) -> None:
        # The reply thread sees a broken socket too, and fails whatever is in flight.
        with self._write_lock, contextlib.suppress(OSError):
            self._socket.sendall(channel.encode(*message))

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read_messages(self) -> Iterator[tuple[Any, ...]]:
        with contextlib.suppress(OSError), self._socket.makefile("rb") as stream:
            while len(header := stream.read(channel.LENGTH.size)) == channel.LENGTH.size:
                (length,) = channel.LENGTH.unpack(header)
                if len(body := stream.read(length)) < length:
                    return
                yield channel.decode(body)

    def _relay_replies(self) -> None:
        # Triton frees a sender with its final response, and using it afterwards crashes the server.
        # So once a request is admitted, only this thread touches its sender.
        try:
            for message in self._read_messages():
                match message:
                    case (channel.PART, request_id, outputs):
                        self._answer_with(request_id, outputs, final=False)
                    case (channel.REPLY, request_id, None):
                        self._answer(request_id, None)
                    case (channel.REPLY, request_id, outputs):
                        self._answer_with(request_id, outputs, final=True)
                    case (channel.ERROR, request_id, code, text):
                        self._answer(request_id, _error_response(code, text))
                    case (channel.FIND_CANCELLED,):
                        self._write(channel.CANCELLED, self._finish_cancelled())
        finally:
            self._shut_down()

    def _answer_with(self, request_id: int, outputs: dict[str, Any], final: bool) -> None:
        try:
            # Held until they are sent. Triton drops those that the client did not ask for without the GIL,
            # and from Python 3.12 on, freeing one there crashes.
            tensors = [backend.Tensor(name, array) for name, array in outputs.items()]
            size = sum(map(_size, outputs.values()))
        except Exception as error:  # Outputs that Triton cannot carry must cost only their own request.
            response = _error_response("INTERNAL", f"the model's outputs are not valid tensors: {error}")
        else:
            response = self._tensor_response(tensors, size)
        self._answer(request_id, response, final=final or response.has_error())

    def _tensor_response(self, tensors: list[Any], size: int) -> Any:
        # A reply that fails to be sent cannot be followed by an error. The region grows and never shrinks.
        if size > self._largest_reply:
            if size + _SHARED_MEMORY_MARGIN > shutil.disk_usage("/dev/shm").free:
                return _error_response("INTERNAL", f"a reply of {size} bytes does not fit in the server's /dev/shm")
            self._largest_reply = size
        return backend.InferenceResponse(tensors)

    def _answer(self, request_id: int, response: Any, final: bool = True) -> None:
        with self._senders_lock:
            sender = self._senders.pop(request_id, None) if final else self._senders.get(request_id)
        # None when the reply crossed with the news that the request was cancelled.
        if sender is not None:
            _send(sender, response, final)

    def _finish_cancelled(self) -> list[int]:
        with self._senders_lock:
            in_flight = list(self._senders.items())
        cancelled = [request_id for request_id, sender in in_flight if sender.is_cancelled()]
        for request_id in cancelled:
            self._answer(request_id, _error_response("CANCELLED", "the client cancelled the request"))
        return cancelled

    def _shut_down(self) -> None:
        with self._senders_lock:
            self._connected = False
            in_flight = list(self._senders)
        try:
            for request_id in in_flight:
                self._answer(request_id, _error_response("UNAVAILABLE", "the server is shutting down"))
        finally:
            self._hang_up()


def _send(sender: Any, response: Any, final: bool = True) -> None:
    try:
        sender.send(response, flags=backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0)
    except backend.TritonModelException as error:
        # Triton's own logger needs shared memory too.
        print(f"could not send a reply: {error}", flush=True)
        if "shared memory" in str(error):
            # The client would wait forever. This way the server ends, and says why.
            os._exit(1)


def _size(tensor: Any) -> int:
    if tensor.dtype != object:
        return tensor.nbytes
    # Triton puts a length before each string.
    return sum(4 + len(item if isinstance(item, bytes) else str(item).encode()) for item in tensor.flat)


def _error_response(code: str, message: str) -> Any:
    # Triton takes a C string of valid UTF-8, and a message may quote the client's own text.
    printable = message.replace("\0", "\\0").encode(errors="backslashreplace").decode()
    return backend.InferenceResponse(error=backend.TritonError(printable, getattr(backend.TritonError, code)))
