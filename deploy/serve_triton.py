"""The launcher: `python -m deploy.serve_triton --hf_model_id_path MODEL`.

The engine and PyTriton take seconds to import, so they are imported only once the flags and the ports
are known to be good.
"""

import argparse
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from deploy.cli import fail
from deploy.engine_flags import load_engine
from deploy.errors import ServerError
from deploy.launcher_flags import build_parser
from deploy.settings import Endpoints, check_model_name

if TYPE_CHECKING:
    from engine import InferenceEngine


def main() -> None:
    started = time.monotonic()
    _on_stop_signal(_exit_at_once)
    parser = build_parser()
    flags = parser.parse_args()
    try:
        check_model_name(flags.triton_model_name)
        endpoints = Endpoints(flags.triton_http_address, flags.triton_port, flags.grpc_port, flags.metrics_port)
    except ValueError as error:
        parser.error(str(error))
    logging.basicConfig(format="%(levelname)s: %(message)s")

    try:
        endpoints.check_free()
        _say(f"Loading {flags.hf_model_id_path} ...")
        with contextlib.closing(load_engine(flags)) as engine:
            _serve(engine, flags, endpoints, started)
    except ServerError as error:
        if flags.debug_mode:
            raise
        fail(str(error))


def _serve(engine: "InferenceEngine", flags: argparse.Namespace, endpoints: Endpoints, started: float) -> None:
    _say("Starting Triton ...")
    from deploy.deploy_pytriton import DeployPyTriton
    from triton_models import LLMDeployable

    server = DeployPyTriton(
        model=LLMDeployable(engine, request_timeout=flags.request_timeout),
        triton_model_name=flags.triton_model_name,
        triton_model_version=flags.triton_model_version,
        max_batch_size=flags.max_batch_size,
        address=endpoints.address,
        http_port=flags.triton_port,
        grpc_port=flags.grpc_port,
        metrics_port=flags.metrics_port,
        # Above what the engine holds, so that the limit that clients meet is the one the user set.
        max_requests_in_flight=2 * (flags.max_queued_requests + flags.max_batch_size),
        pytriton_log_verbose=int(flags.debug_mode),
    )
    server.deploy()
    try:
        _on_stop_signal(_interrupt_once)
        server.run()
        _say(_ready_message(engine, flags, endpoints, time.monotonic() - started))
        server.serve()
    except KeyboardInterrupt:
        pass
    finally:
        _on_stop_signal(signal.SIG_IGN)
        server.stop()
    _say("Stopped.")


def _ready_message(engine: "InferenceEngine", flags: argparse.Namespace, endpoints: Endpoints, seconds: float) -> str:
    python = os.path.relpath(sys.executable) if sys.executable.startswith(os.getcwd()) else sys.executable
    return f"""\
Ready in {seconds:.1f} s: {flags.hf_model_id_path} as "{flags.triton_model_name}"
  engine   {flags.engine}, {flags.max_batch_size} prompts at once, {engine.max_seq_len} tokens each
  backend  {engine.description}
  HTTP     http://{endpoints.address}:{endpoints.http_port}
  gRPC     grpc://{endpoints.address}:{endpoints.grpc_port}
  metrics  http://{endpoints.address}:{endpoints.metrics_port}/metrics
Try it:
  {python} -m deploy.query --url http://{endpoints.local_host}:{endpoints.http_port} \
--model_name {flags.triton_model_name} --prompt "The capital of France is" --max_output_len 32
Ctrl-C stops the server."""


def _on_stop_signal(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)


def _exit_at_once(_signal: int, _frame: FrameType | None) -> NoReturn:
    # Until Triton starts there is nothing to clean up, and an exception could be swallowed by an
    # import or held up by a download's threads.
    os._exit(0)


def _interrupt_once(_signal: int, _frame: FrameType | None) -> NoReturn:
    # A second Ctrl-C must not cut short the clean-up, which has its own time limit.
    _on_stop_signal(signal.SIG_IGN)
    raise KeyboardInterrupt


def _say(message: str) -> None:
    print(message, flush=True)


if __name__ == "__main__":
    main()
