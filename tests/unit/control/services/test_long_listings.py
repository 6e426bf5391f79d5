"""Listings of a long backlog or a large sweep are right, and let others in as they go."""

import asyncio
import csv
import json
import random

import pytest

from dibs.control.jobs import actions
from dibs.control.services import pacing, queue_order, sweep_tables
from dibs.control.services.sweep_tables import TableRequest
from dibs.model.group import GroupRef
from dibs.model.states import Status
from dibs.model.submission import JobOptions
from tests.support.rig import ALICE, BOB, Rig
from tests.support.services import Served, counting_calls


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, "a100:2", cpu_job_max_concurrent=None, cancel_settle_seconds=0)


@pytest.mark.parametrize("at_once", [3, 2000])
def test_any_choice_of_jobs_comes_in_the_queues_order(rig, monkeypatch, at_once):
    monkeypatch.setattr(queue_order, "_AT_ONCE", at_once)
    monkeypatch.setattr(pacing, "_AT_A_TIME", at_once)
    chance = random.Random(0)
    for _ in range(12):
        options = {"priority": chance.choice((0, 10)), "hold": chance.random() < 0.3}
        rig.submit(chance.choice((ALICE, BOB)), requires_approval=chance.random() < 0.2, **options)
        rig.sweep(array="1-3", gpus=1, **options)
    state = rig.state
    running = sorted(state.scheduler.running, key=lambda job_id: state.jobs[job_id].number)
    blocked = [approval.job_id for approval in state.approvals.values()]
    in_order = [state.jobs[i] for i in (*running, *state.scheduler.waiting, *blocked)]
    assert running
    assert blocked
    for _ in range(60):
        users = chance.choice(({ALICE.id}, {BOB.id}, {ALICE.id, BOB.id}))
        statuses = chance.sample([Status.RUNNING, Status.PENDING, Status.BLOCKED], 2)
        most, folded = chance.choice((1, 5, 99)), chance.random() < 0.5
        among = chance.choice((None, {job.id for job in chance.sample(in_order, 20)}))

        def wanted(kind, users=users, statuses=statuses):
            return kind.user_id in users and kind.status in statuses

        expected = {}
        for job in filter(wanted, in_order):
            if among is None or job.id in among:
                expected.setdefault((folded and job.group_id) or job.id, job)
        found = asyncio.run(queue_order.first_in_order(state, wanted, most, folded, among))
        assert found == list(expected.values())[:most]


def test_a_long_pass_lets_other_work_in(monkeypatch):
    monkeypatch.setattr(pacing, "_SLICE_SECONDS", -1)
    monkeypatch.setattr(pacing, "_AT_A_TIME", 1)

    async def run(paced):
        noted = []
        asyncio.get_running_loop().call_soon(noted.append, "other")
        await paced(noted.append, [1, 2])
        return noted

    assert asyncio.run(run(pacing.map_paced)) == [1, "other", 2]
    assert asyncio.run(run(pacing.filter_paced)) == [1, "other", 2]


def test_top_and_the_queues_cost_the_same_behind_ten_times_the_sweep(tmp_path):
    async def work(size):
        (folder := tmp_path / str(size)).mkdir()
        rig = Rig(folder, "a100:2")
        (group, ids), behind = rig.sweep(array=f"1-{size}", gpus=1), rig.submit(BOB)
        service = Served(rig).service
        service.queries.nudge_forecast = lambda: asyncio.sleep(0)
        with counting_calls() as calls:
            rows = await service.queries.rows_in_queue_order(ALICE, 300)
            root, *_ = service.queues.all()
        assert {row.id for row in rows} == {*ids[:3], behind}
        assert (root.running, root.pending) == (2, size - 1)
        assert service.queries.count_waiting(group) == size - 2
        return calls.total()

    assert asyncio.run(work(1100)) < asyncio.run(work(110)) + 200


@pytest.fixture
def by_loss(rig):
    """A request for a sweep of six, whose losses fall; and its jobs in that order."""
    group, ids = rig.sweep(array="1-6", gpus=0)
    for nth, job_id in enumerate(ids):
        result = {"loss": 9 - nth} if nth else {"loss": 9, "note": "é"}
        rig.end(job_id, result=json.dumps(result).encode())
    return TableRequest(GroupRef(group, rig.job(ids[0])), sort="result.loss"), ids[::-1]


@pytest.mark.both_databases
def test_a_csv_in_many_pieces_is_in_order_and_marked_for_a_late_accent(rig, by_loss, monkeypatch):
    for name in ("_ROWS_AT_A_TIME", "_MOST_BYTES_IN_MEMORY", "_PIECE_BYTES"):
        monkeypatch.setattr(sweep_tables, name, 4)
    request, ids = by_loss

    async def export():
        return b"".join(await Served(rig).service.sweep_tables.as_csv(request)).decode()

    text = asyncio.run(export())
    assert (text[0], text.count("\ufeff")) == ("\ufeff", 1)
    rows = list(csv.DictReader(text[1:].splitlines()))
    assert [row["job_id"] for row in rows] == ids
    assert [row["note"] for row in rows] == [""] * 5 + ["é"]


def test_the_pages_of_a_sorted_listing_share_one_sorting(rig, by_loss, monkeypatch):
    monkeypatch.setattr(sweep_tables, "MAX_PAGE_ROWS", 2)
    sortings, outline = [], sweep_tables._outline
    monkeypatch.setattr(
        sweep_tables, "_outline", lambda *a, **k: sortings.append(1) or outline(*a, **k)
    )
    request, ids = by_loss

    async def run():
        service = Served(rig).service

        async def page(offset, asked=request):
            jobs, _ = await service.sweep_tables.jobs(ALICE, asked, 2, offset)
            return [job.id for job in jobs]

        assert [*await page(0), *await page(2), *await page(4)] == ids
        assert len(sortings) == 1
        await page(0)
        assert await page(2, request._replace(sort="-loss")) == ids[::-1][2:4]
        await page(0)
        await service.do(actions.delete, ALICE, ids[2])
        assert await page(2) == ids[3:5]

    asyncio.run(run())


@pytest.mark.both_databases
def test_a_list_has_each_group_once_where_its_newest_ended_job_is(rig):
    rows, groups = [], []
    for size in (1, 7, 2, 9):
        rows.append(rig.submit(hold=True))
        groups.append(rig.sweep(array=f"1-{size}", hold=True))
        rows.append(groups[-1][0])
    rig.run(actions.cancel_named, list(rig.state.jobs))

    async def run():
        service = (served := Served(rig)).service
        # Its retries have numbers beyond other jobs, which must not be passed over with them.
        for job_id in groups[1][1]:
            await service.retries.retry(ALICE, job_id, JobOptions(), None)
            await served.end(*served.loop.state.jobs)
        await service.retries.retry(ALICE, groups[2][1][0], JobOptions(), None)
        expected = list(dict.fromkeys([groups[2][0], groups[1][0], *reversed(rows)]))
        for limit in range(1, 10):
            listed = await service.groups.in_queue_order(ALICE, limit)
            assert [row.id for row in listed] == expected[:limit]

    asyncio.run(run())
