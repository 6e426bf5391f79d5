"""Each command, route and page at a usual size, and with ten times as much of one thing.

.venv/bin/python benchmarks/growth.py [--all] [--only TEXT] [DIMENSION]...
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))
from growth_site import Site, Sizes, manifest_of, roster_of, running_site, waiting_job
from harness import DIBS

from tests.support.web.browser import PAGES, Tab, chromium

GROWING, CONSTANT = 12, 2
# A smaller cost counts as this much, since it is within the noise.
LEAST_SECONDS, LEAST_MIB = 0.005, 8.0
ROUNDS = 3  # of which the cheapest counts, for what changes nothing

TRIALS = "dry run|drain|resume|plan"  # these decide on a copy of the scheduler
# What must go through all of something, though its answer is short: a pattern for each dimension.
GOES_THROUGH = {
    "jobs": r"usage|timeline|digest|\bq=|dry run|plan|unreported|page /(queues)?$|start$",
    "sweep": r"GROUP|\{group\}/(hold|release|priority|retry)|(PATCH|DELETE).*\{group\}|array|"
    rf"results|\bq=|{TRIALS}|start$",
    "environment": r"start$",
    "queues": rf"(POST|DELETE) /api/v1/queues|{TRIALS}|top|start$",
    "users": r"user-imports|start$",
    "nodes": rf"{TRIALS}|top|start$",
    "log": r"--grep",
}
COMMANDS = """list; list GROUP; list --status failed; status; top --once; show ENDED; show GROUP
why WAITING; logs ENDED; logs --tail 5 ENDED; logs --grep none|0421 --tail 1 ENDED; wait ENDED
files; limits; queue list; whoami; user list; team list; token list; approval list; budget list
usage; audit; node list; notify list; submit --hold -- true; edit WAITING --retries 1
hold WAITING; release WAITING; priority WAITING 20; cancel WAITING; retry WAITING"""
# These never end, or want a thing that the site lacks.
UNMEASURED_READS = re.compile(r"/changes|/stream|outputs|configs|\{rule_id\}")
# Runs a command from a small process, whose peak memory the command would otherwise inherit.
LAUNCHER = """import json, resource, subprocess, sys
size = len(subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE).stdout)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([size, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024]))"""


class Cost(NamedTuple):
    answer: int = 0  # its size
    seconds: float = 0.0  # of CPU
    mib: float = 0.0


Probe = tuple[str, Callable[[], Cost], int]  # a name, what to do, and how many times


class ServerMeter:
    def __init__(self, pid: int) -> None:
        self._proc = Path(f"/proc/{pid}")
        self._clock = (~pid << 3) | 2  # Linux's id for the CPU clock of a process

    def seconds(self) -> float:
        return time.clock_gettime(self._clock)

    def mib(self, field: str) -> float:
        return int((self._proc / "status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    def cost_of(self, act: Callable[[], Cost]) -> Cost:
        """Adds the server's CPU, and the most that its memory grew, to a client's own cost."""
        self.await_quiet()
        (self._proc / "clear_refs").write_text("5")  # resets the peak
        seconds, mib = self.seconds(), self.mib("VmRSS")
        own = act()
        seconds, mib = self.seconds() - seconds, self.mib("VmHWM") - mib
        return Cost(own.answer, own.seconds + seconds, own.mib + mib)

    def await_quiet(self) -> None:
        """Waits out work that an earlier request has left going, such as a forecast."""
        for _ in range(100):
            before = self.seconds()
            time.sleep(0.01)
            if self.seconds() - before < 0.0005:
                return


def request(site: Site, method: str, path: str, body: object = None, **query: object) -> Cost:
    reply = site.lab.http.request(method, path, json=body, params=query)
    assert reply.is_success, f"{method} {path}: {reply.text}"
    return Cost(len(reply.content))


def reads(site: Site) -> Iterator[Probe]:
    """Yields every GET route that the server describes."""
    for path, methods in site.lab.get("/api/v1/openapi.json")["paths"].items():
        if "get" not in methods or UNMEASURED_READS.search(path):
            continue
        job = site.ended if re.search("/logs?$", path) else site.waiting
        values = {"job": job, "job_id": job, "group": site.group, "name": "q0", "user_id": 1}
        known = {"job": job, "jobs": job, "name": job}
        taken = [each for each in methods["get"].get("parameters", []) if each["in"] == "query"]
        query: dict[str, object] = {p["name"]: known[p["name"]] for p in taken if p.get("required")}
        query |= {each["name"]: 0 for each in taken if each["name"] == "timeout"}
        yield f"GET {path}", partial(request, site, "GET", path.format(**values), **query), ROUNDS


def pages(site: Site, browser: Any) -> Iterator[Probe]:
    tab = Tab(browser, site.lab.url)
    tab.sign_in(site.lab.new_token())
    tools = tab.context.new_cdp_session(tab.page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def metrics() -> dict[str, float]:
        return {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}

    def visit(path: str) -> Cost:
        before = metrics()["TaskDuration"]
        size = tab.go(path).evaluate("document.querySelectorAll('main *').length")
        return Cost(size, metrics()["TaskDuration"] - before)

    named = {"jobs/ENDED": f"jobs/{site.ended}", "jobs/GROUP": f"jobs/{site.group}"}
    for name in [*PAGES, *named, "jobs?q=dino"] * 2:
        # Each is opened from a small page, so that taking the last one down does not count.
        tab.go("admin/audit?actor=u0" if name == "admin/budgets" else "admin/budgets")
        yield f"page /{name}", partial(visit, named.get(name, name)), 1
    tab.close()


def commands(site: Site) -> Iterator[Probe]:
    def run(line: str) -> Cost:
        ids = {"ENDED": site.ended, "WAITING": site.waiting, "GROUP": site.group}
        words = [DIBS, *(ids.get(word, word) for word in line.split())]
        launch = [sys.executable, "-IS", "-c", LAUNCHER, *words]
        done = subprocess.run(launch, env=site.lab.env, cwd=site.lab.work, capture_output=True)
        assert done.returncode == 0, f"dibs {line}: {done.stderr.decode()}"
        return Cost(*json.loads(done.stdout))

    for line in re.split("; |\n", COMMANDS):
        yield f"dibs {line}", partial(run, line), 1


def changes(site: Site, meter: ServerMeter) -> Iterator[Probe]:
    def change(method: str, path: str, body: object) -> Cost:
        cost = request(site, method, path, body)
        meter.await_quiet()  # files are erased after the reply
        return cost

    sizes, group = site.sizes, "/api/v1/groups/{group}"
    array = waiting_job(site, array=f"1-{sizes.sweep}")
    steps: list[tuple[str, object]] = [
        ("POST /api/v1/jobs", waiting_job(site)),
        ("POST /api/v1/jobs, a dry run", waiting_job(site, dry_run=True)),
        ("POST /api/queue/submit", {"command": ["true"], "cwd": "/", "hold": True}),
        ("POST /api/v1/queues", {"manifest": manifest_of(sizes.queues + 1)}),
        ("POST /api/v1/queues/q1/close", None),
        ("DELETE /api/v1/queues/q1", None),
        ("POST /api/v1/user-imports", {"csv": roster_of(sizes.users + 1)}),
        ("POST /api/v1/users", {"name": "newcomer"}),
        ("PATCH /api/v1/users/u1", {"disabled": True}),
        ("POST /api/v1/teams", {"name": "newcomers"}),
        ("POST /api/v1/tokens", None),
        ("POST /api/v1/budgets", {"user": "u2", "gpu_hours": 100}),
        ("POST /api/v1/approval-rules", {"condition": "provider", "threshold": "replicate"}),
        ("PATCH /api/v1/settings", {"max_attempts": 4}),
        ("POST /api/v1/workers", {"name": "another"}),
        ("POST /api/v1/nodes/drain", {"node": "w1"}),
        ("POST /api/v1/nodes/resume", {"node": "w1"}),
        ("POST /api/v1/dispatch", None),
        (f"POST {group}/hold", None),
        (f"POST {group}/release", None),
        (f"POST {group}/priority", {"priority": 20}),
        (f"PATCH {group}", {"retries": 1, "env": {"SEED": "1"}}),
        ("POST /api/v1/cancel, of GROUP", {"jobs": [site.group]}),
        (f"POST {group}/retry", None),
        ("POST /api/v1/cancel, of GROUP again", {"jobs": [site.group]}),
        (f"DELETE {group}", None),
        ("POST /api/v1/jobs, an array", array),
    ]
    for name, body in steps:
        method, path = name.partition(",")[0].format(group=site.group).split()
        yield name, partial(change, method, path, body), 1


def measure(sizes: Sizes, browser: Any, only: str) -> dict[str, Cost]:
    with running_site(sizes) as site:
        meter = ServerMeter(site.lab.server.pid)
        tries = {"the server, from its start": [Cost(0, meter.seconds(), meter.mib("VmRSS"))]}
        for probes in (reads(site), pages(site, browser), commands(site), changes(site, meter)):
            for name, act, rounds in probes:
                if only in name:
                    tries.setdefault(name, []).extend(meter.cost_of(act) for _ in range(rounds))
    return {
        name: min(costs, key=lambda cost: cost.seconds)._replace(mib=max(c.mib for c in costs))
        for name, costs in tries.items()
    }


def compare(dimension: str, usual: dict[str, Cost], large: dict[str, Cost], show_all: bool) -> int:
    """Prints the ratios that are over `CONSTANT`, or all. Returns how many miss their bounds."""
    print(f"\nTen times the {dimension:<41} usual ms  large ms   time  memory  bound")
    missed = 0
    for name, small in usual.items():
        big = large[name]
        grows = big.answer > 1.25 * small.answer or re.search(GOES_THROUGH[dimension], name)
        bound = GROWING if grows else CONSTANT
        seconds = max(big.seconds, LEAST_SECONDS) / max(small.seconds, LEAST_SECONDS)
        memory = max(big.mib, LEAST_MIB) / max(small.mib, LEAST_MIB)
        missed += (misses := max(seconds, memory) > bound)
        if show_all or max(seconds, memory) > CONSTANT:
            times = f"{small.seconds * 1000:>9.1f} {big.seconds * 1000:>9.1f}"
            verdict = "MISSED" if misses else "ok"
            print(f"{name:<55}{times} {seconds:>6.1f} {memory:>7.1f} {bound:>6}  {verdict}")
    print(f"{len(usual) - missed} of {len(usual)} are within their bounds", flush=True)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dimensions", nargs="*", help=", ".join(Sizes._fields))
    parser.add_argument("--all", action="store_true", help=f"also print ratios under {CONSTANT}")
    parser.add_argument("--only", default="", help="measure only what has this text in its name")
    asked, sizes, missed = parser.parse_args(), Sizes(), 0
    if unknown := set(asked.dimensions).difference(Sizes._fields):
        parser.error(f"there is no dimension {min(unknown)}")
    print(sizes)
    with chromium() as browser:
        usual = measure(sizes, browser, asked.only)
        for name in asked.dimensions or Sizes._fields:
            large = sizes._replace(**{name: 10 * getattr(sizes, name)})
            missed += compare(name, usual, measure(large, browser, asked.only), asked.all)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
