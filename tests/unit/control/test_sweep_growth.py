"""A sweep costs its jobs plus what they have in common, and never the product of the two."""

import asyncio

import pytest

from dibs.control.drafting import spec, sweeps
from dibs.control.jobs import actions
from dibs.model.errors import Rejected, TooLarge
from dibs.model.group import GroupRef
from dibs.model.submission import Edit, JobOptions
from tests.support.rig import ALICE, Rig
from tests.support.services import Served, counting_calls
from tests.support.sql import sql
from tests.unit.control.jobs.test_edits import edit

ENVIRONMENT = {f"NAME_{n}": "x" * 100 for n in range(30)}


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, cancel_settle_seconds=0)


def edit_group(rig, group, **options):
    async def ask():
        await Served(rig).service.editing.edit(ALICE, group, Edit(**options))

    asyncio.run(ask())
    rig.restart()


def retry_group(rig, group, **options):
    async def ask():
        retries = Served(rig).service.retries
        return await retries.retry_group(ALICE, group.id, False, JobOptions(**options), None)

    ids = [job.id for job in asyncio.run(ask()).result]
    rig.restart()
    return ids


def sweep(rig, size, **options):
    group, ids = rig.sweep(array=f"1-{size}", gpus=1, **options)
    return GroupRef(group, rig.job(ids[0])), ids


def awaited(rig, job_id):
    return [each.on for each in rig.job(job_id).awaits]


def test_an_edit_and_a_retry_encode_the_environment_once(rig, monkeypatch):
    group, _ = sweep(rig, 20, inherited_env=ENVIRONMENT, hold=True)
    digested, digest_of = [], spec.digest_of
    monkeypatch.setattr(spec, "digest_of", lambda text: digested.append(1) or digest_of(text))
    edit_group(rig, group, env={"A": "1"}, name="run-{index}")
    rig.run(actions.cancel_named, [group])
    first, *_ = retry_group(rig, group, env={"B": "2"})
    assert len(digested) == 2
    assert rig.backend.launches[first].env.items() >= (ENVIRONMENT | {"A": "1", "B": "2"}).items()


def test_an_edit_that_would_copy_too_much_into_each_job_is_refused(rig, monkeypatch):
    group, ids = sweep(rig, 20, inherited_env=ENVIRONMENT, hold=True)
    monkeypatch.setattr(sweeps, "_MOST_REDRAFTED_BYTES", 10_000)
    edit_group(rig, group, env={"SHARED": "x" * 1000})
    with pytest.raises(TooLarge, match="each keeps its own copy"):
        edit_group(rig, group, annotations={"note": "x" * 1000})
    assert not rig.job(ids[0]).spec.annotations


@pytest.mark.parametrize("how", ["submitted", "edited", "retried"])
def test_a_sweep_that_follows_many_jobs_stores_and_holds_them_once(rig, how):
    singles = [rig.submit() for _ in range(30)]
    group, ids = sweep(rig, 40, after=[singles[0]] if how == "edited" else singles)
    if how == "edited":
        edit_group(rig, group, after=singles)
    if how == "retried":
        rig.run(actions.cancel_named, [group])
        ids = retry_group(rig, group)
    rig.restart()
    jobs = [rig.state.jobs[job_id] for job_id in ids]
    assert len({id(job.awaits) for job in jobs}) == len({id(job.spec.after) for job in jobs}) == 1
    assert [each.on for each in jobs[-1].spec.after] == awaited(rig, ids[-1]) == singles
    for table, text in (("jobs", "spec || coalesce(awaits, '')"), ("events", "cause")):
        assert sql(rig.db, f"SELECT 1 FROM {table} WHERE {text} LIKE '%{singles[-1]}%'") == []


def test_the_end_of_one_of_them_costs_the_same_in_a_larger_sweep(tmp_path):
    def work(size):
        (folder := tmp_path / str(size)).mkdir()
        rig, stored = Rig(folder), []
        singles = [rig.submit(gpus=0) for _ in range(3)]
        sweep(rig, size, after=singles)
        rig.end(singles[0])
        rig.store.after_commit.append(lambda changes: stored.extend(changes.changed_jobs))
        with counting_calls() as calls:
            rig.end(singles[1])
        return len(stored), calls.total()

    (rows, calls), (more_rows, more_calls) = work(20), work(200)
    assert rows == more_rows == 1
    assert more_calls < calls + 20


def test_a_first_job_that_takes_turns_costs_the_same_beside_a_larger_sweep(tmp_path):
    def work(size):
        (folder := tmp_path / str(size)).mkdir()
        sweep(rig := Rig(folder), size, name="scan")
        with counting_calls() as calls:
            job = rig.submit(gpus=0, name="scan", one_at_a_time=True)
        assert rig.statuses(job) == ["pending"]
        return calls.total()

    smaller = work(20)
    assert work(200) < smaller + 20


def test_a_sweep_that_takes_turns_costs_the_same_beside_more_running_namesakes(tmp_path):
    def work(running):
        (folder := tmp_path / str(running)).mkdir()
        rig = Rig(folder, cpu_job_max_concurrent=None)
        rig.sweep(array=f"1-{running}", gpus=0, name="other{index}", one_at_a_time=True)
        with counting_calls() as calls:
            sweep(rig, 50, name="scan", one_at_a_time=True, hold=True)
        return calls.total()

    assert work(40) < work(4) + 10 * 36


@pytest.mark.both_databases
def test_its_jobs_start_in_order_after_the_last_end_across_restarts(rig):
    singles = [rig.submit() for _ in range(3)]
    _, ids = sweep(rig, 4, after=singles, max_parallel=1)
    edit(rig, ids[0], time_limit="1h")
    for nth, single in enumerate(singles):
        assert [awaited(rig, job) for job in ids] == [singles[nth:]] * 4
        assert list(rig.state.scheduler.running) == [single]
        rig.end(single)
        rig.restart()
    assert rig.statuses(*ids) == ["running", "pending", "pending", "pending"]
    assert [awaited(rig, job) for job in ids] == [[]] * 4


def test_a_job_that_is_edited_to_follow_another_leaves_the_others_as_they_are(rig):
    first, second, other = rig.submit(), rig.submit(), rig.submit(hold=True)
    _, ids = sweep(rig, 3, after=[first, second])
    edit(rig, ids[0], after=[other])
    rig.end(first)
    assert [awaited(rig, job) for job in ids] == [[other], [second], [second]]
    rig.end(second, exit_code=1)
    assert rig.statuses(*ids) == ["pending", "cancelled", "cancelled"]


def test_a_retry_of_the_sweep_still_needs_the_job_that_failed(rig):
    singles = [rig.submit() for _ in range(3)]
    group, _ = sweep(rig, 3, after=singles)
    for single, code in zip(singles, (0, 1, 0), strict=True):
        rig.end(single, exit_code=code)
    assert rig.statuses(*retry_group(rig, group)) == ["cancelled"] * 3


def test_a_circle_through_a_sweeps_shared_dependencies_is_refused(rig):
    singles = [rig.submit(hold=True) for _ in range(2)]
    group, _ = sweep(rig, 3, after=singles)
    with pytest.raises(Rejected, match="each would wait for the other"):
        edit(rig, singles[1], after=[group.id])


@pytest.mark.both_databases
def test_the_dependencies_go_with_the_sweeps_last_job(rig):
    singles = [rig.submit() for _ in range(2)]
    group, ids = sweep(rig, 2, after=singles)
    rig.run(actions.cancel_named, [group])
    rig.run(actions.delete, ids[0])
    assert awaited(rig, ids[1]) == singles
    rig.run(actions.delete, ids[1])
    assert sql(rig.db, "SELECT name FROM dependency_lists") == []


@pytest.mark.parametrize(("exit_code", "status"), [(0, "running"), (1, "cancelled")])
def test_a_job_that_followed_another_alone_and_then_with_its_sweep_counts_once(
    rig, exit_code, status
):
    first, second = rig.submit(gpus=0), rig.submit(gpus=0)
    _, ids = rig.sweep(array="1-3", gpus=0, after=[second])
    edit(rig, ids[0], after=[first])
    edit(rig, *ids, after=[first, second])
    rig.end(first, exit_code=exit_code)
    if exit_code == 0:
        rig.run(actions.cancel_named, [ids[0]])
    rig.end(second)
    assert rig.statuses(*ids) == ["cancelled", status, status]
