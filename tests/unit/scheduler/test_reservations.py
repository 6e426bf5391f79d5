import random

import pytest

from dibs.model.reasons import Basis
from dibs.sim.forecast import Forecaster
from tests.support.paper import A100, HOUR, Paper, box, node, queue

MINUTE = 60.0
LONGEST = 40 * MINUTE


def start_of_big_job(seed, nodes, big_queue, limits, stream=None, kept=None):
    """Minute by minute, under a steady stream of one-GPU jobs. Also counts the backfills."""
    chance = random.Random(seed)
    machines = [node(f"n{n}-", *["A100"] * 4) for n in range(nodes)]
    paper = Paper(
        *machines,
        queue("stream", reclaimable=False, **stream or {}),
        queue("other"),
        queue("idle", **kept or {}),
    )
    ends, lengths, backfills, promised = {}, {}, 0, None
    for minute in range(400):
        if minute == 30:
            paper.add("big", big_queue, gpus=4)
        while len(paper.scheduler.waiting) < 4 * nodes + 2:
            name, length = f"s{len(lengths)}", chance.randint(1, 40) * MINUTE
            lengths[name] = length
            paper.add(name, "stream", time_limit=length if limits else None)
        paper.end(" ".join(name for name in paper.running if ends[name] <= paper.now + MINUTE))
        started = paper.decide(MINUTE)[0].split()
        if "big" in started:
            return paper.now - 30 * MINUTE, promised and promised - 30 * MINUTE, backfills
        ends |= {name: paper.now + lengths[name] for name in started}
        if paper.now >= 30 * MINUTE + HOUR:
            on_node = [
                [ends[j] for j, at in paper.running.items() if at[0].node == m.name]
                for m in machines
            ]
            promised = promised or min(max(each, default=paper.now) for each in on_node)
            backfills += len(started)
    return None


@pytest.mark.parametrize("big_queue", ["stream", "other"])
@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("limits", [False, True])
def test_a_whole_node_job_starts_within_the_threshold_plus_the_longest_job(
    nodes, big_queue, limits
):
    if big_queue == "other" and nodes == 1:
        nodes = 2  # on one node it would borrow, and reserve nothing against the stream
    for seed in range(6):
        waited, _, _ = start_of_big_job(seed, nodes, big_queue, limits)
        assert waited <= HOUR + LONGEST


@pytest.mark.parametrize(
    ("nodes", "quotas"),
    [
        (2, {"kept": {"guarantee": 1}}),
        (1, {"stream": {"capability": 4}}),
        (1, {"stream": {"deserved": 2}}),
    ],
)
def test_quotas_that_would_let_it_run_do_not_make_it_starve(nodes, quotas):
    for seed in range(6):
        assert start_of_big_job(seed, nodes, "stream", False, **quotas)[0] <= HOUR + LONGEST


def test_with_true_time_limits_backfill_happens_and_never_delays_the_big_job():
    runs = [start_of_big_job(seed, 1, "stream", limits=True) for seed in range(20)]
    assert all(promised is None or waited <= promised for waited, promised, _ in runs)
    assert sum(backfills for *_, backfills in runs) > 10


def test_it_holds_back_lower_priorities_at_once_and_equals_only_when_it_starves():
    paper = Paper(box()).run("holder").add("big", gpus=4, priority=10)
    assert paper.add("lower", priority=9).add("equal", priority=10).decide() == ("equal", "")
    assert (paper.why("lower").code, paper.why("lower").blockers) == ("reserved", ("big",))
    paper.decide(HOUR)
    assert paper.add("later", priority=20).decide() == ("", "")


@pytest.mark.parametrize(("holder_limit", "window"), [(None, 15 * MINUTE), (2 * HOUR, 2 * HOUR)])
def test_a_job_that_ends_in_time_backfills_even_from_behind_a_longer_one(holder_limit, window):
    paper = Paper(box()).run("holder", time_limit=holder_limit).add("big", gpus=4, priority=9)
    paper.add("endless").add("long", time_limit=window + 1).add("short", time_limit=window)
    assert paper.decide() == ("short", "")
    assert paper.why("long").numbers == {"backfill_seconds": window}
    assert "would let it backfill" in paper.why("long").remedy


def test_it_reserves_the_node_that_will_be_free_soonest_and_leaves_the_others_open():
    paper = Paper(node("m", "A100", "A100"), node("n", "A100", "A100"))
    paper.run("late x", time_limit=9 * HOUR).run("soon", time_limit=HOUR).end("x")
    paper.add("big", gpus=2, priority=9).add("one two").decide()
    assert (paper.gpus_of("one"), paper.why("two").code) == ("m1", "reserved")


def test_a_long_job_does_not_pass_a_reservation_by_evicting_its_backfill():
    paper = Paper(box(), preemption=True).run("holder", priority=20, time_limit=2 * HOUR)
    paper.add("big", gpus=4, priority=20).decide(HOUR)
    paper.add("long", gpus=3, priority=10).add("short", gpus=3, priority=0, time_limit=MINUTE)
    assert [paper.decide(), paper.decide()] == [("short", ""), ("", "")]
    assert paper.end("short holder").decide() == ("big", "")


def test_a_job_that_needs_nothing_that_is_reserved_is_not_held_back():
    paper = Paper(box()).run("holder").add("big", gpus=4, cpus=6, priority=9)
    assert paper.add("fits", gpus=0, cpus=2).add("takes", gpus=0, cpus=1).decide() == ("fits", "")


def test_a_borrower_reserves_against_other_borrowers_but_not_against_what_is_deserved():
    queues = [queue("big", deserved=1), queue("owner", deserved=2), queue("guest", deserved=0)]
    paper = Paper(box(), *queues).run("holder", "owner").add("it", "big", gpus=4)
    paper.decide(HOUR)
    assert paper.add("owed", "owner").add("borrowed", "guest").decide() == ("owed", "")


def test_a_job_that_waits_for_its_capability_keeps_no_node_and_only_when_starving_its_quota():
    paper = Paper(box(8), queue("a", capability=4)).run("holder", "a")
    assert paper.add("big", "a", gpus=4, priority=9).add("early", "a").decide() == ("early", "")
    paper.decide(HOUR)
    assert paper.add("late", "a").add("other").decide() == ("other", "")
    assert (paper.why("late").code, paper.why("late").blockers) == ("reserved", ("big",))
    assert paper.end("holder early").decide() == ("big", "")


def test_it_never_reserves_a_node_whose_model_it_may_not_have():
    nodes = node("a", *["A100"] * 4), node("v", *["V100"] * 4)
    paper = Paper(*nodes, queue("q", deserved=8, capability={A100: 2}))
    paper.run("holder", "q", request={"gpu_model": "v100"}).add("big", "q", gpus=4).decide(HOUR)
    assert paper.add("1 2 3 4 5").decide() == ("1 2 3 4", "")
    assert paper.end("holder").decide() == ("big", "")


def test_a_guarantee_is_kept_from_a_starving_job_too():
    queues = queue("g", guarantee=2), queue("b", reclaimable=False), queue("a", deserved=6)
    paper = Paper(box(8), *queues).run("holder", "b", gpus=3).add("big", "a", gpus=6)
    paper.decide(HOUR)
    assert paper.add("owed", "g").add("other", "b").decide() == ("owed", "")


def test_of_two_starving_jobs_the_one_that_has_waited_longer_goes_first():
    paper = Paper(box(), queue("a", deserved=0), queue("b", deserved=0, priority=9)).run("holder")
    paper.add("older", "a", gpus=4).decide(1)
    paper.add("newer", "b", gpus=4).decide(HOUR)
    assert paper.end("holder").decide() == ("older", "")


def forecasts(paper, **durations):
    forecaster = Forecaster(paper.now, lambda job_id, _: durations.get(job_id))
    for _ in forecaster.steps(paper.scheduler.history()):
        pass
    return {job: (f.starts_at, f.basis, f.after) for job, f in forecaster.forecasts.items()}


def test_the_forecast_goes_by_time_limits_then_by_history_and_else_does_not_know():
    paper = Paper(box(1)).run("running", time_limit=HOUR).add("first second third")
    paper.decide(MINUTE)
    assert forecasts(paper, running=1, first=100) == {
        "first": (HOUR, Basis.TIME_LIMITS, "running"),
        "second": (HOUR + 100, Basis.BOTH, "first"),
    }
    assert list(paper.scheduler.waiting) == ["first", "second", "third"]
