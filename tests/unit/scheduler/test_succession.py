"""Which starts the scheduler is sure of before the ends that make room for them."""

import random
from collections import Counter

import pytest

from dibs.scheduler import messages
from dibs.scheduler.lookahead import succession
from tests.support.paper import Paper, box, node, queue


def found(paper, held=None):
    answer = paper.scheduler.succession("n", paper.tickets["p"], held)
    return answer and (" ".join(sorted(answer.predecessors)), " ".join(answer.successors))


def sweep(*things, cpus=0, **settings):
    """Two jobs without GPUs run, and three more wait."""
    paper = Paper(box(1, cpus=2), *things, cpu_job_max_concurrent=2, **settings)
    paper.run("p q", gpus=0, cpus=cpus).add("a b c", gpus=0, cpus=cpus).decide()
    return paper


@pytest.mark.parametrize("cpus", [0, 1])
def test_the_line_follows_the_jobs_that_hold_its_room(cpus):
    assert found(sweep(cpus=cpus)) == ("p q", "a b c")


def test_held_jobs_that_the_ends_release_follow_unless_another_job_waits():
    paper = Paper(box(), cpu_job_max_concurrent=2).run("p q", gpus=0)
    paper.add("a b", gpus=0, waiting_since=None).add("c", gpus=1, waiting_since=None).decide()
    assert found(paper, held="abc") == ("p q", "a b")
    paper.add("other", gpus=0).decide()
    assert found(paper, held="abc") is None


def test_jobs_that_wait_for_gpus_are_no_rivals():
    paper = sweep(queue("other")).run("g").add("h", priority=30).add("i", "other", cpus=1)
    paper.decide()
    assert found(paper) == ("p q", "a b c")


def test_the_line_is_cut_where_another_job_comes_between():
    paper = sweep().add("theirs", gpus=0, user_id=2).add("d", gpus=0)
    paper.decide()
    assert found(paper) == ("p q", "a b c")


def test_nothing_is_certain_while_another_queue_wants_the_room():
    paper = sweep(queue("other")).add("theirs", "other", gpus=0)
    paper.decide()
    assert found(paper) is None


def test_nothing_is_certain_while_the_lines_reservation_holds_back_a_smaller_job():
    paper = Paper(box(cpus=3)).run("p", gpus=0, cpus=2).add("a", gpus=0, cpus=2, priority=10)
    assert paper.add("small", gpus=0, cpus=1).decide() == ("", "")
    assert found(paper) is None
    assert paper.end("p").decide() == ("a small", "")


def test_nothing_is_certain_under_fair_share():
    assert found(sweep(enable_fair_share=True)) is None


def random_paper(chance):
    names = ["default", "x", "y"][: chance.randint(1, 3)]
    quotas = [{}, {}, {"capability": {"cpu": 2}}, {"deserved": {"cpu": 1}}, {"priority": 5}]
    quotas += [{"guarantee": {"cpu": 1}}, {"capability": 1}, {"deserved": 1}]
    paper = Paper(
        box(2, cpus=chance.choice((2, 4))),
        *[node("w", "A100", cpus=chance.choice((1, 8)))] * (chance.random() < 0.3),
        *(queue(name, **chance.choice(quotas)) for name in names[1:]),
        cpu_job_max_concurrent=chance.choice((1, 2, 3)),
        preemption=chance.random() < 0.4,
        starvation_threshold_minutes=chance.choice((60, 0.1)),
    )
    usual = {"queue": chance.choice(names), "gpus": 0, "cpus": chance.choice((0, 1))}
    for batch in range(chance.randint(1, 6)):
        options = usual | {"time_limit": chance.choice((None, None, 5, 2000))}
        if chance.random() < 0.6:
            odd = {"queue": chance.choice(names), "gpus": chance.choice((0, 1, 2))}
            odd |= {"cpus": chance.choice((0, 0, 1, 2)), "priority": chance.choice((-10, 0, 40))}
            odd |= {"memory": chance.choice((0, 0, 30)), "preemptible": chance.random() < 0.8}
            odd |= {"user_id": chance.choice((0, 1)), "replicas": chance.choice((1, 1, 2))}
            options |= dict(chance.sample(sorted(odd.items()), chance.randint(1, 4)))
        paper.add(" ".join(f"{batch}-{nth}" for nth in range(chance.randint(1, 9))), **options)
        paper.decide(after=chance.choice((0, 1, 7)))
        paper.end(" ".join(paper.leaving))
    if chance.random() < 0.1:
        paper.scheduler.apply(messages.SetPaused(0, True))
    while any(paper.decide()):
        paper.end(" ".join(paper.leaving))
    return paper


def check_worlds(count):
    """Ends predecessors at random, and holds each decision to what was foretold."""
    seen = Counter()
    for chance in map(random.Random, range(count)):
        paper = random_paper(chance)
        like = paper.tickets[chance.choice(sorted(paper.tickets))]
        if (answer := paper.scheduler.succession("n", like)) is None:
            continue
        predecessors, until = answer.predecessors, min(answer.until, paper.scheduler.next_change())
        for successor in list(answer.successors):
            if paper.now + 0.01 >= until:
                break
            room = paper.running[ended := predecessors.pop(chance.randrange(len(predecessors)))]
            assert paper.end(ended).decide(after=0.01) == (successor, "")
            assert paper.running[successor] == room
            predecessors.append(successor)
            seen.update(starts=1, beside_others=len(paper.scheduler.waiting) > 9)
    return seen


def test_the_scheduler_starts_just_what_it_foretold():
    seen = check_worlds(300)
    assert seen["starts"] > 500
    assert seen["beside_others"] > 100


@pytest.mark.parametrize(
    ("rule", "broken"),
    [("_has_rivals_elsewhere", False), ("_would_follow", True), ("_has_same_room", True)],
)
def test_the_random_worlds_need_each_rule(monkeypatch, rule, broken):
    monkeypatch.setattr(succession, rule, lambda *_: broken)
    with pytest.raises(AssertionError):
        check_worlds(300)
