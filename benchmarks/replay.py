"""What a replay of Microsoft's Philly trace costs, and what borrowing does for its teams.

.venv/bin/python benchmarks/replay.py philly.csv philly-cluster.yaml [--skip-tenfold]
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from harness import DIBS, Figure, report

from dibs.sim.replay.trace import read_trace

COPIES = 10
# Copies that came and went together would share their decisions, and make this too easy.
SECONDS_APART = 61


class Replayed(NamedTuple):
    result: dict[str, Any]
    cpu_seconds: float
    mebibytes: float


def replay(trace: Path, cluster: Path, *options: str) -> Replayed:
    command = [DIBS, "replay", trace, "--cluster", cluster, "--format=json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit("the replay failed")
    return Replayed(json.loads(printed), used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)


def write_tenfold(trace: Path, cluster: Path, folder: Path) -> tuple[Path, Path]:
    """The same teams, each with ten times the jobs and the quota."""
    with open(folder / "trace.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["submit_time", "duration", "gpus", "queue"])
        writer.writerows(
            [job.submitted + copy * SECONDS_APART, job.duration, job.request.gpus, job.queue]
            for job in read_trace(trace.read_text(), trace.name, {}).jobs
            for copy in range(COPIES)
        )
    described = yaml.safe_load(cluster.read_text())
    for node in described["nodes"]:
        node["count"] = node.get("count", 1) * COPIES
    for queue in described["queues"]:
        deserved = queue["spec"]["deserved"]
        deserved |= {resource: amount * COPIES for resource, amount in deserved.items()}
    (folder / "cluster.json").write_text(json.dumps(described))
    return folder / "trace.csv", folder / "cluster.json"


def borrowing(trace: Path, cluster: Path) -> list[Figure]:
    shared = replay(trace, cluster, "--checkpoint-every=0").result
    private, cost, _ = replay(trace, cluster, "--checkpoint-every=0", "--no-borrow")
    waits = shared["mean_wait_seconds"], private["mean_wait_seconds"]
    growth = max(
        shared["queues"][name]["mean_wait_seconds"] - alone["mean_wait_seconds"]
        for name, alone in private["queues"].items()
        if alone["completed"]
    )
    return [
        Figure("Jobs that do not complete", shared["jobs"] - shared["completed"], "", at_most=0),
        Figure("Mean wait with borrowing", waits[0], "s"),
        Figure("Mean wait without", waits[1], "s"),
        Figure("The one against the other", waits[0] / waits[1], "x", at_most=0.1),
        Figure("The most that a team's mean wait grows", growth, "s", at_most=60),
        Figure("The replay without borrowing, CPU", cost, "s"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("cluster", type=Path)
    parser.add_argument("--skip-tenfold", action="store_true", help="it takes most of the time")
    given = parser.parse_args()
    plain = replay(given.trace, given.cluster)
    figures = [
        Figure("The replay, CPU", plain.cpu_seconds, "s", at_most=30),
        Figure("The replay, memory", plain.mebibytes, "MiB", at_most=500),
        *borrowing(given.trace, given.cluster),
    ]
    if not given.skip_tenfold:
        with tempfile.TemporaryDirectory() as folder:
            large = replay(*write_tenfold(given.trace, given.cluster, Path(folder)))
        cpu, memory = large.cpu_seconds / plain.cpu_seconds, large.mebibytes / plain.mebibytes
        figures += [
            Figure("Ten times the jobs and the cluster, CPU", cpu, "x", at_most=15),
            Figure("Ten times the jobs and the cluster, memory", memory, "x", at_most=15),
        ]
    return report(figures)


if __name__ == "__main__":
    sys.exit(main())
