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
from deploy.launcher.logs import Console
from deploy.launcher.model_flags import models_of

if TYPE_CHECKING:
    from deploy.launcher.front_ends import FrontEnds
    from deploy.served_models import FailedModel, ServedModel, ServedModels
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
    engines: list[InferenceEngine] = []
    try:
        for listener in flags.listeners:
            listener.check_free()
        _serve(_load_models(models_of(flags), engines, console), flags, console, started)
        console.say("Stopped.")
    except ServerError as error:
        console.flush()
        if flags.debug_mode:
            raise
        fail(str(error))
    finally:
        console.flush()
        _close(engines, status=int(sys.exception() is not None))


def _load_models(
    wanted: Sequence[argparse.Namespace], engines: list["InferenceEngine"], console: Console
) -> "ServedModels":
    """One that fails leaves the others to be served. Each engine is added to `engines`, for the caller to close."""
    console.say(f"Loading {', '.join(flags.hf_model_id_path for flags in wanted)} ...")
    from deploy.launcher.loading import failed_model, served_model
    from deploy.launcher.sharing import share_machine
    from deploy.served_models import ServedModels

    if len(wanted) > 1:
        share_machine(wanted)
    models: list[ServedModel | FailedModel] = []
    for flags in wanted:
        try:
            engines.append(load_engine(flags))
            models.append(served_model(engines[-1], flags))
        except Exception as error:
            if len(wanted) == 1:
                raise
            models.append(failed_model(error, flags))
    if not (served := ServedModels(models)).loaded:
        raise ServerError(str(served.problem()))
    return served


def _serve(models: "ServedModels", flags: argparse.Namespace, console: Console, started: float) -> None:
    console.say("Starting the servers ...")
    from deploy.launcher.banner import banner
    from deploy.launcher.front_ends import FrontEnds

    servers = FrontEnds(models, flags)
    # The one queue that a signal handler may use.
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    try:
        _on_stop_signal(signals.put)
        # What is alive now lives to the end. Frozen, it adds nothing to the pause of a later collection.
        gc.collect()
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)
        console.say(banner(servers, flags, time.monotonic() - started))
        if _serve_until_signal(servers, signals, console) == signal.SIGTERM:
            _drain(servers, signals, console, flags.drain_timeout)
    finally:
        gc.unfreeze()  # or the GPU kernel compiler, which transformers imports too, lists leaks at exit
        servers.stop()


def _serve_until_signal(servers: "FrontEnds", signals: queue.SimpleQueue[int], console: Console) -> int:
    last_problems: dict[ServedModel, str | None] = {}
    while True:
        with contextlib.suppress(queue.Empty):
            return signals.get(timeout=_CHECK_INTERVAL_S)
        servers.check()
        for model in servers.models.loaded:
            if (problem := model.unready_reason()) != last_problems.get(model):
                which = f"{model.label}: " if len(servers.models) > 1 else ""
                console.say(which + (f"Not ready: {problem}." if problem else "Ready again."))
                last_problems[model] = problem


def _drain(servers: "FrontEnds", signals: queue.SimpleQueue[int], console: Console, timeout: float) -> None:
    """Returns when no request is left, at the timeout, or on a second signal."""
    servers.models.drain()
    deadline = time.monotonic() + timeout
    if servers.requests_in_flight:
        console.say(f"Draining: waiting up to {timeout:g} s for {servers.requests_in_flight} requests ...")
    while servers.requests_in_flight and time.monotonic() < deadline and signals.empty():
        servers.check()
        time.sleep(_DRAIN_CHECK_INTERVAL_S)
    if unfinished := servers.requests_in_flight:
        console.say(f"Failing {unfinished} unfinished requests.")


def _close(engines: Sequence["InferenceEngine"], status: int) -> None:
    closing = [threading.Thread(target=engine.close, daemon=True) for engine in engines]
    deadline = time.monotonic() + _ENGINE_CLOSE_TIMEOUT_S
    for thread in closing:
        thread.start()
    for thread in closing:
        thread.join(max(0, deadline - time.monotonic()))
    if any(thread.is_alive() for thread in closing):
        # One is stuck in a step, and would hold up Python's own exit too.
        os._exit(status)


def _on_stop_signal(handler: Callable[[int], object]) -> None:
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda number, _frame: handler(number))


if __name__ == "__main__":
    main()
