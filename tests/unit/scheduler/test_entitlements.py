"""A job that cannot be evicted may not borrow what another queue is promised."""

import pytest

from dibs.model.queue import QueueState
from dibs.model.settings import QuotaMode
from tests.support.paper import A100, V100, Paper, box, node, queue

TEAMS = queue("a", deserved=2), queue("b", deserved=2)
CAPACITY, PROPORTION = {"quota_mode": QuotaMode.CAPACITY}, {"quota_mode": QuotaMode.PROPORTION}
UNDER_P = queue("x", parent="p"), queue("y", parent="p", deserved=1)


@pytest.mark.parametrize(
    ("queues", "settings", "own", "most"),
    [
        ((), {}, "default", 4),
        ((), CAPACITY, "default", 4),
        ((), PROPORTION, "default", 4),
        ((queue("x"),), {}, "x", 4),
        (TEAMS, {}, "default", 0),
        (TEAMS, CAPACITY, "default", 0),
        ((*TEAMS, queue("x")), {}, "x", 0),
        (TEAMS[:1], {}, "default", 2),
        (TEAMS[:1], CAPACITY, "default", 2),
        ((queue("a", deserved=2, state=QueueState.CLOSED),), {}, "default", 4),
        ((queue("x"), queue("y")), {}, "x", 2),
        ((queue("x", weight=3), queue("y")), {}, "x", 3),
        ((queue("x"), queue("y", weight=3)), PROPORTION, "x", 1),
        ((queue("x"), queue("y", capability=1)), {}, "x", 3),
        ((queue("x", deserved={"cpu": 1}), queue("y")), {}, "x", 2),
        (tuple(map(queue, "vwxyz")), {}, "x", 1),
        ((queue("p", deserved=2), *UNDER_P, TEAMS[0]), {}, "x", 1),
        ((queue("p", deserved=2, capability=3), *UNDER_P), {}, "x", 2),
        ((queue("p"), queue("y", parent="p", deserved=3)), CAPACITY, "default", 1),
        ((queue("a", deserved={A100: 3}),), {}, "default", 1),
    ],
)
def test_it_gets_only_the_gpus_that_no_other_queue_is_promised(queues, settings, own, most):
    for gpus in range(1, 5):
        paper = Paper(box(), *queues, **settings).add("it", own, gpus, preemptible=False)
        assert paper.decide()[0] == ("it" if gpus <= most else "")
        assert gpus <= most or paper.why("it").code in ("no_preempt", "capability")
    ones = Paper(box(), *queues, **settings).add("1 2 3 4", own, preemptible=False)
    assert len(ones.decide()[0].split()) == most


def test_the_reason_names_the_queues_and_the_job_holds_nobody_back():
    paper = Paper(box(), *TEAMS).add("it", gpus=4, preemptible=False)
    paper.decide(after=7200)
    assert (
        "it needs 4 nvidia.com/gpu, and what is promised to a, b leaves it 0"
        in paper.why("it").message
    )
    paper.run("evictable", gpus=4)


def test_queues_without_a_share_cannot_add_up_to_anothers():
    paper = Paper(box(), TEAMS[0], queue("x"), queue("y"), **CAPACITY)
    paper.run("first", "x", 2, preemptible=False).add("second", "y", preemptible=False)
    assert (paper.decide(), paper.why("second").blockers) == (("", ""), ("first",))
    assert paper.end("first").decide() == ("second", "")


def test_with_no_promise_in_the_way_it_waits_as_any_job_does():
    paper = Paper(box()).run("first", gpus=2, preemptible=False)
    paper.add("it", gpus=4, preemptible=False).decide()
    assert paper.why("it").code == "gpus_busy"


@pytest.mark.parametrize("own", ["default", "any"])
def test_it_takes_another_model_than_the_one_that_is_promised(own):
    mixed = node("n", "A100", "A100", "V100", "V100")
    others = [queue("any", deserved=2)] if own == "any" else []
    paper = Paper(mixed, queue("a", deserved={A100: 2}), *others)
    assert paper.run("it", own, 2, preemptible=False).gpus_of("it") == "n2 n3"
    paper.end("it").run("owner", "a", 2, request={"gpu_model": "v100"})
    paper.add("next", own, preemptible=False)
    assert paper.decide() == ("", "owner")


def test_queues_that_are_promised_models_leave_a_third_model_to_anyone():
    three = node("n", "A100", "V100", "T4", "T4", "T4", "T4")
    paper = Paper(three, queue("a", deserved={A100: 1}), queue("b", deserved={V100: 1}))
    assert paper.run("it", gpus=4, preemptible=False).gpus_of("it") == "n2 n3 n4 n5"


def test_cpus_count_where_they_are_stated_and_not_by_weight():
    Paper(box(), *TEAMS).run("it", gpus=0, cpus=8, preemptible=False)
    paper = Paper(box(), queue("a", deserved={"cpu": 6}))
    paper.add("much", gpus=0, cpus=3, preemptible=False)
    paper.run("little", gpus=0, cpus=2, preemptible=False)
    assert paper.why("much").code == "no_preempt"
