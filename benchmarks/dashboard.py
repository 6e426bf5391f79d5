"""The dashboard in Chromium, with 100,000 jobs stored: each page, a change, and a 1 GB log.

.venv/bin/python benchmarks/dashboard.py
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import Figure, report

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.history import write_history
from tests.support.lab import Lab
from tests.support.web.browser import PAGES, Tab, chromium

STORED, WAITING, ROUNDS = 100_000, 1000, 5
# A search that matches nothing has to read every job.
SEARCHES = ["jobs?status=failed", "jobs?q=dino", "jobs?q=no-such-word"]
# Notes the time of the first frame after the page has what `window.awaited` looks for.
WATCHER = """
const ready = "main[aria-busy=false]:not(:has(.log)), .lines > div";
window.awaited = () => document.querySelector(ready);
window.watch = () => new Promise((resolve) => {
    const observer = new MutationObserver(() => {
        if (!window.awaited()) return;
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(() => resolve(Date.now())));
    });
    const all = { subtree: true, childList: true, characterData: true, attributes: true };
    observer.observe(document, all);
});
window.seen = window.watch();
"""


def opening(tab: Tab, path: str) -> float:
    """A whole load, from the address to the first frame that has all of the page's data."""
    tab.page.goto("about:blank")
    time.sleep(0.5)  # for the browser to have started, and the last page's requests to end
    tab.page.goto(f"{tab.url}/#/{path}", wait_until="commit")
    return float(tab.page.evaluate("seen.then((at) => at - performance.timeOrigin)"))


def showing(tab: Tab, path: str, change: Callable[[str], object]) -> float:
    """From sending a request for a change to the first frame that shows it."""
    tab.go(path)
    took = []
    for nth in range(ROUNDS):
        time.sleep(1)
        mark = f"{time.time_ns() // 10**6 % 10**6}{nth}"
        expecting = "(text) => { awaited = () => app.textContent.includes(text); seen = watch(); }"
        tab.page.evaluate(expecting, mark)
        sent = time.time() * 1000
        change(mark)
        took.append(tab.page.evaluate("seen") - sent)
    return median(took)


def pages(browser: object, tab: Tab, lab: Lab, job: str) -> list[Figure]:
    def first_visit(slower: int) -> float:
        fresh = Tab(browser, lab.url, storage_state=tab.context.storage_state())
        fresh.context.add_init_script(WATCHER)
        tools = fresh.context.new_cdp_session(fresh.page)
        tools.send("Emulation.setCPUThrottlingRate", {"rate": slower})
        try:
            return opening(fresh, "")
        finally:
            fresh.close()

    times = {
        f"/, with nothing cached{note}": median(first_visit(slower) for _ in range(ROUNDS))
        for slower, note in {1: "", 2: ", at half the CPU's speed"}.items()
    }
    for path in [*PAGES, f"jobs/{job}", *SEARCHES]:
        times[f"/{path.replace(job, 'ID')}"] = median(opening(tab, path) for _ in range(ROUNDS))
    return [Figure(f"opening {name}", took, "ms", at_most=500) for name, took in times.items()]


def changes(tab: Tab, lab: Lab) -> list[Figure]:
    def start(name: str) -> None:
        lab.submit("sleep", 600, name=name, gpus=1)

    def add_queue(name: str) -> None:
        lab.post("/api/v1/queues", {"manifest": f"kind: Queue\nmetadata: {{name: q{name}}}"})

    def say(word: str) -> None:
        with open(lab.work / "said", "w") as pipe:
            print(word, file=pipe)

    echo = lab.shell("mkfifo said; while cat said; do :; done")
    times = {
        "a job's start, on /": showing(tab, "", start),
        "a job's start, on /jobs": showing(tab, "jobs", start),
        "a line of output, on /jobs/ID": showing(tab, f"jobs/{echo}", say),
        "a new queue, on /queues": showing(tab, "queues", add_queue),
        "a request, on /admin/approvals": showing(
            tab,
            "admin/approvals",
            lambda name: lab.submit("true", name=name, requires_approval=True),
        ),
        "a setting, on /admin/audit": showing(
            tab, "admin/audit", lambda number: lab.limits(max_attempts=int("1" + number))
        ),
    }
    return [Figure(f"showing {name}", took, "ms", at_most=250) for name, took in times.items()]


def long_log(tab: Tab, lab: Lab) -> list[Figure]:
    line = "step 1000: loss=0.6931 lr=3e-4 grad_norm=1.25 tokens/s=183204"
    job = lab.shell(f"yes '{line}' | head -c {10**9}; echo; echo the end")
    assert lab.get(f"/api/v1/jobs/{job}/wait", timeout=50)["status"] == "completed"
    took = median(opening(tab, f"jobs/{job}") for _ in range(ROUNDS))
    assert tab.page.locator(".lines > div").nth(-2).inner_text() == "the end"
    return [Figure("opening a job at the end of its 1 GB log", took, "ms", at_most=500)]


def fill(lab: Lab) -> str:
    """The stored jobs all ran within the last day, so every page has to reckon with them all."""
    lab.start(gpus="a100:64").stop()
    nodes, people = [f"node-{n}" for n in range(8)], [(1, "owner", "default")]
    last = write_history(lab.db, nodes, people, STORED, 80_000)
    lab.start(gpus="a100:64").limits(cpu_job_max_concurrent=None)
    running = [{"command": ["sleep", "3600"], "gpus": 2, "cwd": str(lab.work)}] * 24
    waiting = [{"command": ["true"], "gpus": 64, "priority": 0}] * WAITING
    lab.post("/api/v1/batches", {"jobs": running + waiting})
    return last.id


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        lab = Lab(Path(folder))
        try:
            stored_job = fill(lab)
            (tab := Tab(browser, lab.url)).context.add_init_script(WATCHER)
            tab.sign_in(lab.new_token())
            tab.page.goto("about:blank")
            figures = pages(browser, tab, lab, stored_job) + changes(tab, lab) + long_log(tab, lab)
            assert tab.complaints == [], tab.complaints
        finally:
            lab.close()
    sys.exit(report(figures))
