"""`dibs requeue` on a job that can be reached. tests/simulation has those that cannot."""

import pytest

from dibs.control.jobs import actions, approvals
from dibs.control.jobs.requeue import requeue
from dibs.control.policy import budgets
from dibs.model.accounting import BudgetAction
from dibs.model.errors import Forbidden, WrongState
from tests.support.rig import ALICE, Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def outcomes(rig, job_id):
    return [attempt.outcome for attempt in rig.job(job_id).attempts]


@pytest.mark.parametrize("force", [False, True])
def test_a_job_keeps_its_place_and_uses_up_neither_retries_nor_losses(rig, force):
    job, later = rig.submit(), rig.submit()
    for number, end in enumerate([{"exit_code": 0}, {"exit_code": 1}, {"signal": 9}] * 2, 1):
        rig.run(requeue, job, force, number)
        assert (len(rig.backend.stops), len(rig.job(job).attempts)) == (number, number)
        rig.end(job, **end)
        assert rig.statuses(job, later) == ["running", "pending"]
    assert outcomes(rig, job) == ["requeued"] * 6 + [None]


def test_a_job_that_ends_before_the_stop_reaches_it_keeps_its_result(rig):
    job = rig.submit()
    rig.run(requeue, job, False, None)
    rig.end(job, ended_by_itself=True)
    assert outcomes(rig, job) == ["completed"]


@pytest.mark.parametrize("end", [{"exit_code": 0}, {"exit_code": 1}, {"timed_out": True}], ids=str)
def test_a_job_that_asks_for_itself_runs_again_however_it_then_ends(rig, end):
    job = rig.submit(time_limit="1h")
    rig.run(requeue, job, False, 1, True)
    rig.restart()
    rig.end(job, ended_by_itself=True, **end)
    rig.end(job, ended_by_itself=True)
    assert outcomes(rig, job) == ["requeued", "completed"]


def test_a_cancel_overrides_a_jobs_own_request(rig):
    job = rig.submit()
    rig.run(requeue, job, False, 1, True)
    rig.run(actions.cancel_named, [job])
    rig.end(job, ended_by_itself=True)
    assert outcomes(rig, job) == ["cancelled"]


def test_the_stop_is_sent_again_after_a_restart_and_a_cancel_overrides_it(rig):
    job = rig.submit()
    rig.run(requeue, job, False, None)
    rig.restart()
    assert rig.backend.stops == [job, job]
    rig.run(actions.cancel_named, [job])
    with pytest.raises(WrongState, match="being stopped already: cancelled"):
        rig.run(requeue, job, True, None)
    rig.end(job, signal=15)
    assert rig.statuses(job) == ["cancelled"]


def test_it_is_refused_for_a_waiting_job_another_attempt_and_someone_elses_job(rig):
    job, waiting = rig.submit(), rig.submit()
    with pytest.raises(WrongState, match="only a running job"):
        rig.run(requeue, waiting, True, None)
    with pytest.raises(WrongState, match="in attempt 1, not 2"):
        rig.run(requeue, job, False, 2)
    with pytest.raises(Forbidden):
        rig.run(requeue, job, False, None, caller=rig.add_user("cy", "lead"))
    assert rig.backend.stops == []


def test_an_approved_job_gets_a_second_run_only_from_an_admin(rig):
    owner = rig.add_user("cy")
    job = rig.submit(owner, requires_approval=True, time_limit="1h")
    rig.run(approvals.approve, rig.job(job).approval_id, None)
    with pytest.raises(WrongState, match="approved for one run"):
        rig.run(requeue, job, True, None, caller=owner)
    rig.run(requeue, job, False, None, caller=ALICE)
    assert rig.backend.stops == [job]


def test_a_requeue_does_not_pass_a_budget_that_needs_approval(rig):
    ada = rig.add_user("ada")
    rig.run(
        budgets.set_budget,
        budgets.BudgetForm(user="ada", gpu_hours=10, action=BudgetAction.APPROVE),
    )
    job = rig.submit(ada, time_limit="8h")
    rig.wait(7 * 3600)
    with pytest.raises(WrongState, match="another run would pass"):
        rig.run(requeue, job, False, None, caller=ada)
    rig.run(requeue, job, False, None)
    assert rig.backend.stops == [job]
