"""`dibs edit`, turn by turn."""

import pytest

from dibs.control.drafting.spec import redraft
from dibs.control.jobs import actions, approvals, group_approvals, lookup
from dibs.control.jobs.edits import job_edits
from dibs.control.policy import approval_rules, budgets, server_settings
from dibs.control.policy.approval_rules import RuleForm
from dibs.control.policy.budgets import BudgetForm
from dibs.control.queues import apply
from dibs.manifests.queues import read_manifests
from dibs.model.accounting import BudgetAction
from dibs.model.errors import Forbidden, Invalid, NotFound, Rejected, WrongState
from dibs.model.submission import Edit
from tests.support.rig import ALICE, BOB, CLOUD_FILES, Rig
from tests.support.sql import sql


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, "a100:2", cancel_settle_seconds=0)


@pytest.fixture
def ada(rig):
    return rig.add_user("ada")


def edit(rig, *job_ids, caller=ALICE, group=None, **options):
    stated, revisions = Edit(**options), []
    for job in map(rig.job, job_ids):
        with rig.store.read() as reader:
            draft = redraft(
                job.spec, reader.payload(job.payload_digest), stated, rig.context(stated)
            )
        revisions.append(job_edits.Revision(job.id, job.spec, job.payload_digest, draft))
    return rig.run_in_steps(
        job_edits.prepare, revisions, stated, stated.before, group, caller=caller
    )


def add_rule(rig, condition, threshold):
    rig.run(approval_rules.add_rule, RuleForm(condition=condition, threshold=threshold))


def line(rig):
    return list(rig.state.scheduler.waiting)


@pytest.mark.both_databases
def test_an_edited_job_keeps_its_place_and_its_wait_and_runs_as_edited(rig):
    busy = rig.submit(gpus=2)
    first, second = rig.submit(gpus=2, env={"KEY": "old", "KEPT": "1"}), rig.submit(gpus=2)
    old_digest = rig.job(first).payload_digest
    rig.wait(100)
    edit(rig, first, gpus=1, name="new", env={"KEY": "secret"})
    rig.restart()
    assert line(rig) == [first, second]
    rig.end(busy)
    launch = rig.backend.launches[first]
    assert (len(launch.devices), launch.env["KEY"], launch.env["KEPT"]) == (1, "secret", "1")
    assert rig.job(first).waited == 100
    with rig.store.read() as reader:
        assert "secret" not in str(reader.events(rig.job(first)))
    assert (old_digest,) not in map(tuple, sql(rig.db, "SELECT digest FROM payloads"))


def test_a_refused_edit_changes_nothing(rig, ada):
    rig.submit(gpus=2)
    rig.run(budgets.set_budget, BudgetForm(user="ada", gpu_hours=3))
    job = rig.submit(ada, time_limit="2h")
    with pytest.raises(Rejected, match="never run"):
        edit(rig, job, gpus=3, name="x")
    with pytest.raises(Rejected, match="has 3 GPU-hours left"):
        edit(rig, job, time_limit="4h")
    with pytest.raises(Forbidden):
        edit(rig, job, caller=rig.add_user("eve"), name="x")
    with pytest.raises(Rejected, match="has 1 GPU-hour"):
        rig.submit(ada, time_limit="2h")
    edit(rig, job, caller=ada, time_limit="3h")
    assert (rig.job(job).spec.name, rig.job(job).spec.time_limit) == (None, 3 * 3600)


def test_an_edit_cannot_get_round_a_rule_and_may_meet_one(rig, ada):
    rig.submit(gpus=2)
    add_rule(rig, "hardware_type", "a100")
    job = rig.submit(ada, gpus=0, at="+1h")
    edit(rig, job, caller=ada, gpus=1)
    first_request = rig.job(job).approval_id
    assert (rig.statuses(job), line(rig)) == (["blocked"], [])
    edit(rig, job, caller=ada, gpus=2)
    with pytest.raises(WrongState, match="no longer pending"):
        rig.run(approvals.approve, first_request, None)
    rig.restart()
    rig.run(approvals.approve, rig.job(job).approval_id, None)
    edit(rig, job, caller=ada, name="harmless", at="")
    assert rig.statuses(job) == ["pending"]
    edit(rig, job, caller=ada, time_limit="7d")
    assert rig.statuses(job) == ["blocked"]
    edit(rig, job, caller=ada, gpus=0)
    assert rig.statuses(job) == ["running"]


def test_a_job_over_the_days_count_stays_blocked_and_one_within_it_stays_free(rig, ada):
    rig.submit(gpus=2)
    add_rule(rig, "daily_jobs_exceed", 1)
    within, over = rig.submit(ada), rig.submit(ada)
    for job in (within, over):
        edit(rig, job, caller=ada, retries=1)
    assert rig.statuses(within, over) == ["pending", "blocked"]


@pytest.mark.both_databases
def test_before_trades_places_among_ones_own_jobs_only(rig):
    rig.submit(gpus=2)
    jobs = []
    for owner in (ALICE, BOB, ALICE, BOB, ALICE):
        jobs.append(rig.submit(owner))
        rig.wait(2000)
    a, x, b, y, c = jobs
    edit(rig, c, before=a)
    assert line(rig) == [c, x, a, y, b]
    edit(rig, c, before=b)
    rig.restart()
    assert line(rig) == [c, x, a, y, b]
    with pytest.raises(Invalid, match="someone else's"):
        edit(rig, b, before=x)
    with pytest.raises(Invalid, match="another priority"):
        edit(rig, b, before=rig.submit(priority=50))


def test_a_sweeps_order_and_width_can_change(rig):
    group, ids = rig.sweep(array="0-4", max_parallel=1)
    edit(rig, ids[3], before=ids[1])
    edit(rig, *ids, group=group, max_parallel=2)
    rig.restart()
    assert rig.statuses(*ids) == ["running", "pending", "pending", "running", "pending"]
    edit(rig, *ids, group=group, max_parallel=1)
    rig.end(ids[0])
    assert rig.statuses(*ids[1:3]) == ["pending", "pending"]


@pytest.mark.both_databases
def test_a_sweeps_new_name_and_width_reach_its_running_and_ended_jobs(rig):
    group, ids = rig.sweep(array="0-2", name="old", max_parallel=1)
    rig.end(ids[0], exit_code=1)
    edit(rig, *ids[1:], group=group, name="new", max_parallel=2)
    rig.restart()
    assert rig.statuses(*ids) == ["failed", "running", "running"]
    assert [rig.job(job).spec.point.max_parallel for job in ids] == [2, 2, 2]
    assert lookup.resolve(rig.state, ALICE, "new").id == group
    with pytest.raises(NotFound):
        lookup.resolve(rig.state, ALICE, "old")


def test_a_job_that_leaves_its_snapshot_takes_its_search_path_along(rig):
    path = {"PYTHONPATH": "/copies/p-1/lib:/copies/p-10:lib:/opt"}
    places = {"cwd": "/copies/p-1/src", "snapshot_of": "/p/src", "at": "+1h"}
    back = rig.submit(inherited_env=path, **places)
    onward = rig.submit(env=path, **places)
    edit(rig, back, cwd="/p/src", at="")
    edit(rig, onward, cwd="/copies/p-2/src", snapshot_of="/p/src", at="")
    assert [rig.backend.launches[job].env["PYTHONPATH"] for job in (back, onward)] == [
        "/p/lib:/copies/p-10:lib:/opt",
        "/copies/p-2/lib:/copies/p-10:lib:/opt",
    ]


def test_dependencies_can_be_lifted_and_cannot_go_in_a_circle(rig):
    group, ids = rig.sweep(array="0-1", at="+1h")
    second = rig.submit(gpus=0, after=[group])
    third = rig.submit(gpus=0, after=[second])
    for awaited in (third, group, ids[0]):
        with pytest.raises(Rejected, match="each would wait for the other"):
            edit(rig, ids[0], after=[awaited])
    edit(rig, third, after=[])
    rig.run(actions.cancel_named, [second])
    assert rig.statuses(third) == ["running"]


def test_a_running_job_takes_only_a_time_limit_within_the_limits(rig, ada):
    rig.run(server_settings.change_settings, {"max_time_limit": "10h"})
    rig.run(budgets.set_budget, BudgetForm(user="ada", gpu_hours=5))
    job = rig.submit(ada, time_limit="2h")
    rig.wait(3600)
    for options, complaint in [
        ({"gpus": 2}, "only its time limit"),
        ({"time_limit": "30m"}, "has run for 1h"),
        ({"time_limit": "6h"}, "takes 4 GPU-hours more"),
    ]:
        with pytest.raises((Rejected, WrongState), match=complaint):
            edit(rig, job, caller=ada, **options)
    with pytest.raises(Rejected, match="max_time_limit"):
        edit(rig, rig.submit(), time_limit="11h")
    edit(rig, job, caller=ada, time_limit="3h")
    assert rig.backend.time_limits == {job: 3 * 3600}
    add_rule(rig, "hardware_type", "a100")
    with pytest.raises(Rejected, match="an admin can"):
        edit(rig, job, caller=ada, time_limit="4h")
    edit(rig, job, time_limit="4h")
    rig.backend.time_limits.clear()
    rig.restart()
    assert rig.backend.time_limits[job] == 4 * 3600


def test_a_backfill_cannot_stretch_itself_over_the_job_that_it_passed(rig, ada):
    earlier = rig.submit(ada, time_limit="10h")
    rig.submit(BOB, gpus=2)
    rig.wait(2 * 3600)
    short = rig.submit(ada, time_limit="1h")
    assert rig.statuses(short) == ["running"]
    with pytest.raises(Rejected, match="because of its short time limit"):
        edit(rig, short, caller=ada, time_limit="7d")
    edit(rig, earlier, caller=ada, time_limit="11h")


@pytest.mark.parametrize("ground", ["asked", "count"])
@pytest.mark.parametrize("gpus_at_first", [0, 1])
def test_no_detour_by_another_rule_lifts_what_a_submission_needed(rig, ada, ground, gpus_at_first):
    add_rule(rig, "hardware_type", "a100")
    if ground == "count":
        add_rule(rig, "daily_jobs_exceed", 0)
    job = rig.submit(ada, gpus=gpus_at_first, requires_approval=ground == "asked", time_limit="1h")
    for gpus in (1, 0, 0):
        edit(rig, job, caller=ada, gpus=gpus)
        rig.restart()
        assert rig.statuses(job) == ["blocked"]
    rig.run(approvals.approve, rig.job(job).approval_id, None)
    with pytest.raises(Rejected, match="more time needs approval"):
        edit(rig, job, caller=ada, time_limit="7d")


def test_a_budget_does_not_lower_who_must_approve_and_a_deleted_rule_binds_no_more(rig, ada):
    form = RuleForm(condition="daily_jobs_exceed", threshold=0, required_approver_level="admin")
    rule = rig.run(approval_rules.add_rule, form)
    rig.run(budgets.set_budget, BudgetForm(user="ada", gpu_hours=3, action=BudgetAction.APPROVE))
    job = rig.submit(ada, time_limit="1h")
    edit(rig, job, caller=ada, time_limit="9h")
    request = rig.state.approvals[rig.job(job).approval_id]
    assert (request.approver_level, "GPU-hours left" in request.reason) == ("admin", True)
    rig.run(approval_rules.delete_rule, rule.id)
    edit(rig, job, caller=ada, time_limit="1h")
    assert rig.statuses(job) == ["running"]


@pytest.mark.parametrize("days_later", [0, 2])
def test_a_job_that_moves_to_the_cloud_meets_the_clouds_daily_limit(rig, ada, days_later):
    form = RuleForm(condition="daily_jobs_exceed", threshold=1, applies_to_provider="replicate")
    rig.run(approval_rules.add_rule, form)
    jobs = []
    for _ in range(2):
        job = rig.submit(ada, at="+9d", config_name="c", config_files=CLOUD_FILES)
        jobs.append(job)
        if not days_later:
            edit(rig, job, caller=ada, target="cloud")
    rig.wait(days_later * 86400)
    for job in jobs if days_later else ():
        edit(rig, job, caller=ada, target="cloud")
    assert rig.statuses(*jobs) == ["pending", "blocked"]


def test_the_clouds_default_time_limit_comes_and_goes_with_the_target(rig):
    job = rig.submit(at="+9d", config_name="c", config_files=CLOUD_FILES)
    for target, limit in (("cloud", 3600), ("local", None)):
        edit(rig, job, target=target)
        assert rig.job(job).spec.time_limit == limit


def test_an_edited_job_is_not_approved_behind_the_rest_of_its_sweep(rig, ada):
    group, ids = rig.sweep(ada, array="0-2", gpus=0, time_limit="1m", requires_approval=True)
    edit(rig, ids[1], caller=ada, gpus=2, time_limit="7d")
    found = lookup.resolve(rig.state, ALICE, group)
    both = rf"request 4 \(job {ids[1]}: 2 GPUs, up to 7d.*the other 2 \(each 0 GPUs, up to 1m"
    with pytest.raises(WrongState, match=both):
        rig.run_in_steps(group_approvals.answer_group, found, True, None)
    rig.run(approvals.reject, rig.job(ids[1]).approval_id, None)
    assert len(rig.run_in_steps(group_approvals.answer_group, found, True, None)) == 2


def test_a_default_time_limit_stays_with_its_queue_and_a_stated_one_with_its_job(rig):
    for name, limit in (("short", "1h"), ("long", "2d")):
        text = f"{{name: {name}, annotations: {{dibs/default-time-limit: {limit}}}}}"
        rig.run(apply.apply, read_manifests(f"kind: Queue\nmetadata: {text}", "f"), False)
    jobs = [rig.submit(queue="short", at="+1h", time_limit=each) for each in (None, None, "1h")]
    edit(rig, jobs[1], time_limit="1h")
    for job in jobs:
        edit(rig, job, queue="long")
    assert [rig.job(job).spec.time_limit / 3600 for job in jobs] == [48, 1, 1]
