"""What a replay reports, against cases worked by hand and a second reckoning of its attempts."""

import csv
import json
import math
import random
import re
import subprocess
import sys
from collections import Counter, defaultdict
from html.parser import HTMLParser

import pytest

from dibs.sim.replay.charts import Axis
from tests.support.lab import ROOT
from tests.unit.sim.conftest import CLUSTER, HEADER

GPU = "nvidia.com/gpu"
# a borrows b's node, and b wants it back after 2,500 s.
RECLAIM = HEADER + "0,9000,2,a\n100,4000,2,a\n2600,1000,2,b\n"


def manifest(**specs):
    return "---\n".join(
        "apiVersion: scheduling.volcano.sh/v1beta1\nkind: Queue\n"
        f"metadata: {{name: {name}}}\nspec: {spec}\n"
        for name, spec in specs.items()
    )


def test_an_evicted_job_goes_back_to_its_last_checkpoint(cli):
    result = cli.replay(RECLAIM)
    assert cli.story() == [
        "1,a,n-0,2,0,9000,completed",
        "2,a,n-1,2,100,2600,evicted",
        "3,b,n-1,2,2600,3600,completed",
        "2,a,n-1,2,3600,5800,completed",
    ]
    assert (result["jobs"], result["completed"], result["evictions"]) == (3, 3, 1)
    assert result["lost_gpu_hours"] == pytest.approx(2 * 700 / 3600, abs=1e-6)
    assert (result["mean_wait_seconds"], result["p95_wait_seconds"]) == (566.667, 1700)
    assert result["gpu_utilization"] == pytest.approx(2 * 14700 / (4 * 9000), abs=1e-6)
    assert [queue["mean_wait_seconds"] for queue in result["queues"].values()] == [850, 0]


@pytest.mark.parametrize(("every", "wait"), [("0", 1000), ("1d", 3500), ("10m", 1100)])
def test_the_checkpoints_decide_what_is_lost(cli, every, wait):
    assert cli.replay(RECLAIM, "--checkpoint-every", every)["p95_wait_seconds"] == wait


def test_without_borrowing_a_job_waits_for_its_own_team(cli):
    result = cli.replay(RECLAIM + "0,5,4,b\n", "--no-borrow")
    assert (result["evictions"], result["p95_wait_seconds"], result["rejected"]) == (0, 8900, 1)
    assert "1 job rejected" in cli.err


def test_without_borrowing_weights_become_partitions_too(cli):
    queues = cli.write("q.yaml", manifest(a="{weight: 3}", b="{weight: 1}"))
    result = cli.replay(
        HEADER + "0,10,1,a\n" * 4 + "50,10,1,b\n" * 2, "--no-borrow", "--queues", queues
    )
    assert [queue["mean_wait_seconds"] for queue in result["queues"].values()] == [2.5, 5]


def test_a_job_larger_than_a_node_is_a_gang_of_whole_nodes(cli):
    result = cli.replay(HEADER + "0,10,3,a\n0,10,5,a\n0,0,0,b\n")
    assert sorted(cli.story()) == [
        "1,a,n-0,2,0,10,completed",
        "1,a,n-1,2,0,10,completed",
        "3,b,n-0,0,0,0,completed",
    ]
    assert (result["rejected"], result["queues"]["a"]["rejected"]) == (1, 1)


def test_jobs_of_a_closed_queue_are_rejected_and_the_page_still_draws(cli):
    closed = CLUSTER.replace("name: a,", "name: a, state: Closed,")
    result = cli.replay(HEADER + "0,10,1,a\n", "--html=r.html", cluster=closed)
    assert (result["rejected"], result["mean_wait_seconds"]) == (1, None)
    assert "closed" in (cli.folder / "r.html").read_text().lower()


def test_queue_names_are_text_and_one_that_is_missing_is_named(cli):
    cluster = CLUSTER.replace("name: a", "name: 01").replace("name: b", "name: 6214e9")
    result = cli.replay(HEADER + "0,1,1,01\n0,1,1,6214E9\n0,1,1,1\n", cluster=cluster)
    assert list(result["queues"]) == ["01", "1", "6214e9"]
    assert "lacks the queue '1';" in cli.err


def test_two_sets_of_queues_are_compared(cli):
    own, owed = "{capability: {nvidia.com/gpu: 2}}", "{deserved: {nvidia.com/gpu: 2}}"
    both = "--queues", cli.write("x.yaml", manifest(a=own, b=own))
    both += "--queues", cli.write("y.yaml", manifest(a=owed, b=owed))
    runs = cli.replay(RECLAIM, *both)["runs"]
    assert [(r["name"], r["p95_wait_seconds"]) for r in runs] == [
        ("x.yaml", 8900),
        ("y.yaml", 1700),
    ]
    assert Counter(row["run"] for row in cli.attempts()) == {
        "x.yaml": 3,
        "y.yaml": 4,
    }
    assert "2h28m -> 28m20s" in cli.dibs("replay", "t.csv", "--cluster=c.yaml", *both)


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["--history"], 2, "or --history"),
        (["--queues=q"] * 3, 2, "two files at most"),
        (["--html=t.csv"], 2, "would be overwritten"),
        (["--attempts=-"], 2, "a file's name"),
        (["--html=no/r.html"], 1, "folder does not exist"),
        (["--column=gpus"], 2, "FIELD=NAME"),
        (["--column=gpu=x"], 1, "did you mean 'gpus'"),
        (["--queues=c.yaml"], 1, "c.yaml, line"),
    ],
)
def test_wrong_options_are_named(cli, args, code, said):
    assert said in cli.replay(RECLAIM, *args, code=code)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("borrow", [True, False])
def test_the_attempts_bear_out_the_figures(cli, seed, borrow):
    chance, deserved = random.Random(seed), {"a": 8, "b": 4, "c": 4}
    caps = {"a": 12, "b": 16, "c": 8} if borrow else deserved
    queues = [
        {"name": name, "spec": {"deserved": {GPU: deserved[name]}, "capability": {GPU: most}}}
        for name, most in {"a": 12, "b": 16, "c": 8}.items()
    ]
    nodes = [{"name": "n", "count": 4, "resources": {GPU: 4}}]
    jobs = [
        (chance.randrange(10**5), chance.randrange(1, 6000), chance.choice([1, 1, 2, 4, 8]), name)
        for name in chance.choices("abc", k=150)
    ]
    trace = HEADER + "".join(",".join(map(str, job)) + "\n" for job in jobs)
    cluster = json.dumps({"nodes": nodes, "queues": queues})
    result = cli.replay(trace, *["--no-borrow"] * (not borrow), cluster=cluster)

    changes, attempts = [], defaultdict(Counter)
    for row in cli.attempts():
        start, end, gpus = int(row["start"]), int(row["end"]), int(row["gpus"])
        attempts[int(row["job"]) - 1][start, end, row["outcome"]] += gpus
        changes += [(at, by, row["node"], row["queue"]) for at, by in ((start, gpus), (end, -gpus))]
    held = Counter()
    for _, by, node, queue in sorted(changes):
        held.update({node: by, queue: by})
        assert held[node] <= 4
        assert held[queue] <= caps[queue]
    assert set(attempts) == {n for n, job in enumerate(jobs) if job[2] <= caps[job[3]]}
    waits, lost = [], 0
    for n, runs in attempts.items():
        submitted, duration, gpus, _ = jobs[n]
        *evicted, (start, end, outcome) = sorted(runs)
        moments = [submitted, *(at for run in sorted(runs) for at in run[:2])]
        assert (moments, set(runs.values()), outcome) == (sorted(moments), {gpus}, "completed")
        assert sum((b - a) // 1800 * 1800 for a, b, _ in evicted) + end - start == duration
        lost += sum((b - a) % 1800 * gpus for a, b, _ in evicted)
        waits.append(end - submitted - duration)
    assert result["mean_wait_seconds"] == pytest.approx(sum(waits) / len(waits), abs=1e-3)
    assert result["p95_wait_seconds"] == sorted(waits)[math.ceil(len(waits) * 0.95) - 1]
    assert result["lost_gpu_hours"] == pytest.approx(lost / 3600, abs=1e-6)
    assert result["evictions"] == sum(map(len, attempts.values())) - len(waits)
    assert (result["evictions"] > 0, result["rejected"]) == (borrow, 150 - len(waits))


def test_a_chart_averages_what_is_held_in_each_step():
    stretches = [(100, 140, 1), (105, 125, 2), (131, 133, 10)]
    assert Axis(100, 40, 4, str).means(stretches) == pytest.approx([2, 3, 2, 3])


def test_the_page_needs_nothing_else_and_shows_names_as_text(cli):
    name = "<script src=//x>\"'</title>&amp;"
    with open(cli.folder / "rows", "w", newline="") as file:
        csv.writer(file).writerow([0, 10, 1, name])
    cli.replay(RECLAIM + (cli.folder / "rows").read_text(), "--html=r.html")
    tags, words = Counter(), []

    class Page(HTMLParser):
        handle_data = staticmethod(words.append)

        def handle_starttag(self, tag, attributes):
            tags.update([tag, *dict(attributes)])

    Page().feed(page := (cli.folder / "r.html").read_text())
    assert name in words
    assert (tags["svg"], tags["script"], tags["src"], tags["href"]) == (4, 0, 0, 0)
    assert "url(" not in page


def test_the_example_is_what_its_script_makes():
    made = subprocess.check_output([sys.executable, ROOT / "examples/make_lab_trace.py"])
    assert made == (ROOT / "examples/lab-trace.csv").read_bytes()


def test_the_commands_of_the_manual_show_what_it_says(cli):
    (cli.folder / "examples").symlink_to(ROOT / "examples")
    manual = (ROOT / "docs/guides/replay.md").read_text().replace("\\\n", "")
    first, second = (line.split() for line in re.findall(r"(?m)^dibs (replay examples.*)", manual))
    assert cli.dibs(*first) in manual
    partitions, shares = json.loads(cli.dibs(*second, "--format=json"))["runs"]
    assert shares["mean_wait_seconds"] < partitions["mean_wait_seconds"] / 5


@pytest.mark.parametrize("half", ["0.5", '"0,5"', "500m"])
def test_parts_of_a_gpu_share_a_card_and_count_as_parts(cli, half):
    cluster = "nodes: [{name: n, resources: {nvidia.com/gpu: 1}}]"
    result = cli.replay(HEADER + f"0,3600,{half},a\n" * 3 + "1,3600,1,a\n", cluster=cluster)
    assert cli.story() == [
        "1,a,n,0.5,0,3600,completed",
        "2,a,n,0.5,0,3600,completed",
        "3,a,n,0.5,3600,7200,completed",
        "4,a,n,1,7200,10800,completed",
    ]
    assert (result["gpu_hours"], result["gpu_utilization"]) == (2.5, pytest.approx(2.5 / 3))
