"""A runner's port, on loopback: strangers get nothing there, and hold up nobody."""

import os
import socket
import threading
from contextlib import ExitStack

import pytest

from dibs.slurm.inside import network
from dibs.slurm.inside.link import in_background

SECRET = "of this attempt"


@pytest.fixture(scope="module")
def address():
    def echo(link):
        link.send(*link.receive())
        link.close()

    listener = network.listen("127.0.0.1", 0)
    in_background(network.Admission(listener, SECRET, echo).run)
    return listener.getsockname()


def is_served(address):
    link = network.dial(*address, SECRET)
    link.send({"n": 1}, b"data")
    try:
        return link.receive() == ({"n": 1}, b"data")
    finally:
        link.close()


@pytest.mark.parametrize(
    "said",
    [b"", b"x" * 63, network._signed(os.urandom(32), SECRET)],
    ids=["nothing", "half", "overheard"],
)
def test_unfinished_greetings_hold_up_no_step_and_take_no_threads(address, said):
    threads = threading.active_count()
    with ExitStack() as strangers:
        for _ in range(network._MOST_STRANGERS + 50):
            strangers.enter_context(socket.create_connection(address, 5)).sendall(said)
        assert is_served(address)
        assert threading.active_count() <= threads + 2


def test_another_jobs_secret_is_refused(address):
    with pytest.raises(ConnectionRefusedError, match="no part of this job"):
        network.dial(*address, "of another")
    assert is_served(address)
