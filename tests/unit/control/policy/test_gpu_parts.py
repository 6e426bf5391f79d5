"""A part of a GPU counts as that part in usage, budgets and approvals."""

import pytest
from msgspec.structs import replace

from dibs.control.policy import approval_rules, budgets
from dibs.control.policy.approval_rules import RuleForm
from dibs.model.backend_messages import NodeChanged
from dibs.model.errors import Rejected
from dibs.node.gpus.simulated import SimulatedGpus
from tests.support.rig import ALICE, Rig
from tests.unit.control.jobs.test_edits import edit
from tests.unit.control.policy.test_budgets import HOUR, balance, budget


@pytest.fixture
def rig(tmp_path):
    """An 80 GiB card and a 16 GiB one, of which 8 GiB is a tenth and a half."""
    rig = Rig(tmp_path, "h100:1,t4:1")
    rig.ada = rig.add_user("ada")
    return rig


def test_usage_has_the_part_that_was_granted_also_after_a_restart(rig):
    jobs = [rig.submit(gpus=0.25), rig.submit(gpus="h100:1", gpu_share="8Gi")]
    rig.wait(HOUR)
    rig.restart()
    rig.wait(3 * HOUR)
    for job in jobs:
        rig.end(job)
    with rig.store.read() as reader:
        assert [used.gpu_hours for used in reader.usage(0)] == pytest.approx([1, 0.4])


def test_a_share_counts_as_on_the_smallest_card_until_it_has_one(rig):
    budget(rig, gpu_hours=3)
    on_small, on_large = rig.submit(gpus="t4:1"), rig.submit(gpus="h100:1")
    with pytest.raises(Rejected, match=r"3\.5 GPU-hours"):
        rig.submit(rig.ada, gpu_share="8Gi", time_limit="7h")
    job = rig.submit(rig.ada, gpu_share="8Gi", time_limit="4h")
    rig.restart()
    assert balance(rig) == (0, 2)
    rig.end(on_large)
    assert rig.statuses(job, on_small) == ["running"] * 2
    assert balance(rig) == (0, 0.4)


def test_a_budget_gives_a_part_as_much_more_time_as_it_is_smaller(rig):
    budget(rig, gpu_hours=1)
    job = rig.submit(rig.ada, gpus="h100:1", gpu_share="8Gi")
    assert rig.backend.launches[job].options.time_limit == 10 * HOUR


def test_a_share_does_not_overspend_on_a_smaller_card_that_joined_later(tmp_path):
    rig = Rig(tmp_path, "h100:1")
    ada = rig.add_user("ada")
    budget(rig, gpu_hours=1)
    holder, job = rig.submit(), rig.submit(ada, gpu_share="8Gi", time_limit="4h")
    devices = SimulatedGpus("h100:1,t4:1").discover().devices
    rig.backend.node = replace(rig.backend.node, devices=devices)
    rig.controller.turn([], [NodeChanged(rig.backend.node)])
    assert rig.statuses(holder, job) == ["running", "pending"]
    assert budgets.start_blocker(rig.state, rig.state.jobs[job]).code == "budget"


def test_an_approval_rule_goes_by_the_part_as_edited(rig):
    rig.run(approval_rules.add_rule, RuleForm(condition="gpu_hours_exceed", threshold="2"))
    rig.submit(ALICE, gpus=2, time_limit="1h")
    job = rig.submit(rig.ada, gpus=0.25, time_limit="6h")
    statuses = rig.statuses(job)
    for change in ({"gpu_share": "8Gi"}, {"gpu_share": "4Gi"}, {"gpus": 1}):
        edit(rig, job, caller=rig.ada, **change)
        statuses += rig.statuses(job)
    assert statuses == ["pending", "blocked", "pending", "blocked"]


def test_a_share_that_no_card_has_is_refused(rig):
    with pytest.raises(Rejected, match=r"can never run here.*100Gi.*80Gi"):
        rig.submit(gpu_share="100Gi")
