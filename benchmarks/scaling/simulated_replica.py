"""A replica with no model: at a fixed pace, it reports one token for each request that it holds."""

import pickle
import time
from multiprocessing.connection import Connection

from engine.child_process import HEARTBEAT
from engine.replicas.messages import Add, Ready, Remove, Report
from engine.result import EngineStats

STEPS_PER_SECOND = 50  # as on a GPU with a full batch
TOKEN, PIECE = 260, " the"
STATS = EngineStats(0, 0, 0, 0, 0, 0, 0, 0, 0, backend="simulated")


def main(connection: Connection) -> None:
    start = pickle.loads(connection.recv_bytes())
    connection.send_bytes(pickle.dumps(Ready("simulated", 2**31, start.config.max_batch_size, STATS)))
    remaining: dict[int, int] = {}
    next_step = time.monotonic()
    while True:
        while connection.poll(max(0.0, next_step - time.monotonic())):
            for command in pickle.loads(connection.recv_bytes()):
                match command:
                    case Add():
                        remaining[command.key] = command.max_new_tokens
                    case Remove(key):
                        remaining.pop(key, None)
        next_step = max(next_step + 1 / STEPS_PER_SECOND, time.monotonic())
        # Each piece is a string of its own, or pickle would send it only once.
        report = Report(STATS, list(remaining), [TOKEN] * len(remaining), [PIECE[0] + PIECE[1:] for _ in remaining])
        report.endings = {key: ("length", None) for key, count in remaining.items() if count == 1}
        remaining = {key: count - 1 for key, count in remaining.items() if count > 1}
        connection.send_bytes(pickle.dumps(report) if report.keys else HEARTBEAT)
