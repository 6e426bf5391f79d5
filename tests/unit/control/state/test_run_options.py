"""A worker gets only the jobs whose run options it knows."""

import pytest

from dibs.model.backend_messages import RUN_OPTION_NAMES
from dibs.model.node import Node
from dibs.model.workers import Facts, Presence, Worker
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    rig.workers.presence = lambda _: Presence(connected=True, ready=True)
    rig.workers.start = lambda _: None
    return rig


def join(rig, name, without=()):
    known = tuple(RUN_OPTION_NAMES.difference(without))
    facts = Facts(instance=name, boot="b", persistent=True, trust=("all",), run_options=known)
    node = Node(name=name, resources={"cpu": 1000})
    worker = Worker(id=name, name=name, digest="", created_at=0, node=node, facts=facts)
    rig.do(lambda state: state.fleet.store(worker))


def submit(rig, **options):
    return rig.submit(gpus=0, cpus=1, target="worker", **options)


def nodes_of(rig, job_id):
    return [attempt.nodes for attempt in rig.job(job_id).attempts]


@pytest.mark.parametrize("joins_first", [True, False])
def test_a_job_waits_for_a_worker_that_knows_its_options_and_others_pass_it(rig, joins_first):
    if joins_first:
        join(rig, "old", without=["stop_signal"])
    picky, plain = submit(rig, stop_signal="USR1"), submit(rig, grace=5)
    if not joins_first:
        join(rig, "old", without=["stop_signal"])
    assert (nodes_of(rig, picky), nodes_of(rig, plain)) == ([], [("old",)])
    rig.restart()
    reason = rig.state.scheduler.explain(picky)
    assert (reason.code, "would ignore stop_signal" in reason.message) == ("no_worker", True)
    join(rig, "new")
    assert nodes_of(rig, picky) == [("new",)]


def test_an_upgraded_worker_takes_the_job_that_waited_for_it(rig):
    join(rig, "w", without=["grace"])
    job_id = submit(rig, grace=5)
    assert nodes_of(rig, job_id) == []
    join(rig, "w")
    assert nodes_of(rig, job_id) == [("w",)]
