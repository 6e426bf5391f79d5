"""Jobs that follow a failure, and jobs that run one at a time by name."""

import random

import pytest

from dibs.control.drafting.spec import redraft
from dibs.control.jobs import actions, previews
from dibs.control.jobs.edits import job_edits, reorder
from dibs.control.state.bulk.steps import at_once
from dibs.model.errors import Invalid, Rejected
from dibs.model.submission import Edit
from tests.support.rig import ALICE, BOB, Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, cpu_job_max_concurrent=None, cancel_settle_seconds=0)


def edit(rig, *job_ids, group_id=None, **options):
    stated, revisions = Edit(**options), []
    for job in map(rig.job, job_ids):
        draft = redraft(job.spec, rig.state.payload(job), stated, rig.context(stated))
        revisions.append(job_edits.Revision(job.id, job.spec, job.payload_digest, draft))
    rig.run_in_steps(job_edits.prepare, revisions, stated, None, group_id)


def cancel(rig, job_id):
    rig.run(actions.cancel_named, [job_id])
    if rig.job(job_id).status == "running":
        rig.end(job_id, signal=15)


def why(rig, job_id):
    return rig.state.prerequisites.blocker(rig.state.jobs[job_id]).message


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("codes", "status"), [((0,), "cancelled"), ((1,), "running"), ((None,), "running"),
                          ((0, 0), "cancelled"), ((1, 0), "running"), ((0, None), "running")]
)  # fmt: skip
def test_a_follower_of_failure_starts_once_all_have_ended_and_one_badly(
    rig, codes, status, is_late
):
    group, ids = rig.sweep(array=f"1-{len(codes)}")
    awaited = [group if len(ids) > 1 else ids[0]]
    followers = [] if is_late else [rig.submit(gpus=0, after_failed=awaited)]
    for job_id, code in zip(ids, codes, strict=True):
        rig.restart()
        assert set(rig.statuses(*followers)) <= {"pending"}
        cancel(rig, job_id) if code is None else rig.end(job_id, exit_code=code)
    (follower,) = followers or [rig.submit(gpus=0, after_failed=awaited)]
    assert rig.statuses(follower) == [status]


def test_a_follower_of_failure_sits_out_retries_and_takes_its_own_followers_with_it(rig):
    job = rig.submit(retries=1)
    mend = rig.submit(gpus=0, after_failed=[job])
    report = rig.submit(gpus=0, after=[mend])
    rig.end(job, exit_code=1)
    assert why(rig, mend) == f"{job} must fail first"
    rig.end(job)
    assert rig.statuses(mend, report) == ["cancelled"] * 2
    assert f"a failure of {job}, which completed" in rig.job(mend).error


def test_a_job_waits_for_its_owners_earlier_namesakes_and_for_no_others(rig):
    plain, strangers = rig.submit(gpus=0, name="x"), rig.submit(BOB, gpus=0, name="x")
    drafts = rig.drafts(command=["true"], name="x", one_at_a_time=True)
    assert at_once(previews.preview(rig.state, ALICE, drafts)).reason.blockers == (plain,)
    first, second, third = (rig.submit(gpus=0, name="x", one_at_a_time=True) for _ in range(3))
    other = rig.submit(gpus=0, name="y", one_at_a_time=True)
    cancel(rig, first)
    assert why(rig, second) == f"jobs named 'x' run one at a time, and {plain} must end first"
    rig.end(plain, exit_code=1)
    assert rig.statuses(second, third, strangers, other) == ["running", "pending"] + ["running"] * 2
    edit(rig, third, one_at_a_time=False)
    assert rig.statuses(third) == ["running"]


def test_a_group_takes_its_turn_as_one(rig):
    first = rig.submit(gpus=0, name="x")
    group, ids = rig.sweep(name="x", one_at_a_time=True, array="1-2")
    last = rig.submit(gpus=0, name="x", one_at_a_time=True)
    assert rig.statuses(*ids) == ["pending"] * 2
    rig.end(first)
    assert rig.statuses(*ids) == ["running"] * 2
    rig.end(ids[0])
    assert why(rig, last).endswith(f"{group} must end first")
    rig.end(ids[1])
    assert rig.statuses(last) == ["running"]


@pytest.mark.parametrize("takes_turns", [False, True])
def test_a_renamed_sweep_leaves_the_line_of_its_old_name_and_joins_the_new(rig, takes_turns):
    group, ids = rig.sweep(name="x", one_at_a_time=takes_turns, array="1-2", hold=True)
    former = rig.submit(gpus=0, name="x", one_at_a_time=True)
    edit(rig, *ids, group_id=group, name="y")
    new = rig.submit(gpus=0, name="y", one_at_a_time=True)
    assert rig.statuses(former, new) == ["running", "pending"]


def test_a_job_that_waits_for_a_later_sweep_starts_when_that_is_renamed(rig):
    earlier = rig.submit(gpus=0, name="y", one_at_a_time=True, hold=True)
    group, ids = rig.sweep(name="x", one_at_a_time=True, array="1-2")
    edit(rig, earlier, name="x")
    rig.run(actions.set_held, earlier, False)
    rig.restart()
    assert why(rig, earlier).endswith(f"what runs of {group} must end first")
    edit(rig, *ids, group_id=group, name="z")
    assert rig.statuses(earlier, *ids) == ["running"] * 3


def test_an_edit_cannot_make_namesakes_wait_for_each_other(rig):
    first, second = (rig.submit(name="x", one_at_a_time=True, at="+1h") for _ in range(2))
    with pytest.raises(Rejected, match="each would wait for the other"):
        edit(rig, first, after=[second])
    edit(rig, second, one_at_a_time=False)
    edit(rig, first, after=[second])
    with pytest.raises(Rejected, match="each would wait for the other"):
        edit(rig, second, one_at_a_time=True)


def test_a_job_cannot_take_the_name_of_a_later_one_that_it_follows(rig):
    first = rig.submit(name="y", at="+1h")
    second = rig.submit(name="x", one_at_a_time=True, at="+1h")
    edit(rig, first, after=[second])
    with pytest.raises(Rejected, match="each would wait for the other"):
        edit(rig, first, name="x")


@pytest.mark.parametrize("sweep_is_first", [True, False])
def test_a_sweep_cannot_take_a_name_that_closes_a_circle(rig, sweep_is_first):
    def sweep(**options):
        return rig.sweep(array="1-2", name="y", at="+1h", **options)

    if sweep_is_first:
        group, ids = sweep()
        edit(rig, ids[1], after=[rig.submit(name="x", one_at_a_time=True, at="+1h")])
    else:
        single = rig.submit(name="x", at="+1h")
        group, ids = sweep(one_at_a_time=True)
        edit(rig, single, after=[group])
    edit(rig, *ids, group_id=group, name="z")
    with pytest.raises(Rejected, match="each would wait for the other"):
        edit(rig, *ids, group_id=group, name="x")


@pytest.mark.parametrize("last_edit", ["name", "one_at_a_time"])
def test_each_name_of_a_sweeps_jobs_is_checked_for_a_circle(rig, last_edit):
    single = rig.submit(name="x2", at="+1h")
    group, ids = rig.sweep(array="1-2", name="y", at="+1h")
    edit(rig, single, after=[group])
    options = {"name": "x{index}", "one_at_a_time": True}
    last = {last_edit: options.pop(last_edit)}
    edit(rig, *ids, group_id=group, **options)
    with pytest.raises(Rejected, match="each would wait for the other"):
        edit(rig, *ids, group_id=group, **last)
    edit(rig, *ids, group_id=group, name="z{index}", one_at_a_time=True)


def test_a_sweep_whose_job_follows_another_of_its_own_can_be_renamed(rig):
    rig.submit(BOB, name="other", one_at_a_time=True)
    group, ids = rig.sweep(array="1-2", at="+1h")
    edit(rig, ids[1], after=[ids[0]])
    edit(rig, *ids, group_id=group, name="x")
    assert [rig.job(each).spec.name for each in ids] == ["x", "x"]


def test_a_move_in_the_queue_leaves_the_order_of_namesakes(rig):
    blocker = rig.submit()
    first = rig.submit(name="x", one_at_a_time=True)
    follower = rig.submit(name="x", after=[first])
    last = rig.submit(name="x", one_at_a_time=True)
    rig.run_in_steps(reorder.prepare, [rig.state.jobs[follower]], first)
    with pytest.raises(Invalid, match=f"after its earlier namesake {first}; .* --side-by-side"):
        rig.run_in_steps(reorder.prepare, [rig.state.jobs[last]], first)
    rig.end(blocker)
    assert rig.statuses(first, follower, last) == ["running", "pending", "pending"]


@pytest.mark.parametrize("seed", range(3))
def test_of_each_name_exactly_one_job_runs_whatever_happens(rig, seed):
    dice = random.Random(seed)
    for _ in range(80):
        jobs, name = list(rig.state.jobs.values()), dice.choice("abc")
        job, step = jobs and dice.choice(jobs), dice.random()
        if step < 0.25 or not job:
            rig.submit(gpus=0, name=name, one_at_a_time=True, retries=dice.choice([0, 1]))
        elif step < 0.35:
            rig.sweep(name=name, one_at_a_time=True, array="1-2", max_parallel=1)
        elif step < 0.42:
            rig.restart()
        elif step < 0.52:
            cancel(rig, job.id)
        elif job.status == "running":
            rig.end(job.id, exit_code=dice.choice([0, 1]))
        elif not job.group_id:
            edit(rig, job.id, name=name)
        jobs = rig.state.jobs.values()
        running = sorted(each.spec.name for each in jobs if each.status == "running")
        assert running == sorted({each.spec.name for each in jobs})


def test_even_a_running_job_takes_annotations(rig):
    job = rig.submit(annotations={"a": "1", "b": "2"})
    edit(rig, job, annotations={"a": "", "c": "3"})
    rig.restart()
    assert (rig.job(job).spec.annotations, rig.backend.stops) == ({"b": "2", "c": "3"}, [])
