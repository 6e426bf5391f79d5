"""The longest that another request, or a hand-over, waits during each change to a large sweep.

.venv/bin/python benchmarks/large_sweep.py [JOBS]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from harness import Figure, private_server, report

from dibs.client.connection import Connection
from dibs.client.endpoint import personal_endpoint
from dibs.home import Home

TARGET_MS = 250
JOBS, SCAN, NEXT = "/api/v1/jobs", "/api/v1/groups/scan", "/api/v1/groups/next"
# The jobs whose hand-overs are watched sleep this long, so that they leave the cores to the server.
NAP_SECONDS = 0.02


def operations(size: int) -> dict[str, tuple[object, ...]]:
    sweep = {"command": ["true"], "cwd": "/", "gpus": 1, "array": f"1-{size}", "time_limit": "1h"}
    budget = {"user": "me", "gpu_hours": 100 * size}
    return {
        "a dry run": ("POST", JOBS, sweep | {"dry_run": True}),
        "submit": ("POST", JOBS, sweep | {"name": "scan"}),
        "hold": ("POST", f"{SCAN}/hold"),
        "release": ("POST", f"{SCAN}/release"),
        "edit": ("PATCH", SCAN, {"retries": 1}),
        "a job's submission": ("POST", JOBS, {"shell": "true", "gpus": 1, "name": "late"}),
        "that job's move ahead": ("PATCH", f"{JOBS}/late", {"before": "scan"}),
        "a new priority": ("POST", f"{SCAN}/priority", {"priority": 25}),
        "a start time": ("PATCH", SCAN, {"at": "+1h"}),
        "a window": ("PATCH", SCAN, {"window": "00:01-00:00", "timezone": "UTC", "at": "now"}),
        "a dependency": ("PATCH", SCAN, {"after_any": ["blocker"]}),
        "one at a time": ("PATCH", SCAN, {"one_at_a_time": True}),
        "a new name": ("PATCH", SCAN, {"name": "scan"}),
        "a new max_parallel": ("PATCH", SCAN, {"max_parallel": 4}),
        "cancel": ("POST", "/api/v1/cancel", {"jobs": ["scan"]}),
        "a new budget": ("POST", "/api/v1/budgets", budget),
        "retry, under a budget": ("POST", f"{SCAN}/retry"),
        "submit a follower, for approval": (
            *("POST", JOBS),
            sweep | {"name": "next", "after": ["scan"], "requires_approval": True},
        ),
        "approve": ("POST", "{next}/approve"),
        "cancel, with the follower": ("POST", "/api/v1/cancel", {"jobs": ["scan"]}),
        "the follower's end": ("GET", f"{NEXT}/wait"),
        "delete": ("DELETE", NEXT),
    }


def longest_gap(ledger: Path, since: float) -> float:
    """Returns the longest time from one job's end to the next one's start, up to now."""
    times = [*map(float, ledger.read_text().split()), time.time()]
    return max(b - a for a, b in pairwise(times) if b > since) - NAP_SECONDS


def main(size: int) -> int:
    figures = []
    with private_server("a100:1") as server, ThreadPoolExecutor(1) as thread:
        call, ledger = server.connection.call, server.folder / "ledger"
        other = Connection([personal_endpoint(Home(server.env["DIBS_HOME"]))], print, False)
        ledger.write_text(f"{time.time()}\n")
        call("POST", JOBS, {"shell": "sleep 3600", "gpus": 1, "name": "blocker"})
        naps = f"echo $EPOCHREALTIME >> {ledger}; exec sleep {NAP_SECONDS}"
        call("POST", JOBS, {"shell": naps, "gpus": 0, "array": "1-20000%1"})
        for name, (method, path, *body) in operations(size).items():
            if "{next}" in path:  # nothing is approved by its name
                path = path.format(next=f"/api/v1/groups/{other.get(NEXT)['group_id']}")
            if body and "user" in body[0]:
                body[0]["user"] = other.get("/api/v1/me")["name"]
            began, longest = time.time(), 0.0
            done = thread.submit(call, method, path, *body)
            while not (longest and done.done()):
                asked = time.perf_counter()
                other.get("/api/v1/me")
                longest = max(longest, time.perf_counter() - asked)
                time.sleep(0.005)
            done.result()
            gap = longest_gap(ledger, began)
            figures += [
                Figure(f"{name}: in all", time.time() - began, "s"),
                Figure("    the longest request", longest * 1000, "ms", TARGET_MS),
                Figure("    the longest hand-over", gap * 1000, "ms", TARGET_MS),
            ]
    print(f"A sweep of {size:,} jobs")
    return report(figures)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
