"""A replica's process: it runs the requests that the front sends, and reports each step.

Queues, deadlines, streams and sleep are the front's business, so this is little more than a `LocalExecutor`.
"""

import contextlib
import gc
import pickle
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

from engine.child_process import HEARTBEAT, HEARTBEAT_INTERVAL, portable
from engine.concurrency.engine_thread import EngineThread
from engine.concurrency.sync_async import run_blocking
from engine.errors import EngineError, StepError, describe
from engine.execution.executor import Outcome
from engine.execution.loading import load_model
from engine.execution.local_executor import LocalExecutor
from engine.execution.prepare import Preparer
from engine.params import SamplingParams
from engine.replicas import messages
from engine.replicas.messages import NO_TOKEN, Add, Call, Command, Failed, Ready, Received, Report, Start
from engine.request import Request

STEP_TIMEOUT = 300.0


def main(connection: Connection) -> None:
    # A full collection would otherwise visit all that torch and the tokenizer hold, and stall a step for 0.1 s.
    Replica(connection.send_bytes, on_loaded=gc.freeze).serve(connection.recv_bytes)


class ReplicaRequest(Request):
    """Rebuilt from what the front knows of it. Its id is the front's key for it."""

    id: int

    def __init__(self, add: Add) -> None:
        vars(params := SamplingParams()).update(add.params)  # the front has checked them
        super().__init__(add.key, add.prompt, params, time.monotonic())
        self.add = add
        self.use_adapter(add.adapter)
        self.problem: EngineError | None = None
        self._reported_details = add.detail_counts
        self._reported_before = False

    def restore(self, preparer: Preparer) -> None:
        """Replaying its tokens rebuilds the held-back text, the penalties and the grammar's state."""
        try:
            preparer.prepare(self)
            self.max_new_tokens, self.metadata = self.add.max_new_tokens, self.add.metadata
            for token in self.add.generated:
                self.record_token(token, self.arrival, is_stop_token=False)
            for each, count in zip(self.details, self.add.detail_counts, strict=True):
                each += [None] * count  # only their number matters here
        except Exception as error:
            self.problem = StepError(f"the replica cannot take this request: {describe(error)}")

    def report_to(self, report: Report, tokens: list[int]) -> None:
        if len(tokens) == 1:
            report.keys.append(self.id)
            report.pieces.append(self.pieces[-1])
        else:
            report.keys += [self.id] * (len(tokens) or 1)
            report.pieces += self.pieces[-len(tokens) :] if tokens else [""]
        report.tokens += tokens or [NO_TOKEN]
        if not self._reported_before:
            self._reported_before = True
            report.cached_tokens[self.id] = self.cached_tokens or 0
        if self.log_probs.chosen or self.prompt_log_probs.chosen or self.logits or self.scores or self.prompt_logits:
            details = self.details
            report.details[self.id] = [
                each[count:] for each, count in zip(details, self._reported_details, strict=True)
            ]
            self._reported_details = list(map(len, details))


class Replica:
    def __init__(self, send: Callable[[bytes], None], on_loaded: Callable[[], None] = lambda: None) -> None:
        self._send_bytes, self._on_loaded = send, on_loaded
        self._sending = threading.Lock()
        self._ended = threading.Event()
        self._thread = EngineThread(self._shut_down)
        self._requests: dict[int, ReplicaRequest] = {}
        self._keeps_stepping = False
        self._busy_since: float | None = None

    def serve(self, receive: Callable[[], bytes]) -> None:
        """Returns when the replica has failed, or `receive` has raised. The process should then exit."""
        threading.Thread(target=self._listen, args=[receive], name="tideloop-commands", daemon=True).start()
        while not self._ended.wait(HEARTBEAT_INTERVAL):
            if (since := self._busy_since) is not None and time.monotonic() - since > STEP_TIMEOUT:
                self._fail(StepError(f"a step has not ended in {STEP_TIMEOUT:g} s"))
            else:
                self._send(None)
        if self._thread.crashed and (failure := self._thread.failure) is not None:
            self._fail(failure.__cause__ or failure)
        self._thread.stop()

    def _listen(self, receive: Callable[[], bytes]) -> None:
        try:
            self._load(pickle.loads(receive()))
            while True:
                commands = pickle.loads(receive())
                if resumed := [each.key for each in commands if type(each) is Add and each.resumed]:
                    self._send(Received(resumed))
                self._thread.post(
                    self._execute, [self._unpack(each) if type(each) is Add else each for each in commands]
                )
        except BaseException as error:  # which is also how it learns that the front has gone
            self._fail(error)

    def _load(self, start: Start) -> None:
        executor = self._executor = LocalExecutor(
            load_model(start.model, start.config), start.config, start.scheduler_type
        )
        executor.attach(self._thread, self._report)
        self._thread.start()
        run_blocking(self._thread.call(executor.warm_up))
        self._on_loaded()
        self._send(
            Ready(executor.description, executor.preparer.max_seq_len, executor.context.capacity, executor.stats())
        )

    def _unpack(self, add: Add) -> ReplicaRequest:
        request = ReplicaRequest(add)
        if not request.params.is_guided:  # a grammar can be slow, so it is restored on another thread
            request.restore(self._executor.preparer)
        return request

    def _restore_guided(self, request: ReplicaRequest) -> None:
        def restore() -> None:
            request.restore(preparer)
            thread.post(self._schedule, request)
            thread.post(partial(self._report, [], compiled=request.id))

        preparer, thread = self._executor.preparer, self._thread
        then = partial(thread.tokenizing.post, restore)
        if preparer.load_grammar(request, thread, lambda: request.id in self._requests, then):
            then()

    def _execute(self, commands: list[Command | ReplicaRequest]) -> None:
        for command in commands:
            match command:
                case ReplicaRequest():
                    self._requests[command.id] = command
                    if command.params.is_guided:
                        self._restore_guided(command)
                    else:
                        self._schedule(command)
                case messages.Remove(key) if key in self._requests:
                    self._executor.remove(self._requests.pop(key), tainted=False)
                case messages.WriteRow(key, values) if request := self._requests.get(key):
                    request.metadata = values
                    if request.row >= 0:
                        self._executor.context.load(request)
                case messages.KeepStepping(wanted):
                    self._keeps_stepping = wanted
                case messages.CatchUp():
                    self._executor.catch_up(*command)
                    self._report([], answers_call=True)
                case Call():
                    self._call(command)
        self._report([])

    def _schedule(self, request: ReplicaRequest) -> None:
        if request.id not in self._requests:
            return
        if request.problem is not None:
            self._report([Outcome(request, [], "error", request.problem)])
        elif request.add.resumed:
            self._executor.scheduler.resume(request)
        else:
            self._executor.add(request)

    def _call(self, call: Call) -> None:
        if call.method == "step":  # what that raises is the end of the replica
            self._busy_since = time.monotonic()
            self._report(self._executor.step(), answers_call=True)
            return
        error = None
        try:
            getattr(self._executor, call.method)(*call.arguments)
        except Exception as cause:
            error = portable(cause)
        self._send(Report(self._executor.stats(), answers_call=True, call_error=error))

    def _report(self, outcomes: list[Outcome], *, answers_call: bool = False, compiled: int | None = None) -> None:
        executor = self._executor
        report = Report(executor.stats(), compiled=compiled, answers_call=answers_call)
        for outcome in outcomes:
            request, reason, exception = outcome.request, outcome.finish_reason, outcome.exception
            assert isinstance(request, ReplicaRequest)
            if request.problem is None:
                request.report_to(report, outcome.tokens)
            if reason is not None:
                executor.remove(self._requests.pop(request.id), tainted=isinstance(exception, StepError))
                report.endings[request.id] = reason, exception
        if report.endings:
            report.stats = executor.stats()
        self._send(report)
        is_busy = self._keeps_stepping and executor.scheduler.has_work()
        self._busy_since = time.monotonic() if is_busy else None
        executor.keep_stepping(is_busy)

    def _shut_down(self) -> None:
        self._ended.set()
        self._executor.preparer.close()
        self._executor.close(crashed=self._thread.crashed)

    def _fail(self, error: BaseException) -> None:
        try:
            self._send(Failed(portable(error)))
        finally:
            self._ended.set()

    def _send(self, message: Ready | Received | Report | Failed | None) -> None:
        data = HEARTBEAT if message is None else pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending, contextlib.suppress(ConnectionError):  # the front has gone, as `_listen` will find
            self._send_bytes(data)
