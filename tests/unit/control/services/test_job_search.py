"""A search that is repeated gives what a fresh one would, and reads only what has ended since."""

import asyncio
import random
from collections import Counter
from contextlib import contextmanager
from itertools import product

import pytest

from dibs.control.jobs import actions
from dibs.control.permissions import may_see
from dibs.control.services.dashboard import ended_jobs
from dibs.control.state.census import JobCensus
from dibs.model.errors import DibsError
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter
from dibs.model.states import Status
from dibs.model.submission import Edit, JobOptions
from dibs.store.dashboard import search as stored
from tests.support.rig import ALICE, Rig
from tests.support.services import Served

PERIOD = 20


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, "a100:3", cancel_settle_seconds=0, job_visibility="own")


def folded(jobs):
    """The ids of the rows that these ended jobs make."""
    latest_first = sorted(jobs, key=lambda job: (job.completed_at, job.number), reverse=True)
    rows = {}
    for job in latest_first:
        rows.setdefault(job.group_id or job.id, job.id)
    return rows


async def check_searches(rig, served, callers):
    listings, settings = served.service.dashboard.listings, served.loop.state.settings
    with rig.store.read() as reader:
        everything = reader.jobs(JobFilter())
        not_retried = {job.id for job in reader.jobs(JobFilter(latest=True))}
    for caller in callers:
        seen = [job for job in everything if may_see(caller, job, settings)]
        recent = [j for j in seen if j.ended and j.completed_at >= rig.clock.wall() - PERIOD]
        for since, word in ((None, ""), (f"{PERIOD}s", ""), (None, "renamed")):
            jobs = [j for j in (recent if since else seen) if word in (j.spec.name or "")]
            page = await listings.page(caller, JobFilter(), word, since, 12, 0)
            assert +Counter(page.counts) == Counter(job.status for job in jobs)
            live = {job.group_id or job.id for job in jobs if not job.ended}
            ended = [i for row, i in folded(j for j in jobs if j.ended).items() if row not in live]
            assert [row.job.id for row in page.rows[len(live) :]] == ended[: max(0, 12 - len(live))]
        digest = await listings.digest(caller, None, f"{PERIOD}s")
        failed = [job for job in recent if job.status is Status.FAILED]
        standing = [job for job in failed if job.id in not_retried]
        completed = [job for job in recent if job.status is Status.COMPLETED]
        assert digest.retried == len(failed) - len(standing)
        assert [row.job.id for row in digest.failures] == [*folded(standing).values()][:4]
        assert [row.job.id for row in digest.completed] == [*folded(completed).values()][:8]


async def run_history(rig, seed):
    """Makes random changes, and checks the searches after each. Returns how many were made."""
    chance, carol = random.Random(seed), rig.add_user("carol")
    for caller, _ in product((ALICE, carol), range(4)):
        rig.submit(caller)
        rig.sweep(caller, array="1-3", gpus=1)
    served, made = Served(rig), 0
    service = served.service

    async def change(job, running):
        late = {"ended_at": rig.clock.wall() - chance.choice((0, 0, 0.5, 3))}
        group = GroupRef(job.group_id, job) if job.group_id else job
        steps = [
            lambda: service.do(actions.cancel_named, ALICE, [job.id]),
            lambda: service.do(actions.delete, ALICE, job.id),
            lambda: service.retries.retry(ALICE, job.id, JobOptions(), None),
            lambda: service.editing.edit(ALICE, group, Edit(name="renamed")),
            *(lambda i=i: served.end(i, chance.choice((0, 1)), **late) for i in running),
        ]
        await chance.choice(steps)()

    for _ in range(70):
        with rig.store.read() as reader:
            job = chance.choice(reader.jobs(JobFilter()))
        rig.clock.wall_time += chance.choice((0, 0.3, 2, 4, 6, -5))
        await check_searches(rig, served, (ALICE, carol))
        try:
            await change(job, list(served.loop.state.scheduler.running))
        except DibsError:
            continue
        made += 1
    return made


@pytest.mark.both_databases
def test_repeated_searches_are_right_after_any_change(rig):
    assert asyncio.run(run_history(rig, seed=1)) > 35


def test_that_check_notices_a_past_that_is_never_unsettled(rig, monkeypatch):
    monkeypatch.setattr(JobCensus, "_unsettles", lambda *_: False)
    with pytest.raises(AssertionError):
        asyncio.run(run_history(rig, seed=1))


def test_a_job_that_is_renamed_just_after_its_end_stops_matching(rig):
    rig.end(kept := rig.submit(name="draft"))
    group, (renamed, _) = rig.sweep(array="1-2", gpus=1, name="draft")
    rig.end(renamed)

    async def run():
        service = Served(rig).service

        async def drafts():
            completed = JobFilter(statuses=frozenset({Status.COMPLETED}))
            page = await service.dashboard.listings.page(ALICE, completed, "draft", None, 9, 0)
            return [row.job.id for row in page.rows]

        assert await drafts() == [renamed, kept]
        await service.editing.edit(ALICE, GroupRef(group, rig.job(renamed)), Edit(name="final"))
        assert await drafts() == [kept]

    asyncio.run(run())


def test_a_late_end_during_a_search_is_not_lost(rig, monkeypatch):
    job = rig.submit()
    rig.wait(10)

    async def run():
        served = Served(rig)
        listings, queries = served.service.dashboard.listings, served.service.queries
        read = queries.read

        async def read_before_the_end(question):
            answer = await read(question)
            await served.end(job, ended_at=rig.clock.wall() - 5)
            return answer

        with monkeypatch.context() as patch:
            patch.setattr(queries, "read", read_before_the_end)
            assert (await listings.digest(ALICE, None, "1h")).completed == []
        assert [row.job.id for row in (await listings.digest(ALICE, None, "1h")).completed] == [job]

    asyncio.run(run())


def test_a_repeated_search_does_not_go_through_the_jobs_that_it_has_seen(rig, monkeypatch):
    _, ids = rig.sweep(array="1-30", gpus=1)
    for job_id in ids[:-1]:
        rig.end(job_id)
    rig.wait(10)
    in_reach = []

    def noting(query):
        def noted(reader, search, *more):
            in_reach.append(count_by_status(reader, search).total())
            return query(reader, search, *more)

        return noted

    count_by_status = stored.count_by_status
    for name in ("count_by_status", "last_to_end"):
        monkeypatch.setattr(stored, name, noting(getattr(stored, name)))

    async def run():
        served = Served(rig)
        listings = served.service.dashboard.listings

        async def refresh():
            in_reach.clear()
            await listings.page(ALICE, JobFilter(user=ALICE.name), "", None, 50, 0)
            digest = await listings.digest(ALICE, None, "24h")
            return digest.counts[Status.COMPLETED], max(in_reach)

        assert await refresh() == (29, 29)
        await served.end(ids[-1])
        rig.clock.advance(2)
        assert await refresh() == (30, 1)

    asyncio.run(run())


@pytest.mark.sqlite_only
@pytest.mark.parametrize("word", ["", "run"])
def test_a_repeated_search_of_ones_own_jobs_does_not_go_through_them_all(rig, monkeypatch, word):
    carol, steps, read = rig.add_user("carol"), [], rig.store.read
    rig.submit(carol, name="run", hold=True)
    rig.end(rig.submit(carol, name="run"))
    rig.end(rig.submit(carol, name="run"), exit_code=1)

    @contextmanager
    def counting_steps():
        with read() as reader:
            sqlite = reader._connection.connection.driver_connection
            sqlite.set_progress_handler(lambda: steps.append(1), 1)
            yield reader
            sqlite.set_progress_handler(None, 1)

    async def steps_of_a_repeat():
        listings = Served(rig).service.dashboard.listings
        await listings.page(carol, JobFilter(), word, None, 50, 0)
        steps.clear()
        with monkeypatch.context() as patch:
            patch.setattr(rig.store, "read", counting_steps)
            await listings.page(carol, JobFilter(), word, None, 50, 0)
        return len(steps)

    def steps_beside_a_sweep(size):
        _, ids = rig.sweep(carol, array=f"1-{size}", hold=True)
        rig.run(actions.cancel_named, ids)
        rig.wait(10)
        return asyncio.run(steps_of_a_repeat())

    smaller = steps_beside_a_sweep(10)
    assert steps_beside_a_sweep(200) < smaller + 100


def test_only_so_many_searches_and_rows_are_kept(rig, monkeypatch):
    monkeypatch.setattr(ended_jobs, "_MOST_MEMOS", 2)
    monkeypatch.setattr(ended_jobs, "_MOST_ROWS_KEPT", 2)
    for _ in range(3):
        rig.end(rig.submit())

    async def run():
        listings = Served(rig).service.dashboard.listings
        for hours, limit in product((1, 2, 3), (1, 50)):
            await listings.page(ALICE, JobFilter(), "", f"{hours}h", limit, 0)
        memos = listings._ended._memos
        assert [period for _, period in memos.counts] == [7200, 10800]
        assert [len(ranking.ends) for ranking in memos.rankings.values()] == [2, 2]

    asyncio.run(run())
