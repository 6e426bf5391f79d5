"""Lets a keeper sleep until a child ends, the server rings, or it is told to terminate."""

import os
import select
import signal
from typing import NamedTuple

from dibs.node.keeper.record import DOORBELL

_LONGEST_SLEEP = 86400.0


class Woken(NamedTuple):
    signalled: bool
    readable: bool


class Signals:
    def __init__(self) -> None:
        self.terminating = False
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Handlers, not SIG_IGN, which a job would inherit.
        for number in (signal.SIGCHLD, DOORBELL, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def sleep(self, seconds: float, descriptor: int | None = None) -> Woken:
        """Returns early on a signal, or when the descriptor has something to read."""
        poll = select.poll()  # select() cannot take the high descriptors of a busy machine
        poll.register(self._wakeups, select.POLLIN)
        if descriptor is not None:
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(min(max(seconds, 0), _LONGEST_SLEEP) * 1000))
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        return Woken(self._wakeups in ready, descriptor in ready)

    def _note(self, number: int, _: object) -> None:
        self.terminating |= number == signal.SIGTERM
