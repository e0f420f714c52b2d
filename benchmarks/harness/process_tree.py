"""A process that we started, with all its descendants: pausing, memory and clean-up."""

import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil


class ProcessTree:
    def __init__(self, pid: int) -> None:
        # Members are remembered, so that they are still found after their parent has died.
        self._known = {psutil.Process(pid)}

    def send(self, signal_number: signal.Signals) -> None:
        for process in self._members():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def reset_peak_memory(self) -> None:
        for process in self._members():
            with suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def peak_memory_bytes(self) -> int:
        """PSS now, plus how far each process's resident size has fallen from its peak since the reset.

        Polling PSS during a run would walk the engine's page tables and slow it down. Library pages that
        other live workers have mapped too are counted in part, as PSS always does.
        """
        total = 0
        for process in self._members():
            with suppress(OSError, KeyError, psutil.NoSuchProcess):  # it has just ended
                kib = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()))
                total += process.memory_full_info().pss + 1024 * (int(kib["VmHWM"]) - int(kib["VmRSS"]))
        return total

    def _members(self) -> set[psutil.Process]:
        for process in list(self._known):
            with suppress(psutil.NoSuchProcess):
                self._known.update(process.children(recursive=True))
        self._known = {process for process in self._known if process.is_running()}
        return self._known
