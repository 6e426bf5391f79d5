"""A decision is skipped when nothing that it looks at has changed, and only then."""

import random

import pytest

from dibs.scheduler import backlog, decision
from dibs.scheduler.core import Scheduler
from tests.support.paper import HOUR, Paper, box, node, queue


@pytest.fixture
def decisions(monkeypatch):
    made, make = [], decision.Decision.make
    monkeypatch.setattr(decision.Decision, "make", lambda self: made.append(self) or make(self))
    return made


def test_jobs_that_join_or_move_up_behind_their_like_cost_no_decision(decisions):
    paper = Paper(box()).run("all", gpus=4)
    paper.add("first").decide()
    paper.decide(after=3 * HOUR)
    decisions.clear()
    paper.add("second third").decide()
    paper.decide(after=HOUR)
    assert decisions == []
    assert paper.end("all").decide() == ("first second third", "")


def disagreements(seed):
    """Few shapes, so that most newcomers stand behind their like."""
    chance = random.Random(seed)
    teams = queue("a", deserved=2, capability=5), queue("b"), queue("c", weight=3)
    paper = Paper(node("x", *["A100"] * 4), node("y", *["A100"] * 4), *teams)
    for step in range(150):
        if paper.leaving or (paper.running and chance.random() < 0.3):
            paper.end(chance.choice(sorted(paper.leaving or paper.running)))
        elif chance.random() < 0.8:
            paper.add(
                f"j{step}",
                chance.choice("abc"),
                gpus=chance.choice([1, 1, 4]),
                priority=chance.choice([0, 0, 0, 40]),
                time_limit=chance.choice([None, None, None, 600]),
            )
        paper.now += chance.choice([0, 60, HOUR / 2])
        fresh = Scheduler.rebuilt_from(paper.scheduler.history())
        paper.decide()
        if fresh.decide(paper.now) != paper.plan:
            yield seed, step


def test_skipping_changes_no_plan():
    assert [found for seed in range(8) for found in disagreements(seed)] == []


def test_it_would_if_a_job_that_could_backfill_went_unnoticed(monkeypatch):
    note = backlog.Backlog._note_change

    def heads_only(self, line, key, job):
        if line.keys[0] == key:
            note(self, line, key, job)

    monkeypatch.setattr(backlog.Backlog, "_note_change", heads_only)
    assert any(found for seed in range(8) for found in disagreements(seed))
