"""Maintenance windows in scenarios, and beside reservations."""

import json

import pytest

from dibs.model.errors import Invalid
from dibs.scheduler.messages import Blackout, SetBlackouts, SetNode
from dibs.sim.dump import write_scenario
from dibs.sim.plan import plan_scenario
from dibs.sim.replay.workload import site_of
from dibs.sim.scenario import read_scenario
from tests.support.paper import GPU, HOUR, Paper, box


def scenario(*windows):
    jobs = [
        {"id": name, "resources": {GPU: 1}, "time_limit": limit, "grace": "1m"}
        for name, limit in (("long", "3h"), ("longer", "4h"), ("short", "1h"))
    ]
    nodes = [{"name": "n", "resources": {GPU: 2}}]
    return json.dumps({"nodes": nodes, "jobs": jobs, "windows": windows})


def test_a_scenario_and_its_dump_carry_windows():
    text = scenario({"node": "n", "gpus": [0], "in": "2h", "for": "1h"})
    planned = plan_scenario(text, "it")
    assert {s["job"]: s["gpus"] for s in planned["start"]} == {"long": [[1]], "short": [[0]]}
    dumped = json.dumps(write_scenario(read_scenario(text, "it")))
    assert plan_scenario(dumped, "the dump") == planned
    waiting = plan_scenario(scenario({"in": "2h"}), "it")["waiting"]
    assert [each["reason"] for each in waiting] == ["maintenance"] * 2


@pytest.mark.parametrize(
    ("window", "cause"),
    [
        ({"node": "m"}, "there is no node 'm'"),
        ({"node": "n", "gpus": [2]}, "n has no GPU 2"),
        ({"gpus": [0]}, "gpus needs a node"),
        ({"for": "0s"}, "longer than 0s"),
    ],
)
def test_a_bad_window_is_refused_with_its_cause(window, cause):
    with pytest.raises(Invalid, match=cause):
        read_scenario(scenario(window), "it")


def test_a_starving_job_gives_up_its_reservation_once_a_window_bars_it():
    paper = Paper(box(2)).run("old").add("big", gpus=2, time_limit=2 * HOUR, priority=10)
    window = Blackout(what="maintenance", node="n", starts=4 * HOUR, ends=5 * HOUR)
    paper.scheduler.apply(SetBlackouts((window,), 0))
    assert paper.add("small", time_limit=HOUR).decide(1.5 * HOUR) == ("", "")
    assert paper.why("small").code == "reserved"
    assert paper.decide(0.5 * HOUR + 1) == ("small", "")
    assert paper.why("big").code == "maintenance"


@pytest.mark.parametrize("named", ["n", None])
def test_a_window_holds_on_a_node_that_joins_after_it_was_announced(named):
    paper = Paper().add("long", time_limit=2 * HOUR).add("short", time_limit=60)
    window = Blackout(what="maintenance", node=named, starts=HOUR, ends=2 * HOUR)
    paper.scheduler.apply(SetBlackouts((window,), 0))
    paper.scheduler.apply(SetNode(box(2)))
    assert paper.decide() == ("short", "")
    assert paper.why("long").code == "maintenance"


def test_a_replay_has_the_cards_that_are_drained_today():
    paper = Paper(box(2))
    paper.scheduler.apply(SetBlackouts((Blackout(what="a drain", node="n", gpus=("n0",)),), 0))
    (node,) = site_of(paper.settings, paper.scheduler.nodes.values(), paper.tree).nodes
    assert [device.usable for device in node.devices] == [True, True]
