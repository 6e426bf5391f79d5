"""The gaps between jobs, the cost of `dibs list` and of a sweep, and what an idle server uses.

.venv/bin/python benchmarks/one_machine.py
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from harness import DIBS, Figure, Server, private_server, report

from dibs.client.connection import Connection
from dibs.client.endpoint import personal_endpoint
from dibs.home import Home
from dibs.node.gpus.nvidia import NvidiaGpus

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.fakes.nvml import FakeNvml, card
from tests.support.lab import Lab

GPU = "nvidia.com/gpu"
JOBS = 300
EVICTIONS = 20
LISTINGS = 30
IDLE_SECONDS = 30


def gap_between_jobs(server: Server) -> list[Figure]:
    """Each job prints the time and ends, so a gap includes one whole start and exit of `date`."""
    gate = {"command": ["sleep", "600"], "gpus": 1}
    jobs = [gate, *[{"command": ["date", "+%s%N"], "gpus": 1}] * JOBS]
    first, *ids = server.connection.call("POST", "/api/v1/batches", {"jobs": jobs})["job_ids"]
    server.connection.call("POST", f"/api/v1/jobs/{first}/cancel")
    assert server.connection.get(f"/api/v1/jobs/{ids[-1]}/wait", timeout=100)["is_terminal"]
    stamps = [stamp(server, job_id, 1) for job_id in ids]
    gaps = sorted((later - earlier) / 1e6 for earlier, later in pairwise(stamps))
    return [
        Figure("gap between jobs, median", median(gaps), "ms", at_most=10),
        Figure("gap between jobs, 95th percentile", gaps[len(gaps) * 95 // 100], "ms"),
    ]


def gap_after_eviction(server: Server) -> list[Figure]:
    """From the victim's last act, printing the time, to the claimant's first."""
    call = server.connection.call
    owner = {"kind": "Queue", "metadata": {"name": "owner"}, "spec": {"deserved": {GPU: 1}}}
    call("POST", "/api/v1/queues", {"manifest": json.dumps(owner)})
    borrower = "trap 'exec date +%s%N' TERM; sleep 600 & wait"
    victim = call("POST", "/api/v1/jobs", {"command": ["sh", "-c", borrower], "gpus": 1})["job_id"]
    gaps = []
    for attempt in range(1, EVICTIONS + 1):
        time.sleep(0.1)  # for it to set its trap
        claim = {"command": ["date", "+%s%N"], "gpus": 1, "queue": "owner"}
        claimant = call("POST", "/api/v1/jobs", claim)["job_id"]
        server.connection.get(f"/api/v1/jobs/{claimant}/wait")
        gaps.append((stamp(server, claimant, 1) - stamp(server, victim, attempt)) / 1e6)
    call("POST", f"/api/v1/jobs/{victim}/cancel")
    return [
        Figure("from a victim's exit to the claimant's start, worst", max(gaps), "ms", at_most=50)
    ]


def stamp(server: Server, job_id: str, attempt: int) -> int:
    return int((server.folder / f"home/logs/{job_id}.{attempt}.log").read_text())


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


def sweep(server: Server) -> list[Figure]:
    """Until the reply, which comes after the commit."""
    values = {"lr": list(range(100)), "seed": list(range(100))}
    job = {"command": ["sleep", "600", "{lr}", "{seed}"], "gpus": 1, "sweep": values}
    times = []
    for _ in range(5):
        began = time.perf_counter()
        reply = server.connection.call("POST", "/api/v1/jobs", job | {"inherited_env": server.env})
        times.append(time.perf_counter() - began)
        assert len(reply["job_ids"]) == 10_000
        server.connection.call("POST", "/api/v1/cancel", {"jobs": [reply["group_id"]]})
    return [Figure("accepting a sweep of 10,000 jobs, median", median(times), "s", at_most=1)]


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


@contextmanager
def server_with_nvml() -> Iterator[Server]:
    """Runs a server that has NVML's bindings loaded, and samples a card through a fake library."""
    with tempfile.TemporaryDirectory() as folder, closing(Lab(Path(folder))) as lab:
        (nvml := FakeNvml(lab.folder / "nvml.json")).set(card())
        pace = {"FAKE_NVML_SECONDS": NvidiaGpus.sample_every_seconds}
        lab.start(gpus=None, program=nvml.program, env=pace)
        connection = Connection([personal_endpoint(Home(str(lab.home)))], print, may_start=False)
        yield Server(lab.server.pid, lab.folder, lab.env, connection)


if __name__ == "__main__":
    with private_server("a100:1") as running:
        figures = gap_between_jobs(running) + gap_after_eviction(running)
        figures += listing(running) + sweep(running)
    with server_with_nvml() as running:
        gap_between_jobs(running)  # so that it has done some work
        figures += idling(running)
    sys.exit(report(figures))
