"""The longest that another request waits, during each operation on a large sweep.

.venv/bin/python benchmarks/large_sweep.py [JOBS]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from harness import Figure, private_server, report

from dibs.client.connection import Connection
from dibs.client.endpoint import personal_endpoint
from dibs.home import Home


def main(jobs: int) -> int:
    sweep = {"command": ["true"], "cwd": "/", "gpus": 1, "name": "scan", "array": f"1-{jobs}"}
    group = "/api/v1/groups/scan"
    operations = {
        "submit": ("POST", "/api/v1/jobs", sweep),
        "list": ("GET", "/api/v1/jobs-and-groups"),
        "status": ("GET", "/api/v1/status"),
        "hold": ("POST", f"{group}/hold"),
        "release": ("POST", f"{group}/release"),
        "edit": ("PATCH", group, {"retries": 1}),
        "cancel": ("POST", "/api/v1/cancel", {"jobs": ["scan"]}),
    }
    figures = []
    with private_server("a100:1") as server, ThreadPoolExecutor(1) as thread:
        endpoint = personal_endpoint(Home(server.env["DIBS_HOME"]))
        other = Connection([endpoint], print, may_start=False)
        server.connection.call("POST", "/api/v1/jobs", {"shell": "sleep 3600", "gpus": 1})
        for name, request in operations.items():
            done, longest = thread.submit(server.connection.call, *request), 0.0
            while not (longest and done.done()):
                began = time.perf_counter()
                other.get("/api/v1/me")
                longest = max(longest, time.perf_counter() - began)
                time.sleep(0.005)
            done.result()
            figures.append(Figure(f"The longest wait during {name}", longest * 1000, "ms", 250))
    print(f"A sweep of {jobs:,} jobs")
    return report(figures)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
