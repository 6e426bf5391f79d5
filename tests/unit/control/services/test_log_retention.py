"""What the logs take is not measured for every question, and a log in use is not removed."""

import asyncio
from types import SimpleNamespace

import pytest

from dibs.control.services.log_retention import LogRetention
from dibs.model.errors import Invalid, NoRoom
from dibs.model.settings import read_settings
from dibs.node.job_files import JobFiles
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, "a100:4", max_log_storage=5)
    rig.backend.files = JobFiles(str(tmp_path), "/snapshots", "/shared")
    rig.restart()
    return rig


def retention(rig, being_read=(), is_full=False):
    async def do(command):
        if is_full:
            raise NoRoom("the disk is full")
        return rig.do(command)

    parts = {"state": rig.state, "store": rig.store, "clock": rig.clock}
    loop = SimpleNamespace(**parts, backends=rig.state.backends, do=do)
    return LogRetention(loop, being_read.__contains__)


def with_log(rig, folder, ends=True):
    (folder / f"{(job := rig.submit())}.1.log").write_text("ten bytes.")
    if ends:
        rig.end(job)
    return job


@pytest.mark.parametrize("age", [30, 365.0, "6m", "90", "7200"])
def test_an_age_that_was_meant_as_days_or_months_is_refused(age):
    with pytest.raises(Invalid, match=r"max_log_age.*such as \d+d"):
        read_settings({"max_log_age": age})


def test_a_second_question_gets_the_first_measure(rig, tmp_path):
    async def ask_twice(logs):
        with_log(rig, tmp_path)
        while not (first := await logs.usage()):
            pass
        with_log(rig, tmp_path)
        return first, await logs.usage()

    first, second = asyncio.run(ask_twice(retention(rig)))
    assert (first.totals.size, second) == (10, first)


@pytest.mark.parametrize("is_full", [False, True])
def test_a_log_that_is_written_read_or_just_finished_stays(rig, tmp_path, is_full):
    old, read, running = (with_log(rig, tmp_path, ends) for ends in (True, True, False))
    rig.wait(60)
    fresh = with_log(rig, tmp_path)
    asyncio.run(retention(rig, {read}, is_full).enforce())
    assert {path.name for path in tmp_path.glob("*.log")} == {
        f"{job}.1.log" for job in (read, running, fresh)
    }
    assert rig.job(old).logs_removed == (None if is_full else "max_log_storage is 5")
    assert rig.job(read).logs_removed is None


def test_a_log_that_cannot_be_removed_keeps_no_other(rig, tmp_path):
    stuck = tmp_path / f"{(job := rig.submit())}.1.log"
    stuck.mkdir()
    (stuck / "inside").write_text("ten bytes.")
    rig.end(job)
    rig.wait(1)
    with_log(rig, tmp_path)
    rig.wait(60)
    asyncio.run(retention(rig).enforce())
    assert list(tmp_path.glob("*.log")) == [stuck]
