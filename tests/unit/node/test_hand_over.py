"""When a keeper may go on to a successor, with a real FIFO, journal and records."""

import errno
import os
import time
from contextlib import ExitStack, closing

import pytest

from dibs.node.keeper import hand_over
from dibs.node.keeper.hand_over import (
    DEADLINE,
    SLOT_BYTES,
    HandOver,
    JournalEntry,
    NoPermitYet,
    Permit,
)
from dibs.node.keeper.logs.log import Log, SpareLog
from dibs.node.keeper.record import Record

COMPLETED = {"exit_code": 0, "started_at": 1.0, "ended_at": 2.0}
COMPLETED |= {"peak_memory": 3, "cpu_seconds": 4.0}


class Offer:
    """The server's side: `next` is offered to follow `last`."""

    def __init__(self, folder):
        self.records, self.journal = folder / "run", folder / "run.journal"
        for handle in ("last", "next"):
            Record.create(f"{self.records}/{handle}", Record.content(b"{}", may_pass_on=True))
        self.expire_in(3600)
        os.mkfifo(path := hand_over.fifo_path(str(self.records)))
        self.fifo = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        os.write(self.fifo, Permit(1, "next").encoded())

    def expire_in(self, seconds):
        self.journal.write_bytes(DEADLINE.pack(time.monotonic() + seconds).ljust(2 * SLOT_BYTES))

    def close(self):
        os.close(self.fifo)

    def entry(self):
        return JournalEntry.read(self.journal.read_bytes()[SLOT_BYTES:])

    def is_taken(self, status=COMPLETED, has_server=True):
        with Record(f"{self.records}/last") as record:
            right = HandOver.after(record, status, lambda: has_server)
        if right is None:
            return False
        with closing(right):
            if successor := right.take():
                with successor:
                    return True
        return False


@pytest.fixture
def offer(tmp_path):
    with closing(Offer(tmp_path)) as made:
        yield made


def test_a_permit_is_taken_once_and_its_entry_has_the_last_result(offer):
    assert offer.is_taken()
    assert offer.entry().status() == COMPLETED | {"ended_by_itself": True}
    with pytest.raises(NoPermitYet):
        offer.is_taken()


@pytest.mark.parametrize("event", [{"exit_code": 1}, {"timed_out": True}, {"lost": "shutdown"}])
def test_only_an_uneventful_completion_is_followed(offer, event):
    assert not offer.is_taken(COMPLETED | event)


def test_nothing_is_taken_without_a_server_after_the_deadline_or_after_a_stop(offer):
    assert not offer.is_taken(has_server=False)
    offer.expire_in(-1)
    assert not offer.is_taken()
    offer.expire_in(3600)
    with Record(f"{offer.records}/last") as record:
        record.request_stop()
        record.allow_passing_on(True)
    assert not offer.is_taken()
    assert list(Permit.each_in(os.read(offer.fifo, 4096))) == [Permit(1, "next")]


@pytest.fixture
def two_keepers(offer):
    """The hand-overs of two keepers, to whom `second` is offered after `next`."""
    Record.create(f"{offer.records}/second", Record.content(b"{}", may_pass_on=True))
    os.write(offer.fifo, Permit(2, "second").encoded())
    with Record(f"{offer.records}/last") as record:
        one, other = (HandOver.after(record, COMPLETED, lambda: True) for _ in range(2))
    with closing(one), closing(other):
        yield one, other


def test_no_keeper_passes_one_whose_permit_a_recall_could_still_withdraw(offer, two_keepers):
    stalled, other = two_keepers
    assert stalled.take_permit() == Permit(1, "next")
    assert other.take() is None
    assert list(Permit.each_in(os.read(offer.fifo, 4096))) == [Permit(2, "second")]


def test_a_keeper_goes_on_as_soon_as_the_one_before_has_locked_its_record(two_keepers, monkeypatch):
    one, other = two_keepers
    permit = one.take_permit()
    with ExitStack() as locked:
        monkeypatch.setattr(time, "sleep", lambda _: locked.enter_context(one.lock(permit)))
        monkeypatch.setattr(hand_over, "PERMIT_PATIENCE_SECONDS", 3600)
        assert locked.enter_context(other.take()).path.endswith("/second")


def test_a_keeper_that_finds_no_permit_holds_up_no_other(offer, two_keepers):
    one, other = two_keepers
    recalled = os.read(offer.fifo, 4096)
    with pytest.raises(NoPermitYet):
        one.take()
    os.write(offer.fifo, recalled)
    assert other.take_permit() == Permit(1, "next")


def test_a_withdrawn_successor_gets_no_entry(offer):
    (offer.records / "next").unlink()
    assert not offer.is_taken()
    assert offer.entry() is None


@pytest.mark.parametrize(("sync", "more"), [("fdatasync", {}), ("fsync", {"has_result": True})])
def test_nothing_starts_unless_the_entry_and_any_result_are_on_disk(offer, monkeypatch, sync, more):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, sync, fail)
    assert not offer.is_taken(COMPLETED | more)


def test_a_half_written_entry_is_none():
    old = JournalEntry("old", "first", 1.0, 2.0, 3, 4.0).encoded()
    new = JournalEntry("new", "other", 5.0, 6.0, 7, 8.0).encoded()
    torn = {new[:cut] + old[cut:] for cut in range(len(new))} - {old, new}
    assert {JournalEntry.read(each) for each in (*torn, bytes(SLOT_BYTES))} == {None}


def test_a_spare_file_becomes_the_next_log_unless_that_exists(tmp_path):
    old, new = tmp_path / "old.log", tmp_path / "new.log"
    old.write_text("dibs: before\n")
    with closing(SpareLog()) as spare:
        spare.make(str(tmp_path))
        assert list(tmp_path.iterdir()) == [old]
        made = os.fstat(spare._fd).st_ino
        for path in (old, new):
            with closing(Log(str(path), spare)) as log:
                log.say("hello")
    assert (old.read_text(), new.read_text()) == ("dibs: before\ndibs: hello\n", "dibs: hello\n")
    assert (new.stat().st_ino, new.stat().st_mode & 0o777) == (made, 0o600)
