"""A running server with so many jobs, queues, users and nodes, for `growth.py` to measure."""

import asyncio
import json
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from workers import Crowd

from tests.support.history import write_history
from tests.support.lab import Lab, eventually
from tests.support.receivers import Hooks


class Sizes(NamedTuple):
    jobs: int = 3000  # that have ended; a tenth as many single jobs wait
    sweep: int = 1000  # that waits
    ended_sweep: int = 0  # the last to end
    environment: int = 5000  # bytes
    queues: int = 30
    users: int = 50
    nodes: int = 10
    log: int = 2_000_000  # bytes


class Site(NamedTuple):
    lab: Lab
    sizes: Sizes
    environment: dict[str, str]
    ended: str  # the job with the log
    group: str
    hook: str  # a URL that takes notifications


@contextmanager
def running_site(sizes: Sizes) -> Iterator[Site]:
    with tempfile.TemporaryDirectory() as folder, Hooks() as hooks:
        lab = Lab(Path(folder))
        try:
            lab.home.mkdir(mode=0o700)
            people = [(1, "owner", "default")]
            nodes, jobs = ["node-0", "node-1"], sizes.jobs + sizes.ended_sweep
            write_history(lab.db, nodes, people, jobs, 20 * 3600, sweep=sizes.ended_sweep)
            lab.start(gpus="a100:1")
            with _workers(lab, sizes.nodes):
                yield _filled(lab, sizes, hooks.url())
        finally:
            lab.close()


def manifest_of(queues: int) -> str:
    return "\n---\n".join(f"kind: Queue\nmetadata: {{name: q{n}}}" for n in range(queues))


def roster_of(users: int) -> str:
    return "name,team\n" + "".join(f"u{n},t{n // 10}\n" for n in range(users))


def waiting_job(site: Site, **options: object) -> dict[str, object]:
    """Returns the submission of a job that waits for the server's one GPU, which is taken."""
    wants = {"gpus": 1, "target": "local", "inherited_env": site.environment}
    return {"command": ["true"], "cwd": "/", **wants, **options}


class Things:
    """Gives what a probe's words in capitals stand for. Most are made afresh for each use."""

    def __init__(self, site: Site) -> None:
        self._site, self._lab, self._numbers = site, site.lab, count(4)
        self._running: list[str] = []
        self._group = site.group

    def fill(self, text: str) -> str:
        def thing(word: re.Match[str]) -> str:
            make = self._makers.get(word[0])
            made = make() if make else word[0]
            return json.dumps(made) if isinstance(made, dict) else str(made)

        return re.sub(r"\b[A-Z_]{3,}\b", thing, text)

    def end_running(self) -> None:
        """Cancels the jobs that were started for a probe."""
        while self._running:
            self._lab.cancel(self._running.pop())

    def replace_group(self) -> None:
        """Submits a sweep in the place of the one that a probe has deleted."""
        self._group = self._job(array=f"1-{self._site.sizes.sweep}")["group_id"]

    @cached_property
    def _makers(self) -> dict[str, Callable[[], object]]:
        site, sizes, lab = self._site, self._site.sizes, self._lab
        array, hook = f"1-{sizes.sweep}", site.hook
        return {
            "NEW": self._name,
            "COUNT": lambda: 4 + next(self._numbers) % 7,
            "SETTING": lambda: lab.limits(max_attempts=2) and "max_attempts",
            "ENDED": lambda: site.ended,
            "GROUP": lambda: self._group,
            "HOOK": lambda: hook,
            "CONFIG": lambda: "c",
            "NODE": lambda: "w1",
            "INDEX": lambda: 0,
            "SUBMISSION": lambda: waiting_job(site),
            "DRY_RUN": lambda: waiting_job(site, dry_run=True),
            "ARRAY": lambda: waiting_job(site, array=array),
            "MANIFEST": lambda: {"manifest": manifest_of(sizes.queues)},
            "ROSTER": lambda: {"csv": roster_of(sizes.users)},
            "MANIFEST_FILE": lambda: self._file(manifest_of(sizes.queues)),
            "ROSTER_FILE": lambda: self._file(roster_of(sizes.users)),
            "SCRIPT": lambda: self._file("#!/bin/sh\n#SBATCH --time=5\ntrue\n"),
            "WAITING": lambda: self._job()["job_id"],
            "NUMBER": lambda: lab.job(self._job()["job_id"])["number"],
            "HELD": lambda: self._job(hold=True)["job_id"],
            "CANCELLED": lambda: lab.cancel(self._job()["job_id"])["job_id"],
            "RUNNING": self._running_job,
            "BLOCKED": lambda: self._job(requires_approval=True)["job_id"],
            "REQUEST": lambda: self._job(requires_approval=True)["approval_id"],
            "BLOCKED_GROUP": lambda: self._job(requires_approval=True, array=array)["group_id"],
            "QUEUE": self._queue,
            "USER": lambda: self._named("users"),
            "TEAM": lambda: self._named("teams"),
            "WORKER": lambda: self._named("workers"),
            "TOKEN": lambda: self._id("tokens"),
            "BUDGET": lambda: self._id("budgets", user=self._named("users"), gpu_hours=9),
            "RULE": lambda: self._id("approval-rules", condition="provider", threshold="replicate"),
            "DESTINATION": lambda: self._id("notify/destinations", url=hook, on=["evicted"]),
            "ALLOWANCE": lambda: self._id("notify/allowed", pattern=f"{hook}/{self._name()}"),
        }

    def _name(self) -> str:
        return f"n{next(self._numbers)}"

    def _file(self, text: str) -> Path:
        (path := self._lab.work / self._name()).write_text(text)
        return path

    def _job(self, **options: object) -> dict[str, Any]:
        return self._lab.post("/api/v1/jobs", waiting_job(self._site, **options))

    def _running_job(self) -> str:
        self._running.append(job_id := self._lab.submit("sleep", 600, target="local"))
        return self._lab.wait(job_id, "running")["job_id"]

    def _queue(self) -> str:
        manifest = f"kind: Queue\nmetadata: {{name: {(name := self._name())}}}"
        self._lab.post("/api/v1/queues", {"manifest": manifest})
        return name

    def _named(self, kind: str) -> str:
        self._lab.post(f"/api/v1/{kind}", {"name": (name := self._name())})
        return name

    def _id(self, kind: str, **fields: object) -> int:
        return self._lab.post(f"/api/v1/{kind}", fields)["id"]


def _filled(lab: Lab, sizes: Sizes, hook: str) -> Site:
    environment = {f"FILLER_{n}": "x" * 88 for n in range(sizes.environment // 100)}
    lab.env |= environment
    lab.limits(cancel_settle_seconds=0, cpu_job_max_concurrent=None)
    lab.write_config("c", {"model_family": "flux"})
    lab.post("/api/v1/notify/allowed", {"pattern": hook})
    lab.post("/api/v1/queues", {"manifest": manifest_of(sizes.queues)})
    lab.post("/api/v1/user-imports", {"csv": roster_of(sizes.users)})
    ended = lab.shell(f"yes 'step 1200, loss 0.0421' | head -c {sizes.log}", target="local")
    lab.wait(ended)
    lab.submit("sleep", 3600, gpus=1, target="local")
    site = Site(lab, sizes, environment, ended, "", hook)
    singles = [waiting_job(site, inherited_env={})] * (sizes.jobs // 10)
    lab.post("/api/v1/batches", {"jobs": singles})
    sweep = waiting_job(site, name="scan", array=f"1-{sizes.sweep}")
    group = lab.post("/api/v1/jobs", sweep)["group_id"]
    return site._replace(group=group)


@contextmanager
def _workers(lab: Lab, count: int) -> Iterator[None]:
    tokens = [lab.post("/api/v1/workers", {"name": f"w{n}"})["token"] for n in range(count)]
    crowd, done = Crowd(lab.url), threading.Event()

    async def stay() -> None:
        tasks = [asyncio.create_task(crowd.be_a_worker(*pair)) for pair in enumerate(tokens)]
        await asyncio.to_thread(done.wait)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    (thread := threading.Thread(target=lambda: asyncio.run(stay()))).start()
    try:
        eventually(lambda: lab.get("/api/v1/status")["workers"]["idle_workers"] == count, "workers")
        yield
    finally:
        done.set()
        thread.join()
