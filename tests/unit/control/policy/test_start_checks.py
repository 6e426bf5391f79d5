import pytest

from dibs.control.policy import budgets
from dibs.control.state.bulk.steps import SLICE_JOBS
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.states import Status
from tests.support.rig import Rig


def test_a_job_that_is_deferred_with_very_many_like_it_holds_no_gpu(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    rig.sweep(array=f"1-{SLICE_JOBS + 1}", gpus=1, hold=True)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(rig.backend.files, "has_room_for_a_log", lambda: False)
        (job,) = rig.controller.turn([rig.submission()])
        assert rig.state.running_jobs() == []
        rig.finish_bulk_changes()
        assert rig.statuses(job) == [Status.PENDING]
    rig.wait(5)
    assert rig.statuses(job) == [Status.RUNNING]


def test_another_users_job_gets_the_gpu_in_the_turn_that_defers_a_large_sweep(tmp_path):
    rig = Rig(tmp_path, cancel_settle_seconds=0)
    ada, bea = rig.add_user("ada"), rig.add_user("bea")
    _, sweep = rig.sweep(ada, array=f"1-{3 * SLICE_JOBS}", gpus=1, time_limit=3600)
    other = rig.submit(bea)
    budget = rig.run(budgets.set_budget, budgets.BudgetForm(user="ada", gpu_hours=0.5))
    assert budget.reserved == pytest.approx(len(sweep))
    ended = AttemptEnded(ref=rig.backend.launches[sweep[0]].ref, ending=Ending.EXITED, exit_code=0)
    rig.controller.turn([], [ended])
    assert rig.statuses(other, sweep[1]) == [Status.RUNNING, Status.PENDING]
    assert rig.state.bulk.has_work
    rig.finish_bulk_changes()
    rig.run(budgets.delete_budget, 1)
    rig.end(other)
    assert [job.id for job in rig.state.running_jobs()] == [sweep[1]]
