"""Record files that are used again."""

import json

from dibs.node.keeper.record import Record
from dibs.node.record_pool import RecordPool


def test_a_spare_keeps_no_secret_and_holds_a_shorter_record(tmp_path):
    spares, old, new = RecordPool(str(tmp_path / "spare")), tmp_path / "old", tmp_path / "new"
    Record.create(str(old), Record.content(json.dumps({"env": "secret" * 99}).encode(), True))
    assert spares.keep(str(old))
    (spare,) = tmp_path.iterdir()
    assert set(spare.read_bytes()) == {0}
    assert spares.become(str(new), Record.content(b'{"options": 1}'))
    with Record(str(new)) as record:
        assert (record.order(), record.status(), record.claimed) == ({"options": 1}, {}, False)
    assert not spares.become(str(old), b"")


def test_an_earlier_result_that_a_power_cut_brings_back_is_not_believed(tmp_path):
    Record.create(old := str(tmp_path / "old"), Record.content(b"{}"))
    with Record(old) as record:
        record.write_status({"ended_at": 1.0, "exit_code": 0})
        assert record.status()["exit_code"] == 0
    with Record(str((tmp_path / "old").rename(tmp_path / "new"))) as record:
        assert record.status() == {}
