import pytest

from dibs.model.queue import QueueState
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Occupy
from tests.support.paper import A100, GPU, HOUR, V100, Paper, box, node, queue


@pytest.fixture
def teams():
    """Team a has borrowed all four GPUs."""
    return Paper(box(), queue("a", deserved=2), queue("b", deserved=2)).run("a1 a2 a3 a4", "a")


def test_eleven_gpus_and_two_queues_that_deserve_five_make_two_evictions_and_then_stillness():
    paper = Paper(box(11), queue("a", deserved=5), queue("b", deserved=5))
    paper.run("a1 a2 a3 a4 a5", "a", gpus=2).add("b1 b2 b3 b4 b5", "b", gpus=2)
    assert paper.decide() == ("", "a4 a5")
    assert paper.end("a4 a5").decide() == ("b1 b2", "")
    assert {paper.decide(HOUR) for _ in range(5)} == {("", "")}


def test_a_borrower_on_another_model_is_not_evicted():
    paper = Paper(node("n", "H100", "A100"), queue("a", deserved=0), queue("b", deserved=2))
    paper.run("own", "b").run("borrower", "a")
    assert paper.add("it", "b", request={"gpu_model": "h100"}).decide() == ("", "")


def test_a_gang_that_would_still_not_fit_evicts_nobody():
    nodes = node("m", "A100", "A100"), node("n", "A100", "A100")
    paper = Paper(*nodes, queue("a", deserved=2), queue("b", deserved=4)).run("1 2 3 4", "a")
    assert paper.add("gang", "b", gpus=2, replicas=2).decide() == ("", "")


def test_one_gpu_that_is_owed_costs_one_victim():
    paper = Paper(box(11), queue("a", deserved=1), queue("b", deserved=10))
    assert paper.run("a b c d e f g h i j k", "a").add("it", "b").decide() == ("", "k")


def test_a_queue_that_states_no_cpu_reclaims_for_a_job_that_asks_for_one():
    paper = Paper(box(), queue("a", deserved=2), queue("b")).run("1 2 3 4", "b", cpus=1)
    assert paper.add("it", "a", cpus=1).decide() == ("", "4")


def test_freed_room_is_held_for_the_claimant_until_all_of_it_is_empty(teams):
    assert teams.add("b1", "b", gpus=2).decide() == ("", "a3 a4")
    assert teams.why("b1").blockers == ("a4", "a3")
    assert teams.end("a4").add("urgent", "b", priority=50).decide() == ("", "")
    assert teams.end("a3").decide() == ("b1", "")


def test_a_rebuilt_scheduler_neither_evicts_again_nor_gives_the_room_away(teams):
    teams.add("b1", "b", gpus=2).decide()
    teams.end("a4").add("urgent", "b", priority=50)
    teams.scheduler = Scheduler.rebuilt_from(teams.scheduler.history())
    assert teams.decide() == ("", "")
    assert teams.end("a3").decide() == ("b1", "")


def test_a_claimant_takes_other_room_if_that_is_empty_first(teams):
    assert teams.add("b1", "b").decide() == ("", "a4")
    assert teams.end("a1").decide() == ("b1", "")


def test_what_is_being_released_already_is_counted(teams):
    teams.scheduler.apply(Occupy(teams.tickets["a1"], teams.running["a1"], leaving=True))
    assert teams.add("b1", "b").decide() == ("", "")
    assert teams.why("b1").code == "making_room"
    assert teams.end("a1").decide() == ("b1", "")


def test_a_victim_is_spared_when_a_later_and_larger_one_leaves_enough():
    paper = Paper(box(), queue("a", deserved=0), queue("b", deserved=4))
    paper.run("large", "a", gpus=3).run("small", "a")
    assert paper.add("b1", "b").add("b2", "b", gpus=2).decide() == ("", "large")
    assert paper.end("large").decide() == ("b1 b2", "")


def test_a_node_is_cleared_even_when_the_newest_borrowers_are_spread_out():
    nodes = node("m", "A100", "A100"), node("n", "A100", "A100")
    paper = Paper(*nodes, queue("a", deserved=2), queue("b", deserved=2)).run("m1 m2 n1 n2", "a")
    paper.end("m2").run("m3", "a")
    started, evicted = paper.add("it", "b", gpus=2).decide()
    assert (started, evicted) == ("", "n1 n2")


def test_a_borrower_cannot_shelter_behind_the_job_cap():
    paper = Paper(box(), queue("a", deserved=0), queue("b", deserved=4), local_job_max_concurrent=1)
    assert paper.run("borrower", "a").add("it", "b").decide() == ("", "borrower")
    assert paper.end("borrower").decide() == ("it", "")


def test_a_claim_on_a_model_outranks_a_holder_who_can_run_elsewhere():
    paper = Paper(node("n", "A100", "V100"), queue("a", deserved=1), queue("b", deserved={A100: 1}))
    paper.run("any", "a").add("it", "b", request={"gpu_model": "a100"})
    assert paper.decide() == ("", "any")
    assert paper.end("any").decide() == ("any it", "")


def test_a_reclaim_that_its_victim_could_undo_is_refused():
    a, b = ({"cpu": cpus, "memory": memory} for cpus, memory in ((8, 1), (1, 64)))
    paper = Paper(box(0), queue("a", deserved=a), queue("b", deserved=b))
    paper.run("holder", "b", gpus=0, cpus=8, memory=64)
    assert paper.add("it", "a", gpus=0, cpus=8, memory=64).decide() == ("", "")


def test_a_young_attempt_is_shielded_until_it_has_run_long_enough():
    paper = Paper(box(1), queue("a", deserved=0), queue("b", deserved=1), min_runtime_seconds=60)
    assert paper.run("young", "a").add("it", "b").decide(59) == ("", "")
    assert paper.scheduler.next_change() == 60
    # A timer may go off a moment early, and the moment is not missed for that.
    assert (paper.decide(0.9995), paper.scheduler.next_change()) == (("", ""), 60)
    paper.now = 59
    assert paper.decide(1) == ("", "young")
    assert paper.scheduler.next_change() > 60


@pytest.mark.parametrize("unknown", ["a", "b"])
def test_a_queue_in_an_unknown_state_has_no_part_in_an_eviction(teams, unknown):
    states = {unknown: QueueState.UNKNOWN}
    teams.set_queues(*(queue(n, deserved=2, state=states.get(n, QueueState.OPEN)) for n in "ab"))
    assert teams.add("it", "b").decide() == ("", "")


def test_victims_go_by_queue_priority_then_job_priority_then_share_then_newest():
    queues = [
        queue("high", deserved=0, priority=1),
        queue("x", deserved=0.5),
        queue("y", deserved=0.25),
    ]
    paper = Paper(box(5), *queues, queue("owner", deserved={GPU: 5}))
    paper.run("low", "x", priority=-1).run("y1 y2", "y").run("x1", "x").run(
        "h", "high", priority=-9
    )
    assert [paper.add(str(n), "owner").decide()[1] for n in range(5)] == [
        "low",
        "y2",
        "y1",
        "x1",
        "h",
    ]


def test_preemption_ignores_the_boost_and_waits_for_its_victim_under_a_capability():
    paper = Paper(box(), queue("a", capability=1), preemption=True)
    paper.run("peer", "a", priority=10).add("boosted", "a", priority=0)
    assert paper.decide(9 * HOUR) == ("", "")
    assert paper.add("high", "a", priority=11).decide() == ("", "peer")
    assert paper.decide() == ("", "")
    assert paper.end("peer").decide() == ("high", "")


def test_each_claimant_gets_the_very_room_that_was_freed_for_it():
    nodes = node("m", "A100", "A100", cpus=4), node("n", "A100", "A100", cpus=8)
    paper = Paper(*nodes, queue("a", deserved=8), queue("b", deserved=0))
    paper.run("b0", "b", gpus=2, cpus=4).run("b1", "b").run("b2", "b", cpus=4)
    paper.add("a0 a1", "a", cpus=4).add("a2", "a", gpus=2, cpus=2)
    assert paper.decide() == ("", "b0 b1 b2")
    assert paper.end("b0 b1 b2").decide() == ("a0 a1 a2", "")


def test_any_gpu_will_do_for_a_reclaim_when_a_free_model_is_capped():
    nodes = node("m", "A100", "A100"), node("n", "V100", "V100")
    paper = Paper(*nodes, queue("a", deserved=3, capability={A100: 1}), queue("b", deserved=1))
    paper.run("own", "a", request={"gpu_model": "a100"}).run(
        "b1 b2", "b", request={"gpu_model": "v100"}
    )
    assert paper.add("it", "a").decide() == ("", "b2")


def test_two_queues_on_each_others_models_both_get_their_own_back():
    paper = (
        Paper(node("m", "A100"), node("n", "V100"), queue("a"), queue("b"))
        .run("b0", "b")
        .run("a0", "a")
    )
    paper.set_queues(queue("a", deserved={A100: 1}), queue("b", deserved={V100: 1}))
    assert paper.add("a1", "a").add("b1", "b").decide() == ("", "a0 b0")
    assert paper.end("a0 b0").decide() == ("a1 b1", "")
    assert paper.decide() == ("", "")


def test_a_large_victim_goes_when_the_newer_small_one_would_use_up_the_claim():
    paper = Paper(box(), queue("a", deserved=3), queue("b", deserved=3))
    paper.run("large", "b", gpus=3).run("small", "b")
    assert paper.add("it", "a", gpus=3).decide() == ("", "large")


@pytest.mark.parametrize(
    ("job", "borrower", "settings", "cause"),
    [
        ({"preemptible": False}, {}, {}, "job holder may not be evicted (--no-preempt)"),
        ({}, {"reclaimable": False}, {}, "queue b is not reclaimable"),
        ({}, {}, {"min_runtime_seconds": 9}, "min_runtime_seconds shields"),
    ],
)
def test_an_owner_that_cannot_reclaim_is_told_what_is_in_the_way(job, borrower, settings, cause):
    paper = Paper(box(), queue("b", **borrower), **settings).run("holder", "b", gpus=4, **job)
    paper.set_queues(queue("a", deserved=4), queue("b", **borrower))
    assert paper.add("it", "a").decide() == ("", "")
    assert cause in paper.why("it").message


def test_a_victim_that_frees_too_little_does_not_hide_one_that_frees_enough():
    paper = Paper(box(), queue("owner", deserved=2), queue("other", deserved=2))
    paper.run("cpus-only", "owner", gpus=0, cpus=4)
    paper.run("old", "other", gpus=2, cpus=3).run("new", "other", gpus=2)
    assert paper.add("claimant", "owner", gpus=2, cpus=2).decide() == ("", "old")
    assert paper.end("old").decide() == ("claimant", "")


def test_the_other_victim_is_found_past_many_machines_where_none_will_do():
    names = [f"n{n}" for n in range(60)]
    nodes = [node(name, *["A100"] * 4, labels={"n": name}) for name in (*names, "last")]
    paper = Paper(*nodes, queue("owner", deserved=2), queue("other", deserved=4 * 60 + 2))
    last = {"labels": (("n", "last"),)}
    paper.run("cpus-only", "owner", gpus=0, cpus=4, request=last)
    paper.run("old", "other", gpus=2, cpus=3, request=last).run(
        "new", "other", gpus=2, request=last
    )
    for name in names:
        paper.now += 1
        here = {"labels": (("n", name),)}
        paper.run(f"{name}-cpus", "owner", gpus=0, cpus=5.9, request=here)
        for n in range(1, 5):  # no two of these free enough CPUs
            paper.run(f"{name}-{n}", "other", cpus=n / 10, request=here)
    assert paper.add("claimant", "owner", gpus=2, cpus=2).decide() == ("", "old")


def test_the_victim_for_one_replica_does_not_hide_the_victim_for_the_next():
    nodes = node("a", "A100", "A100"), node("b", "V100", "V100")
    paper = Paper(*nodes, queue("owner", deserved=4), queue("other", deserved=1))
    paper.run("small", "other", request={"gpu_model": "v100"}).run("large", "other", gpus=2)
    assert paper.add("gang", "owner", gpus=2, replicas=2).decide() == ("", "large small")


def test_a_victim_under_a_capability_does_not_hide_the_one_that_is_needed_too():
    teams = queue("owner", parent="lab", deserved=3), queue("other", parent="lab", deserved=1)
    paper = Paper(box(8), queue("lab", capability=3), *teams)
    paper.run("small", "other").run("large", "other", gpus=2)
    assert paper.add("claimant", "owner", gpus=3).decide() == ("", "large small")
