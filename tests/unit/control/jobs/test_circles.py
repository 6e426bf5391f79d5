"""An edit or a retry is refused if, and only if, jobs would then wait for each other."""

import asyncio
import random
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

import pytest
from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting.spec import redraft
from dibs.control.jobs import actions, admission, circles
from dibs.control.jobs.edits import job_edits
from dibs.control.jobs.staging import Overtaken, in_this_turn
from dibs.control.loop import commands
from dibs.control.state.bulk import steps
from dibs.control.state.bulk.changes import Unsettled
from dibs.control.state.bulk.steps import at_once
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.errors import Rejected
from dibs.model.group import GroupRef
from dibs.model.job import Dependency
from dibs.model.submission import Edit, JobOptions
from tests.support.rig import ALICE, BOB, Rig
from tests.support.services import Served, counting_calls
from tests.unit.control.jobs.test_bulk_changes import begin, begin_sweep, check_edit, commit

CIRCLE = "each would wait for the other"


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "SLICE_JOBS", 3)
    monkeypatch.setattr(commands, "_BETWEEN_SLICES_SECONDS", 0)
    return Rig(tmp_path, cpu_job_max_concurrent=None, cancel_settle_seconds=0)


def edit(rig, target, **options):
    """Edits a job or a group, by its id."""
    members = list(rig.state.unfinished_ids(target))
    commit(rig, check_edit(rig, members or [target], target if members else None, **options))


def begin_edit(rig, group, **options):
    checked = check_edit(rig, list(rig.state.unfinished_ids(group)), group, **options)
    begin(rig, lambda state, _: in_this_turn(state, checked))


def test_a_sweep_can_be_renamed_though_another_job_runs_between_two_of_its_own(rig):
    group, (first, second) = rig.sweep(array="1-2", hold=True)
    edit(rig, second, after=[rig.submit(after=[first])])
    edit(rig, group, name="x")
    assert rig.job(second).spec.name == "x"


def test_a_job_can_leave_its_name_and_follow_a_former_namesake_in_one_edit(rig):
    first, second = (rig.submit(name="x", one_at_a_time=True, hold=True) for _ in range(2))
    edit(rig, first, name="y", after=[second])
    assert [each.on for each in rig.job(first).awaits] == [second]


def test_a_job_waits_only_for_those_of_a_sweeps_jobs_that_have_its_name(rig):
    _, (first, second) = rig.sweep(array="1-2", name="x{index}", hold=True)
    later = rig.submit(name="x1", one_at_a_time=True)
    edit(rig, second, after=[later])
    with pytest.raises(Rejected, match=f"cannot follow {later}, which .* named 'x1': {CIRCLE}"):
        edit(rig, first, after=[later])


def test_a_running_sweep_cannot_take_a_name_under_which_it_could_not_run_again(rig):
    earlier = rig.submit(name="x", hold=True)
    group, ids = rig.sweep(array="1-2", name="y", one_at_a_time=True, gpus=0, retries=1)
    edit(rig, earlier, after=[group])
    assert rig.statuses(*ids) == ["running"] * 2
    with pytest.raises(Rejected, match=f"among the jobs named 'x': {CIRCLE}"):
        edit(rig, group, name="x")


@pytest.mark.parametrize("change", ["submission", "name", "one_at_a_time"])
def test_no_circle_is_closed_through_a_sweeps_job_that_is_yet_to_take_its_turn(rig, change):
    earlier = rig.submit(name="x9", hold=True)
    options = {"name": "x{index}", "one_at_a_time": True}
    if change == "submission":
        group = begin_sweep(rig, **options, hold=True)[0].group_id
    else:
        last = {change: options.pop(change)}
        group, _ = rig.sweep(array="1-10", **{"name": "y"} | options, hold=True)
        begin_edit(rig, group, **last)
    with pytest.raises(Unsettled):
        edit(rig, earlier, after=[group])
    rig.finish_bulk_changes()
    with pytest.raises(Rejected, match=CIRCLE):
        edit(rig, earlier, after=[group])


def test_no_circle_is_closed_through_a_namesake_that_is_yet_to_get_its_name(rig):
    group, ids = rig.sweep(array="1-10", name="y", hold=True)
    later, other = rig.submit(name="x9", hold=True), rig.submit(BOB, name="x9", hold=True)
    edit(rig, ids[8], after=[later])
    begin_edit(rig, group, name="x{index}")
    with pytest.raises(Unsettled):
        edit(rig, later, one_at_a_time=True)
    check_edit(rig, [other], one_at_a_time=True)
    rig.finish_bulk_changes()
    with pytest.raises(Rejected, match=CIRCLE):
        edit(rig, later, one_at_a_time=True)


def test_two_edits_that_are_checked_at_once_do_not_close_a_circle(rig):
    single, (group, ids) = rig.submit(hold=True), rig.sweep(array="1-10", hold=True)
    checked = check_edit(rig, ids, group, after=[single])
    edit(rig, single, after=[group])
    with pytest.raises(Rejected, match=CIRCLE):
        commit(rig, checked)


def test_a_retry_of_what_an_edit_names_does_not_close_a_circle_while_that_is_checked(rig):
    single, (group, ids) = rig.submit(), rig.sweep(array="1-10", hold=True)
    checked = check_edit(rig, ids, group, after_any=[single])
    rig.end(single, exit_code=1)
    (draft,) = rig.drafts(command=["true"], after=[group])
    rig.run(admission.admit, [replace(draft, retry_of=single)], None)
    with pytest.raises(Overtaken):
        commit(rig, checked)


def test_the_commit_of_an_edit_does_not_search_through_a_larger_sweeps_names(tmp_path):
    def work(size):
        (folder := tmp_path / str(size)).mkdir()
        rig, options = Rig(folder), {"array": f"1-{size}", "name": "x{index}", "hold": True}
        single = rig.submit(hold=True)
        rig.sweep(**options)
        group, _ = rig.sweep(**options, one_at_a_time=True)
        checked = check_edit(rig, [single], after=[group])
        with counting_calls() as calls:
            commit(rig, checked)
        return calls.total()

    smaller = work(10)
    assert work(60) < smaller + 20


@pytest.fixture
def long_search(rig, monkeypatch):
    """A job, a sweep, and a checked edit of the job whose search is too long for one turn."""
    monkeypatch.setattr(circles, "_STEPS_IN_COMMIT", 2)
    single = rig.submit(hold=True)
    group, ids = rig.sweep(array="1-20", name="x{index}", one_at_a_time=True, hold=True)
    return single, ids, check_edit(rig, [single], after=[group])


def test_a_commit_does_not_search_again_for_edits_that_cannot_close_its_circle(rig, long_search):
    single, ids, checked = long_search
    theirs = rig.submit(BOB, hold=True)
    edit(rig, theirs, after=[single], one_at_a_time=True, name="x1")
    edit(rig, rig.submit(hold=True), name="x1")
    with counting_calls() as calls:
        commit(rig, checked)
    assert not calls["_follow"]
    with pytest.raises(Rejected, match=CIRCLE):
        edit(rig, ids[-1], after=[theirs])


def test_a_long_search_that_an_edit_has_overtaken_is_made_again_in_steps(rig, long_search):
    single, ids, checked = long_search
    edit(rig, ids[-1], after=[single])
    with pytest.raises(Overtaken):
        commit(rig, checked)
    with pytest.raises(Rejected, match=CIRCLE):
        edit(rig, single, after=[rig.job(ids[0]).group_id])


@pytest.mark.parametrize("through", ["job", "job of a sweep", "sweep", "namesake"])
def test_a_commit_finds_the_circle_that_an_edit_of_anothers_job_has_closed(rig, through):
    single, lone = rig.submit(hold=True), rig.submit(BOB, name="y", hold=True)
    group, ids = rig.sweep(BOB, array="1-2", hold=True)
    awaited, edited = {
        "job": (lone, lone),
        "job of a sweep": (ids[0], group),
        "sweep": (group, ids[1]),
        "namesake": (rig.sweep(BOB, array="1-2", name="y", one_at_a_time=True)[0], lone),
    }[through]
    checked = check_edit(rig, [single], after=[awaited])
    edit(rig, edited, after=[single])
    with pytest.raises(Rejected, match=CIRCLE):
        commit(rig, checked)


def test_a_search_takes_steps_through_a_sweep_that_waits_for_nothing(rig):
    single, (group, ids) = rig.submit(hold=True), rig.sweep(array="1-40", hold=True)
    trial = replace(rig.job(single), awaits=(Dependency(group),))
    assert len([*circles.check(rig.state, [trial])]) >= len(ids) // (steps.SLICE_JOBS + 1)


@pytest.mark.parametrize("change", ["submission", "edit"])
def test_a_sweep_that_is_under_way_does_not_follow_a_retry_that_waits_for_it(rig, change):
    single = rig.submit(name="x")
    if change == "submission":
        group = begin_sweep(rig, name="x", after_any=[single])[0].group_id
    else:
        group, _ = rig.sweep(array="1-10", name="x", hold=True)
        begin_edit(rig, group, after_any=[single])
    ref = rig.backend.launches[single].ref
    rig.controller.turn([], [AttemptEnded(ref=ref, ending=Ending.EXITED, exit_code=1)])
    (draft,) = rig.drafts(command=["true"], name="x", one_at_a_time=True)
    retry = [replace(draft, retry_of=single)]
    with suppress(Unsettled):
        rig.run(admission.admit, retry, None)
    rig.finish_bulk_changes()
    rig.run(admission.admit, retry, None)
    assert not has_circle({job.id: Waiter.of(job) for job in rig.state.jobs.values()})


def test_the_commit_of_a_retry_that_must_not_wait_does_not_search_again(rig):
    followed, _ = rig.sweep(array="1-20", name="x{index}", one_at_a_time=True, hold=True)
    group, (first, _) = rig.sweep(array="1-2", hold=True)
    rig.run(actions.cancel_named, [first])
    draft = rig.drafts(command=["true"], array="1-2", after=[followed])[0]
    drafts = [replace(draft, group_id=group, retry_of=first, no_wait=True)]
    checked = at_once(admission.prepare(rig.state, ALICE, drafts, None))
    with counting_calls() as calls, pytest.raises(Rejected, match="cannot start now"):
        commit(rig, checked)
    assert not calls["_follow"]


def test_the_edit_of_a_booking_is_searched_in_steps_and_finds_its_cards_in_its_commit(rig):
    def book(at):
        drafts = rig.drafts(booking=True, gpus=1, time_limit="5m", at=at, timezone="UTC")
        return rig.run(admission.admit, drafts, None).jobs[0]

    booking, (group, _) = book("+1h"), rig.sweep(array="1-20", one_at_a_time=True, name="x")
    follow = Edit(after=[group])
    draft = redraft(booking.spec, rig.state.payload(booking), follow, rig.context(follow))
    revision = job_edits.Revision(booking.id, booking.spec, booking.payload_digest, draft)
    assert [*job_edits.prepare(rig.state, ALICE, [revision], follow, None)]
    checked = check_edit(rig, [booking.id], at="+2h", timezone="UTC")
    book("+2h")
    with pytest.raises(Rejected):
        commit(rig, checked)


class Waiter(Struct):
    """What the naive reckoning knows of an unfinished job."""

    place: int
    group: str | None
    index: int | None
    name: str
    takes_turns: bool
    follows: list[str]

    @classmethod
    def of(cls, job):
        spec, follows = job.spec, [each.on for each in job.awaits]
        place = job.group_number or job.number
        return cls(place, job.group_id, job.array_index, spec.name, spec.one_at_a_time, follows)

    def named(self, options):
        return replace(self, name=options.get("name", self.name).format(index=self.index))

    def edited(self, options):
        takes_turns = options.get("one_at_a_time", self.takes_turns)
        follows = options.get("after_any", self.follows)
        return replace(self.named(options), takes_turns=takes_turns, follows=follows)

    def waits_for(self, other_id, other):
        is_namesake = self.takes_turns and other.name == self.name and other.place < self.place
        return is_namesake or other_id in self.follows or other.group in self.follows


def graph_of(waiters):
    return {
        job_id: [each for each, other in waiters.items() if own.waits_for(each, other)]
        for job_id, own in waiters.items()
    }


def has_circle(waiters):
    try:
        TopologicalSorter(graph_of(waiters)).prepare()
    except CycleError:
        return True
    return False


def random_change(dice, state, service, failed):
    """Returns an edit or a retry, and the jobs as it would leave them."""
    jobs = state.jobs
    job, waiters = dice.choice([*jobs.values()]), {i: Waiter.of(j) for i, j in jobs.items()}
    is_of_group = job.group_id and dice.random() < 0.6
    options = {
        "name": dice.choice(["x1", "x2", "x{index}"] if is_of_group else ["x1", "x2"]),
        "one_at_a_time": dice.random() < 0.7,
        "after_any": [dice.choice([*jobs, *filter(None, (j.group_id for j in jobs.values()))])],
    }
    options = dict(dice.sample([*options.items()], dice.choice([1, 1, 2])))
    if not is_of_group:
        if job.status == "running":
            return None
        waiters[job.id] = waiters[job.id].edited(options)
        return lambda: service.editing.edit(ALICE, job, Edit(**options)), waiters
    members, group = state.unfinished_in(job.group_id), GroupRef(job.group_id, job)
    waiters |= {each.id: waiters[each.id].named(options) for each in members}
    if retried := failed.get(group.id):
        options.setdefault("after_any", [])
        waiters |= {each: Waiter.of(state.find(each)).edited(options) for each in retried}

        async def retry():
            await service.retries.retry_group(ALICE, group.id, True, JobOptions(**options), None)
            del failed[group.id]

        return retry, waiters
    if not (waiting := [each.id for each in members if each.status == "pending"]):
        return None
    waiters |= {each: waiters[each].edited(options) for each in waiting}
    return lambda: service.editing.edit(ALICE, group, Edit(**options)), waiters


def assert_that_all_run_whose_turn_it_is(jobs):
    waiters = {job_id: Waiter.of(job) for job_id, job in jobs.items()}
    running = {job_id for job_id, job in jobs.items() if job.status == "running"}
    with_turn = [waiters[each] for each in running if waiters[each].takes_turns]
    for job_id, awaited in graph_of(waiters).items():
        own = waiters[job_id]
        has_rival = any(each.name == own.name and each.place != own.place for each in with_turn)
        assert job_id in running or awaited or (own.takes_turns and has_rival)


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_are_refused_just_when_a_naive_search_finds_a_circle(rig, seed):
    dice, failed, refusals = random.Random(seed), {}, []
    for _ in range(4):
        rig.submit(gpus=0, name=dice.choice(["x1", "x2"]), one_at_a_time=True, retries=1)
        name, retries = dice.choice(["x1", "x{index}"]), dice.choice([0, 0, 1])
        size = dice.choice([2, 4])
        rig.sweep(array=f"1-{size}", name=name, one_at_a_time=True, retries=retries, gpus=0)

    async def play():
        served = Served(rig)
        state = served.loop.state
        for _ in range(60):
            if not state.jobs:
                break
            if dice.random() < 0.15:
                job = state.jobs[dice.choice([*state.scheduler.running])]
                await served.end(job.id, exit_code=1)
                if job.ended:
                    failed.setdefault(job.group_id, []).append(job.id)
            elif change := random_change(dice, state, served.service, failed):
                request, waiters = change
                refusals.append(has_circle(waiters))
                if refusals[-1]:
                    with pytest.raises(Rejected, match=CIRCLE):
                        await request()
                else:
                    await request()
            while state.bulk.underway:
                await asyncio.sleep(0)
            assert_that_all_run_whose_turn_it_is(state.jobs)

    asyncio.run(play())
    assert set(refusals) == {True, False}
