"""What watching adds to the server's CPU while short jobs run: `wait`, `top` and the dashboard.

.venv/bin/python benchmarks/watching.py [JOBS]
"""

import os
import pty
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from growth import ServerMeter
from harness import Figure, report

from tests.support.lab import Lab
from tests.support.web.browser import Tab, chromium

ROUNDS = 3
Watcher = Callable[[str], AbstractContextManager[object]]  # given the group's id


@contextmanager
def command(lab: Lab, words: str, group: str) -> Iterator[None]:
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
def page(lab: Lab, browser: Any, path: str, group: str) -> Iterator[None]:
    tab = Tab(browser, lab.url)
    tab.sign_in(lab.new_token())
    tab.go(path.replace("GROUP", group))
    yield
    tab.close()


def seconds_with(lab: Lab, watcher: Watcher, jobs: int) -> float:
    """Returns the server's CPU from the release of a held array until its end."""
    array = {"command": ["true"], "cwd": "/", "array": f"1-{jobs}%2", "hold": True}
    group, meter = lab.post("/api/v1/jobs", array)["group_id"], ServerMeter(lab.server.pid)
    last = lab.submit("true", after=[group])
    with watcher(group):
        began = meter.seconds()
        lab.post(f"/api/v1/groups/{group}/release")
        while not lab.get(f"/api/v1/jobs/{last}/wait", timeout=50)["is_terminal"]:
            pass
        return meter.seconds() - began


def main(jobs: int) -> int:
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        lab = Lab(Path(folder)).start()
        watchers: dict[str, Watcher] = {"nobody": nullcontext}
        for words in ("wait --all", "wait GROUP", "top"):
            watchers[f"dibs {words}"] = partial(command, lab, words)
        for path in ("", "jobs", "jobs/GROUP", "queues"):
            watchers[f"the page /{path}"] = partial(page, lab, browser, path)
        try:
            rounds = [
                {name: seconds_with(lab, watcher, jobs) for name, watcher in watchers.items()}
                for _ in range(ROUNDS)
            ]
        finally:
            lab.close()
    alone = median(each["nobody"] for each in rounds)
    figures = [Figure("The server's CPU for a job that nobody watches", alone / jobs * 1000, "ms")]
    for name in list(watchers)[1:]:
        added = median(each[name] / each["nobody"] - 1 for each in rounds)
        figures.append(Figure(f"Added by {name}", added * 100, "%", at_most=10))
    return report(figures)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 3000))
