"""A running server with so many jobs, queues, users and nodes, for `growth.py` to measure."""

import asyncio
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from workers import Crowd

from tests.support.history import write_history
from tests.support.lab import Lab, eventually


class Sizes(NamedTuple):
    jobs: int = 3000  # that have ended; a tenth as many single jobs wait
    sweep: int = 1000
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
    waiting: str
    group: str


@contextmanager
def running_site(sizes: Sizes) -> Iterator[Site]:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            lab.home.mkdir(mode=0o700)
            people = [(1, "owner", "default")]
            write_history(lab.db, ["node-0", "node-1"], people, sizes.jobs, 20 * 3600)
            lab.start(gpus="a100:1")
            with _workers(lab, sizes.nodes):
                yield _filled(lab, sizes)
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


def _filled(lab: Lab, sizes: Sizes) -> Site:
    environment = {f"FILLER_{n}": "x" * 88 for n in range(sizes.environment // 100)}
    lab.env |= environment
    lab.limits(cancel_settle_seconds=0)
    lab.post("/api/v1/queues", {"manifest": manifest_of(sizes.queues)})
    lab.post("/api/v1/user-imports", {"csv": roster_of(sizes.users)})
    ended = lab.shell(f"yes 'step 1200, loss 0.0421' | head -c {sizes.log}", target="local")
    lab.wait(ended)
    lab.submit("sleep", 3600, gpus=1, target="local")
    site = Site(lab, sizes, environment, ended, "", "")
    singles = [waiting_job(site, inherited_env={})] * (sizes.jobs // 10)
    lab.post("/api/v1/batches", {"jobs": singles})
    sweep = waiting_job(site, name="scan", array=f"1-{sizes.sweep}")
    group = lab.post("/api/v1/jobs", sweep)["group_id"]
    return site._replace(group=group, waiting=lab.post("/api/v1/jobs", waiting_job(site))["job_id"])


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
