"""The longest that another request waits, during each read of a large sweep and during its purge.

.venv/bin/python benchmarks/large_sweep_reads.py [--jobs N] [--only PATTERN]
"""

import argparse
import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import DIBS, Figure, ServerMeter, report

from dibs.client.connection import Connection
from dibs.client.endpoint import personal_endpoint
from dibs.home import Home
from tests.support.lab import Lab
from tests.support.web.browser import PAGES, Tab, chromium

MOST_MS = 250
# `logs` asks for each job's output in turn, so a sample of that tells all.
LOGS_SECONDS = 15
COMMANDS = """list; list -l 1000; list scan; list scan --sort=-SORT; list scan --format csv
list scan --format json -l 20000; list scan --sort SORT --format json -l 3000
list scan --status failed; show scan; show LAST; why scan; why LAST; logs scan --tail 1
wait scan --timeout 2s; wait --all --timeout 2s; wait --all --timeout 2s --format json
top --once; status; usage; queue list; files; slurm squeue; slurm squeue -r; slurm sacct -X
slurm sinfo; slurm scontrol show job NUMBER"""
ROUTES = """/metrics /api/queue /api/queue?include_completed=true&limit=1000 /api/queue/me
/api/queue/stats /api/queue/position/LAST /api/queue?limit=1000&offset=99000 /api/cloud/jobs
/api/system/status"""
OF_THE_SWEEP = ["jobs/GROUP", "jobs/LAST", "jobs?q=scan", "jobs?q=99999", "jobs?status=failed"]

Read = tuple[str, Callable[[], object]]


def longest_wait(lab: Lab, act: Callable[[], object]) -> tuple[float, float, float]:
    """Returns how long `act` took, and the longest that a request every 5 ms waited meanwhile.

    Every tenth is a change, which like a hand-over takes a turn and a commit. The third figure is
    the most CPU that the server spent during one, which other loads on the machine hardly move.
    """
    other = Connection([personal_endpoint(Home(str(lab.home)))], print, may_start=False)
    done, meter, waits, spent = threading.Event(), ServerMeter(lab.server.pid), [], []

    def keep_asking() -> None:
        while not done.wait(0.005):
            began, used = time.perf_counter(), meter.seconds()
            if len(waits) % 10:
                other.get("/healthz")
            else:
                other.call("POST", "/api/v1/jobs/bystander/priority", {"priority": len(waits) % 20})
            waits.append(time.perf_counter() - began)
            spent.append(meter.seconds() - used)

    (asker := threading.Thread(target=keep_asking)).start()
    try:
        began = time.perf_counter()
        act()
        took = time.perf_counter() - began
        time.sleep(0.3)  # what it leaves behind counts too
    finally:
        done.set()
        asker.join()
    return took, max(waits), max(spent)


def command(lab: Lab, words: str) -> None:
    program = [DIBS]
    if words.startswith("slurm "):
        program, words = [sys.executable, "-m", "dibs.slurm"], words.removeprefix("slurm ")
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "env": lab.env}
    patience = LOGS_SECONDS if words.startswith("logs") else None
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run([*program, *words.split()], timeout=patience, **streams)
        # `wait` fails if it times out, or if any job has failed.
        assert done.returncode in (0, int(words.startswith("wait"))), (words, done.stderr)


def get(lab: Lab, path: str) -> None:
    lab.http.get(path).raise_for_status()


def reads(lab: Lab, browser: Any, names: dict[str, str]) -> Iterator[Read]:
    def filled(text: str) -> str:
        for name, value in names.items():
            text = text.replace(name, value)
        return text

    for line in COMMANDS.replace("\n", "; ").split("; "):
        yield line.replace("SORT", names["SORT"]), partial(command, lab, filled(line))
    for path in ROUTES.split():
        yield f"GET {path}", partial(get, lab, filled(path))
    token = lab.new_token()

    def visit(path: str) -> None:
        with closing(Tab(browser, lab.url)) as tab:
            tab.sign_in(token)
            tab.go(filled(path))

    for path in [*PAGES, *OF_THE_SWEEP]:
        yield f"page /{path}", partial(visit, path)


def end_the_sweep(lab: Lab, model: str, group: str) -> None:
    """Gives each job a copy of a real attempt, a result and a log: running all would take minutes.

    They ended two hours ago, and one in ten has failed.
    """
    with closing(sqlite3.connect(lab.db)) as db, db:
        db.row_factory, then = sqlite3.Row, time.time() - 7200
        query = "SELECT attempts.* FROM attempts JOIN jobs ON jobs.number = job_number WHERE id = ?"
        real = dict(db.execute(query, [model]).fetchone())
        insert = f"INSERT INTO attempts VALUES ({', '.join(f':{name}' for name in real)})"
        members = db.execute("SELECT number, id FROM jobs WHERE group_id = ?", [group]).fetchall()
        for number, job_id in members:
            loss, error = number * 7919 % 100_003 / 1e5, "exit code 1" if number % 10 == 0 else None
            result = {"loss": loss, "val": {"loss": loss + 1, "acc": 1 - loss}, "best": job_id}
            said = f"ValueError: the loss diverged at step {number}" if error else None
            replica = json.loads(real["parts"])[0] | {"result": result, "error_line": said}
            status = "failed" if error else "completed"
            own = {"job_number": number, "parts": json.dumps([replica]), "outcome": status}
            db.execute(insert, real | own | {"detail": error, "exit_code": int(bool(error))})
            db.execute(
                "UPDATE jobs SET status = ?, error = ?, started_at = ?, completed_at = ?, "
                "waiting_since = NULL WHERE number = ?",
                [status, error, then, then, number],
            )
            (log := lab.home / f"logs/{job_id}.1.log").write_text(f"loss {loss}\n")
            os.utime(log, (then, then))


def clean_ups(lab: Lab) -> Iterator[Read]:
    def expire_logs() -> None:
        lab.limits(max_log_age="1h")
        while sum(1 for _ in (lab.home / "logs").glob("*.log")) > 2:  # those of the real jobs stay
            time.sleep(3)

    def purge() -> None:
        with lab.popen("purge", "--older-than", "1h", "--force") as purging:
            while purging.poll() is None:
                get(lab, "/api/v1/status")
                time.sleep(0.2)
        assert purging.returncode == 0

    yield "removing its logs", expire_logs
    yield "purge, beside status", purge


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--only", default="", help="measure only what matches this expression")
    asked, missed = parser.parse_args(), 0

    def measure(state: str, probes: Iterator[Read]) -> int:
        misses = 0
        for name, act in probes:
            if re.search(asked.only, f"{state}: {name}"):
                took, wait, cpu = longest_wait(lab, act)
                label = f"{state}: {name} ({took:.1f} s; {cpu * 1000:.0f} ms of CPU)"
                misses += report([Figure(f"{label:<88}", wait * 1000, "ms", MOST_MS)])
                sys.stdout.flush()
        return misses

    sys.setswitchinterval(0.0005)  # or this process would delay its own requests
    print(f"The longest wait, with a sweep of {asked.jobs:,} jobs")
    with tempfile.TemporaryDirectory() as folder, closing(Lab(Path(folder))) as lab:
        lab.start(gpus="a100:1")
        lab.wait(model := lab.shell("echo '{\"loss\": 1}' > $DIBS_RESULT", gpus=1))
        lab.submit("sleep", "1d", gpus=1)
        lab.submit("true", name="bystander", hold=True)
        sweep = {"command": ["true"], "cwd": "/", "gpus": 1, "array": f"1-{asked.jobs}"}
        reply = lab.post("/api/v1/jobs", sweep | {"name": "scan"})
        group, last = reply["group_id"], reply["job_ids"][-1]
        names = {"GROUP": group, "LAST": last, "NUMBER": str(lab.job(last)["number"])}
        with chromium() as browser:
            missed += measure("waiting", reads(lab, browser, names | {"SORT": "index"}))
            lab.stop()
            end_the_sweep(lab, model, group)
            lab.start(gpus="a100:1")
            missed += measure("ended", reads(lab, browser, names | {"SORT": "loss"}))
        missed += measure("ended", clean_ups(lab))
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
