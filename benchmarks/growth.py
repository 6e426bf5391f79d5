"""Each command, route and page at a usual size, and with ten times as much of one thing.

.venv/bin/python benchmarks/growth.py [--all] [--only TEXT] [DIMENSION]...
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))
import growth_probes as probes
from growth_site import Site, Sizes, Things, running_site
from harness import DIBS, ServerMeter

from tests.support.web.browser import PAGES, Tab, chromium

GROWING, CONSTANT = 12, 2
# A smaller cost counts as this much, since it is within the noise.
LEAST_SECONDS, LEAST_MIB = 0.005, 8.0
# Only its own dimension has an ended sweep, which would thin out the tenfold of ended jobs. So few
# jobs wait there that a listing's first page reaches the sweep.
USUAL = {"ended_sweep": Sizes(ended_sweep=10_000, jobs=100)}
ROUNDS = 3  # of a request or a page, of which the cheapest counts

# Runs a command from a small process, whose peak memory the command would otherwise inherit.
LAUNCHER = """import json, resource, subprocess, sys
size = len(subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, timeout=99).stdout)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([size, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024]))"""


class Cost(NamedTuple):
    answer: int = 0  # its size
    seconds: float = 0.0  # of CPU
    mib: float = 0.0


Probe = tuple[str, Callable[[], Cost]]  # a name and what to do; a name may come several times


def cost_of(meter: ServerMeter, act: Callable[[], Cost]) -> Cost:
    """Adds the server's CPU, and the most that its memory grew, to a client's own cost."""
    meter.await_quiet()
    meter.reset_peak()
    seconds, mib = meter.seconds(), meter.mib("VmRSS")
    own = act()
    seconds, mib = meter.seconds() - seconds, meter.mib("VmHWM") - mib
    return Cost(own.answer, own.seconds + seconds, own.mib + mib)


def request(site: Site, method: str, path: str, **options: Any) -> Cost:
    reply = site.lab.http.request(method, path, **options)
    assert reply.is_success, f"{method} {path}: {reply.text}"
    return Cost(len(reply.content))


def reads(site: Site, things: Things) -> Iterator[Probe]:
    """Yields every GET route that the server describes."""
    waiting, rule = things.fill("WAITING RULE").split()
    for path, methods in site.lab.get("/api/v1/openapi.json")["paths"].items():
        if "get" not in methods or f"GET {path}" in probes.UNPROBED:
            continue
        job = site.ended if re.search("/logs?(/stream)?$", path) else waiting
        values = {"job": job, "job_id": job, "group": site.group, "user_id": 1, "rule_id": rule}
        values["name"] = "c" if "/configs/" in path else "q0"
        known = {"job": job, "jobs": job, "name": job}
        taken = [each for each in methods["get"].get("parameters", []) if each["in"] == "query"]
        query: dict[str, object] = {p["name"]: known[p["name"]] for p in taken if p.get("required")}
        query |= {each["name"]: 0 for each in taken if each["name"] == "timeout"}
        act = partial(request, site, "GET", path.format(**values), params=query)
        yield from [(f"GET {path}", act)] * ROUNDS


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
    for name in [*PAGES, *named, "jobs?q=dino", "jobs?user=owner"] * ROUNDS:
        # Each is opened from a small page, so that taking the last one down does not count.
        tab.go("admin/audit?actor=u0" if name == "admin/budgets" else "admin/budgets")
        yield f"page /{name}", partial(visit, named.get(name, name))
    tab.close()


def commands(site: Site, things: Things, only: str) -> Iterator[Probe]:
    def run(words: list[str]) -> Cost:
        launch = [sys.executable, "-IS", "-c", LAUNCHER, *words]
        done = subprocess.run(
            launch, env=site.lab.env, cwd=site.lab.work, input=b"", capture_output=True
        )
        assert done.returncode == 0, f"{words}: {done.stderr.decode()}"
        return Cost(*json.loads(done.stdout))

    lines = {f"dibs {line}": [DIBS] for line in probes.COMMANDS}
    lines |= {line: [sys.executable, "-m", "dibs.slurm"] for line in probes.SLURM}
    for line, program in lines.items():
        if only in line:
            yield line, partial(run, [*program, *things.fill(line.removeprefix("dibs ")).split()])
            things.end_running()


def changes(site: Site, things: Things, meter: ServerMeter, only: str) -> Iterator[Probe]:
    def change(method: str, path: str, body: str = "", **headers: str) -> Cost:
        cost = request(site, method, path, json=json.loads(body or "null"), headers=headers)
        meter.await_quiet()  # files are erased after the reply
        return cost

    # A sweep's changes build on each other, so they are made all together or not at all.
    of_sweep = probes.SWEEP_CHANGES if only in "\n".join(probes.SWEEP_CHANGES) else []
    for line in [*(each for each in probes.CHANGES * ROUNDS if only in each), *of_sweep * ROUNDS]:
        headers = {"authorization": f"Bearer {site.lab.new_token()}"} if "session" in line else {}
        yield line, partial(change, *things.fill(line).split(maxsplit=2), **headers)
        site.lab.http.cookies.clear()
        things.end_running()
        if line == "DELETE /api/v1/groups/GROUP":
            things.replace_group()


def measure(sizes: Sizes, browser: Any, only: str) -> dict[str, Cost]:
    with running_site(sizes) as site:
        meter, things = ServerMeter(site.lab.server.pid), Things(site)
        tries = {"the server's start": [Cost(0, meter.seconds(), meter.mib("VmRSS"))]}
        for name, act in chain(
            reads(site, things),
            pages(site, browser),
            commands(site, things, only),
            changes(site, things, meter, only),
        ):
            if only in name or name in probes.SWEEP_CHANGES:
                tries.setdefault(name, []).append(cost_of(meter, act))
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
        grows = big.answer > 1.25 * small.answer or any(
            re.search(pattern, name) for pattern in probes.GOES_THROUGH[dimension]
        )
        bound = GROWING if grows else CONSTANT
        seconds = max(big.seconds, LEAST_SECONDS) / max(small.seconds, LEAST_SECONDS)
        memory = max(big.mib, LEAST_MIB) / max(small.mib, LEAST_MIB)
        missed += (misses := max(seconds, memory) > bound)
        if show_all or max(seconds, memory) > CONSTANT:
            times = f"{small.seconds * 1000:>9.1f} {big.seconds * 1000:>9.1f}"
            verdict = "MISSED" if misses else "ok"
            print(f"{name[:54]:<55}{times} {seconds:>6.1f} {memory:>7.1f} {bound:>6}  {verdict}")
    print(f"{len(usual) - missed} of {len(usual)} are within their bounds", flush=True)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dimensions", nargs="*", help=", ".join(Sizes._fields))
    parser.add_argument("--all", action="store_true", help=f"also print ratios under {CONSTANT}")
    parser.add_argument("--only", default="", help="measure only what has this text in its name")
    asked, missed = parser.parse_args(), 0
    if unknown := set(asked.dimensions).difference(Sizes._fields):
        parser.error(f"there is no dimension {min(unknown)}")
    if unaccounted := probes.unaccounted():
        sys.exit(f"neither probed nor excused in growth_probes.py: {', '.join(unaccounted)}")
    print(Sizes(), USUAL)
    with chromium() as browser:
        measured = cache(lambda sizes: measure(sizes, browser, asked.only))
        for name in asked.dimensions or Sizes._fields:
            usual = USUAL.get(name, Sizes())
            large = usual._replace(**{name: 10 * getattr(usual, name)})
            missed += compare(name, measured(usual), measured(large), asked.all)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
