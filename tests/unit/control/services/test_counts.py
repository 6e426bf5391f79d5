"""Counts, listings and waits agree with the store, and do not go through the backlog."""

import asyncio
import random

import pytest

from dibs.api.views.jobs import why_no_forecast
from dibs.control.jobs import actions, environments, outcomes
from dibs.control.services import forecasts, group_queries
from dibs.control.services.dashboard.allowed_actions import actions_on
from dibs.model.errors import DibsError
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter
from dibs.model.submission import Edit, JobOptions
from dibs.sim.dump import write_scenario
from dibs.store.reader import Reader
from tests.support.rig import ALICE, BOB, Rig
from tests.support.services import Served, counting_calls


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, "a100:2", cpu_job_max_concurrent=None, cancel_settle_seconds=0)


def sweep(rig, size, **options):
    group, ids = rig.sweep(array=f"1-{size}", gpus=1, **options)
    return GroupRef(group, rig.job(ids[0])), ids


@pytest.mark.both_databases
@pytest.mark.parametrize("seed", [1, 2])
def test_the_counts_are_the_stores_after_any_change(rig, seed):
    group, _ = sweep(rig, 25)
    chance = random.Random(seed)

    async def change(served):
        service, running = served.service, list(served.loop.state.scheduler.running)
        with rig.store.read() as reader:
            job = chance.choice(reader.jobs(JobFilter(group_id=group.id)))
        steps = [
            lambda: service.do(actions.cancel_named, ALICE, [job.id]),
            lambda: service.do(actions.set_held, ALICE, job.id, not job.held),
            lambda: service.do(actions.delete, ALICE, job.id),
            lambda: service.retries.retry(ALICE, job.id, JobOptions(), None),
            lambda: service.editing.edit(ALICE, job, Edit(time_limit="1h")),
            *(lambda each=each: served.end(each, chance.choice((0, 0, 1))) for each in running),
        ]
        try:
            await chance.choice(steps)()
        except DibsError:
            return False
        return True

    async def run():
        served, made = Served(rig), 0
        for _ in range(60):
            made += await change(served)
            summary = await served.service.groups.summary(group)
            with rig.store.read() as reader:
                stored = group_queries._read_group(reader, group)
                assert served.loop.state.census.by_status() == reader.count_by_status()
                assert summary.held == sum(job.held for job in reader.jobs(JobFilter()))
            for field in ("counts", "deleted", "retried", "causes"):
                assert getattr(summary, field) == getattr(stored, field)
        assert made > 20

    asyncio.run(run())


def test_a_failure_during_the_reading_of_a_group_is_not_lost(rig, monkeypatch):
    group, ids = sweep(rig, 4)

    async def run():
        served = Served(rig)
        queries, read = served.service.queries, served.service.queries.read

        async def read_before_a_failure(question):
            answer = await read(question)
            await served.end(ids[0], 1)
            return answer

        with monkeypatch.context() as patch:
            patch.setattr(queries, "read", read_before_a_failure)
            assert (await served.service.groups.summary(group)).counts["completed"] == 0
        assert (await served.service.groups.summary(group)).counts["failed"] == 1

    asyncio.run(run())


def test_the_status_and_the_list_cost_the_same_behind_ten_times_the_sweep(tmp_path):
    async def work(size):
        (folder := tmp_path / str(size)).mkdir()
        rig = Rig(folder)
        running, (held, _), before = rig.submit(), sweep(rig, size, hold=True), rig.submit()
        (waiting, _), behind = sweep(rig, size), rig.submit(BOB)
        service = Served(rig).service
        service.queries.nudge_forecast = lambda: asyncio.sleep(0)
        await service.groups.in_queue_order(ALICE, 50)
        with counting_calls() as calls:
            status = await service.queries.overview(ALICE)
            rows = await service.groups.in_queue_order(ALICE, 50)
        assert [row.id for row in rows] == [running, held.id, before, waiting.id, behind]
        assert (rows[1].held, rows[3].counts["pending"]) == (size, size)
        assert status.pending_here == status.by_status["pending"] == 2 * size + 2
        assert status.by_user == {ALICE.id: 2 * size + 2, BOB.id: 1}
        return calls.total()

    assert asyncio.run(work(1100)) < asyncio.run(work(110)) + 200


def test_a_wait_for_a_group_is_not_woken_by_each_end(rig):
    group, ids = sweep(rig, 30)

    async def run():
        served = Served(rig)
        with counting_calls() as calls:
            waiting = asyncio.create_task(served.service.groups.wait(group, 60))
            for job_id in ids:
                await served.end(job_id)
            assert (await waiting).counts["completed"] == 30
        assert calls["watching"] <= 2  # as it is entered, and as it is left

    asyncio.run(run())


@pytest.mark.both_databases
def test_ends_tells_only_of_ones_own_jobs_and_sets_apart_those_with_more_to_tell(rig):
    jobs = [rig.submit(caller, gpus=0) for caller in (*[ALICE] * 5, BOB, BOB, BOB)]
    plain, failed, faulty, deleted, running, anothers, anothers_failure, _ = jobs
    for job_id, exit_code in {
        plain: 0,
        failed: 1,
        deleted: 1,
        anothers: 0,
        anothers_failure: 1,
    }.items():
        rig.end(job_id, exit_code=exit_code)
    rig.end(faulty, result_error="it is not JSON")

    async def ask():
        service = Served(rig).service
        await service.do(actions.delete, ALICE, deleted)
        await service.retries.retry(ALICE, failed, JobOptions(), None)
        return await service.queries.await_ends(ALICE, jobs, 0)

    assert asyncio.run(ask()) == [running]
    with rig.store.read() as reader:
        ends = outcomes.ends_of(reader, jobs, ALICE.id)
    assert ends.completed == [plain]
    others = {each.job_id: (each.deleted, bool(each.retried_as)) for each in ends.others}
    assert others == {failed: (False, True), faulty: (False, False), deleted: (True, False)}


@pytest.mark.both_databases
def test_purges_that_overlap_leave_the_counts_right_without_a_recount(rig, monkeypatch):
    _, ids = sweep(rig, 8)
    rig.end(ids[0])
    rig.end(ids[1], exit_code=1)

    async def run():
        served = Served(rig)
        served.loop.state.census.by_status()
        chosen = [rig.job(job_id) for job_id in (ids[0], ids[1], ids[-1])]
        recounts = []
        with monkeypatch.context() as patch:
            patch.setattr(Reader, "count_by_status", recounts.append)
            for portion in (chosen[:1], chosen, chosen):
                await served.service.do(actions.purge, ALICE, portion)
                counts = served.loop.state.census.by_status()
        with rig.store.read() as reader:
            assert counts == reader.count_by_status()
        assert (sum(counts.values()), len(recounts)) == (5, 0)

    asyncio.run(run())


def test_watchers_hear_once_of_a_rush_of_changes(rig, monkeypatch):
    _, ids = sweep(rig, 20)

    async def run():
        served, due, sleep = Served(rig), list(ids), asyncio.sleep

        async def sleep_through_an_end(seconds):
            await (served.end(due.pop(0)) if seconds and due else sleep(0))

        monkeypatch.setattr("dibs.control.loop.runner._LONGEST_RUSH_SECONDS", 3600)
        monkeypatch.setattr(asyncio, "sleep", sleep_through_an_end)
        changes = served.loop.changes(3600)
        await anext(changes)
        await anext(changes)
        assert not served.loop.state.jobs

    asyncio.run(run())


@pytest.mark.parametrize(("gap", "is_renewed"), [(3600, False), (-1, True)])
def test_listings_renew_the_forecast_only_after_a_rush_but_why_does_at_once(
    rig, monkeypatch, gap, is_renewed
):
    _, ids = sweep(rig, 30, time_limit="1h")
    monkeypatch.setattr(forecasts, "_RUSH_GAP_SECONDS", gap)
    for name, value in {"_FRESH_SECONDS": 3600, "_BUDGET_SECONDS": 3600, "_REST_FACTOR": 0}.items():
        monkeypatch.setattr(forecasts, name, value)
    monkeypatch.setattr("dibs.control.services.queries._LISTING_PATIENCE_SECONDS", 3600)
    monkeypatch.setattr("dibs.control.services.queries._FORECAST_PATIENCE_SECONDS", 3600)

    async def run():
        queries = (served := Served(rig)).service.queries

        def hours():
            return queries.wait_status(queries.job(ids[-1])).wait_seconds / 3600

        await queries.nudge_forecast()
        for job_id in ids[:24]:
            await served.end(job_id)
        await queries.nudge_forecast()
        assert hours() == (2 if is_renewed else 14)
        await queries.await_forecast()
        assert hours() == 2

    asyncio.run(run())


def test_a_job_that_no_forecast_has_reached_is_not_told_that_nothing_tells(rig, monkeypatch):
    _, (*_, last) = sweep(rig, 3)
    monkeypatch.setattr(forecasts, "_REST_FACTOR", 0)
    monkeypatch.setattr("dibs.control.services.queries._FORECAST_PATIENCE_SECONDS", 3600)

    async def cause(budget):
        monkeypatch.setattr(forecasts, "_BUDGET_SECONDS", budget)
        queries = Served(rig).service.queries
        await queries.await_forecast()
        return why_no_forecast(queries.wait_status(queries.job(last))).partition(": ")[2]

    assert asyncio.run(cause(budget=-1)) == "the forecast has not got that far."
    assert asyncio.run(cause(budget=3600)) == "no time limit or past run tells."


def test_a_scenario_matches_the_cards_once_for_all_of_a_sweeps_jobs(rig):
    sweep(rig, 50)
    with counting_calls() as calls:
        scenario = write_scenario(rig.state.scheduler.history())
    assert [job["resources"] for job in scenario["jobs"][2:]] == [{"nvidia.com/gpu": 1}] * 48
    assert calls["suits"] == 2


@pytest.mark.both_databases
@pytest.mark.parametrize("fate", ["expired", "deleted"])
def test_a_sweep_offers_a_retry_only_while_its_failures_can_run_as_they_did(rig, fate):
    group, (failed, done) = sweep(rig, 2)
    rig.end(failed, exit_code=1)
    rig.end(done, exit_code=0)

    async def check():
        served, job = Served(rig), rig.job(failed)

        async def offers():
            summary = await served.service.groups.summary(group)
            return actions_on(served.loop.state, ALICE, summary)

        assert await offers() == ["retry", "delete"]
        if fate == "expired":
            digests = {job.number: job.payload_digest}
            await served.loop.do(lambda state: environments.erase(state, digests))
        else:
            await served.loop.do(lambda state: state.changes.deleted_jobs.append(job))
        assert await offers() == ["delete"]

    asyncio.run(check())
