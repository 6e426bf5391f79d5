"""What watching adds to the server's CPU while short jobs run: `wait`, `top` and the dashboard.

.venv/bin/python benchmarks/watching.py [--jobs N] [--only TEXT]

Two servers run the same array at the same time, and only one is watched. So whatever else slows the
machine slows both, and they swap parts in each round. "Nobody" shows the noise that is left.
"""

import argparse
import os
import pty
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import Figure, ServerMeter, report

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.lab import Lab
from tests.support.web.browser import Tab, chromium

ROUNDS = 4
BOUND_PERCENT = 10
Watcher = Callable[[Lab, str], AbstractContextManager[object]]  # given the group's id


@contextmanager
def command(words: str, lab: Lab, group: str) -> Iterator[None]:
    """Runs a command on a terminal while the block runs."""
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    child = lab.popen(*words.replace("GROUP", group).split(), env={"TERM": "xterm"}, **streams)
    os.close(theirs)

    def drain() -> None:
        with suppress(OSError):
            while os.read(ours, 65536):
                pass

    (reader := threading.Thread(target=drain)).start()
    yield
    if words == "top":
        child.terminate()
    child.wait()
    reader.join()
    os.close(ours)


@contextmanager
def page(browser: Any, path: str, lab: Lab, group: str) -> Iterator[None]:
    tab = Tab(browser, lab.url)
    tab.sign_in(lab.new_token())
    tab.go(path.replace("GROUP", group))
    yield
    tab.close()


def added_by(watcher: Watcher, watched: Lab, alone: Lab, program: str, jobs: int) -> float:
    """Returns the part that the watcher adds to the server's CPU for an array, until its end."""
    labs, array = (watched, alone), {"command": [program], "cwd": "/", "array": f"1-{jobs}%2"}
    made = [lab.post("/api/v1/jobs", array | {"hold": True}) for lab in labs]
    meters = [ServerMeter(lab.server.pid) for lab in labs]
    with watcher(watched, made[0]["group_id"]):
        time.sleep(1)  # what it costs to begin to watch is not in proportion to the time
        meters[0].await_quiet()
        began = [meter.seconds() for meter in meters]
        for lab, reply in zip(labs, made, strict=True):
            lab.post(f"/api/v1/groups/{reply['group_id']}/release")
        for lab, reply in zip(labs, made, strict=True):
            while not lab.get(f"/api/v1/jobs/{reply['job_ids'][-1]}/wait")["is_terminal"]:
                pass
    with_it, without = (meter.seconds() - at for meter, at in zip(meters, began, strict=True))
    for lab in labs:  # or the next `wait --all` would go through these failures too
        lab.post("/api/v1/reported", {"through": 2**40})
    return with_it / without - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=3000)
    parser.add_argument("--only", default="", help="measure only what has this text in its name")
    asked, missed = parser.parse_args(), 0
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        closing(Lab(Path(folder, "one"))) as one,
        closing(Lab(Path(folder, "other"))) as other,
    ):
        # Each has a watcher, the jobs' program, and its bound.
        cases: dict[str, tuple[Watcher, str, int | None]] = {"nobody": (_nobody, "true", None)}
        for words in ("wait --all", "wait GROUP", "top"):
            cases[f"dibs {words}"] = partial(command, words), "true", BOUND_PERCENT
        for path in ("", "jobs", "jobs/GROUP", "queues"):
            cases[f"the page /{path}"] = partial(page, browser, path), "true", BOUND_PERCENT
        cases["dibs top, of failures"] = partial(command, "top"), "false", BOUND_PERCENT
        # These print what the server says of each job, so their answer grows with the jobs.
        cases["dibs wait --all, of failures"] = partial(command, "wait --all"), "false", None
        cases["dibs wait --all, as JSON"] = (
            partial(command, "wait --all --format json"),
            "true",
            None,
        )
        labs = [one.start(), other.start()]
        added_by(_nobody, *labs, "true", asked.jobs // 3)  # to warm them up
        for name, (watcher, program, bound) in cases.items():
            if asked.only in name:
                pairs = [labs, labs[::-1]] * (ROUNDS // 2)
                added = [100 * added_by(watcher, *pair, program, asked.jobs) for pair in pairs]
                label = f"Added by {name} ({min(added):.0f} to {max(added):.0f})"
                missed += report([Figure(label, median(added), "%", bound)])
                sys.stdout.flush()
    return int(missed > 0)


def _nobody(_: Lab, __: str) -> AbstractContextManager[object]:
    return nullcontext()


if __name__ == "__main__":
    sys.exit(main())
