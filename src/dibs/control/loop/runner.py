"""Wakes the controller when something happens, and wakes those who wait on it."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from dibs.backends.protocol import Backends
from dibs.control.loop.commands import CommandRunner
from dibs.control.loop.controller import Command, Controller
from dibs.control.loop.error_line_reader import ErrorLineReader
from dibs.control.state.clock import Clock
from dibs.control.state.live import State
from dibs.control.state.outbox import Lane
from dibs.control.state.view import StateView
from dibs.model.backend_messages import AttemptEnded, Report
from dibs.model.errors import DatabaseAway, Unavailable
from dibs.store import Store

log = logging.getLogger(__name__)

POLL_SECONDS = 5.0
_ANYTHING = "*"
_BETWEEN_CHANGES_SECONDS, _LONGEST_PAUSE_SECONDS = 0.03, 0.2
# While changes follow each other without a pause, watchers are told only this often.
_LONGEST_RUSH_SECONDS = 2.0

T = TypeVar("T")


class ControlLoop:
    """A turn runs whole on the event loop, so a reader there never sees half of one."""

    def __init__(
        self,
        store: Store,
        make_backends: Callable[[Callable[[Report], None]], Backends],
        clock: Clock,
        configured: Mapping[str, Any],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._piled_up: list[tuple[Command, asyncio.Future[Any]]] = []
        self._reports: list[Report] = []
        self._turn_is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self.after_turn: list[Callable[[StateView], None]] = []  # given what is committed
        self.last_end = -math.inf  # when an attempt last ended, by the event loop's clock
        self.store, self.clock = store, clock
        self.backends = make_backends(self._report)
        self._error_lines = ErrorLineReader(self.backends.files, self._pile_up)
        self._controller = Controller(store, self.backends, clock, configured)
        self.counters = self._controller.counters
        commands = CommandRunner(self._in_turn, lambda: self.state)
        self.do, self.do_in_steps = commands.do, commands.do_in_steps
        self.await_settled, self.await_admitted = commands.await_settled, commands.await_admitted
        self.is_held_up = commands.is_held_up
        self.after_turn.append(commands.follow)

    @property
    def state(self) -> StateView:
        """The committed state, to read. Changes go through `do`."""
        return self._controller.state

    @property
    def version(self) -> int:
        return self._controller.version

    def take_changed_lanes(self) -> set[Lane]:
        """Returns the outbox's lanes that have changed since the last call."""
        outbox = self._controller.state.outbox
        lanes, outbox.changed_lanes = outbox.changed_lanes, set()
        return lanes

    def take_unsettled_lines(self) -> set[str]:
        """Returns the lines of jobs whose trees may need looking after, since the last call."""
        return self._controller.state.trees.take_unsettled()

    def require_ready(self) -> None:
        """Raises unless the server can commit. Anyone may ask, so the cause stays in the log."""
        if not self.store.database.is_surely_held():
            raise DatabaseAway("the database is away; the server's log says why")
        if self._controller.is_stuck:
            raise Unavailable("the server cannot store changes; its log says why")

    def start(self) -> None:
        self._controller.recover()
        self._turn()
        if self.state.settings.polling_enabled:
            log.info("the queue is processed on every event, and every %g s", POLL_SECONDS)
        else:
            log.info("the queue is processed on every event; polling is off")

    def reload(self) -> None:
        """Loads the state afresh, after the store has been out of reach."""
        self._controller.forget()
        self._wake()

    def catch_up(self) -> None:
        """Stores what keepers have started by themselves, so that a reader sees it."""
        if self._controller.has_hand_overs():
            self._turn()

    def _in_turn(self, command: Callable[[State], T]) -> asyncio.Future[T]:
        """Has the next turn run a command, even if the future is cancelled."""
        done: asyncio.Future[T] = self._loop.create_future()
        self._piled_up.append((command, done))
        self._wake()
        return done

    @contextmanager
    def watching(self, job_id: str) -> Iterator[asyncio.Event]:
        """Yields an event that is set whenever the job changes."""
        changed = asyncio.Event()
        watchers = self._watchers.setdefault(job_id, set())
        watchers.add(changed)
        try:
            yield changed
        finally:
            watchers.remove(changed)
            if not watchers:
                del self._watchers[job_id]

    async def changes(self, heartbeat: float) -> AsyncIterator[None]:
        """Yields at once, then after changes, and at least once in each `heartbeat` seconds."""
        with self.watching(_ANYTHING) as changed:
            while True:
                changed.clear()
                yield
                await self._await_pause()
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), heartbeat)

    async def _await_pause(self) -> None:
        """Waits until changes pause: the more of them there have been, the longer for."""
        give_up, first = self._loop.time() + _LONGEST_RUSH_SECONDS, self.version
        while (left := give_up - self._loop.time()) > 0:
            version = self.version
            pause = min(_BETWEEN_CHANGES_SECONDS * (1 + version - first), _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(min(pause, left))
            if self.version == version:
                return

    def _report(self, report: Report) -> None:
        if isinstance(report, AttemptEnded):
            self._error_lines.take(report, self.state if self._controller.is_loaded else None)
        else:
            self._pile_up(report)

    def _pile_up(self, report: Report) -> None:
        if isinstance(report, AttemptEnded):
            self.last_end = self._loop.time()
        self._reports.append(report)
        self._wake()

    def _wake(self) -> None:
        if not self._turn_is_due:
            self._turn_is_due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._turn_is_due = False
        batch, self._piled_up = self._piled_up, []
        reports, self._reports = self._reports, []
        version = self.version
        results = self._controller.turn([command for command, _ in batch], reports)
        for (_, done), result in zip(batch, results, strict=True):
            if done.cancelled():
                continue
            if isinstance(result, Exception):
                done.set_exception(result)
            else:
                done.set_result(result)
        anything = [_ANYTHING] if self.version != version else []
        for job_id in self._controller.touched + anything:
            for changed in self._watchers.get(job_id, ()):
                changed.set()
        if self._controller.is_loaded:
            if self.state.successors.offered:  # the ends of their predecessors are not reported
                self.last_end = self._loop.time()
            for listener in self.after_turn:
                listener(self.state)
        if self._timer:
            self._timer.cancel()
        if (seconds := self._controller.seconds_to_next_turn(POLL_SECONDS)) is not None:
            self._timer = self._loop.call_later(max(seconds, 0.001), self._wake)
