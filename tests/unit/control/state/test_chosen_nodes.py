"""A job goes only to the nodes that it names, and is told when that is why it waits."""

import pytest

from dibs.control.jobs.admission_checks import refuse_unknown_nodes
from dibs.model.errors import Rejected
from dibs.model.submission import JobOptions
from dibs.model.workers import Presence, Worker
from tests.support.rig import Rig
from tests.unit.control.state.test_run_options import join, nodes_of


@pytest.fixture
def fleet(tmp_path):
    rig = Rig(tmp_path)
    rig.workers.presence = lambda _: Presence(connected=True, ready=True)
    rig.workers.start = lambda _: None
    for name in ("w1", "w2"):
        join(rig, name)
    return rig


def submit(rig, cpus=1, **options):
    return rig.submit(gpus=0, cpus=cpus, **options)


def test_a_job_waits_for_its_node_and_is_told_of_the_room_elsewhere(fleet):
    first, second = (submit(fleet, node=["w2"]) for _ in range(2))
    assert (nodes_of(fleet, first), nodes_of(fleet, second)) == ([("w2",)], [])
    fleet.restart()
    reason = fleet.state.scheduler.explain(second)
    assert reason.message.endswith("; it may run only on w2")
    assert reason.remedy.startswith("--node none, since there is room on ")
    assert nodes_of(fleet, submit(fleet, node=["box"])) == [("box",)]


def test_excluded_nodes_are_left_out_and_replicas_take_those_that_are_named(fleet):
    gang = submit(fleet, cpus=0.5, nodes=2, node=["w1,box", "w2"], exclude_node=["w1"])
    assert sorted(*nodes_of(fleet, gang)) == ["box", "w2"]
    assert nodes_of(fleet, submit(fleet, 0.1, target="worker", exclude_node=["w2"])) == [("w1",)]


def test_a_choice_that_can_never_work_is_refused_with_the_way_out(fleet):
    with pytest.raises(Rejected, match=r"w1 has 1; it may run only on w1.*--node none"):
        submit(fleet, cpus=2, node=["w1"])
    with pytest.raises(Rejected, match="only on w1, which leaves none that suits its target"):
        submit(fleet, node=["w1"], target="local")
    with pytest.raises(Rejected, match="exclude_node: there is no node 'bux'; did you mean 'box'"):
        refuse_unknown_nodes(fleet.state, JobOptions(exclude_node=["w1,bux"]))


def test_a_job_may_wait_for_a_worker_that_has_been_added(fleet):
    added = Worker(id="new", name="new", digest="", created_at=0)
    fleet.do(lambda state: state.fleet.store(added))
    refuse_unknown_nodes(fleet.state, JobOptions(node=["new"]))
    job = submit(fleet, node=["new"])
    assert fleet.state.scheduler.explain(job).code == "no_worker"
    join(fleet, "new")
    assert nodes_of(fleet, job) == [("new",)]
