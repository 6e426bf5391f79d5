"""How fast a job's output reaches its log, beside a plain redirect to a file on the same disk.

.venv/bin/python benchmarks/chatty_job.py
"""

import subprocess
import sys
import time
from statistics import median

import psutil
from harness import Figure, Server, private_server, report

SCRIPT = "yes | head -c 2G"
MIB = 2048
ROUNDS = 5


def redirected(server: Server) -> float:
    path = server.folder / "redirected"
    began = time.perf_counter()
    with open(path, "wb") as file:
        subprocess.run(["sh", "-c", SCRIPT], stdout=file, check=True)
    seconds = time.perf_counter() - began
    path.unlink()
    return MIB / seconds


def as_a_job(server: Server) -> float:
    """From its submission until its end is committed."""
    call = server.connection.call
    began = time.perf_counter()
    job_id = call("POST", "/api/v1/jobs", {"command": ["sh", "-c", SCRIPT]})["job_id"]
    server.connection.get(f"/api/v1/jobs/{job_id}/wait", timeout=100)
    seconds = time.perf_counter() - began
    log = server.folder / f"home/logs/{job_id}.1.log"
    assert log.stat().st_size == MIB * 2**20
    log.unlink()
    return MIB / seconds


def peak_of_keepers(server: Server) -> float:
    family = psutil.Process(server.pid).children(recursive=True)
    peaks = []
    for keeper in (process for process in family if process.name() == "dibs-keeper"):
        with open(f"/proc/{keeper.pid}/status") as status:
            peaks += [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
    return max(peaks) / 1024


if __name__ == "__main__":
    with private_server("a100:1") as running:
        pairs = [(redirected(running), as_a_job(running)) for _ in range(ROUNDS)]
        memory = peak_of_keepers(running)
    plain, kept = map(median, zip(*pairs, strict=True))
    figures = [
        Figure(f"{SCRIPT} > file, median", plain, "MiB/s"),
        Figure("as a job, median", kept, "MiB/s"),
        Figure("as a job / redirected", kept / plain, "x", at_least=0.5),
        Figure("the keeper's peak resident memory", memory, "MiB"),
    ]
    sys.exit(report(figures))
