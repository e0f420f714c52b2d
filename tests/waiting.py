"""Waiting for what another thread or process does."""

import time

import psutil

# Only a hang should reach this, however busy the machine is.
TIMEOUT_S = 120


def wait_until(condition):
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        assert waited < TIMEOUT_S, "the condition never came true"
        time.sleep(0.002 + waited / 100)  # or a long wait would take a core from what it waits for


def pause(process):
    """A signal takes effect a moment after it is sent, and a quick request fits in that moment."""
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
