import pytest

from dibs.model.transaction import Changes
from dibs.store import Store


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
