"""A change to more jobs than fit a turn is made in slices, and is still all or nothing."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

from dibs.control.drafting.spec import redraft
from dibs.control.jobs import (
    actions,
    admission,
    approvals,
    group_approvals,
    restore_holds,
    roll_forward,
)
from dibs.control.jobs.admission import Idempotency
from dibs.control.jobs.edits import group_edits, job_edits, reorder
from dibs.control.jobs.edits.group_edits import GroupEdit
from dibs.control.jobs.staging import Overtaken, in_this_turn
from dibs.control.loop import commands
from dibs.control.notifications import templates
from dibs.control.policy import approval_rules, budgets
from dibs.control.queues import apply
from dibs.control.state.bulk import steps
from dibs.control.state.bulk.changes import Unsettled
from dibs.control.state.bulk.steps import at_once
from dibs.manifests.queues import read_manifests
from dibs.model.approvals import EXPIRY_SECONDS
from dibs.model.bulk_changes import hold_key
from dibs.model.errors import DibsError, NoRoom, Rejected, Unavailable, WrongState
from dibs.model.group import GroupRef
from dibs.model.job import Dependency, JobFilter
from dibs.model.notifications import Destination
from dibs.model.states import UNFINISHED
from dibs.model.submission import Edit, JobOptions, Submission
from tests.support.rig import ALICE, BOB, Rig
from tests.support.services import Served
from tests.support.sql import sql

SLICE, SIZE = 3, 10
SWEEP = {"command": ["true"], "cwd": "/", "gpus": 1, "array": f"1-{SIZE}", "time_limit": "1h"}


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "SLICE_JOBS", SLICE)
    monkeypatch.setattr(commands, "_BETWEEN_SLICES_SECONDS", 0)
    return Rig(tmp_path, cancel_settle_seconds=0)


def served(rig, ask):
    """Returns what a request to the real services gives, and has the rig take over again."""

    async def run():
        return await ask(Served(rig).service)

    try:
        return asyncio.run(run())
    finally:
        rig.restart()
        rig.finish_bulk_changes()


def stored(rig):
    with rig.store.read() as reader:
        return reader.jobs(JobFilter(), newest=False)


def sweep(rig, **options):
    group, ids = rig.sweep(**SWEEP | options)
    return GroupRef(group, rig.job(ids[0])), ids


def begin(rig, use_case, *args):
    """Commits a change, and applies no slice that its commit does not."""
    (result,) = rig.controller.turn([lambda state: use_case(state, ALICE, *args)])
    if isinstance(result, Exception):
        raise result
    assert rig.state.bulk.underway
    return result


def submit(state, caller, drafts, once=None):
    return in_this_turn(state, at_once(admission.prepare(state, caller, drafts, once)))


def begin_sweep(rig, **options):
    return begin(rig, submit, rig.drafts(**SWEEP | options)).jobs


def facts(rig):
    return [
        (j.status, j.held, j.effective_priority, j.order, j.spec, j.retry_of, j.awaits)
        for j in stored(rig)
    ]


def editing(**options):
    return lambda service, group: service.editing.edit(ALICE, group, Edit(**options))


def move_last_ahead(service, group):
    last = service.queries.job([*service.ask(lambda state, _: state.jobs, ALICE)][-1])
    return service.editing.edit(ALICE, last, Edit(before=group.id))


CHANGES = {
    "submit": ({}, lambda s, _: s.submissions.submit(ALICE, Submission(**SWEEP), "key")),
    "hold": ({}, lambda s, group: s.do(actions.set_group_held, ALICE, group, True)),
    "release": ({"hold": True}, lambda s, g: s.do(actions.set_group_held, ALICE, g, False)),
    "priority": ({}, lambda s, group: s.do(actions.set_group_priority, ALICE, group, 25)),
    "cancel": ({}, lambda s, group: s.cancel(ALICE, [group])),
    "edit": ({}, editing(retries=2, env={"A": "b"})),
    "edit, rename and limit": ({}, editing(retries=2, name="run-{index}", max_parallel=2)),
    "annotate": ({}, editing(annotations={"a": "b"})),
    "move": ({}, move_last_ahead),
    "approve": (
        {"requires_approval": True},
        lambda s, group: s.do_in_steps(group_approvals.answer_group, ALICE, group, True, None),
    ),
    "retry": (
        {"cancelled": True},
        lambda s, g: s.retries.retry_group(ALICE, g.id, False, JobOptions(max_parallel=2), None),
    ),
}


class Killed(BaseException):
    pass


@pytest.mark.sqlite_only
@pytest.mark.parametrize("name", CHANGES)
def test_a_kill_after_any_commit_leaves_what_one_turn_would_or_nothing(tmp_path, monkeypatch, name):
    options, change = CHANGES[name]
    monkeypatch.setattr(commands, "_BETWEEN_SLICES_SECONDS", 0)
    monkeypatch.setattr("secrets.token_hex", lambda size: "ab" * size)  # so that ids are the same

    def outcome(slice_jobs, commits):
        """Returns the jobs before and after the change, and how many commits it has made."""
        monkeypatch.setattr(steps, "SLICE_JOBS", slice_jobs)
        (folder := tmp_path / f"{slice_jobs}-{commits}").mkdir()
        rig, made = Rig(folder), []
        rig.submit()
        group, _ = sweep(rig, **{k: v for k, v in options.items() if k != "cancelled"})
        rig.submit(time_limit="1h")
        if options.get("cancelled"):
            rig.run(actions.cancel_named, [group])
        before = facts(rig)

        def commit(service, changes, commit=rig.store.commit):
            if len(made) == commits:
                service._loop.after_turn.clear()  # a dead server begins nothing more
                asyncio.get_running_loop().stop()
                raise Killed
            made.append(commit(changes))

        async def ask(service):
            rig.store.commit = partial(commit, service)
            await change(service, group)

        with suppress(Killed, RuntimeError):
            served(rig, ask)
        assert sql(rig.db, "SELECT key FROM records WHERE kind LIKE 'bulk%'") == []
        return before, facts(rig), len(made)

    before, whole, commits = outcome(1000, None)
    assert whole != before
    assert commits == 1
    _, sliced, commits = outcome(SLICE, None)
    assert sliced == whole
    ends = [outcome(SLICE, killed_after)[1] for killed_after in range(commits)]
    made = ends.index(whole)
    assert ends == [before] * made + [whole] * (commits - made)
    assert commits - made >= 3


@pytest.mark.both_databases
def test_no_turn_changes_more_than_a_slice(rig):
    rig.submit()
    touched = []

    async def ask(service):
        rig.store.after_commit.append(lambda changes: touched.append(len(changes.touched_jobs())))
        jobs = (await service.submissions.submit(ALICE, Submission(**SWEEP), None)).result
        group = GroupRef(jobs[0].group_id, jobs[0])
        await service.do(actions.set_group_held, ALICE, group, True)
        await service.editing.edit(ALICE, group, Edit(retries=1))
        return jobs, await service.cancel(ALICE, [group])

    jobs, cancelled = served(rig, ask)
    assert [job.array_index for job in jobs] == [*range(1, SIZE + 1)]
    assert [job.status for job in cancelled] == ["cancelled"] * SIZE
    assert (max(touched), sum(touched)) == (SLICE, 4 * SIZE)


@pytest.mark.both_databases
@pytest.mark.parametrize("restarts", [False, True])
def test_a_job_behind_a_sweep_that_is_being_cancelled_starts_and_none_of_the_sweep(rig, restarts):
    holder, (group, ids) = rig.submit(), sweep(rig)
    behind, others = rig.submit(time_limit="1h"), rig.submit(BOB)
    begin(rig, actions.cancel_named, [group])
    if restarts:
        rig.restart()
    rig.end(holder)
    assert rig.statuses(*ids, behind, others) == ["cancelled"] * SIZE + ["running", "pending"]


def test_a_cancel_stops_the_running_jobs_in_its_first_commit(rig):
    group, ids = sweep(rig, hold=True)
    rig.run(actions.set_held, ids[-1], False)
    begin(rig, actions.cancel_named, [group])
    assert rig.backend.stops == [ids[-1]]


def test_a_change_to_a_job_waits_for_the_change_to_its_sweep_but_a_cancel_does_not(rig):
    rig.submit()
    group, ids = sweep(rig)
    begin(rig, actions.set_group_held, group, True)
    with pytest.raises(Unsettled):
        begin(rig, actions.set_held, ids[-1], False)
    assert begin(rig, actions.cancel_named, [ids[-2]])[0].status == "cancelled"

    served(rig, lambda service: service.do(actions.set_held, ALICE, ids[-1], False))
    assert [rig.job(each).held for each in ids] == [True] * (SIZE - 2) + [False, False]


def test_a_cancel_of_a_sweep_that_is_still_being_added_takes_all_of_it(rig):
    rig.submit()
    first, *_ = begin_sweep(rig)
    served(rig, lambda service: service.cancel(ALICE, [GroupRef(first.group_id, first)]))
    assert [job.status for job in stored(rig)[1:]] == ["cancelled"] * SIZE


def test_a_repeated_submission_gets_all_of_the_jobs_and_makes_none(rig):
    async def twice(service):
        asked = (service.submissions.submit(ALICE, Submission(**SWEEP), "key") for _ in range(2))
        return [[job.id for job in each.result] for each in await asyncio.gather(*asked)]

    assert served(rig, twice) == [[job.id for job in stored(rig)]] * 2
    assert len(stored(rig)) == SIZE


def test_a_job_that_is_submitted_meanwhile_comes_after_the_whole_sweep(rig):
    begin(rig, submit, rig.drafts(**SWEEP), Idempotency("key", "1234"))
    late = rig.submit()
    assert stored(rig)[-1].id == late
    assert len({job.id for job in stored(rig)}) == SIZE + 1


@pytest.mark.parametrize(("exit_code", "status"), [(0, "pending"), (1, "cancelled")])
def test_the_jobs_that_are_added_later_see_the_end_of_what_they_follow(rig, exit_code, status):
    followed, _ = rig.submit(), rig.submit()
    begin_sweep(rig, after=[followed])
    rig.end(followed, exit_code=exit_code)
    assert [(job.status, bool(job.awaits)) for job in stored(rig)[2:]] == [
        (status, bool(exit_code))
    ] * SIZE


def test_followers_that_are_given_up_in_slices_keep_what_a_retry_needs(rig):
    followed = rig.submit()
    group, ids = sweep(rig, after=[followed])
    rig.end(followed, exit_code=1)
    assert {rig.job(each).awaits[0].on for each in ids} == {followed}
    retries = served(
        rig, lambda s: s.retries.retry_group(ALICE, group.id, False, JobOptions(), None)
    )
    assert rig.statuses(*(job.id for job in retries.result)) == ["cancelled"] * SIZE


def test_a_sweep_has_not_ended_while_jobs_are_to_be_added(rig, monkeypatch):
    failed = rig.submit()
    rig.end(failed, exit_code=1)
    summaries = []
    rig.do(lambda state: state.outbox.destinations.put(1, _saved_destination()))

    def summary(state, last, summary=templates.summary):
        summaries.append(notice := summary(state, last))
        return notice

    monkeypatch.setattr(templates, "summary", summary)
    begin_sweep(rig, after=[failed])
    rig.finish_bulk_changes()
    assert [f"{SIZE} cancelled" in notice.title for notice in summaries] == [True]


def test_approvers_are_asked_once_for_the_whole_sweep(rig):
    rig.do(lambda state: state.outbox.destinations.put(1, _saved_destination()))
    begin_sweep(rig, requires_approval=True)
    rig.finish_bulk_changes()
    (message,) = rig.state.outbox.messages.values()
    assert f"{SIZE} jobs" in str(message.notice)


def _saved_destination():
    return Destination(id=1, url="json://hooks.example", shown="json", user_id=ALICE.id)


def test_a_budget_counts_the_jobs_that_are_yet_to_be_added(rig):
    rig.submit(BOB)
    rig.run(budgets.set_budget, budgets.BudgetForm(user=ALICE.name, gpu_hours=SIZE + 0.5))
    begin_sweep(rig)
    rig.restart()
    with pytest.raises(Rejected, match=r"has 0\.5 GPU-hours left"):
        rig.submit(time_limit="1h")


@pytest.mark.parametrize("limit", ["budget", "daily jobs"])
def test_two_sweeps_that_are_checked_at_once_do_not_both_get_the_same_room(rig, limit):
    rig.submit(BOB)
    if limit == "budget":
        form = budgets.BudgetForm(user=ALICE.name, gpu_hours=SIZE + 2, action="approve")
        rig.run(budgets.set_budget, form)
    else:
        form = approval_rules.RuleForm(name="n", condition="daily_jobs_exceed", threshold=SIZE + 2)
        rig.run(approval_rules.add_rule, form)
    checked = at_once(admission.prepare(rig.state, ALICE, rig.drafts(**SWEEP), None))
    sweep(rig)
    with pytest.raises(Overtaken):
        rig.do(lambda state: in_this_turn(state, checked))
    served(rig, lambda service: service.submissions.submit(ALICE, Submission(**SWEEP), None))
    assert [job.status for job in stored(rig)].count("blocked") == SIZE - 2


def test_a_queue_that_jobs_are_yet_to_be_added_to_cannot_be_deleted(rig):
    rig.run(apply.apply, read_manifests('{"kind": "Queue", "metadata": {"name": "b"}}', "b"), False)
    one = {"command": ["true"], "gpus": 0}
    begin(rig, submit, rig.drafts(**one) * SIZE + rig.drafts(**one, queue="b"))
    with pytest.raises(DibsError, match="jobs"):
        begin(rig, apply.delete, "b")


def test_a_sweep_is_refused_whole_if_its_queue_closes_while_it_is_checked(rig):
    checked = at_once(admission.prepare(rig.state, ALICE, rig.drafts(**SWEEP), None))
    rig.run(apply.set_closed, "default", True)
    with pytest.raises(Rejected, match="closed"):
        rig.do(lambda state: in_this_turn(state, checked))
    assert stored(rig) == []


def test_an_edit_is_refused_whole_if_one_job_is_edited_while_it_is_checked(rig):
    rig.submit()
    group, ids = sweep(rig)

    async def both(service):
        whole = asyncio.ensure_future(service.editing.edit(ALICE, group, Edit(retries=1)))
        while not sql(rig.db, "SELECT key FROM records WHERE kind = 'bulk_slice'"):
            await asyncio.sleep(0)
        await service.editing.edit(ALICE, service.queries.job(ids[-1]), Edit(retries=5))
        await whole

    with pytest.raises(WrongState, match=f"{ids[-1]} was edited meanwhile"):
        served(rig, both)
    assert [rig.job(each).spec.retries for each in ids] == [0] * (SIZE - 1) + [5]
    assert sql(rig.db, "SELECT key FROM records WHERE kind LIKE 'bulk%'") == []


def test_on_a_full_disk_a_submission_says_that_it_is_stored_and_goes_on_later(rig, monkeypatch):
    async def ask(service):
        def require_room():
            if service.ask(lambda state, _: state.bulk.underway, ALICE) and len(stored(rig)) > 0:
                raise NoRoom("the disk is full")

        monkeypatch.setattr(rig.store.database, "require_room", require_room)
        await service.submissions.submit(ALICE, Submission(**SWEEP), None)

    with pytest.raises(NoRoom, match="full; the change is stored, and goes on"):
        served(rig, ask)
    assert len(stored(rig)) == SIZE


def test_an_error_in_one_job_of_a_slice_fails_that_job_alone(rig, monkeypatch):
    def add(state, actor, job, *rest, add=admission._add):
        if job.array_index == 5 and job.payload_digest:
            raise ZeroDivisionError
        add(state, actor, job, *rest)

    monkeypatch.setattr(admission, "_add", add)
    begin_sweep(rig)
    rig.finish_bulk_changes()
    assert [job.array_index for job in stored(rig) if job.status == "failed"] == [5]
    assert len(stored(rig)) == SIZE


def test_a_restored_copy_holds_the_jobs_that_it_had_yet_to_add(rig):
    rig.submit()
    begin_sweep(rig)
    (change_id,) = rig.state.bulk.underway
    rig.controller.turn([lambda state: state.restore_holds.put(hold_key(change_id), "restored")])
    rig.finish_bulk_changes()
    assert [job.held for job in stored(rig)[1 + SLICE :]] == [True] * (SIZE - SLICE)
    assert rig.run(restore_holds.release) == SIZE - SLICE
    assert not rig.state.restore_holds


def test_no_job_starts_after_its_window_has_closed_though_its_slice_is_to_come(rig):
    holder = rig.submit()
    _, ids = sweep(rig, window="08:00-09:00", timezone="UTC")  # the rig's clock says 08:00
    rig.clock.advance(3601)
    rig.end(holder)
    assert rig.statuses(*ids) == ["pending"] * SIZE
    rig.wait(23 * 3600)
    assert rig.statuses(*ids) == ["running"] + ["pending"] * (SIZE - 1)


def test_changes_take_turns_so_that_a_small_one_does_not_wait_for_a_large_one(rig):
    rig.submit()
    (large, _), (small, ids) = sweep(rig, array="1-30"), sweep(rig, array=f"1-{2 * SLICE}")
    begin(rig, actions.set_group_held, large, True)
    begin(rig, actions.set_group_held, small, True)
    for _ in range(4):
        rig.controller.turn([roll_forward.advance])
    assert all(rig.job(each).held for each in ids)
    assert rig.state.bulk.underway


@pytest.mark.both_databases
def test_the_counts_in_memory_of_a_large_group_are_those_of_the_store(rig):
    group, ids = sweep(rig)
    rig.end(ids[0])
    rig.end(ids[1], exit_code=1)
    rig.run(actions.cancel_named, ids[-2:])
    expected = {"completed": 1, "failed": 1, "running": 1, "pending": SIZE - 5, "cancelled": 2}
    assert rig.state.count_members(group.id) == expected

    async def retry(service):
        await service.retries.retry_group(ALICE, group.id, False, JobOptions(), None)
        return service.ask(lambda state, _: state.count_members(group.id), ALICE)

    expected = {"completed": 1, "running": 1, "pending": SIZE - 2}
    assert served(rig, retry) == rig.state.count_members(group.id) == expected


@pytest.mark.parametrize(
    ("options", "change", "word"),
    [
        ({}, lambda group: (actions.set_group_held, group, True), "held"),
        ({"hold": True}, lambda group: (actions.set_group_held, group, False), "released"),
        ({}, lambda group: (actions.cancel_named, [group]), "cancelled"),
        ({}, lambda group: (actions.set_group_priority, group, 25), "changed"),
    ],
)
def test_a_job_that_a_change_has_yet_to_reach_says_what_is_coming(rig, options, change, word):
    group, ids = sweep(rig, **options)
    begin(rig, *change(group))

    async def reasons(service):
        def last():
            return service.queries.wait_status(service.queries.job(ids[-1])).reason

        during = last()
        while service.ask(lambda state, _: state.bulk.underway, ALICE):
            await asyncio.sleep(0)
        return during, last()

    during, after = served(rig, reasons)
    assert during.code == "changing"
    assert during.message == f"it is about to be {word}, with many others"
    assert after is None if word == "cancelled" else after.code != "changing"


def test_a_restart_amid_a_new_max_parallel_leaves_no_job_behind(rig):
    holder, (group, ids) = rig.submit(), sweep(rig, max_parallel=1)
    checked = at_once(group_edits.check(rig.state, group.id, GroupEdit(max_parallel=2)))
    begin(rig, group_edits.change, checked)
    rig.restart()
    rig.finish_bulk_changes()
    rig.end(holder)
    for job_id in ids:
        assert rig.statuses(job_id) == ["running"]
        rig.end(job_id)


@pytest.mark.parametrize("size", [2, SIZE])
def test_a_sweep_can_be_rejected_though_its_budget_is_overdrawn(rig, size):
    rig.submit(time_limit="2h")
    group, ids = sweep(rig, array=f"1-{size}", requires_approval=True)
    rig.run(budgets.set_budget, budgets.BudgetForm(user=ALICE.name, gpu_hours=1))
    rig.run_in_steps(group_approvals.answer_group, group, False, None)
    assert rig.statuses(*ids) == ["failed"] * size


def test_no_request_expires_once_its_sweep_has_been_approved(rig):
    rig.submit()
    group, ids = sweep(rig, requires_approval=True)
    approved = at_once(group_approvals.answer_group(rig.state, ALICE, group, True, None))
    begin(rig, lambda state, _: in_this_turn(state, approved))
    rig.wait(EXPIRY_SECONDS + 1)
    assert rig.statuses(*ids) == ["pending"] * SIZE


@pytest.mark.both_databases
def test_a_purge_amid_a_submission_leaves_the_later_jobs_their_dependencies(rig):
    followed = rig.submit()
    added = begin_sweep(rig, after=[followed])
    rig.controller.turn([lambda state: actions.purge(state, ALICE, added)])
    rig.finish_bulk_changes()
    rig.restart()
    assert [(job.status, job.awaits) for job in stored(rig)[1:]] == [
        ("pending", (Dependency(followed),))
    ] * (SIZE - SLICE)


def test_a_retry_of_a_sweep_that_is_being_cancelled_takes_all_of_it(rig):
    rig.submit()
    group, _ = sweep(rig, array="1-60")
    begin(rig, actions.cancel_named, [group])
    retries = served(
        rig, lambda s: s.retries.retry_group(ALICE, group.id, False, JobOptions(), None)
    )
    assert len(retries.result) == 60


WAITS = {
    "group": lambda service, group: service.groups.wait(group, 5),
    "outcome": lambda service, group: service.result_of(ALICE, group.id),
    "all": lambda service, _: service.unreported(ALICE),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_covers_the_jobs_that_are_yet_to_be_added(rig, name):
    failed = rig.submit()
    rig.end(failed, exit_code=1)
    first, *_ = begin_sweep(rig, array="1-60", after=[failed])
    found = served(rig, lambda service: WAITS[name](service, GroupRef(first.group_id, first)))
    assert (len(found.job_ids) - 1 if name == "all" else found.counts["cancelled"]) == 60


def check_edit(rig, job_ids, group_id=None, **options):
    """Returns an edit that has been checked, and is yet to be committed."""
    edit, made = Edit(**options), []
    for job in map(rig.state.jobs.get, job_ids):
        draft = redraft(job.spec, rig.state.payload(job), edit, rig.context(edit))
        made.append(job_edits.Revision(job.id, job.spec, job.payload_digest, draft))
    return at_once(job_edits.prepare(rig.state, ALICE, made, edit, None, group_id))


def commit(rig, checked):
    return rig.do(lambda state: in_this_turn(state, checked))


@pytest.fixture
def size_rule(rig):
    """A sweep may grow by five hours without approval."""
    rig.submit()
    form = approval_rules.RuleForm(condition="gpu_hours_exceed", threshold=SIZE + 5)
    rig.run(approval_rules.add_rule, form)


@pytest.mark.usefixtures("size_rule")
def test_edits_that_are_checked_at_once_do_not_take_a_sweep_past_a_rule_on_its_size(rig):
    _, ids = sweep(rig)
    first, second = (check_edit(rig, [job_id], time_limit="5h") for job_id in ids[:2])
    commit(rig, first)
    with pytest.raises(Overtaken, match="size"):
        commit(rig, second)
    commit(rig, check_edit(rig, ids[1:2], time_limit="5h"))
    assert rig.statuses(*ids[:2]) == ["pending", "blocked"]


@pytest.mark.usefixtures("size_rule")
def test_an_edit_is_not_judged_by_the_part_of_its_sweep_that_has_been_added(rig):
    first, *_ = begin_sweep(rig)
    with pytest.raises(Unsettled):
        check_edit(rig, [first.id], time_limit="8h")
    served(rig, lambda service: service.editing.edit(ALICE, first, Edit(time_limit="8h")))
    assert rig.statuses(first.id) == ["blocked"]


def test_an_edit_of_one_job_does_not_get_room_that_was_taken_while_it_was_checked(rig):
    rig.submit(BOB)
    rig.run(budgets.set_budget, budgets.BudgetForm(user=ALICE.name, gpu_hours=SIZE + 5))
    checked = check_edit(rig, sweep(rig)[1][:1], time_limit="5h")
    rig.submit(time_limit="4h")
    with pytest.raises(Overtaken, match="budget"):
        commit(rig, checked)


def test_an_edit_of_one_job_is_not_lost_if_the_job_starts_while_it_is_checked(rig):
    holder, (_, ids) = rig.submit(), sweep(rig)
    checked = check_edit(rig, ids[:1], time_limit="5h")
    rig.end(holder)
    with pytest.raises(Overtaken, match=ids[0]):
        commit(rig, checked)


def test_no_circle_is_closed_through_a_job_whose_edit_is_still_to_come(rig):
    rig.submit()
    single, (group, ids) = rig.submit(), sweep(rig)
    checked = check_edit(rig, ids, group.id, after=[single])
    begin(rig, lambda state, _: in_this_turn(state, checked))
    with pytest.raises(Unsettled):
        check_edit(rig, [single], after=ids[-1:])
    rig.finish_bulk_changes()
    with pytest.raises(Rejected, match="each would wait for the other"):
        check_edit(rig, [single], after=ids[-1:])


def test_a_sweep_is_refused_plainly_if_its_queue_is_deleted_between_two_steps(rig):
    rig.run(apply.apply, read_manifests('{"kind": "Queue", "metadata": {"name": "b"}}', "b"), False)
    drafts = rig.drafts(**SWEEP, queue="b")
    checking = admission.prepare(rig.state, ALICE, drafts, None)
    for _ in range(2 * (SIZE // SLICE) + 1):  # into the third pass, which checks the queue
        next(checking)
    rig.run(apply.delete, "b")
    with pytest.raises(Rejected, match="no queue"):
        commit(rig, at_once(checking))


def test_a_sweep_can_be_moved_though_one_of_its_jobs_starts_while_that_is_checked(rig):
    holder, single, (_, ids) = rig.submit(), rig.submit(time_limit="1h", hold=True), sweep(rig)
    movers = [rig.state.jobs[each] for each in ids]
    rig.end(holder)
    rig.run_in_steps(reorder.prepare, movers, single)
    assert list(rig.state.scheduler.waiting) == [*ids[1:], single]


def test_on_a_full_disk_a_cancel_goes_on_past_a_submission_that_cannot(rig, monkeypatch):
    def require_room():
        raise NoRoom("the disk is full")

    rig.submit()
    group, ids = sweep(rig)
    begin_sweep(rig)
    begin(rig, actions.cancel_named, [group])
    monkeypatch.setattr(rig.store.database, "require_room", require_room)
    results = [rig.controller.turn([roll_forward.advance])[0] for _ in range(5)]
    assert [isinstance(each, NoRoom) for each in results] == [False] * 4 + [True]
    assert rig.statuses(*ids) == ["cancelled"] * SIZE


def test_an_approver_is_told_of_the_jobs_that_are_yet_to_be_added(rig):
    first, *_ = begin_sweep(rig, requires_approval=True)
    asked = approvals.question_about(rig.state, first)
    assert asked.jobs < SIZE
    assert asked.summary.endswith(f", and {SIZE - asked.jobs} more still being added")
    rig.finish_bulk_changes()
    asked = approvals.question_about(rig.state, first)
    assert (asked.jobs, "more" in asked.summary) == (SIZE, False)


def test_a_change_to_a_job_waits_for_its_sweeps_change_behind_another_sweeps(rig):
    rig.submit()
    (other, _), (own, ids) = sweep(rig), sweep(rig)
    begin(rig, actions.set_group_held, other, True)
    begin(rig, actions.set_group_held, own, True)
    with pytest.raises(Unsettled):
        begin(rig, actions.set_held, ids[-1], False)


@pytest.mark.parametrize(
    ("namesake", "before", "stated"),
    [
        ("x", {"name": "x"}, {"one_at_a_time": True}),
        ("x2", {"name": "x{index}"}, {"one_at_a_time": True}),
        ("x9", {"name": "y", "one_at_a_time": True}, {"name": "x{index}"}),
    ],
)
def test_a_sweep_is_not_retried_in_turn_with_a_namesake_that_follows_it(
    rig, namesake, before, stated
):
    earlier, (group, ids) = rig.submit(name=namesake, at="+1h"), sweep(rig, **before)
    following = Edit(after_any=[group.id])
    served(rig, lambda s: s.editing.edit(ALICE, rig.job(earlier), following))
    for job in ids[:2]:
        rig.end(job, exit_code=1)
    options = JobOptions(**stated)
    with pytest.raises(Rejected, match="each would wait for the other"):
        served(rig, lambda s: s.retries.retry_group(ALICE, group.id, False, options, None))


def test_a_sweep_is_not_retried_after_a_job_that_waits_for_any_of_its_names(rig):
    group, ids = sweep(rig, name="x{index}")
    later = rig.submit(name="x2", one_at_a_time=True, at="+1h")
    for job in ids[:2]:
        rig.end(job, exit_code=1)
    options = JobOptions(after=[later])
    with pytest.raises(Rejected, match="each would wait for the other"):
        served(rig, lambda s: s.retries.retry_group(ALICE, group.id, False, options, None))


async def hold_up_sweep(rig, service, monkeypatch, **options):
    """Returns a sweep of which a nearly full disk has taken only the first slice."""

    def commit(changes, commit=rig.store.commit):
        if any((job.array_index or 0) > SLICE for job in changes.new_jobs.values()):
            raise NoRoom("the disk is full")
        commit(changes)

    monkeypatch.setattr(rig.store, "commit", commit)
    monkeypatch.setattr(commands, "_FIRST_RETRY_SECONDS", 3600)
    with pytest.raises(NoRoom, match="the change is stored"):
        await service.submissions.submit(ALICE, Submission(**SWEEP | options), None)
    return GroupRef((last := stored(rig)[-1]).group_id, last)


def test_a_large_cancel_passes_a_submission_whose_commits_fail(rig, monkeypatch):
    rig.submit()
    group, ids = sweep(rig)

    async def ask(service):
        await hold_up_sweep(rig, service, monkeypatch)
        await asyncio.wait_for(service.cancel(ALICE, [group]), 20)
        return rig.statuses(*ids)

    assert served(rig, ask) == ["cancelled"] * SIZE


@pytest.mark.parametrize("options", [{}, {"requires_approval": True}])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_sweep_that_a_full_disk_holds_up_can_be_cancelled(rig, monkeypatch, is_named, options):
    other = rig.submit(BOB)

    async def ask(service):
        group = await hold_up_sweep(rig, service, monkeypatch, **options)
        if is_named:
            return await asyncio.wait_for(service.cancel(ALICE, [group]), 20)
        return await asyncio.wait_for(service.cancel_all(ALICE, UNFINISHED, ALICE.id), 20)

    assert len(served(rig, ask)) == SLICE
    assert [job.status for job in stored(rig)] == ["running"] + ["cancelled"] * SIZE
    assert (list(rig.backend.launches), rig.state.approvals) == ([other], {})


def test_a_deletion_that_is_cut_short_says_so_and_changes_no_outcome(rig):
    group, ids = sweep(rig)
    for job in ids:
        rig.end(job, exit_code=int(job == ids[-1]))

    def commit(changes, commit=rig.store.commit):
        if changes.deleted_jobs and len(stored(rig)) < SIZE:
            raise Unavailable("the database is locked")
        commit(changes)

    rig.store.commit = commit
    with pytest.raises(Unavailable, match=f"locked; {SIZE - SLICE} jobs not deleted yet"):
        served(rig, lambda service: service.delete_group(ALICE, group))
    assert [job.id for job in stored(rig)] == ids[:-SLICE]
    assert rig.state.count_members(group.id) == {"failed": 1, "completed": SIZE - 1}
    assert rig.statuses(follower := rig.submit(after=[group.id])) == ["cancelled"]
    assert served(rig, lambda service: service.delete_group(ALICE, group)) == SIZE - SLICE
    assert [job.id for job in stored(rig)] == [follower]


def test_a_request_that_is_cancelled_while_it_stages_leaves_no_task_and_no_slice(rig):
    def slices():
        return sql(rig.db, "SELECT key FROM records WHERE kind LIKE 'bulk%'")

    async def ask(service):
        asking = asyncio.create_task(service.submissions.submit(ALICE, Submission(**SWEEP), None))
        while not slices():
            await asyncio.sleep(0)
        at_its_end = []
        asking.cancel()
        asyncio.get_running_loop().call_soon(lambda: at_its_end.extend(asyncio.all_tasks()))
        while slices():
            await asyncio.sleep(0)
        return set(at_its_end) - {asking, asyncio.current_task()}

    assert served(rig, ask) == set()
    assert stored(rig) == []
