"""An approval covers what its approver could read, and no edit or retry stretches it."""

import pytest
from msgspec.structs import replace

from dibs.control.drafting.spec import draft_retry
from dibs.control.jobs import actions, approvals, group_approvals, lookup
from dibs.control.jobs.admission import admit
from dibs.model.errors import Invalid, Rejected, WrongState
from dibs.model.job import Payload
from dibs.model.submission import JobOptions
from tests.support.rig import ALICE, Rig
from tests.unit.control.jobs.test_approvals import add_rule
from tests.unit.control.jobs.test_edits import edit

SMALL = {"gpus": 1, "time_limit": "10m"}
LARGE = {"gpus": 4, "time_limit": "30d"}


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, "a100:4", local_job_max_concurrent=None, cancel_settle_seconds=0)
    rig.ada = rig.add_user("ada")
    return rig


def retry(rig, job_id, **options):
    stated = JobOptions(**options)
    draft = draft_retry(rig.job(job_id), Payload(), stated, rig.context(stated))
    return rig.run(admit, [draft], None, caller=rig.ada).jobs[0].id


def approve_sweep(rig, group_id, as_of=None):
    group = lookup.resolve(rig.state, ALICE, group_id)
    return rig.run_in_steps(group_approvals.answer_group, group, True, None, as_of)


def test_after_edits_neither_the_jobs_id_nor_the_old_request_approves_it(rig):
    job = rig.submit(rig.ada, requires_approval=True, **SMALL)
    edit(rig, job, caller=rig.ada, gpus=4)
    edit(rig, job, caller=rig.ada, time_limit="30d")
    rig.restart()
    told = r"gpus=4.*time_limit=30d.*before.*1 GPU, up to 10m.*2,880 GPU-hours.*approve 3$"
    for use_case, target in ((approvals.approve_job, job), (approvals.approve, 1)):
        with pytest.raises(WrongState, match=told):
            rig.run(use_case, target, None)
    rig.run(approvals.approve, 3, None)
    assert rig.statuses(job) == ["running"]


def test_an_edit_that_lifts_a_request_does_not_hide_the_next_edit(rig):
    add_rule(rig, "hardware_type", "a100")
    job = rig.submit(rig.ada, at="+1h", **SMALL)
    edit(rig, job, caller=rig.ada, gpus=0)
    edit(rig, job, caller=rig.ada, **LARGE)
    with pytest.raises(WrongState, match="has changed"):
        rig.run(approvals.approve_job, job, None)


def test_a_harmless_edit_leaves_the_jobs_id_good(rig):
    job = rig.submit(rig.ada, requires_approval=True, **SMALL)
    edit(rig, job, caller=rig.ada, name="other")
    assert rig.run(approvals.approve_job, job, None).status == "approved"


def test_an_edited_sweep_is_approved_only_as_of_its_newest_request(rig):
    group, ids = rig.sweep(rig.ada, array="0-2", requires_approval=True, **SMALL)
    edit(rig, *ids, caller=rig.ada, group=group, **LARGE)
    rig.submit(rig.ada, requires_approval=True)
    for as_of in (None, 3):
        with pytest.raises(WrongState, match=f"8,640 GPU-hours in all.*approve {group}@6$"):
            approve_sweep(rig, group, as_of)
    with pytest.raises(Invalid, match="request 7 is not one of"):
        approve_sweep(rig, group, 7)
    assert len(approve_sweep(rig, group, 6)) == 3


def test_a_sweep_whose_jobs_were_swapped_for_larger_retries_has_changed(rig):
    group, ids = rig.sweep(rig.ada, array="0-1", requires_approval=True, **SMALL)
    rig.run(actions.cancel_named, ids)
    for job in ids:
        retry(rig, job, **LARGE)
    with pytest.raises(WrongState, match=r"was retried as.*5,760 GPU-hours"):
        approve_sweep(rig, group)


@pytest.mark.parametrize("ground", ["asked", "first_job"])
def test_nothing_stretches_a_yes_that_no_rule_would_ask_for_again(rig, ground):
    if ground == "first_job":
        add_rule(rig, "first_job")
    options = SMALL | {"requires_approval": ground == "asked"}
    running, waiting = (rig.submit(rig.ada, **options, at=at) for at in (None, "+1h"))
    for job in (running, waiting):
        rig.run(approvals.approve_job, job, None)
    with pytest.raises(Rejected, match="more time needs approval"):
        edit(rig, running, caller=rig.ada, time_limit="30d")
    edit(rig, waiting, caller=rig.ada, retries=1000)
    rig.end(running, exit_code=1)
    retries = retry(rig, running, **LARGE), retry(rig, running)
    assert rig.statuses(waiting, *retries) == ["blocked", "blocked", "running"]


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"time_limit": "1h", "retries": 1000}, "1 GPU, up to 1h, 1,000 retries (1,001 GPU-hours)"),
        ({"time_limit": "100h", "gpus": 2, "nodes": 2}, "on 2 nodes, up to 4d4h (400 GPU-hours)"),
        ({}, "1 GPU, no time limit (unbounded GPU-hours)"),
    ],
)
def test_a_request_shows_its_gpu_hours(rig, options, shown):
    rig.submit(rig.ada, requires_approval=True, **options)
    assert rig.state.approvals[1].summary.endswith(shown)


def test_a_sweep_meets_a_rule_on_size_as_a_whole_even_if_it_grows_job_by_job(rig):
    add_rule(rig, "gpu_hours_exceed", 10)
    hour = {"gpus": 1, "time_limit": "1h", "at": "+1h"}
    assert rig.statuses(*rig.sweep(rig.ada, array="1-11", **hour)[1]) == ["blocked"] * 11
    _, ids = rig.sweep(rig.ada, array="1-9", **hour)
    for job in ids[:2]:
        edit(rig, job, caller=rig.ada, time_limit="2h")
    assert rig.statuses(*ids[:2]) == ["pending", "blocked"]


def test_an_open_request_of_an_earlier_version_learns_its_size_and_its_edits(rig):
    plain, edited = (rig.submit(rig.ada, requires_approval=True, **SMALL) for _ in range(2))
    edit(rig, edited, caller=rig.ada, **LARGE)

    def store_as_before(state):
        for request in list(state.approvals.values()):
            state.note_approval(replace(request, demand=None, change=None, summary="true"))

    rig.do(store_as_before)
    rig.restart()
    assert "2,880 GPU-hours" in rig.state.approvals[3].summary
    with pytest.raises(WrongState, match="gpus=4"):
        rig.run(approvals.approve_job, edited, None)
    assert rig.run(approvals.approve_job, plain, None).status == "approved"
