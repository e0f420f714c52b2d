"""What the engine's tests share. Nothing here depends on how fast the engine is."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

from engine import DynamicInferenceEngine, SamplingParams, StaticInferenceEngine
from engine.backends.cpu import _native
from tests.checkpoints import save_tiny
from tests.waiting import TIMEOUT_S, wait_until

ROOT = Path(__file__).parents[2]
ENGINES = {"dynamic": DynamicInferenceEngine, "static": StaticInferenceEngine}
OPTIONS = {"device": "cpu", "dtype": "float32", "max_batch_size": 8, "num_threads": 1}
PROMPT = [5, 6, 7, 8]
LONG_CONTEXT = 65536
# Fastest first. The emulation is slow, and only stands in for AVX-512.
INSTRUCTION_SETS = [
    name
    for name in _native.instruction_sets()
    if name != "avx512_emulated" or "avx512" not in _native.instruction_sets()
]


def save_long(folder):
    """A tiny model whose context takes minutes to fill."""
    return save_tiny(folder, max_position_embeddings=LONG_CONTEXT)


def greedy(count, **options):
    return SamplingParams(**{"num_tokens_to_generate": count, "top_k": 1, "termination_id": -1, **options})


def endless(**options):
    """On the long model, such a request runs until something ends it."""
    return greedy(None, **options)


def assert_idle(engine):
    """Every slot and block comes back."""
    wait_until(lambda: engine.stats().running == engine.stats().waiting == 0)
    if engine.config.data_parallel_size == 1:
        engine.run_on_engine_thread(engine._core.executor.scheduler.pool.audit)
        assert engine.stats().used_kv_blocks == 0
    wait_until(lambda: engine.stats().used_kv_blocks == 0)  # replicas report a moment later
    assert engine.run_on_engine_thread(lambda: engine.context.request_ids) == []


@contextlib.contextmanager
def busy(engine):
    """Occupies the engine thread, as a long step would. What is posted meanwhile arrives together."""
    entered, leave = threading.Event(), threading.Event()
    engine._thread.post(lambda: (entered.set(), leave.wait(TIMEOUT_S)))
    assert entered.wait(TIMEOUT_S)
    try:
        yield
    finally:
        leave.set()


def add(engine, prompt, params):
    """`add_request` on either engine. Returns the id."""
    if isinstance(engine, StaticInferenceEngine):
        return engine.add_request(prompt, sampling_params=params)
    request_id = os.urandom(8).hex()
    engine.add_request(request_id, prompt, params)
    return request_id


def step_to_end(engine):
    finished = []
    while engine.has_unfinished_requests():
        finished += engine.step_modern()["finished_request_records"]
    return finished


def last(stream):
    return list(stream)[-1].result


def complaints(stderr):
    """What Python's development mode, or asyncio, says about an unclean run."""
    signs = ("Traceback", "ResourceWarning", "RuntimeWarning", "Task was", "Exception ignored", "Fatal", "terminate")
    return [line for line in stderr.splitlines() if any(sign in line for sign in signs)]


def run_python(*arguments):
    """Runs under `-X dev`, insists on a clean exit, and returns the output."""
    done = subprocess.run(
        [sys.executable, "-X", "dev", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0 and not complaints(done.stderr), done.stdout + done.stderr
    return done.stdout
