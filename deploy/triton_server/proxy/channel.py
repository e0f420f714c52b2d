"""The messages between the proxy and the dispatcher.

A message is a pickled tuple after its length. Unpickling is safe because the socket lies in a folder
that only our user can enter. Messages hold only built-in types and arrays, since the two sides import
this module under different names.
"""

import pickle
import struct
from typing import Any

SOCKET = "dispatcher.sock"  # in Triton's working directory

# Proxy to dispatcher.
HELLO = "hello"  # the model's name
BATCH = "batch"  # for each request: its id, input tensors, the client's parameters as JSON, and the client's id
PONG = "pong"

# Dispatcher to proxy. A request ends with a REPLY or an ERROR.
PART = "part"  # request id, output tensors
REPLY = "reply"  # request id, output tensors, or None at the end of a stream
ERROR = "error"  # request id, name of a Triton error code, message
PING = "ping"

LENGTH = struct.Struct("<Q")


def encode(*message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def decode(body: bytes) -> tuple[Any, ...]:
    return pickle.loads(body)
