"""Which jobs `wait --all` answers for."""

import asyncio

import pytest

from dibs.control.jobs import actions, outcomes
from tests.support.rig import ALICE, BOB, Rig
from tests.unit.control.jobs.test_cleaning_up import admit, ended, purge
from tests.unit.control.jobs.test_groups import retry

pytestmark = pytest.mark.both_databases

DAY = 86400


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, cpu_job_max_concurrent=None, cancel_settle_seconds=0)


def unreported(rig):
    async def read(question):
        with rig.store.read() as reader:
            return question(reader)

    return asyncio.run(outcomes.unreported(rig.state, ALICE, read))


@pytest.mark.parametrize("clean_up", [lambda _: None, purge], ids=["kept", "purged"])
def test_a_failure_counts_for_a_day_and_for_as_long_as_the_work_around_it_goes_on(rig, clean_up):
    def covered():
        clean_up(rig)
        return unreported(rig).job_ids

    early = ended(rig, 1)
    assert covered() == [early]
    rig.wait(7 * DAY)
    assert covered() == []
    (long,), quick = admit(rig), ended(rig, 1)
    rig.wait(3 * DAY)
    assert covered() == [long, quick]
    rig.end(long)
    assert covered() == [quick]
    rig.wait(2 * DAY)
    assert covered() == []


@pytest.mark.parametrize("clean_up", [lambda _: None, purge], ids=["kept", "purged"])
def test_what_one_retried_or_cancelled_oneself_does_not_count(rig, clean_up):
    rig.end(retry(rig, ended(rig, 1)))
    ended(rig, 1, caller=BOB)
    (own,), (taken,), (stopping,) = admit(rig, at="+1h"), admit(rig, at="+1h"), admit(rig)
    (follower,) = admit(rig, after=[own])
    rig.run(actions.cancel_named, [own, stopping])
    rig.run(actions.cancel_named, [taken], caller=BOB)
    clean_up(rig)
    found = unreported(rig)
    assert (found.job_ids, found.cancelling) == ([taken, stopping, follower], [stopping])


def test_a_report_lasts_through_a_restart_and_covers_no_job_that_has_yet_to_end(rig):
    ended(rig, 1)
    (late,) = admit(rig)
    rig.run(outcomes.note_reported, 10**30)
    rig.run(outcomes.note_reported, 0)
    rig.restart()
    rig.end(late, exit_code=1)
    assert unreported(rig).job_ids == [late]
