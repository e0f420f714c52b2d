"""The parent reads ahead through a private method of `Connection`, so these pin what that must keep doing."""

import contextlib
import os

import pytest

from engine.child_process import READ_SIZE, Child
from tests.waiting import TIMEOUT_S, wait_until

MESSAGES = [b"", b"short", bytes(range(256)) * READ_SIZE]


def echo(connection):
    while True:
        connection.send_bytes(connection.recv_bytes())


def send_three_and_exit(connection):
    for message in (b"one", b"", b"three"):
        connection.send_bytes(message)


def stop_in_mid_message(connection):
    connection.send_bytes(b"started")
    os.write(connection.fileno(), b"\0\0")
    connection.recv_bytes()


def start(function):
    return contextlib.closing(Child(f"tests.engine.test_child_process:{function.__name__}"))


def test_messages_of_any_size_arrive_whole_also_after_a_silence():
    with start(echo) as child:
        for message in MESSAGES:
            with pytest.raises(TimeoutError, match="silent"):
                child.receive(0.01)
            child.send(message)
            assert child.receive(TIMEOUT_S) == message


def test_one_read_takes_every_message_that_has_come():
    with start(send_three_and_exit) as child:
        wait_until(lambda: child.exit_reason() == "it exited with status 0")
        assert child.receive(TIMEOUT_S) == b"one"
        assert os.read(child.connection.fileno(), 1) == b""
        assert [child.receive(TIMEOUT_S), child.receive(TIMEOUT_S)] == [b"", b"three"]
        with pytest.raises(EOFError, match="status 0"):
            child.receive(TIMEOUT_S)


def test_silence_in_mid_message_times_out():
    with start(stop_in_mid_message) as child:
        assert child.receive(TIMEOUT_S) == b"started"
        with pytest.raises(TimeoutError, match="silent"):
            child.receive(0.2)
