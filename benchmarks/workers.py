"""How soon a job starts on an idle worker, and what a thousand workers cost their server.

.venv/bin/python benchmarks/workers.py
"""

import asyncio
import random
import resource
import shlex
import subprocess
import sys
import time
from statistics import median

import psutil
import uvloop
from harness import DIBS, Figure, Server, private_server, report
from msgspec import msgpack
from websockets.asyncio.client import ClientConnection, connect

from dibs.model import worker_protocol
from dibs.model.node import GpuUse, Node
from dibs.model.workers import Facts
from dibs.node.gpus.simulated import SimulatedGpus

SUBMISSIONS = 200
WORKERS, GPUS = 1000, 8
SECONDS = 60
LINE, SECONDS_A_LINE = b"step 1200, loss 0.0421\n", 10


def submission_to_start(server: Server) -> list[Figure]:
    """From just before the request to the job's first act, printing the time."""
    call = server.connection.call
    command = call("POST", "/api/admin/workers", {"name": "idle"})["connection_command"]
    arguments = [DIBS, *shlex.split(command)[1:], "--simulate-gpus=a100:1"]
    with subprocess.Popen(arguments, env=server.env, stderr=subprocess.DEVNULL) as agent:
        job, delays = {"command": ["date", "+%s%N"], "gpus": 1, "target": "worker"}, []
        for _ in range(SUBMISSIONS + 1):
            asked = time.time_ns()
            job_id = call("POST", "/api/v1/jobs", job)["job_id"]
            assert server.connection.get(f"/api/v1/jobs/{job_id}/wait")["status"] == "completed"
            with server.connection.stream(f"/api/v1/jobs/{job_id}/logs", {}) as (_, chunks):
                delays.append((int(b"".join(chunks)) - asked) / 1e6)
            time.sleep(0.01)
        call("DELETE", "/api/admin/workers/idle")
        agent.wait()
    return [Figure("submission to start on an idle worker, median", median(delays[1:]), "ms", 25)]


class Crowd:
    """Workers that speak the real protocol, and only pretend to run what they are given."""

    def __init__(self, url: str) -> None:
        self._url = url.replace("http", "ws") + worker_protocol.PATH
        self.running, self.talkative = 0, False

    async def be_a_worker(self, number: int, token: str) -> None:
        devices = SimulatedGpus(f"a100:{GPUS}", f"{number}-").discover().devices
        node = Node(name="", devices=devices, resources={"cpu": 64_000})
        headers = {
            worker_protocol.TOKEN_HEADER: token,
            worker_protocol.PROTOCOL_HEADER: str(worker_protocol.PROTOCOL),
        }
        options = {"ping_interval": None, "proxy": None, "open_timeout": 120}
        async with connect(self._url, additional_headers=headers, **options) as server:
            facts = Facts(instance=str(number), boot="b", persistent=True)
            await server.send(msgpack.encode(worker_protocol.Hello(facts, node, ())))
            async with asyncio.TaskGroup() as tasks:
                async for frame in server:
                    message = msgpack.decode(frame, type=worker_protocol.ToWorker)
                    if isinstance(message, worker_protocol.Welcome):
                        await server.send(msgpack.encode(worker_protocol.Described(node)))
                        tasks.create_task(self._beat(server, node, message))
                    elif isinstance(message, worker_protocol.Start):
                        self.running += 1
                        tasks.create_task(self._print(server, message.launch.ref.handle))

    async def _beat(
        self, server: ClientConnection, node: Node, welcome: worker_protocol.Welcome
    ) -> None:
        use = {device.uuid: GpuUse(97, 70 * 2**30) for device in node.devices}
        await asyncio.sleep(random.uniform(0, welcome.heartbeat))
        while True:
            await server.send(msgpack.encode(worker_protocol.Heartbeat(0, welcome.timeout, use)))
            await asyncio.sleep(welcome.heartbeat)

    async def _print(self, server: ClientConnection, handle: str) -> None:
        await asyncio.sleep(random.uniform(0, SECONDS_A_LINE))
        offset = 0
        while True:
            if self.talkative:
                await server.send(msgpack.encode(worker_protocol.Output(handle, offset, LINE)))
                offset += len(LINE)
            await asyncio.sleep(SECONDS_A_LINE)


async def a_thousand_workers(server: Server) -> list[Figure]:
    call, process = server.connection.call, psutil.Process(server.pid)
    names = ({"name": f"w{number}"} for number in range(WORKERS))
    tokens = [call("POST", "/api/admin/workers", name)["token"] for name in names]
    crowd, began = Crowd(server.connection.get("/api/v1/server")["url"]), time.monotonic()
    workers = [asyncio.create_task(crowd.be_a_worker(*pair)) for pair in enumerate(tokens)]

    async def count(status: str) -> int:
        return (await asyncio.to_thread(call, "GET", "/api/v1/status"))["workers"][
            f"{status}_workers"
        ]

    async def share_of_a_core() -> float:
        before = sum(process.cpu_times()[:2])
        await asyncio.sleep(SECONDS)
        return (sum(process.cpu_times()[:2]) - before) / SECONDS * 100

    while await count("idle") < WORKERS:
        await asyncio.sleep(0.2)
    joined = time.monotonic() - began
    jobs = [{"command": ["true"], "gpus": 1, "target": "worker"}] * (WORKERS * GPUS)
    await asyncio.to_thread(call, "POST", "/api/v1/batches", {"jobs": jobs})
    while crowd.running < len(jobs):
        await asyncio.sleep(0.2)
    quiet = await share_of_a_core()
    crowd.talkative = True
    talkative = await share_of_a_core()
    assert await count("busy") == WORKERS
    assert not any(worker.done() for worker in workers)
    return [
        Figure("1,000 workers join at once", joined, "s"),
        Figure("holding them, with 8,000 running jobs", quiet, "% core", at_most=25),
        Figure("that, while each job prints a line every 10 s", talkative, "% core"),
        Figure("the server's memory then", process.memory_info().rss / 2**20, "MiB"),
    ]


def main() -> int:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with private_server("a100:1") as server:
        figures = submission_to_start(server)
        figures += uvloop.run(a_thousand_workers(server))
    return report(figures)


if __name__ == "__main__":
    sys.exit(main())
