import pytest

from dibs.control.drafting.spec import Context, draft_retry
from dibs.control.jobs import actions, approvals
from dibs.control.jobs.admission import admit
from dibs.control.policy import approval_rules
from dibs.control.policy.approval_rules import RuleForm
from dibs.model.errors import Forbidden
from dibs.model.job import Payload
from dibs.model.submission import JobOptions
from tests.support.rig import ALICE, Rig

CLOUD = {"target": "cloud", "time_limit": "1h"}


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, gpus="a100:1,v100:1")
    rig.ada, rig.lead = rig.add_user("ada"), rig.add_user("lead", "lead")
    return rig


def add_rule(rig, condition, threshold=None, **form):
    return rig.run(
        approval_rules.add_rule, RuleForm(condition=condition, threshold=threshold, **form)
    )


def is_blocked(rig, caller, **options):
    return rig.job(rig.submit(caller, **options)).status == "blocked"


def config(name):
    return {"config_name": name, "config_files": {"config.json": "{}"}}


def approve(rig, job_id, caller):
    return rig.run(approvals.approve, rig.job(job_id).approval_id, None, caller=caller)


@pytest.mark.parametrize(
    ("rule", "met", "missed"),
    [
        (("cost_exceeds", "5.48"), CLOUD, {}),
        (("cost_exceeds", "5.49"), CLOUD | {"retries": 1}, CLOUD),
        (("cost_exceeds", "5"), {"target": "cloud"}, CLOUD | {"time_limit": "30m"}),
        (("hardware_type", "H100-x*"), CLOUD | {"hardware_profile": "h100-x8"}, CLOUD),
        (
            ("hardware_type", "h100"),
            CLOUD | {"hardware_profile": "h100-x8"},
            CLOUD | {"hardware_profile": "l40s"},
        ),
        (("hardware_type", "a100"), {"gpus": 1}, {"gpus": "v100:1"}),
        (("hardware_type", "*"), {"gpus": "v100:1"}, {"gpus": 0}),
        (("provider", "replicate"), CLOUD, {}),
        (("gpu_hours_exceed", 9), {"time_limit": "1h", "retries": 9}, {"time_limit": "9h"}),
        (("gpu_hours_exceed", 9), {"time_limit": "5h", "nodes": 2}, {"time_limit": "5h"}),
        (("gpu_hours_exceed", 9), {}, {"gpus": 0}),
        (("gpu_hours_exceed", 7), CLOUD | {"hardware_profile": "h100-x8"}, CLOUD),
        (("config_pattern", "big-*"), config("big-flux"), config("a-big-one")),
        (("config_pattern", "^(big|huge)"), config("huge1"), config("a-big-one")),
        (("config_pattern", "-xl$"), config("sd-xl"), {}),
    ],
)
def test_a_condition_blocks_what_meets_it(rig, rule, met, missed):
    add_rule(rig, *rule)
    assert (is_blocked(rig, rig.ada, **met), is_blocked(rig, rig.ada, **missed)) == (True, False)


@pytest.mark.parametrize(
    ("rule", "blocked"),
    [
        ({"condition": "user_level", "threshold": "lead"}, [True, False, False]),
        ({"applies_to_level": "lead"}, [False, True, False]),
        ({"exempt_levels": ["lead", "admin"]}, [True, False, False]),
        ({"applies_to_provider": "replicate"}, [False] * 3),
        ({"enabled": False}, [False] * 3),
        ({}, [True] * 3),
    ],
)
def test_a_rule_binds_only_those_that_it_is_for(rig, rule, blocked):
    add_rule(rig, **{"condition": "provider", "threshold": "local"} | rule)
    assert [is_blocked(rig, user) for user in (rig.ada, rig.lead, ALICE)] == blocked


def test_first_job_holds_until_one_is_approved(rig):
    rig.submit(rig.lead)
    add_rule(rig, "first_job")
    first, second = rig.submit(rig.ada), rig.submit(rig.ada)
    assert rig.statuses(first, second) == ["blocked"] * 2
    approve(rig, first, rig.lead)
    assert [is_blocked(rig, user) for user in (rig.ada, rig.lead)] == [False, False]


def test_a_local_job_does_not_count_as_a_first_cloud_job(rig):
    add_rule(rig, "first_job", applies_to_provider="replicate")
    assert [is_blocked(rig, rig.ada, **options) for options in ({}, CLOUD)] == [False, True]


def test_deleting_jobs_or_racing_does_not_lower_the_daily_count(rig):
    add_rule(rig, "daily_jobs_exceed", 3)
    (job,) = rig.run(actions.cancel, [rig.state.jobs[rig.submit(rig.ada, target="worker")]])
    rig.run(actions.purge, [job])
    rig.wait(3600)
    together = rig.controller.turn([rig.submission(rig.ada) for _ in range(3)])
    assert [status == "blocked" for status in rig.statuses(*together)] == [False, False, True]
    rig.wait(86401)
    assert not is_blocked(rig, rig.ada)


@pytest.mark.parametrize(("priority", "comes_late"), [(0, False), (-5, False), (0, True)])
def test_the_strictest_match_decides_who_approves(rig, priority, comes_late):
    add_rule(rig, "provider", "local")
    job = rig.submit(rig.ada) if comes_late else None
    form = {"priority": priority, "required_approver_level": "admin"}
    strict = add_rule(rig, "hardware_type", "a100", **form)
    job = job or rig.submit(rig.ada)
    with pytest.raises(Forbidden, match="takes an admin"):
        approve(rig, job, rig.lead)
    assert approve(rig, job, ALICE).rule_id == strict.id
    assert rig.statuses(job) == ["running"]


def test_nobody_but_an_admin_approves_their_own_job(rig):
    with pytest.raises(Forbidden, match="their own"):
        approve(rig, rig.submit(rig.lead, requires_approval=True), rig.lead)
    assert approve(rig, rig.submit(ALICE, requires_approval=True), ALICE).status == "approved"


def test_a_retry_gets_round_neither_a_rule_nor_a_rejection(rig):
    def retry(job_id):
        draft = draft_retry(
            rig.job(job_id), Payload(), JobOptions(), Context(rig.state.settings, "/")
        )
        return rig.run(admit, [draft], None, caller=rig.ada).jobs[0].status

    asked = rig.submit(rig.ada, requires_approval=True)
    rig.run(approvals.reject, 1, "no")
    assert retry(asked) == "blocked"

    add_rule(rig, "provider", "local")
    approved = rig.submit(rig.ada)
    approve(rig, approved, rig.lead)
    rig.end(approved, exit_code=1)
    assert retry(approved) == "blocked"


def test_a_request_expires_after_a_day_whatever_the_wall_clock_does(rig):
    job, withdrawn = (rig.submit(rig.ada, requires_approval=True) for _ in range(2))
    rig.run(actions.cancel_waiting, withdrawn, caller=rig.ada)
    rig.clock.wall_time += 10**6
    rig.wait(86399)
    rig.restart()
    assert rig.statuses(job) == ["blocked"]
    assert rig.controller.seconds_to_next_turn(5) == pytest.approx(1)
    rig.wait(1)
    assert rig.statuses(job) == ["cancelled"]
    assert [approvals.find(rig.state, n).status for n in (1, 2)] == ["expired", "cancelled"]
