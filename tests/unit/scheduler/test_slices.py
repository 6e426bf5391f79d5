"""What touches every waiting job is done over several decisions, and copies leave out the tail."""

import pytest
from msgspec.structs import replace

from dibs.scheduler import backlog
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Blackout, Enqueue, SetBlackouts, SetSettings
from tests.support.paper import HOUR, Paper, box, node, queue
from tests.unit.scheduler.worlds import World

SLICE, SWEEP = 10, [f"s{n}" for n in range(200)]


def beside_a_sweep(slice_jobs, **settings):
    paper = Paper(box(2), **settings)
    history, paper.scheduler = paper.scheduler.history(), Scheduler(paper.settings, slice_jobs)
    for change in history:
        paper.scheduler.apply(change)
    paper.run("first second", user_id=1).add(" ".join(SWEEP), user_id=1, time_limit=HOUR)
    paper.add("short", user_id=2, time_limit=60).decide()
    return paper


def change_settings(paper, **values):
    paper.scheduler.apply(SetSettings(replace(paper.settings, **values)))


def announce(paper, starts):
    window = Blackout(what="a window", node=None, starts=starts, ends=starts + HOUR)
    paper.scheduler.apply(SetBlackouts((window,), paper.now))


def boosts_fall_due(paper):
    paper.now += HOUR


def boosts_are_taken_back(paper):
    paper.scheduler.advance(HOUR)
    paper.now = HOUR
    yield
    change_settings(paper, starvation_threshold_minutes=600)


def fair_share_begins(paper):
    change_settings(paper, enable_fair_share=True)


def a_window_is_announced(paper):
    announce(paper, HOUR / 2)


def a_window_comes_near(paper):
    announce(paper, HOUR + 10)
    paper.scheduler.advance(0)
    yield
    paper.now += 20


def settle(paper):
    while paper.scheduler.next_change() <= paper.now:
        paper.decide()


@pytest.mark.parametrize(
    "event",
    [
        boosts_fall_due,
        boosts_are_taken_back,
        fair_share_begins,
        a_window_is_announced,
        a_window_comes_near,
    ],
)
def test_each_decision_moves_few_jobs_and_all_ends_as_without_slices(event, monkeypatch):
    """An event that yields has prepared the scheduler by then."""
    sliced, whole = beside_a_sweep(SLICE), beside_a_sweep(None)
    list(event(whole) or ())
    expected = whole.end("first").decide()
    added, add = [], backlog.Backlog.add
    monkeypatch.setattr(backlog.Backlog, "add", lambda self, j: added.append(j) or add(self, j))
    for _ in event(sliced) or ():
        added.clear()
    assert sliced.end("first").decide() == expected
    assert 0 < len(added) <= 3 * SLICE
    settle(sliced)
    waiting = list(whole.scheduler.waiting)
    assert list(sliced.scheduler.waiting) == waiting
    assert list(map(sliced.scheduler.rank, waiting)) == list(map(whole.scheduler.rank, waiting))
    assert sliced.scheduler.history(len(waiting)) == whole.scheduler.history(len(waiting))


def test_a_start_costs_its_owner_every_boost_at_once_as_far_as_decisions_can_tell():
    paper = beside_a_sweep(SLICE, enable_fair_share=True)
    paper.now = 3 * HOUR
    settle(paper)
    paper.add("urgent", user_id=2, priority=10).end("short")
    assert paper.end("first second").decide() == ("s0 urgent", "")
    assert paper.end("urgent").decide() == ("s1", "")
    settle(paper)
    assert {paper.scheduler.rank(job_id) for job_id in SWEEP[2:]} == {0}


def test_a_short_history_leaves_out_the_tail_of_a_sweep_but_not_its_demand_or_what_is_behind():
    paper = Paper(node("x", *["A100"] * 4), queue("a"), queue("b"))
    paper.add(" ".join(SWEEP), "a", cpus=0.01).add("late", "b", gpus=4, cpus=8)
    history = paper.scheduler.short_history()
    copied = [change.job.id for change in history if isinstance(change, Enqueue)]
    assert copied == [*SWEEP[:104], "late"]
    copy = Scheduler.rebuilt_from(history)
    assert copy.queue_numbers() == paper.scheduler.queue_numbers()
    assert copy.decide(0) == paper.scheduler.decide(0)


def test_a_short_history_is_no_longer_for_nodes_that_a_sweep_may_not_use():
    paper = Paper(node("x", *["A100"] * 4), node("y", *["A100"] * 8))
    history = paper.add(" ".join(SWEEP), request={"nodes": ("x",)}).scheduler.short_history()
    assert [change.job.id for change in history if isinstance(change, Enqueue)] == SWEEP[:104]


@pytest.mark.parametrize("seed", [0, -1, 2, -3])
def test_a_short_history_decides_as_the_whole_one(seed, monkeypatch):
    monkeypatch.setattr("dibs.scheduler.lookahead.copies._SHORT_LINE", 1)
    world = World(seed)
    for step in range(8):
        world.something_happens()
        names = " ".join(f"s{step}.{n}" for n in range(20))
        world.add(names, world.chance.choice(world.leaves), gpus=world.chance.choice([1, 2]))
        copy = Scheduler.rebuilt_from(world.scheduler.short_history())
        world.decide()
        assert copy.decide(world.now) == world.plan
    assert len(copy.waiting) < len(world.scheduler.waiting)


def test_a_job_that_is_not_queued_is_told_its_position_behind_a_whole_sweep():
    paper = beside_a_sweep(SLICE)
    job = replace(paper.tickets["short"], id="new", order=1000)
    assert paper.scheduler.position_for(job) == len(SWEEP) + 2
    assert paper.scheduler.position_for(replace(job, priority=1)) == 1
