"""How a keeper goes from a job that has completed straight to the next, without the server.

The server makes a record for each successor, and puts a permit for it in a FIFO that all its
keepers read. So each permit goes to one keeper, in order, and the server recalls those that are
left by reading them itself. A keeper with a permit locks that record, and syncs an entry to the
journal before it starts anything. A successor without an entry has therefore never run.

From reading a permit until its record is locked, a keeper holds the journal's lock. Records are
thus locked in order, and a recall cannot withdraw one successor and be too late for the next.

    journal, slot 0   the deadline, after which no permit may be taken
    any other slot    a `JournalEntry`, at the place that its permit names
"""

import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from dibs.node.keeper.record import Record, RunStatus

SLOTS, SLOT_BYTES = 256, 256
DEADLINE = struct.Struct("d")  # on the monotonic clock
PERMIT_BYTES = 64
# A keeper's messages to the server: it has no attempt any more; it waits for a permit.
DONE, NO_PERMIT = b"!", b"?"
PERMIT_PATIENCE_SECONDS = 0.05
_LOCK_RETRY_SECONDS = 0.0001

_PERMIT = struct.Struct(f"H{PERMIT_BYTES - 2}s")
_ENTRY = struct.Struct("64s64sddqd")
_CHECK_BYTES, _CHECK_PRIME = 8, 2**61 - 1
# A result with any other field may change what runs next, so only the server can follow it.
_UNEVENTFUL = frozenset(
    {"version", "handle", "cgroup", "pid", "pid_started", "private_folders", "output", "errors"}
    | {"started_at", "ended_by_itself", "exit_code", "peak_memory", "cpu_seconds", "ended_at"}
    | {"result_path", "has_result"}
)


def fifo_path(records: str) -> str:
    return f"{records}.permits"


def journal_path(records: str) -> str:
    return f"{records}.journal"


class Permit(NamedTuple):
    slot: int  # in the journal
    handle: str  # the successor's

    @classmethod
    def each_in(cls, content: bytes) -> Iterator[Self]:
        return (cls(slot, raw.rstrip(b"\0").decode()) for slot, raw in _PERMIT.iter_unpack(content))

    def encoded(self) -> bytes:
        return _PERMIT.pack(self.slot, self.handle.encode())


class JournalEntry(NamedTuple):
    """The claim on a successor, with the result of the attempt whose place it takes."""

    successor: str
    predecessor: str
    started_at: float  # this and the rest are the predecessor's
    ended_at: float
    peak_memory: int
    cpu_seconds: float

    @classmethod
    def read(cls, slot: bytes) -> Self | None:
        """Returns the entry in a slot, or None if that is blank or half written."""
        body, check = slot[: _ENTRY.size], slot[_ENTRY.size : _ENTRY.size + _CHECK_BYTES]
        if check != _check_of(body):
            return None
        successor, predecessor, *figures = _ENTRY.unpack(body)
        return cls(successor.rstrip(b"\0").decode(), predecessor.rstrip(b"\0").decode(), *figures)

    def encoded(self) -> bytes:
        body = _ENTRY.pack(self.successor.encode(), self.predecessor.encode(), *self[2:])
        return body + _check_of(body)

    def status(self) -> RunStatus:
        """Returns the predecessor's result, for when a power cut has taken its record."""
        return {
            "exit_code": 0,
            "ended_by_itself": True,
            "started_at": self.started_at,
            "ended_at": self.ended_at,
            "peak_memory": self.peak_memory,
            "cpu_seconds": self.cpu_seconds,
        }


def _check_of(body: bytes) -> bytes:
    return (int.from_bytes(body) % _CHECK_PRIME + 1).to_bytes(_CHECK_BYTES)


class NoPermitYet(Exception):
    """The server has recalled its permits for the length of a turn, or has yet to add more."""


class AnotherIsTaking(NoPermitYet):
    """Another keeper has read a permit, and has yet to lock its record."""


class HandOver:
    """A keeper's right to start one successor, in the place of an attempt that has completed."""

    def __init__(self, record: Record, status: RunStatus, has_server: Callable[[], bool]) -> None:
        self._records, _, self._predecessor = record.path.rpartition("/")
        self._status, self._has_server = status, has_server
        with ExitStack() as opened:
            self.fifo = os.open(fifo_path(self._records), os.O_RDONLY | os.O_NONBLOCK)
            opened.callback(os.close, self.fifo)
            self._journal = os.open(journal_path(self._records), os.O_RDWR)
            opened.callback(os.close, self._journal)
            if "has_result" in status:  # which no entry has room for
                record.sync()
            self.close = opened.pop_all().close

    @classmethod
    def after(
        cls, record: Record, status: RunStatus, has_server: Callable[[], bool]
    ) -> Self | None:
        """Returns the hand-over that may follow an ended attempt, if any. The caller closes it."""
        is_uneventful = status.get("exit_code") == 0 and status.keys() <= _UNEVENTFUL
        if not (is_uneventful and record.may_pass_on):
            return None
        try:
            hand_over = cls(record, status, has_server)
        except OSError:
            return None
        # Read again, since the FIFO may be a new one, made after the server cleared this flag.
        if record.may_pass_on:
            return hand_over
        hand_over.close()
        return None

    def take_permit(self) -> Permit | None:
        """Returns the next permit, or None if there will be none.

        Raises NoPermitYet if it is worth trying again once `fifo` is readable. After a permit,
        other keepers get none until `lock` or `close`.
        """
        (deadline,) = DEADLINE.unpack(os.pread(self._journal, DEADLINE.size, 0))
        if time.monotonic() >= deadline or not self._has_server():
            return None
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AnotherIsTaking from None
        try:
            return next(Permit.each_in(os.read(self.fifo, PERMIT_BYTES)), None)
        except BlockingIOError:
            fcntl.flock(self._journal, fcntl.LOCK_UN)
            raise NoPermitYet from None

    def lock(self, permit: Permit) -> Record:
        """Returns the successor's record, locked. Raises FileNotFoundError if it is withdrawn."""
        with ExitStack() as opened:
            record = opened.enter_context(Record(f"{self._records}/{permit.handle}"))
            # For a server that finds the record locked, and the entry not yet written.
            record.write_status({"follows": self._predecessor})
            record.lock(wait=True)
            if record.withdrawn:
                raise FileNotFoundError(record.path)
            fcntl.flock(self._journal, fcntl.LOCK_UN)
            opened.pop_all()
        return record

    def claim(self, permit: Permit) -> None:
        """Syncs the entry of a locked successor. If it raises OSError, nothing may start."""
        status = self._status
        times = status["started_at"], status["ended_at"]
        used = status["peak_memory"], status["cpu_seconds"]
        entry = JournalEntry(permit.handle, self._predecessor, *times, *used).encoded()
        if os.pwrite(self._journal, entry, permit.slot * SLOT_BYTES) < len(entry):
            raise OSError("the entry was cut short")
        os.fdatasync(self._journal)

    def take(self) -> Record | None:
        """Returns the next successor's record, locked and claimed. It may raise NoPermitYet."""
        with suppress(OSError, struct.error), ExitStack() as opened:
            if permit := self._await_permit():
                record = opened.enter_context(self.lock(permit))
                self.claim(permit)
                opened.pop_all()
                return record
        return None

    def _await_permit(self) -> Permit | None:
        """Takes a permit once no other keeper is taking one, or returns None if that one stalls."""
        give_up_at = time.monotonic() + PERMIT_PATIENCE_SECONDS
        while True:
            try:
                return self.take_permit()
            except AnotherIsTaking:
                if time.monotonic() >= give_up_at:
                    return None
            time.sleep(_LOCK_RETRY_SECONDS)
