"""Real replicas on threads of this process. They start in milliseconds, where a process takes seconds."""

import queue
import threading

from engine.replicas.replica import Replica


class ThreadLink:
    def __init__(self, name):
        self.name = name
        self.messages_received = 0
        self._to_replica, self._to_front = queue.SimpleQueue(), queue.SimpleQueue()
        self._killed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def send(self, message):
        self._to_replica.put(message)

    def receive(self, timeout):
        self.messages_received += 1
        return self._take(self._to_front)

    def kill(self):
        self._killed = True
        self._to_replica.put(None)
        self._to_front.put(None)

    def close(self):
        self._thread.join()

    def _serve(self):
        Replica(self._to_front.put).serve(lambda: self._take(self._to_replica))
        self._to_front.put(None)

    def _take(self, messages):
        if (message := messages.get()) is None or self._killed:
            raise EOFError("it was killed")
        return message


class ThreadTransport:
    def __init__(self):
        self.links = {}
        self.may_start = threading.Event()
        self.may_start.set()

    def choose(self, config):
        self.config = config
        return self

    def start(self, index):
        self.may_start.wait()
        self.links[index] = ThreadLink(f"thread {index}")
        return self.links[index]
