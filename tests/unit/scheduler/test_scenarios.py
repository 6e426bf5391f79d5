import json

import pytest
from msgspec.structs import replace

from dibs.model.errors import Invalid
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Enqueue, Occupy
from dibs.sim.dump import write_scenario
from dibs.sim.plan import plan_scenario
from dibs.sim.scenario import read_scenario
from tests.support.lab import ROOT
from tests.support.outside import SHARED, cases

SCENARIOS = cases(
    lambda: (pytest.param(p, id=p.stem) for p in sorted(SHARED.glob("scenarios/*.json")))
)


def moves(text):
    report = plan_scenario(text, "it")
    return {key: sorted(move["job"] for move in report[key]) for key in ("start", "evict")}


@pytest.mark.parametrize("path", SCENARIOS)
def test_a_scenario_gives_what_it_expects_and_so_does_its_dump(path):
    text = path.read_text()
    expected = json.loads(text)["expect"]
    answers = [
        {k: sorted(v) for k, v in each.items()} for each in expected.get("any_of", [expected])
    ]
    assert moves(text) in answers
    assert moves(json.dumps(write_scenario(read_scenario(text, "it")))) == moves(text)


@pytest.mark.parametrize("path", SCENARIOS)
def test_once_a_scenario_has_settled_nothing_moves(path):
    history = read_scenario(path.read_text(), "it")
    jobs = {c.job.id: c.job for c in history if isinstance(c, Enqueue | Occupy)}
    scheduler = Scheduler.rebuilt_from(history)
    for eviction in scheduler.decide(0).evictions:
        scheduler.apply(Enqueue(replace(jobs[eviction.job_id], waiting_since=0)))
    assert not scheduler.decide(0).evictions
    assert not any(plan.starts or plan.evictions for plan in map(scheduler.decide, range(5)))


def test_an_owner_gets_its_share_when_only_the_second_victim_by_rank_makes_room():
    text = (ROOT / "tests/unit/scheduler/reclaim-needs-the-other-victim.json").read_text()
    assert moves(text) == {"start": ["j6"], "evict": ["j1"]}


def test_the_report_has_the_moves_the_reasons_and_the_numbers():
    report = plan_scenario((ROOT / "examples" / "two-teams.scenario.yaml").read_text(), "it")
    assert report["start"] == [{"job": "transcribe", "nodes": ["box"], "gpus": [[2, 3]]}]
    assert [(e["job"], e["for"]) for e in report["evict"]] == [("segment", "transcribe")]
    assert [(w["job"], w["reason"]) for w in report["waiting"]] == [("translate", "gpus_busy")]
    assert "would borrow" in report["waiting"][0]["message"]
    speech = report["queues"]["speech"]
    amounts = [speech[key]["nvidia.com/gpu"] for key in ("allocated", "deserved", "ceiling")]
    assert (amounts, speech["share"]) == ([2, 2, 4], 1)


def test_gpus_that_are_counted_both_ways_are_taken_once():
    both = "{nvidia.com/gpu: 2, NVIDIA.com/A100: 2}"
    jobs = ", ".join(f"{{id: {n}, resources: {both}}}" for n in "abc")
    scenario = f"nodes: [{{name: n, count: 2, resources: {both}}}]\njobs: [{jobs}]"
    assert moves(scenario)["start"] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold one scenario"),
        ("node: []", "line 1: a scenario has no field 'node'; did you mean 'nodes'"),
        ("policy: {quota_mode: fair}", "quota_mode: must be one of"),
        ("nodes: [{name: n}, {name: n}]", "'n' is used twice"),
        ("nodes: [{name: n, resources: {nvidia.com/gpu: 1e9}}]", "1,000,000 GPUs"),
        ("queues: [{name: a, spec: {parent: a}}]", "cycle"),
        ("queues: [{name: a, state: Ajar}]", "state must be"),
        ("jobs:\n- {id: a}\n- {id: b, queue: nope}", "line 3: there is no queue 'nope'"),
        ("jobs: [{id: a, resources: {nvidia.com/gpu: 1.5}}]", "must be a whole number"),
        ("nodes: [{name: n, resources: {nvidia.com/gpu: 500m}}]", "whole GPUs, not 500m"),
        ("nodes: [{name: n, resources: {nvidia.com/gpu: 2}, nvlinks: [[0, 2]]}]", "no GPU 2"),
        ("jobs: [{id: a, running_gpus: [[0]]}]", "needs running_on"),
        ("jobs: [{id: a, running_on: [n]}]", "there is no node 'n'"),
        ("jobs: [{id: a, replicas: 2, running_on: [n]}]", "1 nodes for 2 replicas"),
        ("jobs: [{queue: default}]", "needs its id"),
    ],
)
def test_a_bad_scenario_names_the_line_and_the_cause(text, cause):
    with pytest.raises(Invalid, match=cause):
        plan_scenario(text, "it")
