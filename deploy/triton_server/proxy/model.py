"""The model that Triton's Python backend loads in place of PyTriton's proxy, which waits for each batch.

This one forwards the requests and returns. Replies go through each request's response sender, which works for a
unary model too.
"""

import itertools
import json
import os
import shutil
import socket
import threading
from typing import Any

import triton_python_backend_utils as backend

from . import channel

# Triton's region of shared memory starts at 1 MiB, and grows by whole ones.
_SMALL_REPLY_BYTES = 2**17
_SHARED_MEMORY_MARGIN = 2 * 2**20


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # Triton's batcher merges only the requests that arrive while `execute` is busy.
        self._waits_for_replies = "dynamic_batching" in json.loads(args["model_config"])
        self._open = OpenRequests()
        self._write_lock = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(channel.SOCKET)
        self._write(channel.HELLO, args["model_name"])
        threading.Thread(target=self._relay_replies, daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        self._write(channel.BATCH, self._open.add(requests))
        if self._waits_for_replies:
            self._open.wait_until_answered()

    def _write(self, *message: Any) -> None:
        with self._write_lock:
            self._socket.sendall(channel.encode(*message))

    def _relay_replies(self) -> None:
        stream = self._socket.makefile("rb")
        while header := stream.read(channel.LENGTH.size):
            match channel.decode(stream.read(*channel.LENGTH.unpack(header))):
                case (channel.PART, request_id, outputs):
                    self._open.reply(request_id, outputs, final=False)
                case (channel.REPLY, request_id, outputs):
                    self._open.reply(request_id, outputs, final=True)
                case (channel.ERROR, request_id, code, text):
                    self._open.fail(request_id, code, text)
                case (channel.PING,):
                    self._write(channel.PONG)


class OpenRequests:
    """The requests that await their final response, by id. An exported repository's model uses it too.

    Triton frees a sender with its final response, and using it afterwards crashes the server.
    So all the replies, failures and questions about cancels must come from one thread.
    """

    def __init__(self) -> None:
        self._request_ids = itertools.count()
        self._senders: dict[int, Any] = {}
        self._answered = threading.Condition()
        self._largest_reply = _SMALL_REPLY_BYTES

    def add(self, requests: list[Any]) -> list[tuple[int, dict[str, Any], str, str]]:
        """For each request that can be read: its id, its tensors, its parameters as JSON, and the client's id."""
        batch = []
        for request in requests:
            sender, request_id = request.get_response_sender(), next(self._request_ids)
            try:
                inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
                batch.append((request_id, inputs, request.parameters(), request.request_id()))
            except Exception as error:  # An id or a parameter that is not UTF-8, for one.
                _send(sender, _error_response("INVALID_ARG", f"the request cannot be read: {error}"))
            else:
                self._senders[request_id] = sender
        return batch

    def wait_until_answered(self) -> None:
        with self._answered:
            self._answered.wait_for(lambda: not self._senders)

    def is_wanted(self, request_id: int) -> bool:
        return request_id in self._senders and not self._senders[request_id].is_cancelled()

    def fail(self, request_id: int, code: str, message: str) -> None:
        self._answer(request_id, _error_response(code, message))

    def reply(self, request_id: int, outputs: dict[str, Any] | None, final: bool) -> None:
        """With no outputs, it ends a stream."""
        if outputs is None:
            self._answer(request_id, None)
            return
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
        # A stream that has failed here still gets the rest of its parts.
        if request_id in self._senders:
            _send(self._senders[request_id], response, final)
            if final:
                with self._answered:
                    del self._senders[request_id]
                    self._answered.notify()


def _send(sender: Any, response: Any, final: bool = True) -> None:
    try:
        sender.send(response, flags=backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0)
    except backend.TritonModelException as error:
        # Triton's own logger needs shared memory too.
        print(f"could not send a reply: {error}", flush=True)
        if "shared memory" in str(error):
            # The client would wait forever. This way it gets an error, and Triton is restarted.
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
