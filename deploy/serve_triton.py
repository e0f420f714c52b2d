"""The launcher: `tideloop serve MODEL`, or `python -m deploy.serve_triton MODEL`.

The engine and the servers take seconds to import, so they are imported only once the flags and the ports
are known to be good.
"""

import argparse
import contextlib
import gc
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from deploy.cli.arguments import fail
from deploy.cli.engine_flags import load_engine
from deploy.errors import ServerError
from deploy.launcher.flags import parse_flags
from deploy.launcher.logs import Console, log_prompts_of

if TYPE_CHECKING:
    from deploy.launcher.front_ends import FrontEnds
    from engine import InferenceEngine

_CHECK_INTERVAL_S = 0.25
_DRAIN_CHECK_INTERVAL_S = 0.05
_ENGINE_CLOSE_TIMEOUT_S = 3
_GC_THRESHOLDS = gc.get_threshold()


def main(argv: Sequence[str] | None = None, prog: str = "python -m deploy.serve_triton") -> None:
    started = time.monotonic()
    flags = parse_flags(argv, prog)
    # Until the server is ready nothing needs us to clean up, and an exception could be swallowed by an
    # import or held up by a download's threads.
    _on_stop_signal(lambda _signal: os._exit(0))
    console = Console()
    console.take_over_logging(log_requests=not flags.no_request_log)
    for note in flags.notes:
        console.say(f"Note: {note}")

    # Each full collection walks all that has been imported so far, which adds up to a second.
    gc.set_threshold(*_GC_THRESHOLDS[:2], 2**30)
    engine = None
    try:
        for listener in flags.listeners:
            listener.check_free()
        console.say(f"Loading {flags.hf_model_id_path} ...")
        engine = load_engine(flags)
        _serve(engine, flags, console, started)
        console.say("Stopped.")
    except ServerError as error:
        console.flush()
        if flags.debug_mode:
            raise
        fail(str(error))
    finally:
        console.flush()
        if engine is not None:
            _close(engine, status=int(sys.exception() is not None))


def _serve(engine: "InferenceEngine", flags: argparse.Namespace, console: Console, started: float) -> None:
    console.say("Starting the servers ...")
    from deploy.launcher.banner import banner
    from deploy.launcher.front_ends import FrontEnds

    if flags.log_prompts:
        log_prompts_of(engine)
    servers = FrontEnds(engine, flags)
    # The one queue that a signal handler may use.
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    try:
        _on_stop_signal(signals.put)
        # What is alive now lives to the end. Frozen, it adds nothing to the pause of a later collection.
        gc.collect()
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)
        console.say(banner(engine, servers, flags, time.monotonic() - started))
        if _serve_until_signal(servers, signals, console) == signal.SIGTERM:
            _drain(servers, signals, console, flags.drain_timeout)
    finally:
        gc.unfreeze()  # or the GPU kernel compiler, which transformers imports too, lists leaks at exit
        servers.stop()


def _serve_until_signal(servers: "FrontEnds", signals: queue.SimpleQueue[int], console: Console) -> int:
    last_problem = None
    while True:
        with contextlib.suppress(queue.Empty):
            return signals.get(timeout=_CHECK_INTERVAL_S)
        servers.check()
        if (problem := servers.health.unready_reason()) != last_problem:
            console.say(f"Not ready: {problem}." if problem else "Ready again.")
            last_problem = problem


def _drain(servers: "FrontEnds", signals: queue.SimpleQueue[int], console: Console, timeout: float) -> None:
    """Returns when no request is left, at the timeout, or on a second signal."""
    servers.health.draining = True
    deadline = time.monotonic() + timeout
    if servers.requests_in_flight:
        console.say(f"Draining: waiting up to {timeout:g} s for {servers.requests_in_flight} requests ...")
    while servers.requests_in_flight and time.monotonic() < deadline and signals.empty():
        servers.check()
        time.sleep(_DRAIN_CHECK_INTERVAL_S)
    if unfinished := servers.requests_in_flight:
        console.say(f"Failing {unfinished} unfinished requests.")


def _close(engine: "InferenceEngine", status: int) -> None:
    closing = threading.Thread(target=engine.close, daemon=True)
    closing.start()
    closing.join(_ENGINE_CLOSE_TIMEOUT_S)
    if closing.is_alive():
        # It is stuck in a step, and would hold up Python's own exit too.
        os._exit(status)


def _on_stop_signal(handler: Callable[[int], object]) -> None:
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda number, _frame: handler(number))


if __name__ == "__main__":
    main()
