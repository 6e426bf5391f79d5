"""Sees a command through: in one turn or, if it changes very many jobs, in many short ones."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, cast

from msgspec import Struct

from dibs.control.jobs import roll_forward
from dibs.control.jobs.staging import Overtaken, Prepared, in_this_turn
from dibs.control.state.bulk.changes import Unsettled
from dibs.control.state.bulk.steps import Steps, between_turns
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.bulk_changes import AdmitEach, Slice
from dibs.model.errors import NoRoom, Unavailable

# The event loop has this long between two slices, for requests that take several of its rounds.
_BETWEEN_SLICES_SECONDS = 0.002
# A failed commit has the whole state loaded again, so a slice is not tried again soon.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 30.0
_MOST_CHECKS = 3
_EARLIER_CHANGE = "an earlier change to these jobs"

T = TypeVar("T")


class _InTurn(Protocol):
    def __call__(self, command: Callable[[State], T], /) -> asyncio.Future[T]: ...


class _Reloaded(Overtaken):
    """A commit has failed since the change was checked, so the state was loaded again."""


class _Paused(Struct, Generic[T]):
    state: StateView
    steps: Steps[Prepared[T]]


class CommandRunner:
    def __init__(self, in_turn: _InTurn, state: Callable[[], StateView]) -> None:
        self._in_turn, self._state = in_turn, state
        self._advancing: asyncio.Task[None] | None = None
        self._waiters: dict[int, list[asyncio.Future[None]]] = {}  # by change
        self._trouble: Unavailable | None = None  # why the last slice could not be stored
        self._is_held_up = False
        self._has_begun = asyncio.Event()  # set by a new change, which ends a pause after trouble

    def is_held_up(self) -> bool:
        """Whether a full disk has held up the changes that are under way."""
        return self._is_held_up

    def follow(self, state: StateView) -> None:
        """Goes on with the changes that are under way. Call it after each turn."""
        if self._advancing is None and state.bulk.has_work:
            self._advancing = asyncio.create_task(self._advance_all())

    async def do(self, command: Callable[[State], T]) -> T:
        """Runs a command in a turn, and returns once all that it changed is committed."""
        begun: list[int] = []

        def noting(state: State) -> T:
            before = set(state.bulk.underway)
            result = command(state)
            begun[:] = state.bulk.underway.keys() - before
            return result

        while True:
            try:
                result = await self._in_turn(noting)
                break
            except Unsettled as refusal:
                await self._await_end(refusal.change_id, _EARLIER_CHANGE)
        for change_id in begun:
            self._has_begun.set()
            await self._await_end(change_id, "the change")
        return result

    async def do_in_steps(self, prepare: Callable[[StateView], Steps[Prepared[T]]]) -> T:
        """Runs a command as `do` does. If its checks take steps, turns pass between those."""

        def begin(state: State) -> T | _Paused[T]:
            try:
                next(steps := prepare(state))
            except StopIteration as done:
                return in_this_turn(state, cast(Prepared[T], done.value))
            return _Paused(state, steps)

        overtaken = 0
        while True:
            try:
                if not isinstance(begun := await self.do(begin), _Paused):
                    return begun
                paused: _Paused[T] = begun
                return await self._make(paused.state, await between_turns(paused.steps))
            except Unsettled as refusal:
                await self._await_end(refusal.change_id, _EARLIER_CHANGE)
            except Overtaken as refusal:
                if (overtaken := overtaken + 1) < _MOST_CHECKS:
                    continue
                if isinstance(refusal, _Reloaded):  # an outage, after which a client tries again
                    raise Unavailable(
                        "the server's writes keep failing, and its log says why; try again"
                    ) from None
                raise

    async def await_settled(self, require: Callable[[StateView], None]) -> None:
        """Returns once `require` no longer raises Unsettled. It takes no turn."""
        while True:
            try:
                return require(self._state())
            except Unsettled as refusal:
                await self._await_end(refusal.change_id, _EARLIER_CHANGE)

    async def await_admitted(self, is_meant: Callable[[AdmitEach], bool]) -> None:
        """Returns once all the jobs of such submissions have been added."""
        await self.await_settled(lambda state: state.bulk.require_admitted(is_meant))

    async def _make(self, checked_on: StateView, prepared: Prepared[T]) -> T:
        def on_same_state(command: Callable[[State], Any], state: State) -> Any:
            # A state that was loaded anew has given up what was staged.
            if state is not checked_on:
                raise _Reloaded("the server's state")
            return command(state)

        def stage(part: Slice, state: State) -> None:
            state.store.database.require_room()
            state.bulk.stage(change_id, part)

        def commit(state: State) -> T:
            try:
                return prepared.commit(state, change_id)
            except Unsettled:  # it is checked anew, after that change
                raise Overtaken("one of its jobs") from None
            finally:
                state.bulk.abandon(change_id)

        def abandon(state: State) -> None:
            if state is checked_on:
                state.bulk.abandon(change_id)

        change_id = await self._in_turn(partial(on_same_state, lambda state: state.bulk.open()))
        try:
            for part in prepared.slices:
                await self._in_turn(partial(on_same_state, partial(stage, part)))
            result: T = await self.do(partial(on_same_state, commit))
        except (Exception, asyncio.CancelledError):
            self._in_turn(abandon).cancel()  # it runs all the same, with nobody to hear how it went
            raise
        return result

    async def _await_end(self, change_id: int, subject: str) -> None:
        if change_id not in self._state().bulk.underway:
            return
        done = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(change_id, []).append(done)
        await done
        if self._trouble:
            message = f"{self._trouble}; {subject} is stored, and goes on as soon as it can"
            raise type(self._trouble)(message)

    async def _advance_all(self) -> None:
        pause, has_work = _BETWEEN_SLICES_SECONDS, True
        try:
            while has_work:
                await self._pause(pause)
                try:
                    await self._in_turn(partial(roll_forward.advance, is_held_up=self._is_held_up))
                    bulk = self._state().bulk
                    pause, self._trouble = _BETWEEN_SLICES_SECONDS, None
                    has_work, ended = bulk.has_work, self._waiters.keys() - bulk.underway.keys()
                except Exception as error:
                    pause = min(max(2 * pause, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
                    unknown = Unavailable("the server cannot go on; its log says why")
                    self._trouble = error if isinstance(error, Unavailable) else unknown
                    self._is_held_up |= isinstance(error, NoRoom)
                    ended = set(self._waiters)
                for change_id in ended:
                    for done in self._waiters.pop(change_id):
                        if not done.done():
                            done.set_result(None)
        finally:
            self._advancing, self._is_held_up = None, False

    async def _pause(self, seconds: float) -> None:
        if self._trouble:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._has_begun.wait()
        else:
            await asyncio.sleep(seconds)
        self._has_begun.clear()
