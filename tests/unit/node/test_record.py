"""What the first release, which used record files again, may have left on disk."""

import asyncio

from dibs.node import runner
from dibs.node.keeper.record import Record


def test_a_record_that_was_padded_to_the_size_of_an_earlier_one_is_read(tmp_path):
    Record.create(path := str(tmp_path / "new"), Record.content(b'{"options": 1}').ljust(9000))
    with Record(path) as record:
        assert (record.order(), record.status(), record.claimed) == ({"options": 1}, {}, False)


def test_spare_record_files_are_removed(tmp_path, monkeypatch):
    async def start_runner():
        runner.Runner(str(tmp_path / "abc"), None, None)

    monkeypatch.setattr(runner, "KeeperPool", object)
    for name in ("abc.spare.0", "abc.spare.3", "abc.lease"):
        (tmp_path / name).write_bytes(bytes(5000))
    asyncio.run(start_runner())
    assert [file.name for file in tmp_path.iterdir()] == ["abc.lease"]


def test_an_earlier_result_that_a_power_cut_brings_back_is_not_believed(tmp_path):
    Record.create(old := str(tmp_path / "old"), Record.content(b"{}"))
    with Record(old) as record:
        record.write_status({"ended_at": 1.0, "exit_code": 0})
        assert record.status()["exit_code"] == 0
    with Record(str((tmp_path / "old").rename(tmp_path / "new"))) as record:
        assert record.status() == {}
