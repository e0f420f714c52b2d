"""Tries each new grammar in a helper process before the engine's own process compiles it.

llguidance's compiler cannot be interrupted, and it recurses: a long chain of `$ref`s overflows the stack, which
ends the whole process. This file is also the helper's program, so it imports nothing of the engine.
"""

import contextlib
import json
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref

MAX_COMPILE_SECONDS = 2  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_COMPILE_BYTES = 2**27
STACK_BYTES = 2**20  # half the least that glibc gives a thread
TIMEOUT_S = 60
_PROBLEMS: dict[int, str] = {
    -signal.SIGSEGV: "it has too long a chain of references, rules or properties",
    -signal.SIGPROF: f"it takes too long to compile; the limit is {MAX_COMPILE_SECONDS} s",
    -signal.SIGABRT: f"it takes too much memory to compile; the limit is {MAX_COMPILE_BYTES} bytes",
}


class GrammarTrial:
    """The helper starts on first use. It ends when this object is collected, or with this process."""

    def __init__(self) -> None:
        self._helper: _Helper | None = None
        self._lock = threading.Lock()

    def problem(self, grammar: str) -> str | None:
        """None if it is safe to compile, though it may still be wrong. Raises `OSError` if the helper is at fault."""
        with self._lock:
            helper, self._helper = self._helper, None
            if helper is None or helper.process.poll() is not None:
                helper = _Helper()
            if helper.survives(grammar):
                self._helper = helper
                return None
            if (status := helper.end()) not in _PROBLEMS:
                raise ChildProcessError(f"the process that tries grammars ended with status {status}")
            return _PROBLEMS[status]


class _Helper:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(TIMEOUT_S)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", __file__, *map(str, sys.path)],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # or Ctrl-C would end it while the server drains
            )
        self.end = weakref.finalize(self, _end, self.process, self._socket)

    def survives(self, grammar: str) -> bool:
        try:
            self._socket.sendall(json.dumps(grammar).encode() + b"\n")
            return self._socket.recv(1) == b"."
        except OSError:
            return False


def _end(process: "subprocess.Popen[bytes]", connection: socket.socket) -> int:
    process.kill()  # one that is already dying keeps its own status
    connection.close()
    return process.wait()


def _try_each_line() -> None:
    from llguidance import LLMatcher, LLTokenizer

    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_STACK: STACK_BYTES, resource.RLIMIT_DATA: MAX_COMPILE_BYTES}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    vocabulary = LLTokenizer("byte")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
        matcher = LLMatcher(vocabulary, grammar := json.loads(line), log_level=0)
        if matcher.is_error():  # it may name a token that only the model has
            LLMatcher.validate_grammar(grammar)
        else:
            matcher.compute_bitmask()
        del matcher
        print(end=".", flush=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _try_each_line()
