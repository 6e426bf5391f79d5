"""Jobs that ask for a part of a GPU: fitting, quotas, reclaim, reservations and reasons."""

from collections import Counter

import pytest

from dibs.scheduler.messages import SetNode
from tests.support.paper import HOUR, Paper, box, node, queue

GB = 10**9


def part(fraction, **more):
    return {"request": {"gpu_fraction": round(fraction * 1000), **more}}


def share(size):
    return {"request": {"gpu_share": size}}


def names(prefix, count):
    return " ".join(f"{prefix}{n}" for n in range(count))


def sized(name, *gigabytes):
    sizes = {f"gpu{n}": {"memory": size * GB} for n, size in enumerate(gigabytes)}
    return node(name, *(f"X{size}" for size in gigabytes), **sizes)


def test_sixteen_halves_run_two_to_a_card_and_one_more_waits():
    paper = Paper(box(8)).run(names("j", 16), **part(0.5)).add("late", **part(0.001))
    assert set(Counter(map(paper.gpus_of, paper.running)).values()) == {2}
    assert paper.decide() == ("", "")
    assert paper.numbers("allocated")["default"] == 8


def test_parts_fill_a_shared_card_before_they_open_another():
    paper = Paper(box(2), node("w", "A100", "A100"))
    for name, fraction in {"a": 0.5, "b": 0.25, "c": 0.125}.items():
        paper.run(name, **part(fraction))
    assert len(set(map(paper.gpus_of, "abc"))) == 1


def test_a_whole_card_is_never_shared_in_either_order():
    paper = Paper(box(1)).run("small", **part(0.1)).add("whole")
    assert paper.decide() == ("", "")
    assert "the most that is left of a shared one is 0.9, on GPU 0" in paper.why("whole").message
    assert paper.end("small").add("late", **part(0.1)).decide() == ("whole", "")


def test_a_part_that_waits_is_told_what_is_left():
    paper = Paper(box(1)).run("a b", **part(0.4)).add("c", **part(0.25))
    paper.decide()
    assert paper.why("c").message == (
        "it needs 0.25 of one GPU, and 0 of 1 have that much left (held by jobs a, b; the most "
        "that is left of a shared one is 0.2, on GPU 0); smaller jobs may pass it until it has "
        "waited 1h"
    )
    assert paper.why("c").numbers["needed"] == 0.25


def test_an_amount_of_memory_is_that_much_of_whichever_card_it_gets():
    paper = Paper(sized("n", 80, 16, 8)).add(names("j", 10), **share(10 * GB))
    paper.decide()
    granted = Counter((slot.gpus[0], slot.amount) for (slot,) in paper.running.values())
    assert granted == {("n0", 125): 8, ("n1", 625): 1}
    assert paper.add("huge", **share(81 * GB)).why("huge").code == "no_node_fits"


def test_a_quota_takes_the_card_on_which_an_amount_of_memory_is_within_it():
    paper = Paper(sized("n", 16, 80), queue("a", capability=0.25))
    assert paper.add("x y z", "a", **share(10 * GB)).decide() == ("x y", "")
    assert (paper.gpus_of("x"), paper.why("z").code) == ("n1", "capability")


def test_demand_for_an_amount_of_memory_follows_the_cards_that_exist():
    paper = Paper(sized("n", 80), queue("a"), queue("b"), quota_mode="proportion")
    paper.run("x", "a", **share(8 * GB))
    paper.scheduler.apply(SetNode(sized("small", 16)))
    paper.decide()
    assert paper.end("x").numbers("deserved")["a"] == 0


def test_replicas_of_one_job_get_a_card_each():
    paper = Paper(box(2)).run("gang", replicas=2, **part(0.25))
    assert paper.gpus_of("gang") == "n0 n1"


def test_memory_that_is_overdrawn_is_not_granted():
    paper = Paper(box(1)).run("greedy", **part(0.25))
    paper.scheduler.apply(SetNode(box(1, gpu0={"overdrawn": 500})))
    assert paper.add("half", **part(0.5)).add("quarter", **part(0.25)).decide() == ("quarter", "")
    assert "0.5 of GPU 0 is in use beyond what was promised" in paper.why("half").message


def test_a_card_in_an_exclusive_mode_takes_no_part():
    paper = Paper(box(1, gpu0={"shareable": False})).add("a", **part(0.5))
    assert paper.decide() == ("", "")
    assert "exclusive compute mode" in paper.why("a").remedy


def test_a_cap_on_local_gpus_counts_the_cards_that_are_in_use():
    paper = Paper(box(4), local_gpu_max_concurrent=1).add("a b c", **part(0.5))
    assert paper.decide() == ("a b", "")
    assert paper.why("c").code == "local_gpu_limit"


def test_a_cap_on_a_person_counts_parts():
    paper = Paper(box(4), user_max_gpus=1).add("a b c d", **part(0.3))
    assert paper.decide() == ("a b c", "")
    assert paper.why("d").numbers == {"held": 0.9, "limit": 1, "needed": 0.3}


def teams(gpus, owner, borrower):
    return Paper(box(gpus), queue("owner", deserved=owner), queue("other", deserved=borrower))


def test_a_whole_card_is_reclaimed_from_several_small_borrowers():
    paper = teams(2, 1, 1)
    for n in range(8):  # the newest are on both cards, so going by age alone would clear neither
        paper.run(f"j{n}", "other", **part(0.25, devices=(n % 2,)))
        paper.now += 1
    assert paper.add("whole", "owner").decide() == ("", "j1 j3 j5 j7")
    assert paper.end("j1 j3").add("more", "other", **part(0.25)).decide() == ("", "")
    assert paper.end("j5 j7").decide() == ("whole", "")


def test_the_largest_part_goes_last_where_that_clears_the_card():
    paper = teams(2, 1, 1.3)
    paper.run("kept", "other", **part(0.5, devices=(0,)), preemptible=False)
    paper.run("small", "other", **part(0.1, devices=(1,)))
    paper.run("large", "other", **part(0.9, devices=(1,)))
    assert paper.add("whole", "owner").decide() == ("", "large small")


def test_nobody_is_evicted_from_a_card_that_cannot_be_cleared():
    paper = teams(1, 1, 0).run("borrowed", "other", **part(0.5))
    paper.scheduler.apply(SetNode(box(2, gpu1={"fault": "broken"})))
    paper.run("own", "owner", **part(0.25))
    assert paper.add("whole", "owner").decide() == ("", "")


def test_a_part_reclaims_no_more_than_it_needs():
    paper = teams(1, 0.5, 0).run("a b c d", "other", **part(0.25))
    assert paper.add("half", "owner", **part(0.5)).decide() == ("", "c d")


@pytest.mark.parametrize(("stray", "evicted"), [(0, "greedy"), (500, "")])
def test_a_part_reclaims_from_a_borrower_what_that_has_overdrawn(stray, evicted):
    paper = teams(1, 0.75, 0).run("modest", "owner", **part(0.1))
    paper.run("greedy", "other", **part(0.1))
    overdrawn = {"overdrawn": 800, "overdrawn_by": (("greedy", 800 - stray),)}
    paper.scheduler.apply(SetNode(box(1, gpu0=overdrawn)))
    assert paper.add("half", "owner", **part(0.5)).decide() == ("", evicted)
    assert paper.decide() == ("", "")
    paper.end(evicted).decide()
    assert ("half" in paper.running) == bool(evicted)


def test_a_borrowed_part_does_not_expose_its_queues_whole_cards():
    paper = teams(3, 2, 1).run("notebook", "other", **part(0.25))
    paper.now += 1
    paper.run("training", "other")
    assert paper.scheduler.borrowed_gpus() == [paper.gpus_of("notebook")]
    assert paper.add("pair", "owner", gpus=2).decide() == ("", "notebook")


@pytest.mark.parametrize("wanted", [{}, part(0.75), {"gpus": 2}])
def test_a_stream_of_small_jobs_does_not_starve_a_larger_one(wanted):
    paper = Paper(box(2)).run(names("j", 8), **part(0.25)).add("big", **wanted)
    for step in range(8, 20):  # each runs for two hours, and "big" starves after one
        paper.end(next(iter(paper.running))).add(f"j{step}", **part(0.25))
        paper.decide(after=HOUR / 4)
    assert HOUR < paper.started_at["big"] <= 3 * HOUR


def test_a_starving_job_keeps_one_card_from_other_queues_and_leaves_them_the_rest():
    paper = Paper(box(2), queue("a", deserved=0), queue("b", deserved=0))
    paper.run("x", "a", **part(0.25, devices=(0,))).run("y z", "a", **part(0.25, devices=(1,)))
    assert paper.add("whole", "b").decide(after=2 * HOUR) == ("", "")
    assert paper.add("p q r", "a", **part(0.25)).decide() == ("p q", "")
    assert (paper.gpus_of("p"), paper.why("r").code) == ("n1", "reserved")
    assert paper.add("brief", "a", time_limit=60, **part(0.25)).decide() == ("brief", "")
    assert paper.end("x brief").decide() == ("whole", "")
