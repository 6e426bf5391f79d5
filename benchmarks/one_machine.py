"""The gap between jobs, the cost of `dibs list`, and what an idle server uses.

.venv/bin/python benchmarks/one_machine.py
"""

import subprocess
import sys
import time
from itertools import pairwise
from statistics import median

import psutil
from harness import DIBS, Figure, Server, private_server, report

JOBS = 300
LISTINGS = 30
IDLE_SECONDS = 30


def gap_between_jobs(server: Server) -> list[Figure]:
    """Each job prints the time and ends, so a gap includes one whole start and exit of `date`."""
    gate = {"command": ["sleep", "600"], "gpus": 1}
    jobs = [gate, *[{"command": ["date", "+%s%N"], "gpus": 1}] * JOBS]
    first, *ids = server.connection.call("POST", "/api/v1/batches", {"jobs": jobs})["job_ids"]
    server.connection.call("POST", f"/api/v1/jobs/{first}/cancel")
    assert server.connection.get(f"/api/v1/jobs/{ids[-1]}/wait", timeout=100)["is_terminal"]
    stamps = [int((server.folder / f"home/logs/{job}.1.log").read_text()) for job in ids]
    gaps = sorted((later - earlier) / 1e6 for earlier, later in pairwise(stamps))
    return [
        Figure("gap between jobs, median", median(gaps), "ms", at_most=10),
        Figure("gap between jobs, 95th percentile", gaps[len(gaps) * 95 // 100], "ms"),
    ]


def listing(server: Server) -> list[Figure]:
    def milliseconds(*command: str) -> float:
        began = time.perf_counter()
        subprocess.run(command, env=server.env, stdout=subprocess.DEVNULL, check=True)
        return (time.perf_counter() - began) * 1000

    pairs = [
        (milliseconds(sys.executable, "-c", "pass"), milliseconds(DIBS, "list"))
        for _ in range(LISTINGS)
    ]
    python, dibs = map(median, zip(*pairs, strict=True))
    return [
        Figure("python -c pass, median", python, "ms"),
        Figure("dibs list, median", dibs, "ms"),
        Figure("dibs list / python -c pass", dibs / python, "x", at_most=8),
    ]


def idling(server: Server) -> list[Figure]:
    """The server, with the keepers' parent and the spare keeper."""
    itself = psutil.Process(server.pid)
    family = [itself, *itself.children(recursive=True)]

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family)

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds() - before) / IDLE_SECONDS * 100
    resident = sum(process.memory_info().rss for process in family) / 2**20
    return [
        Figure("idle: share of one core", share, "%", at_most=0.5),
        Figure("idle: resident memory, server alone", itself.memory_info().rss / 2**20, "MiB"),
        Figure("idle: resident memory, with its keepers", resident, "MiB", at_most=100),
    ]


if __name__ == "__main__":
    with private_server("a100:1") as running:
        figures = gap_between_jobs(running) + listing(running) + idling(running)
    sys.exit(report(figures))
