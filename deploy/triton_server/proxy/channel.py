"""The messages between the proxy and the dispatcher.

A message is a pickled tuple after its length. Unpickling is safe because the socket lies in a folder
that only our user can enter. Messages hold only built-in types and arrays, since the two sides import
this module under different names.
"""

import contextlib
import os
import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Proxy to dispatcher.
REQUEST = "request"  # request id, input tensors, the client's parameters as JSON, the client's id
CANCELLED = "cancelled"  # request ids; the answer to FIND_CANCELLED
UNLOADED = "unloaded"  # The proxy is about to hang up, and has not crashed.

# Dispatcher to proxy. A request ends with a REPLY or an ERROR.
PART = "part"  # request id, output tensors
REPLY = "reply"  # request id, output tensors, or None at the end of a stream
ERROR = "error"  # request id, name of a Triton error code, message
FIND_CANCELLED = "find cancelled"

LENGTH = struct.Struct("<Q")


def encode(*message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def decode(body: bytes) -> tuple[Any, ...]:
    return pickle.loads(body)


@contextlib.contextmanager
def short_address(socket_path: Path) -> Iterator[str]:
    """An address for the socket that fits the kernel's 107 bytes, however long TMPDIR is."""
    folder = os.open(socket_path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{socket_path.name}"
    finally:
        os.close(folder)
