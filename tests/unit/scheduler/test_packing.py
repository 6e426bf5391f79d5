"""Which cards a job gets: by fragmentation, and by how they are linked."""

import json
import runpy

import pytest

from dibs.scheduler.placement import topology
from dibs.sim.dump import write_scenario
from dibs.sim.plan import plan_scenario
from tests.support.outside import SHARED, cases
from tests.support.paper import Paper, node
from tests.unit.scheduler.test_parts import part


def test_a_part_goes_where_what_is_left_is_still_of_use():
    paper = Paper(node("n", "A100", "A100"))
    paper.run("a1 a2", **part(0.3, devices=(0,))).run("b", **part(0.3, devices=(1,)))
    paper.add("c", **part(0.3)).add("d e", **part(0.4))
    assert paper.decide() == ("c d e", "")  # the tightest card for c would leave 0.1 of it unused


def test_a_job_does_not_take_the_cpus_that_a_nodes_other_gpus_need():
    paper = Paper(node("lean", "A100", "A100", cpus=8), node("rich", *["A100"] * 3, cpus=32))
    paper.add("hungry", cpus=8, **part(0.5)).add("a b c d", cpus=4)
    assert paper.decide() == ("a b c d hungry", "")


@pytest.mark.parametrize("tool", cases(lambda: [str(SHARED / "tools/packing")]), ids=["alibaba"])
def test_a_production_trace_is_packed_as_tightly_as_published(tool):
    packing = runpy.run_path(tool)
    scenario = packing["scenario"]("multigpu50", 11)
    assert packing["score"](scenario, plan_scenario(json.dumps(scenario), "trace")) > 96.7


def wired(name, count, groups=(), switches=None, numa=None):
    cards = {
        f"gpu{n}": {
            "linked": tuple(f"{name}{m}" for g in groups if n in g for m in g if m != n),
            "pcie_switch": switches and switches[n],
            "numa_node": numa and numa[n],
        }
        for n in range(count)
    }
    return node(name, *["A100"] * count, **cards)


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        ({"groups": [(1, 3)], "switches": "aabb"}, "n1 n3"),
        ({"switches": "abcb", "numa": [0, 0, 0, 1]}, "n1 n3"),
        ({"switches": "abcd", "numa": [0, 1, 1, 2]}, "n1 n2"),
        ({"groups": [(0, 1, 2, 3)], "switches": "abbc"}, "n1 n2"),
        ({}, "n0 n1"),
    ],
)
@pytest.mark.parametrize("most_tried", [200, 0])
def test_several_gpus_are_the_best_connected(wiring, expected, most_tried, monkeypatch):
    monkeypatch.setattr(topology, "_MOST_SETS_TRIED", most_tried)
    assert Paper(wired("n", 4, **wiring)).run("a", gpus=2).gpus_of("a") == expected


def test_single_gpus_break_as_few_pairs_as_they_can():
    paper = Paper(wired("n", 4, [(0, 2), (1, 3)])).run("a b").run("pair", gpus=2)
    assert paper.gpus_of("pair") == "n1 n3"


def test_a_node_with_a_linked_set_free_comes_before_a_fuller_one_without():
    paper = Paper(*(wired(name, 4, [(0, 1), (2, 3)]) for name in "ab"))
    paper.run("x", gpus=2, request={"devices": (0, 2)})
    assert paper.run("pair", gpus=2).gpus_of("pair") == "b0 b1"


def test_named_cards_keep_their_order():
    paper = Paper(wired("n", 4, [(0, 1)])).run("a", gpus=2, request={"devices": (3, 0)})
    assert paper.gpus_of("a") == "n3 n0"


def test_a_dump_keeps_parts_their_cards_and_links():
    paper = Paper(wired("n", 4, [(0, 3)]))
    paper.run("a", **part(0.5, devices=(2,))).add("b", **part(0.5)).add("pair", gpus=2)
    report = plan_scenario(json.dumps(write_scenario(paper.scheduler.history())), "dump")
    assert {s["job"]: s["gpus"] for s in report["start"]} == {"b": [[2]], "pair": [[0, 3]]}
