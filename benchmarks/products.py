"""Costs that must grow with the sum of two sizes, and not with their product.

.venv/bin/python benchmarks/products.py
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from harness import Figure, ServerMeter, median_seconds, private_server, report
from replay import replay

JOBS = "/api/v1/jobs"
WAITING = {"command": ["true"], "cwd": "/", "gpus": 1}
BLOCKER = {"shell": "sleep 3600", "gpus": 1}


def editing(jobs: int, kilobytes: int) -> Figure:
    env = {f"FILLER_{n}": "x" * 988 for n in range(kilobytes)}
    with private_server("a100:1") as server:
        call, meter = server.connection.call, ServerMeter(server.pid)
        call("POST", JOBS, BLOCKER)
        sweep = WAITING | {"array": f"1-{jobs}", "inherited_env": env}
        group = call("POST", JOBS, sweep)["group_id"]
        call("PATCH", f"/api/v1/groups/{group}", {"env": {"SEED": "1"}})
        name = f"Editing {jobs:,} jobs with {kilobytes} kB, at the peak"
        return Figure(name, meter.mib("VmHWM"), "MiB")


def following(jobs: int, awaited: int) -> list[Figure]:
    with private_server("a100:1") as server:
        call, meter = server.connection.call, ServerMeter(server.pid)
        ids = call("POST", "/api/v1/batches", {"jobs": [WAITING | {"hold": True}] * awaited})
        call("POST", JOBS, WAITING | {"array": f"1-{jobs}", "after": ids["job_ids"]})
        meter.await_quiet()
        began = time.perf_counter()
        for job_id in (first := ids["job_ids"][:20]):
            call("POST", f"{JOBS}/{job_id}/release")
            server.connection.get(f"{JOBS}/{job_id}/wait")
        each = (time.perf_counter() - began) / len(first)
        return [
            Figure(f"{jobs:,} jobs that follow {awaited:,}", meter.mib("VmHWM"), "MiB"),
            Figure("    each of those, from its release to its end", each * 1000, "ms"),
        ]


def status(jobs: int) -> Figure:
    with private_server("a100:1") as server:
        server.connection.call("POST", JOBS, BLOCKER)
        server.connection.call("POST", JOBS, WAITING | {"array": f"1-{jobs}"})
        ServerMeter(server.pid).await_quiet()
        took = median_seconds(server, "/api/v1/status")
        return Figure(f"The status, with {jobs:,} jobs waiting", took * 1000, "ms")


def replaying(queues: int) -> Figure:
    """The same 2,000 jobs of four queues, whatever the number of idle ones beside those."""
    chance = random.Random(0)
    rows = (
        f"{n * 60},{chance.randint(60, 3600)},{chance.choice((1, 1, 2, 4))},q{n % 4}\n"
        for n in range(2000)
    )
    weighted = [{"name": f"q{n}", "spec": {"weight": 1}} for n in range(queues)]
    nodes = [{"name": "node", "count": 8, "resources": {"nvidia.com/gpu": 8}}]
    with tempfile.TemporaryDirectory() as folder:
        trace, cluster = Path(folder, "trace.csv"), Path(folder, "cluster.json")
        trace.write_text("submit_time,duration,gpus,queue\n" + "".join(rows))
        cluster.write_text(json.dumps({"nodes": nodes, "queues": weighted}))
        seconds = replay(trace, cluster).cpu_seconds
    return Figure(f"Replaying 2,000 jobs with {queues} queues", seconds, "s of CPU")


def main() -> int:
    figures = [editing(10_000, 30), editing(100_000, 5), editing(100_000, 30)]
    figures += [*following(10_000, 100), *following(3000, 1000)]
    figures += [status(1000), status(100_000), *map(replaying, (4, 20, 200))]
    return report(figures)


if __name__ == "__main__":
    sys.exit(main())
