"""Tries each new grammar in a helper process before the engine's own process compiles it.

llguidance's compiler cannot be interrupted, and it recurses: a long chain of `$ref`s overflows the stack, which
ends the whole process.
"""

import contextlib
import os
import resource
import signal
import threading
import weakref
from multiprocessing.connection import Connection

import psutil

from engine.child_process import Child

MAX_COMPILE_SECONDS = 2  # of CPU time, so that a busy machine refuses no more than an idle one
QUICK_COMPILE_SECONDS = 0.1  # a grammar that needs longer starts again, in a queue for slow ones
MAX_COMPILE_BYTES = 2**27
STACK_BYTES = 2**20  # half the least that glibc gives a thread
TIMEOUT_S = 60
TOO_SLOW = f"it takes too long to compile; the limit is {MAX_COMPILE_SECONDS} s"
_PROBLEMS: dict[int, str] = {
    -signal.SIGSEGV: "it has too long a chain of references, rules or properties",
    -signal.SIGPROF: TOO_SLOW,
    -signal.SIGABRT: f"it takes too much memory to compile; the limit is {MAX_COMPILE_BYTES} bytes",
}


class GrammarTrial:
    """The helper starts on first use. It ends with `close`, with this object, or with this process."""

    def __init__(self, cpu_seconds: float = MAX_COMPILE_SECONDS) -> None:
        self._cpu_seconds = cpu_seconds
        self._is_closed = False
        self._helper: Child | None = None
        self._lock = threading.Lock()

    def problem(self, grammar: str) -> str | None:
        """None if it is safe to compile, though it may still be wrong. Raises `OSError` if the helper is at fault."""
        with self._lock:
            if self._helper is not None:
                with contextlib.suppress(ChildProcessError):  # it may have been killed while it was idle
                    return self._ask(self._helper, grammar)
            if self._is_closed:
                raise ChildProcessError("the engine is closed")
            self._helper = Child(f"{__name__}:main", {"OPENBLAS_NUM_THREADS": "1"})
            self._end_helper = weakref.finalize(self, self._helper.close)
            return self._ask(self._helper, grammar)

    def _ask(self, helper: Child, grammar: str) -> str | None:
        try:
            helper.connection.send((grammar, self._cpu_seconds))
            if (status := int(helper.receive(TIMEOUT_S))) and status not in _PROBLEMS:
                raise EOFError(f"it exited with status {status}")
        except (EOFError, OSError) as error:
            self._helper = None
            self._end_helper()
            raise ChildProcessError(f"the process that tries grammars failed: {error}") from None
        return _PROBLEMS.get(status)

    def close(self) -> None:
        self._is_closed = True
        if (helper := self._helper) is not None:
            helper.kill()  # a trial in progress fails, and frees the lock
        with self._lock:
            if self._helper is not None:
                self._end_helper()


def main(connection: Connection) -> None:
    """The helper. It forks for each grammar, which costs far less than starting again after a crash."""
    from llguidance import LLMatcher, LLTokenizer

    vocabulary = LLTokenizer("byte")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    memory = getattr(psutil.Process().memory_info(), "data", 0) + MAX_COMPILE_BYTES
    for kind, limit in {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_STACK: STACK_BYTES,
        resource.RLIMIT_DATA: memory,
    }.items():
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    while True:
        grammar, cpu_seconds = connection.recv()
        if (pid := os.fork()) == 0:
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            matcher = LLMatcher(vocabulary, grammar, log_level=0)
            if matcher.is_error():  # it may name a token that only the model has
                LLMatcher.validate_grammar(grammar)
            else:
                matcher.compute_bitmask()
            os._exit(0)
        connection.send_bytes(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
