"""The launcher, with an engine thread that SIGUSR1 holds up and SIGUSR2 lets go, as a very long step would."""

import signal
import threading

import triton  # noqa: F401  (as on a GPU; at exit it prints whatever of its own was not freed)

from deploy import serve_triton
from deploy.cli.engine_flags import load_engine


def load_pausable_engine(flags):
    engine = load_engine(flags)
    released = threading.Semaphore(0)

    def hold():
        print("Paused.", flush=True)
        released.acquire()

    def pause(*_):
        threading.Thread(target=engine.run_on_engine_thread, args=(hold,), daemon=True).start()

    signal.signal(signal.SIGUSR1, pause)
    signal.signal(signal.SIGUSR2, lambda *_: released.release())
    return engine


if __name__ == "__main__":
    serve_triton.load_engine = load_pausable_engine
    serve_triton.main()
