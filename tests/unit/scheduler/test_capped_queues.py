"""A queue that its own capability holds back is skipped, and that changes no plan."""

import random

import pytest

from dibs.scheduler import capped_queues, decision
from dibs.scheduler.core import Scheduler
from tests.support.paper import HOUR, Paper, node, queue


def partitions(*more):
    nodes = (node(name, *["A100"] * 4) for name in "xyz")
    return Paper(*nodes, *(queue(name, deserved=4, capability=4) for name in "ab"), *more)


def test_another_queues_jobs_come_and_go_without_a_try_of_a_full_queues_jobs(monkeypatch):
    paper = partitions().run("running", "a", gpus=3).add("large", "a", gpus=4)
    paper.decide(after=2 * HOUR)
    assert paper.add("small", "a").decide() == ("", "")
    tried, may_try = [], decision.Decision._may_try
    monkeypatch.setattr(
        decision.Decision, "_may_try", lambda self, job: tried.append(job.id) or may_try(self, job)
    )
    paper.run("other", "b").end("other").run("next", "b")
    assert tried == ["other", "next"]
    assert paper.end("running").decide() == ("large", "")


def disagreements(seed, monkeypatch):
    chance = random.Random(seed)
    paper = partitions(queue("c", deserved=chance.choice([1, 4]), capability=chance.choice([4, 8])))
    for step in range(120):
        if paper.leaving or (paper.running and chance.random() < 0.35):
            paper.end(chance.choice(sorted(paper.leaving or paper.running)))
        else:
            paper.add(
                f"j{step}",
                chance.choice("abc"),
                gpus=chance.choice([0, 1, 1, 1, 2, 4, 4]),
                cpus=chance.choice([0, 0, 0, 2]),
                priority=chance.choice([0, 0, 0, 30, 40]),
                time_limit=chance.choice([None, None, None, 600]),
            )
        paper.now += chance.choice([0, 60, HOUR / 2])
        with monkeypatch.context() as patched:
            patched.setattr(capped_queues.CappedQueues, "among", lambda *_: set())
            trying_all = Scheduler.rebuilt_from(paper.scheduler.history())
            expected = trying_all.decide(paper.now)
        paper.decide()
        if expected != paper.plan:
            yield seed, step


def test_skipping_changes_no_plan(monkeypatch):
    assert [found for seed in range(4) for found in disagreements(seed, monkeypatch)] == []


def test_it_would_if_an_answer_outlasted_the_end_of_a_job(monkeypatch):
    verdict = capped_queues.CappedQueues._verdict

    def blind_to_use(self, usage, *more):
        usage.changes = 0
        return verdict(self, usage, *more)

    monkeypatch.setattr(capped_queues.CappedQueues, "_verdict", blind_to_use)
    with pytest.raises(AssertionError):
        test_skipping_changes_no_plan(monkeypatch)
