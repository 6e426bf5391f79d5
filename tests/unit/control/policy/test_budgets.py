from datetime import UTC, datetime

import pytest

from dibs.control.jobs import actions, approvals
from dibs.control.policy import budgets
from dibs.control.policy.budgets import BudgetForm
from dibs.control.state.bulk.steps import at_once
from dibs.control.state.usage import Grouping, add_up
from dibs.model.accounting import BudgetAction, Period
from dibs.model.cloud import CloudProgress
from dibs.model.errors import Rejected, WrongState
from dibs.model.queue import Queue
from tests.support.rig import ALICE, Rig
from tests.support.services import counting_calls

HOUR = 3600


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, gpus="a100:2", user_max_concurrent=1)
    rig.clock.wall_time = datetime(2027, 3, 10, tzinfo=UTC).timestamp()
    rig.ada, rig.bob = (rig.add_user(name, team="vision") for name in ("ada", "bea"))
    return rig


def budget(rig, **form):
    holder = {} if "team" in form else {"user": "ada"}
    return rig.run(budgets.set_budget, BudgetForm(**holder, **{"per": Period.DAY} | form))


def balance(rig):
    (only,) = budgets.balances(rig.state, ALICE)
    return round(only.used, 4), round(only.reserved, 4)


def reason(rig):
    ((_, found),) = rig.state.deferred.values()
    return found.code


def test_a_job_counts_at_its_estimate_until_it_ends_and_then_at_what_it_used(rig):
    budget(rig, team="vision", gpu_hours=10)
    job = rig.submit(rig.ada, gpus=2, time_limit="3h")
    rig.submit(rig.bob, gpus=2, time_limit="1h")
    rig.submit(ALICE, gpus=2, time_limit="100h", target="worker")
    assert balance(rig) == (0, 8)
    with pytest.raises(Rejected, match=r"has 2 GPU-hours left.*--time-limit of 2h would fit"):
        rig.submit(rig.ada, time_limit="3h")
    rig.submit(rig.ada, gpus=0, time_limit="100h")
    rig.wait(HOUR)
    rig.end(job)
    rig.run(actions.delete, job)
    assert balance(rig) == (2, 2)
    rig.restart()
    assert balance(rig) == (2, 2)


def test_jobs_that_overrun_keep_the_rest_waiting_until_the_next_period(rig):
    budget(rig, gpu_hours=8)
    first, *rest = (rig.submit(rig.ada, gpus=2, time_limit="1h") for _ in range(3))
    other = rig.submit(rig.bob, gpus=2)
    rig.wait(5 * HOUR)
    assert balance(rig) == (0, 14)
    rig.end(first)
    assert (rig.statuses(*rest, other), reason(rig)) == (
        ["pending", "pending", "running"],
        "budget",
    )
    rig.end(other)
    rig.wait(19 * HOUR)
    assert rig.statuses(*rest) == ["running", "pending"]


def test_a_grace_is_bounded_and_counts_while_it_is_used(rig):
    budget(rig, gpu_hours=10)
    with pytest.raises(Rejected, match="above max_grace"):
        rig.submit(rig.ada, grace="30d")
    rig.submit(rig.ada, time_limit=1, grace="15m")
    rig.wait(900)
    assert balance(rig) == (0, 0.25)


def test_a_run_across_midnight_is_split_between_the_days(rig):
    budget(rig, gpu_hours=100)
    rig.wait(22 * HOUR)
    job = rig.submit(rig.ada, time_limit="10h")
    rig.wait(5 * HOUR)
    assert balance(rig) == (0, 8)
    rig.end(job)
    assert balance(rig) == (3, 0)
    with rig.store.read() as reader:
        (total,) = add_up(reader.usage(0), Grouping.TEAM, 0, rig.clock.wall() - 3 * HOUR)
    assert (total.name, total.jobs, total.gpu_hours) == ("vision", 1, 2)


@pytest.mark.both_databases
def test_all_budgets_of_a_period_are_counted_in_one_reading(rig):
    budget(rig, gpu_hours=100)
    rig.wait(22 * HOUR)
    across, after = (rig.submit(each, gpus=2, time_limit="9h") for each in (rig.ada, rig.bob))
    for job in (across, after):
        rig.wait(3 * HOUR)
        rig.end(job)
    budget(rig, team="vision", gpu_hours=100)
    budget(rig, team="vision", usd=100)
    budget(rig, team="vision", gpu_hours=100, per=Period.MONTH)
    as_they_ended = [each.used for each in budgets.balances(rig.state, ALICE)]
    rig.restart()
    with counting_calls() as calls:
        budget(rig, gpu_hours=200)
        as_stored = [each.used for each in budgets.balances(rig.state, ALICE)]
    assert as_they_ended == as_stored == pytest.approx([2, 8, 0, 12])
    assert calls["spent"] == 2


def test_nobody_is_evicted_for_a_job_that_its_budget_will_not_let_start(rig):
    gpus = {"nvidia.com/gpu": 2000}
    rig.do(lambda state: state.set_queues({**state.queues, "q": Queue(name="q", deserved=gpus)}))
    borrower = rig.submit(rig.bob, gpus=2)

    def submit_then_lower(state):
        rig.submission(rig.ada, queue="q")(state)
        budgets.set_budget(state, ALICE, BudgetForm(user="ada", gpu_hours=0))

    rig.do(submit_then_lower)
    assert (rig.backend.stops, reason(rig)) == ([], "budget")
    rig.run(budgets.delete_budget, 1)
    assert rig.backend.stops == [borrower]


def test_a_budget_that_comes_later_still_holds_a_cloud_job_back(rig):
    first, second, third = (rig.submit(rig.ada, target="cloud") for _ in range(3))
    budget(rig, usd=10)
    rig.end(first, remote=CloudProgress(billed_seconds=600))
    deadlines = [rig.cloud.launches[job].remote.deadline for job in (first, second)]
    assert (deadlines, balance(rig)) == ([HOUR, HOUR], (0, 10.98))
    rig.wait(HOUR)
    rig.end(second, remote=CloudProgress(billed_seconds=HOUR))
    assert (rig.statuses(third), reason(rig)) == (["pending"], "budget")


def test_a_cloud_jobs_retries_count_too(rig):
    budget(rig, usd=11)
    with pytest.raises(Rejected, match=r"\$16.47"):
        rig.submit(rig.ada, target="cloud", retries=2)
    job = rig.submit(rig.ada, target="cloud", retries=1)
    rig.wait(HOUR)
    rig.end(job, exit_code=1, remote=CloudProgress(billed_seconds=HOUR))
    assert (rig.statuses(job), balance(rig)) == (["running"], (5.49, 5.49))


def test_an_approval_cannot_overshoot_a_blocking_budget(rig):
    budget(rig, usd=6)
    for _ in range(2):
        rig.submit(rig.ada, target="cloud", requires_approval=True)
    rig.run(approvals.approve, 1, None)
    with pytest.raises(WrongState, match="cannot be approved now"):
        rig.run(approvals.approve, 2, None)


def test_the_milder_actions_warn_or_ask(rig):
    budget(rig, gpu_hours=0.5, action=BudgetAction.WARN)
    job = rig.job(rig.submit(rig.ada))
    assert job.status == "running"
    assert (
        "ada's budget of 0.5 GPU-hours a day"
        in at_once(budgets.screen(rig.state, [job])).warnings[0]
    )
    assert "(warn)" in budget(rig, gpu_hours=0.5, action=BudgetAction.APPROVE).replaces
    asked = rig.submit(rig.ada)
    assert rig.statuses(asked) == ["blocked"]
    rig.run(approvals.approve, 1, None)
    assert rig.statuses(asked) == ["running"]


@pytest.mark.parametrize(
    ("per", "start", "end"),
    [
        ("day", "2027-12-31", "2028-01-01"),
        ("week", "2027-12-27", "2028-01-03"),
        ("month", "2027-12-01", "2028-01-01"),
    ],
)
def test_periods_follow_the_calendar(per, start, end):
    found = Period(per).around(datetime(2027, 12, 31, 23, 59, tzinfo=UTC).timestamp())
    assert [datetime.fromtimestamp(t, UTC).isoformat() for t in found] == [
        f"{d}T00:00:00+00:00" for d in (start, end)
    ]
