"""A stand-in for an OpenAI server that costs far less than any client. It answers with the prompt, reversed.

Its arguments are HOLD, the requests that must be in flight before it answers, and FAULT_RATE, the share that fail.
It prints its port, and serves until its standard input closes. `GET /stats` says what it saw.
"""

import asyncio
import contextlib
import json
import random
import resource
import socket
import struct
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httptools
import httpx2
import uvloop

REPOSITORY = Path(__file__).parents[2]
FAULTS = ("reset", "429", "500", "stall")
_QUIET_SECONDS = 0.25  # without a request, after which the held replies go out
_MOST_FAULTS_PER_REQUEST = 2  # fewer than a client's attempts, so every row can succeed


def expected_answer(prompt: str) -> str:
    return prompt[::-1]


class Stub:
    def __init__(self, hold: int, fault_rate: float) -> None:
        self._hold = hold
        self._fault_rate = fault_rate
        self.stats: Counter[str] = Counter()
        self.in_flight: set[Connection] = set()
        self._faults_so_far: Counter[bytes] = Counter()
        self._random = random.Random(0)
        self._held: list[tuple[Connection, bytes]] = []
        self._timer: asyncio.TimerHandle | None = None

    def serve(self, connection: "Connection", request_id: bytes, body: bytes) -> None:
        self.stats["requests"] += 1
        self.in_flight.add(connection)
        self.stats["peak_in_flight"] = max(self.stats["peak_in_flight"], len(self.in_flight))
        if self._random.random() < self._fault_rate and self._faults_so_far[request_id] < _MOST_FAULTS_PER_REQUEST:
            self._faults_so_far[request_id] += 1
            self._fail(connection, self._random.choice(FAULTS))
            return
        self._held.append((connection, _completion(json.loads(body))))
        # Rows that wait to be retried keep their slots in the client, and waiting for each would idle both sides.
        absent_share = 5 * self._fault_rate if self.stats["peak_in_flight"] >= self._hold else 0
        if len(self.in_flight) >= self._hold * (1 - absent_share):
            self._release(len(self._held) // 10 + 1)
        elif self._timer is None:
            self._release_when_quiet(-1)

    def _release_when_quiet(self, requests_before: int) -> None:
        """At the end of a job, the requests in flight will never again reach `hold`."""
        self._timer = None
        if self.stats["requests"] == requests_before:
            self._release(len(self._held))
        else:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_QUIET_SECONDS, self._release_when_quiet, self.stats["requests"])

    def _release(self, count: int) -> None:
        """Mostly the oldest, in a shuffled order, so that the client has to put the rows back in theirs."""
        if count < len(self._held):
            other = self._random.randrange(len(self._held))
            self._held[0], self._held[other] = self._held[other], self._held[0]
        ready, self._held = self._held[:count], self._held[count:]
        self._random.shuffle(ready)
        for connection, reply in ready:
            connection.send(reply)
        if self._held and self._timer is None:
            self._release_when_quiet(-1)

    def _fail(self, connection: "Connection", fault: str) -> None:
        self.stats[fault] += 1
        if fault == "reset":
            own = connection.transport.get_extra_info("socket")
            own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.transport.abort()
        elif fault != "stall":
            retry_after = "Retry-After: 1\r\n" if fault == "429" else ""
            connection.send(_http(int(fault), {"error": {"message": "injected"}}, retry_after))


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        self._parser = httptools.HttpRequestParser(self)
        self._request_id = self._body = b""

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._stub.in_flight.discard(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name == b"X-Request-Id":
            self._request_id = value

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if body:
            self._stub.serve(self, self._request_id, body)
        else:
            self.send(_http(200, self._stub.stats))

    def send(self, reply: bytes) -> None:
        self._stub.in_flight.discard(self)
        if not self.transport.is_closing():
            self.transport.write(reply)


def _completion(request: dict[str, Any]) -> bytes:
    text = expected_answer(request["messages"][-1]["content"])
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {"prompt_tokens": len(text), "completion_tokens": len(text), "total_tokens": 2 * len(text)}
    header = {"id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": request["model"]}
    return _http(200, {**header, "choices": [choice], "usage": usage})


def _http(status: int, content: Any, headers: str = "") -> bytes:
    body = json.dumps(content)
    head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    return (head + body).encode()


def read_stats(url: str) -> Counter[str]:
    return Counter(httpx2.get(f"{url}/stats", timeout=60, trust_env=False).json())


@contextlib.contextmanager
def start_stub(hold: int, fault_rate: float) -> Iterator[str]:
    """Gives its URL."""
    command = [sys.executable, "-m", "benchmarks.bulk.stub", str(hold), str(fault_rate)]
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


async def _serve(stub: Stub) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: Connection(stub), "127.0.0.1", 0, backlog=65535)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    uvloop.run(_serve(Stub(int(sys.argv[1]), float(sys.argv[2]))))
