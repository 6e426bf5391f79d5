"""The longest that another request waits, during changes and questions beside a large sweep.

.venv/bin/python benchmarks/beside_sweep.py [JOBS]
"""

import getpass
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from harness import Figure, Server, ServerMeter, private_server, report

from dibs.client.connection import Connection
from dibs.client.endpoint import parse_url, personal_endpoint
from dibs.home import Home

TARGET_MS = 250
API = "/api/v1"
HOUR, SLEEPS = 3600, {"command": ["sleep", "3600"], "cwd": "/", "gpus": 1}
# A server that uses less than this share of a core for so long has done all its slices.
QUIET_SHARE, QUIET_SECONDS = 0.15, 0.5

Operation = tuple[str, Callable[[], object]]


def operations(server: Server, size: int) -> Iterator[Operation]:
    """Yields each operation, once the one before it is over."""

    def call(method: str, path: str, body: object = None) -> dict:
        return server.connection.call(method, API + path, body)

    def step(name: str, *request: object) -> Operation:
        return name, partial(call, *request)

    def end_running(then_wait: float = 0) -> None:
        running = server.connection.get(f"{API}/jobs?status=running")["jobs"]
        call("POST", "/cancel", {"jobs": [job["job_id"] for job in running]})
        time.sleep(then_wait)

    def settings(name: str, **values: object) -> Operation:
        return step(name, "PATCH", "/settings", values)

    account = getpass.getuser() if os.geteuid() else "nobody"
    call("PATCH", "/settings", {"cancel_settle_seconds": 0, "default_unix_user": account})
    token = call("POST", "/users", {"name": "ada", "role": "lead"})["token"]
    endpoint = parse_url(call("GET", "/server")["url"], "the server")._replace(token=token)
    owner = Connection([endpoint], print, False)
    owner.call("POST", f"{API}/jobs", SLEEPS | {"array": f"1-{size}", "time_limit": HOUR})
    late = call("POST", "/jobs", SLEEPS)["job_id"]
    yield step("the forecast behind `why`", "GET", f"/jobs/{late}/why")
    call("POST", "/cancel", {"jobs": [late]})  # so that every start below is of the sweep
    yield step("a dry run", "POST", "/jobs", SLEEPS | {"dry_run": True})
    booking = {"booking": True, "gpus": 1, "at": "+5h", "time_limit": "1h"}
    yield step("a booking ahead", "POST", "/jobs", booking)
    yield step("the plan", "GET", "/plan")
    yield step("the scenario", "GET", "/scenario")

    manifest = {"manifest": "kind: Queue\nmetadata: {name: q}\nspec: {weight: 2}"}
    previews: list[dict] = []
    preview = partial(call, "POST", "/queues", manifest | {"dry_run": True})
    yield "a preview of queues", lambda: previews.append(preview())
    expected = manifest | {"expect": previews[0]["effect"]["digest"]}
    yield step("applying what was previewed", "POST", "/queues", expected)
    yield step("closing a queue", "POST", "/queues/q/close")
    yield step("deleting a queue", "DELETE", "/queues/q")
    yield settings("a new quota_mode", quota_mode="proportion")
    rule = {"name": "dear", "condition": "cost_exceeds", "threshold": 100}
    yield step("a new approval rule", "POST", "/approval-rules", rule)

    yield step("a new budget", "POST", "/budgets", {"user": "ada", "gpu_hours": 10 * size})
    too_little = {"user": "ada", "gpu_hours": 0.5, "action": "block"}
    yield step("a lower budget", "POST", "/budgets", too_little)
    yield "    and a start that it holds back", end_running
    yield step("deleting the budget", "DELETE", "/budgets/1")
    yield step("disabling the owner", "PATCH", "/users/ada", {"disabled": True})
    yield "    and a start that this holds back", end_running
    yield step("enabling the owner", "PATCH", "/users/ada", {"disabled": False})

    yield step("a drain", "POST", "/nodes/drain", {"all": True})
    yield step("its end", "POST", "/nodes/resume", {"all": True})
    window = {"all": True, "duration": "10m"}
    yield step("a window in every job's way", "POST", "/nodes/drain", window | {"at": "+30m"})
    yield step("calling it off", "POST", "/nodes/resume", {"all": True})
    # Each job needs an hour and two seconds, so it becomes too late for all of them in ten.
    yield step("a later window", "POST", "/nodes/drain", window | {"at": f"+{HOUR + 12}s"})
    yield "    as it comes into every job's way", partial(time.sleep, 10)

    yield settings("a threshold that boosts every job", starvation_threshold_minutes=0.1)
    call("POST", "/nodes/resume", {"all": True})
    yield settings("fair share", enable_fair_share=True)
    yield "    a start that costs every boost, and their return", lambda: end_running(then_wait=7)


def main(size: int) -> int:
    figures = []
    with private_server("a100:1") as server, ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        everything = {"all": True, "all_users": True}
        stack.callback(server.connection.call, "POST", f"{API}/cancel", everything)
        other = Connection([personal_endpoint(Home(server.env["DIBS_HOME"]))], print, False)
        meter = ServerMeter(server.pid)
        for name, operation in operations(server, size):
            done, longest = thread.submit(operation), 0.0
            since, used = time.monotonic(), meter.seconds()
            while True:
                asked = time.perf_counter()
                other.get(f"{API}/me")
                longest = max(longest, time.perf_counter() - asked)
                time.sleep(0.01)
                if (lasted := time.monotonic() - since) > QUIET_SECONDS:
                    if done.done() and meter.seconds() - used < QUIET_SHARE * lasted:
                        break
                    since, used = time.monotonic(), meter.seconds()
            done.result()
            figures.append(Figure(name, longest * 1000, "ms", TARGET_MS))
    print(f"A sweep of {size:,} jobs")
    return report(figures)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
