"""Fair share, the cap on one person's GPUs, and the caps on cloud jobs."""

import random

import pytest
from msgspec.structs import replace

from dibs.model.resources import Target
from dibs.scheduler import messages
from dibs.scheduler.core import Scheduler
from tests.support.paper import HOUR, Paper, box, queue

ADA, BOB, EVE = 1, 2, 3
WEEK = 7 * 24 * HOUR
CLOUD = {"target": Target.CLOUD}


def fair(gpus=1, **settings):
    return Paper(box(gpus), enable_fair_share=True, **settings)


def order(paper):
    waiting = list(paper.scheduler.waiting)
    assert [paper.scheduler.position(job) for job in waiting] == [*range(1, len(waiting) + 1)]
    return " ".join(waiting)


def test_among_equals_the_lightest_user_goes_first_and_priority_still_beats_that():
    paper = fair()
    paper.run("a0", user_id=ADA)
    paper.add("a1 a2", user_id=ADA)
    paper.add("b", user_id=BOB)
    paper.add("urgent", user_id=ADA, priority=5)
    paper.decide(60)
    assert order(paper) == "urgent b a1 a2"
    paper.scheduler.apply(messages.SetSettings(replace(paper.settings, enable_fair_share=False)))
    assert order(paper) == "urgent a1 a2 b"


def test_use_counts_half_after_a_half_life():
    for hours_of_bob, first in ((4.9, "b"), (5.1, "a")):
        paper = fair()
        paper.run("old", user_id=ADA)
        paper.decide(10 * HOUR)
        paper.end("old")
        paper.decide()
        paper.decide(WEEK - (5 + hours_of_bob / 2) * HOUR)
        paper.run("new", user_id=BOB)
        paper.add("a", user_id=ADA)
        paper.add("b", user_id=BOB)
        paper.decide(hours_of_bob * HOUR)
        assert order(paper).split()[0] == first


def test_a_sweeps_long_wait_counts_from_its_owners_last_start():
    paper = fair(4)
    paper.run("big", gpus=4, user_id=ADA)
    paper.add("a1 a2 a3 a4", user_id=ADA)
    paper.decide(3 * HOUR)
    paper.add("b", user_id=BOB)
    assert order(paper) == "a1 a2 a3 a4 b"
    paper.end("big")
    paper.decide()
    assert set(paper.running) == {"a1", "b", "a2", "a3"}
    assert paper.scheduler.rank("a4") == 0
    paper.decide(HOUR)
    assert paper.scheduler.rank("a4") == 10


def test_one_persons_gpus_are_capped_across_queues():
    paper = Paper(box(4), queue("x"), queue("y"), user_max_gpus=1)
    paper.add("ax", "x", user_id=ADA)
    paper.add("ay", "y", user_id=ADA)
    paper.add("b", "y", user_id=BOB)
    paper.add("cpu", gpus=0, user_id=ADA)
    paper.decide()
    assert set(paper.running) == {"ax", "b", "cpu"}
    assert (paper.why("ay").code, paper.why("ay").blockers) == ("user_gpu_limit", ("ax",))


def test_a_persons_small_jobs_do_not_keep_their_large_one_out_for_ever():
    paper = Paper(box(8), user_max_gpus=2)
    paper.run("s1 s2", user_id=ADA)
    paper.add("large", gpus=2, user_id=ADA)
    paper.add("s3 s4", user_id=ADA)
    paper.end("s1")
    paper.decide(60)
    assert "s3" in paper.running
    paper.end("s2")
    paper.decide(HOUR)
    assert "kept for their job large" in paper.why("s4").message
    paper.end("s3")
    paper.decide()
    assert set(paper.running) == {"large"}


def test_cloud_jobs_use_no_quota_and_a_capped_one_is_skipped():
    paper = Paper(box(1), queue("q", capability=0), max_concurrent=3)
    paper.add("a1 a2 a3", "q", request=CLOUD, user_id=ADA)
    paper.add("b1 b2", "q", request=CLOUD, user_id=BOB)
    paper.add("here", user_id=ADA)
    paper.decide()
    assert set(paper.running) == {"a1", "a2", "b1", "here"}
    paper.end("b1")
    paper.decide()
    assert ("b2" in paper.running, paper.why("a3").code) == (True, "cloud_limit")


@pytest.mark.parametrize("seed", range(40))
def test_no_cap_is_ever_passed_and_a_copy_of_the_scheduler_decides_alike(seed):
    dice = random.Random(seed)
    caps = {"user_max_gpus": 3, "max_concurrent": 4, "team_max_concurrent": 3}
    paper = Paper(
        box(8), queue("x", deserved=4), queue("y", deserved=4), enable_fair_share=True, **caps
    )
    for n in range(80):
        user, request = dice.choice([ADA, BOB, EVE]), dice.choice([CLOUD, None, None])
        options = {"user_id": user, "team": "t" * (user != EVE), "priority": dice.choice([0, 10])}
        paper.add(f"j{n}", dice.choice("xy"), dice.randint(1, 3), request=request, **options)
        for job in [
            *paper.leaving,
            *dice.sample(sorted(paper.running), min(len(paper.running), n % 2)),
        ]:
            if job in paper.running:
                paper.end(job)
        paper.decide()
        twin, later = Scheduler.rebuilt_from(paper.scheduler.history()), dice.choice([1, 600, HOUR])
        twin.decide(paper.now)
        paper.decide(later)
        assert twin.decide(paper.now) == paper.plan
        assert list(twin.waiting) == order(paper).split()
        running = [paper.tickets[job] for job in paper.running]
        for user in (ADA, BOB, EVE):
            assert sum(t.gpus for t in running if t.user_id == user and not t.in_cloud) <= 3
            assert sum(t.user_id == user for t in running if t.in_cloud) <= 2
        assert sum(t.in_cloud for t in running) <= 4
        assert sum(t.in_cloud for t in running if t.team) <= 3
        assert "starting" not in {paper.why(job).code for job in paper.scheduler.waiting}
