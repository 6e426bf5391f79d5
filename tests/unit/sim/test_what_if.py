"""What a change to the queues would start and evict, against what then happens."""

from dibs.model.queue import BUILT_IN
from dibs.scheduler.messages import SetQueues
from dibs.sim.what_if import consequences_of
from tests.support.paper import Paper, box, queue


def foresee(paper, *queues):
    change = SetQueues({**BUILT_IN, **{each.name: each for each in queues}})
    found = consequences_of(change, paper.scheduler.history(), paper.now)
    evictions = [(each.job, each.in_seconds, each.anyway) for each in found.evict]
    return [(each.job, each.in_seconds) for each in found.start], evictions


def shares(a, b):
    return queue("a", deserved=a), queue("b", deserved=b)


def test_an_eviction_that_the_minimum_runtime_puts_off_is_foreseen():
    paper = Paper(box(2), *shares(2, 0), min_runtime_seconds=20).run("young", "a", gpus=2)
    assert paper.add("claimant", "b", gpus=2).decide(5) == ("", "")
    assert foresee(paper, *shares(0, 2)) == ([("claimant", 15)], [("young", 15, False)])
    paper.set_queues(*shares(0, 2))
    assert [paper.decide(14), paper.decide(1)] == [("", ""), ("", "young")]


def test_a_job_whose_time_limit_comes_before_its_eviction_is_not_listed():
    paper = Paper(box(2), *shares(2, 0), min_runtime_seconds=20)
    paper.run("brief", "a", gpus=2, time_limit=10).add("claimant", "b", gpus=2).decide()
    assert foresee(paper, *shares(0, 2)) == ([], [])


def test_a_job_that_is_being_evicted_takes_its_room_back_once_it_has_stopped():
    paper = Paper(box(2), *shares(0, 2)).run("first", "a", gpus=2, grace=15)
    assert paper.add("second", "b", gpus=2).decide() == ("", "first")
    assert foresee(paper, *shares(0, 2)) == ([], [("first", 0, True)])
    assert foresee(paper, *shares(2, 0)) == ([], [("first", 0, True)])
    paper.set_queues(*shares(2, 0))
    moves = [paper.decide(), paper.end("first").decide(15), paper.decide()]
    assert moves == [("", ""), ("first", ""), ("", "")]


def test_an_eviction_that_is_due_anyway_is_not_put_down_to_the_change():
    paper = Paper(box(2), *shares(0, 2), min_runtime_seconds=20).run("young", "a", gpus=2)
    paper.add("claimant", "b", gpus=2).decide()
    assert foresee(paper, *shares(0, 2), queue("c")) == ([], [("young", 20, True)])
