"""Jobs without a time limit, under a blocking budget."""

import random
from datetime import UTC, datetime

import pytest

from dibs.control.jobs import actions, admission
from dibs.control.policy import budgets, server_settings
from dibs.control.policy.budgets import BudgetForm
from dibs.model.accounting import BudgetAction, Period
from dibs.model.errors import Rejected, WrongState
from dibs.model.units import MAX_DURATION_SECONDS
from tests.support.rig import ALICE, Rig
from tests.unit.control.jobs.test_edits import edit

HOUR = 3600


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, "a100:4", local_job_max_concurrent=None, cancel_settle_seconds=0)
    rig.clock.wall_time = datetime(2027, 3, 1, tzinfo=UTC).timestamp()
    rig.ada = rig.add_user("ada", team="vision")
    return rig


def budget(rig, gpu_hours, **form):
    holder = {} if "team" in form else {"user": "ada"}
    return rig.run(budgets.set_budget, BudgetForm(**holder, gpu_hours=gpu_hours, **form))


def enforced(rig, job_id):
    """The limit that its keeper has, in seconds."""
    return rig.backend.time_limits.get(job_id, rig.backend.launches[job_id].options.time_limit)


def hours(rig, *job_ids):
    assert [enforced(rig, j) for j in job_ids] == [rig.job(j).spec.time_limit for j in job_ids]
    return [enforced(rig, job_id) / HOUR for job_id in job_ids]


def test_a_job_gets_the_limit_that_its_tightest_budget_has_room_for_and_is_told(rig):
    budget(rig, 100, team="vision")
    budget(rig, 10)
    admitted = rig.run(admission.admit, rig.drafts(command=["t"], gpus=2), None, caller=rig.ada)
    assert "ada's budget of 10 GPU-hours a month has room for, now about 5h" in admitted.warnings[0]
    job = admitted.jobs[0].id
    assert hours(rig, job) == [5]
    rig.end(job, signal=15, timed_out=True)
    assert rig.job(job).error.endswith("5h, which is what its budget had room for")


def test_such_jobs_share_the_room_and_get_back_what_others_leave(rig):
    budget(rig, 100)
    first = rig.submit(rig.ada)
    rig.wait(10 * HOUR)
    second = rig.submit(rig.ada)
    assert hours(rig, first, second) == [55, 45]
    fixed = rig.submit(rig.ada, time_limit="30h")
    assert hours(rig, first, second, fixed) == [40, 30, 30]
    with pytest.raises(Rejected, match="has 58 GPU-hours left"):  # each keeps its next hour
        rig.submit(rig.ada, time_limit="59h")
    rig.wait(HOUR)
    rig.restart()
    rig.end(second)
    rig.end(fixed)
    assert hours(rig, first) == [98]


def test_a_waiting_job_without_a_limit_cuts_no_running_one_short(rig):
    budget(rig, 40)
    _, ids = rig.sweep(rig.ada, array="1-40", gpus=1)
    assert hours(rig, *ids[:4]) == [10] * 4


def test_the_limit_grows_when_the_budget_renews_and_goes_with_the_budget(rig):
    budget(rig, 10, per=Period.DAY)
    rig.wait(20 * HOUR)
    job = rig.submit(rig.ada)
    rig.wait(5 * HOUR)
    assert hours(rig, job) == [14]
    rig.run(budgets.delete_budget, 1)
    assert (enforced(rig, job), rig.job(job).spec.time_limit) == (MAX_DURATION_SECONDS, None)


def test_a_new_budget_binds_what_waits_and_warns_of_what_runs(rig):
    running, waiting = rig.submit(rig.ada, gpus=4), rig.submit(rig.ada)
    assert running in budget(rig, 14).warnings[0]
    rig.wait(HOUR)
    rig.end(running)
    assert (enforced(rig, running), hours(rig, waiting)) == (None, [10])


def test_a_stated_limit_replaces_the_budgets_and_is_kept_whole(rig):
    budget(rig, 10)
    job = rig.submit(rig.ada)
    with pytest.raises(Rejected, match="more, and ada's budget"):
        edit(rig, job, caller=rig.ada, time_limit="11h")
    edit(rig, job, caller=rig.ada, time_limit="8h")
    assert hours(rig, job, rig.submit(rig.ada)) == [8, 2]


def test_a_limit_that_cannot_be_moved_is_kept_whole_and_a_refusal_says_so(rig):
    budget(rig, 10)
    job = rig.submit(rig.ada)
    rig.state.foreign_attempts[rig.job(job).attempts[0].handle] = {
        "job": job,
        "host": "b",
        "home": "/",
    }
    with pytest.raises(Rejected, match=f"job {job} got its room as a time limit"):
        rig.submit(rig.ada)


@pytest.mark.parametrize("seed", range(4))
def test_no_mix_of_jobs_retries_and_evictions_overshoots(rig, seed):
    dice = random.Random(seed)
    budget(rig, 60)

    def time_left():
        running = [job for job in rig.state.jobs.values() if job.running_attempt]
        ran = {job.id: rig.clock.wall() - job.attempts[-1].started_at for job in running}
        return {job_id: enforced(rig, job_id) - seconds for job_id, seconds in ran.items()}

    def end(job_id, **facts):
        rig.backend.time_limits.pop(job_id, None)
        rig.end(job_id, signal=15, **facts)

    def run_for(seconds):
        while (left := time_left()) and (soonest := min(left.values())) <= seconds:
            rig.wait(soonest)
            seconds -= soonest
            end(min(left, key=left.get), timed_out=True)

    for _ in range(20):
        options = {"gpus": dice.choice([1, 1, 2]), "retries": dice.choice([0, 2])}
        options |= {"time_limit": dice.choice([None, None, "3h"]), "priority": dice.choice([1, 40])}
        rig.controller.turn([rig.submission(rig.ada, **options)])
        while rig.backend.stops:
            end(rig.backend.stops.pop())
        run_for(pause := dice.uniform(0, HOUR))
        if all(left > pause for left in time_left().values()):
            rig.wait(pause)
    run_for(1000 * HOUR)
    assert 55 < budgets.balances(rig.state, ALICE)[0].used <= 60.001
    rig.run(actions.cancel, list(rig.state.jobs.values()))
    assert not rig.state.spending.limited


def test_an_edit_replaces_another_budget_only_when_told_to_and_all_at_once(rig):
    weekly = budget(rig, 10, per=Period.WEEK).budget
    budget(rig, 500)
    with pytest.raises(WrongState, match="would replace ada's budget of 500 GPU-hours a month"):
        budget(rig, 10, id=weekly.id, only_new=True)
    assert len(budgets.balances(rig.state, ALICE)) == 2
    budget(rig, 10, id=weekly.id)
    (only,) = budgets.balances(rig.state, ALICE)
    assert (only.budget.limit, only.budget.per) == (10, "month")


def test_a_waiting_job_with_a_limit_cuts_no_running_one_short(rig):
    budget(rig, 100, team="vision")
    week = rig.submit(rig.ada)
    rig.submit(rig.add_user("cy", team="vision"), time_limit="98h", at="+20d")
    rig.wait(2 * HOUR)
    assert hours(rig, week) == [100]


def test_a_job_that_starts_later_leaves_waiting_jobs_their_limits(rig):
    budget(rig, 100)
    rig.submit(rig.ada, time_limit="30h", at="+20d")
    assert hours(rig, rig.submit(rig.ada)) == [70]


def test_a_job_waits_rather_than_have_a_running_one_stopped_while_the_budget_has_room(rig):
    budget(rig, 100, team="vision")
    week, cy = rig.submit(rig.ada), rig.add_user("cy", team="vision")
    greedy = rig.submit(cy, time_limit="98h")
    ((_, reason),) = rig.state.deferred.values()
    assert (rig.statuses(greedy), hours(rig, week)) == (["pending"], [100])
    assert (reason.blockers, reason.remedy) == ((week,), "a --time-limit of 2d2h would fit")
    edit(rig, greedy, caller=cy, time_limit="50h")
    assert hours(rig, week, greedy) == [50, 50]
    with pytest.raises(Rejected, match=f"job {week}, .* stopped"):
        edit(rig, greedy, caller=cy, time_limit="98h")
    rig.end(greedy)
    assert hours(rig, week) == [100]


def test_the_story_tells_when_most_of_the_time_that_was_left_goes(rig):
    budget(rig, 100)
    job = rig.submit(rig.ada)
    rig.wait(80 * HOUR)
    budget(rig, 82)
    with rig.store.read() as reader:
        assert reader.events(rig.job(job))[-1].cause.startswith("time limit 3d10h")


def test_a_keeper_that_missed_the_end_of_its_budget_is_told_again(rig):
    budget(rig, 10)
    job = rig.submit(rig.ada)
    rig.run(budgets.delete_budget, 1)
    rig.backend.time_limits.clear()
    rig.restart()
    assert enforced(rig, job) == MAX_DURATION_SECONDS


def test_lifting_the_time_limit_is_no_way_round_a_budget_that_asks_for_approval(rig):
    rig.run(server_settings.change_settings, {"default_time_limit": "2h"})
    budget(rig, 10, action=BudgetAction.APPROVE)
    plain, lifted = rig.submit(rig.ada), rig.submit(rig.ada, time_limit="none")
    edited = rig.submit(rig.ada, time_limit="100h")
    edit(rig, edited, caller=rig.ada, time_limit=None)
    assert rig.statuses(plain, lifted, edited) == ["running", "blocked", "blocked"]
