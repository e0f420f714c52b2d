"""The launcher, with engines that SIGUSR1 ends one by one, the last first."""

import signal
import threading

from deploy import serve_triton
from deploy.cli.engine_flags import load_engine

engines = []


def load_and_remember(flags):
    engines.append(load_engine(flags))
    return engines[-1]


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=engines.pop().close).start())
    serve_triton.load_engine = load_and_remember
    serve_triton.main()
