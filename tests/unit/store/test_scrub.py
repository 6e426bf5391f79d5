import resource
import sqlite3
from contextlib import closing, suppress

import pytest

from dibs.model.transaction import Changes
from dibs.store import Store
from dibs.store.sqlite import compiled
from dibs.store.sqlite.reserve import DiskReserve
from tests.support.sql import sql


@pytest.mark.sqlite_only
def test_a_scrub_erases_the_log_and_begins_it_again_so_that_no_commit_has_to(tmp_path):
    store, wal = Store.open(str(tmp_path / "dibs.db")), tmp_path / "dibs.db-wal"
    store.commit(Changes(meta={"key": "a secret of some length"}))
    store.commit(Changes(meta={"key": 0}))
    assert b"a secret" in wal.read_bytes()

    assert store.database.scrub()

    header = wal.read_bytes()[:32]
    assert any(header)
    assert b"a secret" not in wal.read_bytes() + (tmp_path / "dibs.db").read_bytes()
    store.commit(Changes(meta={"key": 1}))
    assert wal.read_bytes()[:32] == header
    store.close()


@pytest.fixture
def full(tmp_path, monkeypatch):
    """A store whose log holds a secret, and that takes its disk to be full."""
    with closing(Store.open(str(tmp_path / "dibs.db"))) as store:
        store.commit(Changes(meta={"key": "a secret of some length"}))
        store.commit(Changes(meta={"key": 0}))
        monkeypatch.setattr(DiskReserve, "disk_is_full", True)
        yield store


@pytest.mark.sqlite_only
@pytest.mark.parametrize("step", ["checkpoint", "open"])
def test_blanking_the_log_spares_what_another_program_commits(full, tmp_path, monkeypatch, step):
    path, committed = str(tmp_path / "dibs.db"), []

    def commit_from_outside():
        with closing(sqlite3.connect(path, timeout=0)) as other, suppress(sqlite3.OperationalError):
            with other:
                other.execute("INSERT INTO meta VALUES ('outside', ?)", ["1" * 20_000])
            committed.append(("outside",))

    def checkpoint(direct, mode, checkpoint=compiled.Direct._checkpoint):
        frames = checkpoint(direct, mode)
        if (step, mode) == ("checkpoint", "PASSIVE"):
            commit_from_outside()
        return frames

    def open_log(*arguments):
        commit_from_outside()
        return open(*arguments)

    monkeypatch.setattr(compiled.Direct, "_checkpoint", checkpoint)
    if step == "open":
        monkeypatch.setattr(compiled, "open", open_log, raising=False)
    full.database.scrub()
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
    assert sql(path, "SELECT key FROM meta WHERE key = 'outside'") == committed


@pytest.mark.sqlite_only
def test_a_log_that_cannot_be_overwritten_is_truncated(full, tmp_path):
    """On a full disk that copies on write, even a write in place fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert full.database._direct.rewind_wal()
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        is_scrubbed = full.database.scrub()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert b"a secret" not in (tmp_path / "dibs.db-wal").read_bytes()
    assert is_scrubbed
