"""The launcher's output. A reader that falls behind costs lines, and never holds up a request."""

import contextlib
import logging
import os
import queue
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine import InferenceEngine, InferenceRequest

MAX_WAITING_LINES = 4096
MAX_RECORD_CHARS = 8000
MAX_LOGGED_TEXT_CHARS = 1000
_FLUSH_TIMEOUT_S = 1
_STDOUT, _STDERR = 1, 2
_REQUEST_LOGGERS = ("deploy.openai", "deploy.triton_server.requests")

_prompt_log = logging.getLogger("deploy.prompts")


class Console(logging.Handler):
    """Writes from a thread of its own: log records to stderr, and what is said to stdout."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._waiting: queue.Queue[tuple[int, str]] = queue.Queue(MAX_WAITING_LINES)
        self._dropped = 0
        threading.Thread(target=self._write_lines, name="console", daemon=True).start()

    def take_over_logging(self, log_requests: bool) -> None:
        logging.getLogger().addHandler(self)
        _prompt_log.setLevel(logging.INFO)
        logging.getLogger("deploy.admin").setLevel(logging.INFO)
        for name in _REQUEST_LOGGERS:
            logging.getLogger(name).setLevel(logging.INFO if log_requests else logging.WARNING)

    def say(self, message: str) -> None:
        self._post(_STDOUT, message)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:
            self.handleError(record)
            return
        if len(text) > MAX_RECORD_CHARS:
            # A traceback's cause is at its end.
            text = f"{text[: MAX_RECORD_CHARS // 2]} ... {text[-MAX_RECORD_CHARS // 2 :]}"
        self._post(_STDERR, text)

    def flush(self) -> None:
        with self._waiting.all_tasks_done:
            self._waiting.all_tasks_done.wait_for(lambda: not self._waiting.unfinished_tasks, _FLUSH_TIMEOUT_S)

    def _post(self, descriptor: int, text: str) -> None:
        try:
            self._waiting.put_nowait((descriptor, text))
        except queue.Full:
            self._dropped += 1

    def _write_lines(self) -> None:
        reported = 0
        while True:
            _write(*self._waiting.get())
            if self._waiting.empty() and (lost := self._dropped - reported):
                reported += lost
                _write(_STDERR, f"{lost} log lines were dropped, because nothing was reading them")
            self._waiting.task_done()


def log_prompts_of(engine: "InferenceEngine") -> None:
    """Logs the start of each prompt and of its answer."""

    def log(result: "InferenceRequest") -> None:
        # A chat reaches the engine as token ids.
        prompt = result.prompt or engine.tokenizer.decode(result.prompt_tokens[:MAX_LOGGED_TEXT_CHARS])
        texts = (text[:MAX_LOGGED_TEXT_CHARS] for text in (prompt, result.generated_text))
        _prompt_log.info("prompt=%r answer=%r", *texts)

    engine.add_observer(log)


def _write(descriptor: int, text: str) -> None:
    # Not through `sys.stderr`: a thread that is stuck inside it holds a lock that Python needs to exit.
    rest = f"{text}\n".encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while rest:
            rest = rest[os.write(descriptor, rest) :]
