"""Room is not lent for the first moments while its owner's next job is about to be ready."""

import pytest

from dibs.control.execution.dependencies import KEEP_SECONDS
from dibs.control.jobs import actions, previews
from dibs.control.queues import apply
from dibs.control.state.bulk.steps import at_once
from dibs.manifests.queues import read_manifests
from dibs.model.states import Status
from tests.support.rig import Rig

RUNNING, PENDING = Status.RUNNING, Status.PENDING
SHARES = "deserved: {nvidia.com/gpu: 2}"


def lab(tmp_path, team=SHARES, other=SHARES, **settings):
    """`other` has its own two GPUs in use."""
    rig = Rig(tmp_path, "a100:4", polling_enabled=False, **settings)
    documents = (
        f"kind: Queue\nmetadata: {{name: {name}}}\nspec: {{{spec}}}"
        for name, spec in (("team", team), ("other", other))
    )
    rig.run(apply.apply, read_manifests("\n---\n".join(documents), "-"), False)
    rig.submit(queue="other", gpus=2)
    return rig


def chain(rig, *steps):
    """Each step is its number of GPUs, or its options."""
    ids = []
    for step in steps:
        options = step if isinstance(step, dict) else {"gpus": step}
        ids.append(rig.submit(**{"queue": "team", "after": ids[-1:]} | options))
    return ids


@pytest.mark.parametrize(
    ("team", "other"), [(SHARES, SHARES), ("", ""), (SHARES, f"{SHARES}, reclaimable: false")]
)
def test_no_borrower_starts_between_two_gpu_steps(tmp_path, team, other):
    rig = lab(tmp_path, team, other)
    first, short, shorter, last = chain(rig, 2, 0, 0, 2)
    borrower = rig.submit(queue="other")
    rig.end(first)
    reason = rig.state.scheduler.explain(borrower)
    assert (reason.code, reason.blockers) == ("next_step", (last,))
    rig.end(short)
    rig.end(shorter)
    assert (rig.statuses(last, borrower), rig.backend.stops) == ([RUNNING, PENDING], [])
    rig.end(last)
    assert rig.statuses(borrower) == [RUNNING]


def test_a_long_step_lends_after_a_wake_up(tmp_path):
    rig = lab(tmp_path)
    first, long, _ = chain(rig, 2, 0, 2)
    borrower = rig.submit(queue="other")
    rig.end(first)
    assert rig.controller.seconds_to_next_turn(60) == KEEP_SECONDS
    rig.wait(KEEP_SECONDS - 1)
    assert rig.statuses(borrower) == [PENDING]
    rig.wait(1)
    assert rig.statuses(borrower) == [RUNNING]
    rig.end(long)
    assert rig.backend.stops == [borrower]


@pytest.mark.parametrize(
    "rest",
    [
        (0,),
        (0, 1),
        (0, 4),
        (0, {"gpus": 2, "at": "+1h"}),
        (0, {"gpus": 2, "requires_approval": True}),
        ({"gpus": 0, "at": "+1h"}, 2),
    ],
)
def test_room_that_no_follower_would_soon_take_back_is_lent_at_once(tmp_path, rest):
    rig = lab(tmp_path)
    first, *_ = chain(rig, 2, *rest)
    borrowers = rig.submit(queue="other"), rig.submit(queue="other")
    rig.end(first)
    assert rig.statuses(*borrowers) == [RUNNING, PENDING if rest == (0, 1) else RUNNING]


def test_a_follower_that_awaits_another_gpu_job_or_is_held_keeps_nothing(tmp_path):
    rig = lab(tmp_path)
    first, step = chain(rig, 1, 0)
    beside = rig.submit(queue="team")
    rig.submit(queue="team", after=[step, beside])
    rig.run(actions.set_held, rig.submit(queue="team", after=[step]), True)
    borrower = rig.submit(queue="other")
    rig.end(first)
    assert rig.statuses(borrower) == [RUNNING]


def test_the_room_is_lent_as_soon_as_the_chain_breaks(tmp_path):
    rig = lab(tmp_path)
    first, step, _ = chain(rig, 2, 0, 2)
    borrower = rig.submit(queue="other")
    rig.end(first)
    rig.end(step, exit_code=1)
    assert rig.statuses(borrower) == [RUNNING]


def test_a_job_within_its_queues_share_is_not_kept_waiting(tmp_path):
    rig = lab(tmp_path, other="deserved: {nvidia.com/gpu: 3}")
    first, *_ = chain(rig, 2, 0, 2)
    rig.end(first)
    assert rig.statuses(rig.submit(queue="other")) == [RUNNING]


def test_sweeps_are_steps_too_and_a_dry_run_knows(tmp_path):
    rig = lab(tmp_path)
    options = {"queue": "team", "command": ["echo", "{n}"], "sweep": {"n": [1, 2]}}
    trained, jobs = rig.sweep(gpus=1, **options)
    merged, _ = rig.sweep(gpus=0, after=[trained], **options)
    rig.sweep(gpus=1, after=[merged], **options)
    for job in jobs:
        rig.end(job)
    drafts = rig.drafts(command=["true"], gpus=1, queue="other")
    assert (
        at_once(previews.preview(rig.state, rig.state.directory.owner, drafts)).reason.code
        == "next_step"
    )


def test_with_preemption_a_lower_priority_of_its_own_queue_waits_too(tmp_path):
    rig = lab(tmp_path, preemption=True)
    first, *_ = chain(rig, 2, 0, 2)
    lower = rig.submit(queue="team", priority=0)
    rig.end(first)
    assert rig.state.scheduler.explain(lower).code == "next_step"
