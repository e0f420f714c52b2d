"""What a call may get, given all that was done to the server between its start and its end."""

import contextlib

from tests.soak.checkpoints import WEIGHTS

UNLOADED = "unloaded"
REPLACED, PASSING = "replaced", "passing"  # adapters' names: one is always there, and the other comes and goes


class Timeline:
    """The values that something has had. During a change, a call may meet the old one or the new."""

    def __init__(self, value):
        self._values = [value]
        self.settled = 0  # the index of the latest value that is certain

    @property
    def value(self):
        return self._values[self.settled]

    @contextlib.contextmanager
    def changing_to(self, value):
        """A change that raises has left the old value."""
        self._values.append(value)
        try:
            yield
        except Exception:
            self._values.append(self.value)
            raise
        finally:
            self.settled = len(self._values) - 1

    @contextlib.contextmanager
    def holding(self, value):
        """Until the block ends, and the old value is back."""
        old = self.value
        with self.changing_to(value):
            yield
        with self.changing_to(old):
            pass

    def watch(self):
        """Returns a function that gives each value from now until it is called."""
        start = self.settled
        return lambda: self._values[start:]


class ServerState:
    def __init__(self):
        self.version = Timeline(0)
        self.adapters = {None: Timeline(None), REPLACED: Timeline(UNLOADED), PASSING: Timeline(UNLOADED)}
        self.triton_is_down = Timeline(False)
        self.replicas_are_down = Timeline(False)
        self.queue_may_fill = Timeline(False)


class CallError(Exception):
    """An error that the server sent. `status` is HTTP's, or None inside a stream."""

    def __init__(self, status, message):
        super().__init__(status, message)
        self.status, self.message = status, message


class Question:
    """Made just before its call is sent."""

    def __init__(self, state, case=None, adapter=None):
        self.case, self.adapter = case, adapter
        self._versions = state.version.watch()
        self._adapters = state.adapters[adapter].watch()
        self._triton_was_down = state.triton_is_down.watch()
        self._replicas_were_down = state.replicas_are_down.watch()
        self._queue_could_fill = state.queue_may_fill.watch()

    def check(self, form, text, version):
        assert version in self._versions(), f"version {version} answered, while {self._versions()} were current"
        assert text in (right := self._answers(form, [version])), f"got {text!r}, not one of {right}, for {self.case}"

    def check_without_version(self, form, text):
        right = self._answers(form, self._versions())
        assert text in right, f"got {text!r}, not one of {right}, for {self.case}"

    def check_start(self, form, text):
        """For a stream that has not ended, and may never."""
        right = self._answers(form, self._versions())
        assert any(each.startswith(text) for each in right), f"{text!r} starts none of {right}, for {self.case}"

    def excuse(self, error, through_triton):
        """The outcome's name, if the error has the status and words of something that did happen. Otherwise None."""
        # On its generate routes, Triton makes a 400 of every error.
        busy = (503, None, 400) if through_triton else (503, None)
        for outcome, happened, statuses, words in (
            ("queue full", any(self._queue_could_fill()), (*busy, 429), "queue is full"),
            ("adapter unloaded", UNLOADED in self._adapters(), (404, None), repr(self.adapter)),
            ("Triton down", through_triton and any(self._triton_was_down()), (503, None), "Triton "),
            ("no replica up", any(self._replicas_were_down()), busy, "no replica is up"),
            ("no replica up", any(self._replicas_were_down()), (500, None, 400), "two replicas died"),
        ):
            if happened and error.status in statuses and words in error.message:
                return outcome
        return None

    def _answers(self, form, versions):
        adapters = [adapter for adapter in self._adapters() if adapter != UNLOADED]
        return [
            self.case.answers[form, WEIGHTS[each % len(WEIGHTS)], adapter] for each in versions for adapter in adapters
        ]
