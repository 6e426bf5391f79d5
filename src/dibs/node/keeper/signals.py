"""Lets a keeper sleep until a child ends, the server wakes it, or it is told to terminate."""

import os
import select
import signal
from typing import NamedTuple

from dibs.node.keeper.record import WAKE_SIGNAL

_LONGEST_SLEEP = 86400.0


class Woken(NamedTuple):
    signalled: bool
    readable: bool


class Signals:
    def __init__(self) -> None:
        self.terminating = False
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # These get a handler because a job would inherit SIG_IGN.
        for number in (signal.SIGCHLD, WAKE_SIGNAL, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def sleep(self, seconds: float, descriptor: int | None = None) -> Woken:
        """Sleeps for `seconds`, or until a signal arrives or the descriptor is readable."""
        poll = select.poll()  # select() cannot take the high descriptors of a busy machine
        poll.register(self._wakeups, select.POLLIN)
        if descriptor is not None:
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(min(max(seconds, 0), _LONGEST_SLEEP) * 1000))
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        return Woken(self._wakeups in ready, descriptor in ready)

    def _on_signal(self, number: int, _: object) -> None:
        self.terminating |= number == signal.SIGTERM
