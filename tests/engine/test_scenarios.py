from functools import partial

import pytest

from tests.engine.scenarios import ABOUT_EXIT, IN_PROCESS
from tests.engine.support import run_python


@pytest.mark.parametrize("scenario", IN_PROCESS)
def test_scenario(with_and_without_replicas, scenario, kind, build):
    scenario(partial(build, kind))


def test_scenarios_about_exit_leave_no_trace():
    names = [scenario.__name__ for scenario in ABOUT_EXIT]
    output = run_python("-m", "tests.engine.repeat_scenarios", "--repeats", 2, "--only", *names)
    assert output.count("passed") == len(names)


PROCESS_LIFE = """
import asyncio, os, signal, sys, threading
from engine import EngineUnavailableError
from tests.engine.support import *

handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
engines = [engine_type.from_pretrained(sys.argv[1], **OPTIONS) for engine_type in ENGINES.values()]
assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

def interrupt(engine):
    wait_until(lambda: engine.stats().running)
    signal.raise_signal(signal.SIGINT)  # on this thread, so it breaks no wait of the main one

async def generate_with_a_ticker(engine):
    task = asyncio.create_task(engine.async_generate([PROMPT], endless()))
    while not task.done():
        await asyncio.sleep(0.01)  # asyncio itself sees the signal only when it wakes

for engine in engines:
    for call in (
        lambda: engine.generate([PROMPT] * 20, endless()),
        lambda: list(engine.stream(PROMPT, endless())),
        lambda: asyncio.run(generate_with_a_ticker(engine)),
    ):
        try:
            threading.Thread(target=interrupt, args=[engine]).start()
            call()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        assert_idle(engine)

engine = engines[0]
stream, future = engine.stream(PROMPT, endless(), "a"), engine.add_request("b", PROMPT, endless())
if not (child := os.fork()):
    for call in (
        lambda: engine.generate([PROMPT]), lambda: engine.stream(PROMPT), lambda: next(stream), future.result,
        lambda: engine.abort("a"), lambda: engine.get_request("b"), engine.stats, engine.sleep, engine.step_modern,
    ):
        try:
            call()
        except EngineUnavailableError as error:
            print(error, flush=True)
    engine.close()
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
assert engine.generate([PROMPT], greedy(3))[0].finish_reason == "length"
assert not next(stream).finished

# Exits in mid-step, with requests running and a thread waiting.
threading.Thread(target=engines[1].generate, args=[[PROMPT], endless()], daemon=True).start()
wait_until(lambda: engines[1].stats().running)
"""


def test_ctrl_c_fork_and_exit_under_load_in_a_fresh_interpreter(long_model):
    output = run_python("-c", PROCESS_LIFE, long_model)
    assert output.count("interrupted") == 6
    assert output.count("cannot be used after fork") == 9
