"""MIG slices beside whole cards, and cards that jobs keep failing on."""

import pytest
from msgspec.structs import replace

from dibs.model.queue import NODE_GROUP_LABEL, Affinity
from tests.support.paper import Paper, node, queue

CARD = "NVIDIA A100-SXM4-40GB"
SLICE = f"{CARD} MIG 1g.5gb"


def machine(name, *models, **options):
    slices = {f"gpu{n}": {"mig": True} for n, model in enumerate(models) if "MIG" in model}
    return node(name, *models, **options, **slices)


def mixed():
    return machine("n", SLICE, CARD, CARD, SLICE, SLICE)


@pytest.mark.parametrize(
    ("gpus", "asked", "granted"),
    [
        (2, {"gpu_model": "a100"}, "n1 n2"),
        (2, {}, "n1 n2"),
        (1, {}, "n1"),
        (1, {"gpu_model": "a100-40gb"}, "n1"),
        (1, {"gpu_model": "1g.5gb"}, "n0"),
        (1, {"gpu_model": "a100-40gb-1g.5gb"}, "n0"),
        (1, {"devices": (3,)}, "n3"),
    ],
)
def test_a_job_gets_whole_cards_unless_it_names_a_slice(gpus, asked, granted):
    assert Paper(mixed()).run("a", gpus=gpus, request=asked).gpus_of("a") == granted


@pytest.mark.parametrize(
    "nodes", [[mixed()], [machine("s", SLICE), machine("n", "T4", CARD, CARD)]], ids=["one", "two"]
)
def test_a_job_waits_for_a_whole_card_rather_than_take_a_slice(nodes):
    a100 = {"gpu_model": "a100"}
    paper = Paper(*nodes).run("a b", request=a100)
    assert (paper.gpus_of("a"), paper.gpus_of("b")) == ("n1", "n2")
    assert paper.add("c", request=a100).decide() == ("", "")
    assert "0 of 2 are free" in paper.why("c").message
    assert paper.end("b").decide() == ("c", "")


def test_a_slice_is_given_where_no_whole_card_suits():
    paper = Paper(machine("n", SLICE, "T4")).run("a", request={"gpu_model": "a100"})
    assert paper.gpus_of("a") == "n0"
    offline = replace(machine("n", CARD), closed="offline")
    assert Paper(offline, machine("s", SLICE)).run("a").gpus_of("a") == "s0"


def test_a_queue_that_is_kept_to_slices_gets_them():
    slices = machine("s", SLICE, labels={NODE_GROUP_LABEL: "mig"})
    students = queue("students", capability=1, affinity=Affinity(required=("mig",)))
    assert Paper(slices, machine("n", CARD), students).run("a", "students").gpus_of("a") == "s0"


@pytest.mark.parametrize(
    ("gpus", "asked", "one_slice_would_do"),
    [
        (2, {}, True),
        (2, {"gpu_model": "1g.5gb"}, True),
        (2, {"devices": (0, 1)}, True),
        (1, {"gpu_model": "a100-40gb"}, False),
    ],
)
def test_slices_never_pass_for_several_gpus_or_for_their_card(gpus, asked, one_slice_would_do):
    paper = Paper(machine("s", SLICE, SLICE)).add("a", gpus=gpus, request=asked)
    assert paper.decide() == ("", "")
    assert paper.why("a").code == "no_node_fits"
    assert ("only one MIG slice" in (paper.why("a").remedy or "")) is one_slice_would_do


def test_each_replica_gets_one_slice_even_by_eviction():
    paper = Paper(machine("s", SLICE, SLICE), queue("owner", deserved=2), queue("guest"))
    paper.run("x y", "guest").add("gang", "owner", replicas=2)
    assert paper.decide() == ("", "x y")
    assert paper.end("x y").decide() == ("gang", "")
    assert [slot.gpus for slot in paper.running["gang"]] == [("s0",), ("s1",)]


@pytest.mark.parametrize(
    "nodes", [[machine("n", CARD, SLICE)], [machine("n", CARD), machine("s", SLICE)]]
)
def test_a_claim_for_a_whole_card_evicts_nobody_from_a_slice(nodes):
    paper = Paper(*nodes, queue("owner", deserved=2, capability=2), queue("guest"))
    paper.run("whole", "guest").run("sliced", "guest", request={"gpu_model": "1g.5gb"})
    assert paper.add("claim", "owner").decide() == ("", "whole")
    assert paper.end("whole").decide()[0] == "claim"
    assert paper.gpus_of("claim") == "n0"


def test_a_suspect_gpu_is_chosen_last_across_machines():
    tight = replace(node("t", "A100"), suspect_gpus=("t0",))
    roomy = replace(node("r", "A100", "A100"), suspect_gpus=("r0",))
    paper = Paper(tight, roomy).run("a")
    assert paper.gpus_of("a") == "r1"
    assert paper.add("b c").decide() == ("b c", "")
