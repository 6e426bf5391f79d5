"""Lets a keeper sleep until a child ends, the server wakes it, or it is told to terminate."""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from dibs.node.keeper.record import LISTEN_SIGNAL, WAKE_SIGNAL

_LONGEST_SLEEP = 86400.0


class Woken(NamedTuple):
    signalled: bool
    readable: bool


class EventSource(Protocol):
    """Something with descriptors of its own, which are served while the keeper sleeps."""

    def events(self) -> dict[int, int]:
        """Returns what to poll for, by descriptor."""

    def seconds_to_next_step(self) -> float:
        """Returns how soon it must be served, whatever its descriptors do."""

    def serve(self, ready: dict[int, int]) -> None: ...


class Signals:
    def __init__(self) -> None:
        self.terminating = self.socket_wanted = False
        self.sources: list[EventSource] = []
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # These get a handler because a job would inherit SIG_IGN.
        for number in (signal.SIGCHLD, WAKE_SIGNAL, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        signal.signal(LISTEN_SIGNAL, self._on_signal)

    @contextmanager
    def serving(self, source: EventSource) -> Iterator[None]:
        self.sources.append(source)
        try:
            yield
        finally:
            self.sources.remove(source)

    def sleep(self, seconds: float, descriptor: int | None = None) -> Woken:
        """Sleeps for `seconds`, or until a signal arrives or the descriptor is readable.

        It also returns once it has served one of the `sources`.
        """
        poll = select.poll()  # select() cannot take the high descriptors of a busy machine
        poll.register(self._wakeups, select.POLLIN)
        wanted = {} if descriptor is None else {descriptor: select.POLLIN}
        for source in self.sources:
            seconds = min(seconds, source.seconds_to_next_step())
            for each, events in source.events().items():
                wanted[each] = wanted.get(each, 0) | events
        for each, events in wanted.items():
            poll.register(each, events)
        ready = dict(poll.poll(min(max(seconds, 0), _LONGEST_SLEEP) * 1000))
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        for source in self.sources:
            source.serve(ready)
        return Woken(self._wakeups in ready, descriptor in ready)

    def _on_signal(self, number: int, _: object) -> None:
        self.terminating |= number == signal.SIGTERM
        self.socket_wanted |= number == LISTEN_SIGNAL
