"""The server's side of hand-overs: offers successors to its keepers, and finds which have started.

`keeper/hand_over.py` has the protocol.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from dibs.model.backend_messages import AttemptEnded, AttemptRef, Launch
from dibs.node.keeper.hand_over import (
    DEADLINE,
    PERMIT_BYTES,
    SLOT_BYTES,
    SLOTS,
    JournalEntry,
    Permit,
    fifo_path,
    journal_path,
)
from dibs.node.keeper.record import Record
from dibs.node.runner import Runner

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60.0


class _Successor(NamedTuple):
    ref: AttemptRef
    slot: int


class Lineup:
    """The successors on this machine, from their offer until their starts are stored."""

    def __init__(
        self,
        records: str,
        runner: Runner,
        note_start: Callable[[AttemptRef], None],
        note_end: Callable[[AttemptEnded], AttemptEnded],
    ) -> None:
        self._records, self._runner = records, runner
        self._note_start, self._note_end = note_start, note_end
        self._journal = self._fifo = -1
        self._next_try_at = 0.0
        self._waiting: dict[str, _Successor] = {}  # those that have a record, by handle
        self._out: dict[str, _Successor] = {}  # those of them that have a permit, in order
        self._predecessors: set[str] = set()  # the running attempts that a successor may follow
        self._free_slots = deque(range(1, SLOTS))
        self._used_slots: dict[str, int] = {}  # by handle, until the attempt's end is stored
        self._ends: list[AttemptEnded] = []
        self.started: dict[str, float] = {}
        self.is_enabled = False  # until it is known that any later server would find the journal
        runner.catch_up = self._read_journal

    @property
    def is_idle(self) -> bool:
        return self._fifo < 0 and not (self._waiting or self.started)

    def recover(self, offered: Sequence[AttemptRef]) -> list[AttemptRef]:
        with suppress(FileNotFoundError):
            os.unlink(fifo_path(self._records))
        if not offered:
            return []
        for ref in offered:
            if not self._withdraw_unclaimed(ref.handle, lambda h: self._left_entries().get(h)):
                self.started[ref.handle] = time.time()
        entries = self._left_entries()
        self.started |= {h: entries[h].ended_at for h in self.started.keys() & entries.keys()}
        self._runner.known_ends = {each.predecessor: each.status() for each in entries.values()}
        return [ref for ref in offered if ref.handle in self.started]

    def room(self) -> int:
        if not self.is_enabled or time.monotonic() < self._next_try_at:
            return 0
        if self._journal < 0:
            try:
                self._journal = _new_journal(journal_path(self._records))
            except OSError as error:
                self._give_up(error)
                return 0
        return len(self._free_slots)

    def is_waiting(self, handle: str) -> bool:
        return handle in self._waiting

    def has_news(self) -> bool:
        self._read_journal()
        return bool(self.started)

    def collect(self, recall: bool) -> list[AttemptEnded]:
        if recall and self._out:
            self._recall()
        else:
            self._read_journal()
        ends, self._ends = self._ends, []
        return ends

    def offer(
        self,
        order: Sequence[str],
        launches: Sequence[Launch],
        predecessors: Collection[str],
        deadline: float,
    ) -> None:
        assert not self._out, "the permits must have been recalled"
        self.started.clear()
        try:
            for handle in self._waiting.keys() - order:
                self._drop(handle)
            # A keeper that may no longer go on could have the FIFO open already, so that is ended.
            barred = self._predecessors.difference(predecessors)
            if not order or any(map(self._runner.is_kept, barred)):
                self._close()
            if order:
                os.pwrite(self._journal, DEADLINE.pack(deadline), 0)
                self._open(predecessors)
                self._put_out(order, launches)
        except Exception as error:
            self._give_up(error)

    def extend(self, launches: Sequence[Launch]) -> None:
        self.started.clear()
        try:
            self._put_out([launch.ref.handle for launch in launches], launches)
            if not self._out:
                self._close()
        except Exception as error:
            self._give_up(error)

    def release(self, ref: AttemptRef) -> None:
        """Forgets an attempt whose end is stored."""
        self._predecessors.discard(ref.handle)
        if slot := self._used_slots.pop(ref.handle, 0):
            self._free_slots.append(slot)

    def _open(self, predecessors: Collection[str]) -> None:
        if self._fifo < 0:
            os.mkfifo(path := fifo_path(self._records), 0o600)
            self._fifo = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        for handle in predecessors:
            if handle not in self._predecessors and self._runner.is_kept(handle):
                self._predecessors.add(handle)
                self._allow(handle, True)

    def _close(self) -> None:
        """Ends the FIFO, so that a keeper which waits on it reports its job's end as usual."""
        if self._fifo >= 0:
            os.close(self._fifo)
            self._fifo = -1
        with suppress(FileNotFoundError):
            os.unlink(fifo_path(self._records))
        for handle in list(self._predecessors):
            self._allow(handle, False)
            self._predecessors.remove(handle)

    def _allow(self, handle: str, allowed: bool) -> None:
        with suppress(FileNotFoundError), Record(f"{self._records}/{handle}") as record:
            record.allow_passing_on(allowed)

    def _put_out(self, order: Sequence[str], launches: Sequence[Launch]) -> None:
        """Writes the permits, each as soon as it has a record, since a keeper may be waiting."""
        new = {launch.ref.handle: launch for launch in launches}
        for handle in order:
            if launch := new.get(handle):
                self._runner.prepare_successor(launch)
                self._waiting[handle] = _Successor(launch.ref, self._free_slots.popleft())
            successor = self._waiting[handle]
            os.write(self._fifo, Permit(successor.slot, handle).encoded())
            self._out[handle] = successor

    def _give_up(self, error: Exception) -> None:
        """Drops the successors that have no permit, and takes no more for a while.

        Their jobs start the usual way. The cause may last, as on a file system without FIFOs.
        """
        self._next_try_at = time.monotonic() + _RETRY_SECONDS
        is_expected = isinstance(error, OSError)
        log.warning("cannot line up the next jobs: %s", error, exc_info=not is_expected)
        for handle in self._waiting.keys() - self._out.keys():
            self._drop(handle)

    def _drop(self, handle: str) -> None:
        successor = self._waiting.pop(handle)
        self._free_slots.append(successor.slot)
        self._runner.release(successor.ref)

    def _recall(self) -> None:
        """Takes back the permits that are left, and settles what has become of the others."""
        with suppress(BlockingIOError):
            for permit in Permit.each_in(os.read(self._fifo, SLOTS * PERMIT_BYTES)):
                del self._out[permit.handle]
        self._read_journal()
        for successor in list(self._out.values()):
            self._settle(successor)

    def _settle(self, successor: _Successor) -> None:
        """Withdraws a successor whose permit has only just been taken, unless it is too late."""
        handle = successor.ref.handle
        if self._withdraw_unclaimed(handle, lambda _: self._entry_of(successor)):
            del self._out[handle], self._waiting[handle]
            self._free_slots.append(successor.slot)
            return
        follows = None
        with suppress(FileNotFoundError), Record(f"{self._records}/{handle}") as record:
            follows = record.status().get("follows")
        # The keeper writes the entry before it writes over that status.
        if entry := self._entry_of(successor):
            self._take_in(successor, entry.predecessor, entry.ended_at)
        else:
            self._take_in(successor, follows, time.time())

    def _withdraw_unclaimed(
        self, handle: str, entry_of: Callable[[str], JournalEntry | None]
    ) -> bool:
        """Removes a record under its lock, so that a late keeper starts nothing. True if it did."""
        with suppress(FileNotFoundError), Record(f"{self._records}/{handle}") as record:
            if not record.lock(wait=False) or entry_of(handle):
                return False
            os.unlink(record.path)
            return True
        return not entry_of(handle)

    def _read_journal(self) -> None:
        """Takes in the claims that have been written. Any that it misses, a recall finds."""
        misses = 0
        for successor in list(self._out.values()):
            entry = self._entry_of(successor)
            if entry and self._runner.is_kept(entry.predecessor):
                self._take_in(successor, entry.predecessor, entry.ended_at)
            # Permits are taken in order, and each keeper has at most one that is not written.
            elif (misses := misses + 1) > len(self._predecessors):
                return

    def _take_in(self, successor: _Successor, predecessor: str | None, at: float) -> None:
        ref = successor.ref
        del self._out[ref.handle], self._waiting[ref.handle]
        self._used_slots[ref.handle], self.started[ref.handle] = successor.slot, at
        self._predecessors.add(ref.handle)
        self._note_start(ref)
        if predecessor and self._runner.is_kept(predecessor):
            self._predecessors.discard(predecessor)
            self._runner.pass_on(predecessor, ref, lambda e: self._ends.append(self._note_end(e)))
        else:
            self._runner.adopt(ref)

    def _entry_of(self, successor: _Successor) -> JournalEntry | None:
        slot = os.pread(self._journal, SLOT_BYTES, successor.slot * SLOT_BYTES)
        return JournalEntry.read(slot) if slot.startswith(successor.ref.handle.encode()) else None

    def _left_entries(self) -> dict[str, JournalEntry]:
        """Returns the entries in the journal of an earlier server, by successor."""
        with suppress(FileNotFoundError), open(journal_path(self._records), "rb") as file:
            slots = iter(lambda: file.read(SLOT_BYTES), b"")
            return {entry.successor: entry for entry in map(JournalEntry.read, slots) if entry}
        return {}


def _new_journal(path: str) -> int:
    """Makes a journal whose blocks are on disk, so that syncing an entry writes nothing else.

    It is a new file, since a keeper of an earlier server may have yet to write to the old one.
    """
    with suppress(FileNotFoundError):
        os.unlink(path)
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(bytes(SLOTS * SLOT_BYTES))
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        return os.dup(file.fileno())
