"""What is measured of each contender. The times come from the jobs, which note them in a file."""

import asyncio
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

import uvloop
from contenders import Command, Contender, Dibs

from dibs.client.connection import new_idempotency_key

GAPS, JOBS, SUBMISSIONS = 300, 2000, 15
CLIENTS, REQUESTS = 32, 6400


class Stamps:
    def __init__(self, contender: Contender) -> None:
        descriptor, self.path = tempfile.mkstemp(dir=contender.folder)
        os.close(descriptor)
        self.command = ["bash", "-c", f"echo $EPOCHREALTIME >>{self.path}"]

    def wait(self, count: int) -> list[float]:
        deadline = time.monotonic() + 300
        while len(lines := Path(self.path).read_text().split()) < count:
            assert time.monotonic() < deadline, "the jobs did not run"
            time.sleep(0.05)
        return [float(line.replace(",", ".")) for line in lines]


def hold_both_slots(contender: Contender) -> list[Callable[[], object]]:
    """Returns what frees each."""
    started = Stamps(contender)
    gates = [Path(f"{started.path}.{slot}") for slot in range(2)]
    submit = contender.submit_by_api or contender.submit_by_cli
    assert submit is not None
    for gate in gates:
        os.mkfifo(gate)
        submit(["bash", "-c", f"{started.command[-1]}; read <{gate}; true"])
    started.wait(2)
    return [lambda gate=gate: gate.write_text("\n") for gate in gates]


def gap(contender: Contender) -> float:
    """In ms. The jobs are queued first, and then take turns in one slot."""
    stamps, count = Stamps(contender), max(10, GAPS // contender.slowness)
    if contender.run_in_turn:
        contender.run_in_turn(stamps.command, count + 1)
    else:
        free_one, free_other = hold_both_slots(contender)
        contender.submit_all(stamps.command, count, stamps.command)
        time.sleep(0.5)
        free_one()
        stamps.wait(count + 1)
        free_other()
    return median(later - earlier for earlier, later in pairwise(stamps.wait(count + 1))) * 1000


def rate(contender: Contender) -> float:
    """Jobs a second, from before the first submission until a wait for them all returns.

    Without such a wait, it is until one more job runs after them.
    """
    stamps, count, began = Stamps(contender), JOBS // contender.slowness, time.time()
    if contender.run_all:
        contender.run_all(["true"], count)
        return count / (time.time() - began)
    contender.submit_all(["true"], count, stamps.command)
    return count / (stamps.wait(1)[0] - began)


def start_by_api(contender: Contender) -> float | None:
    return _start(contender, contender.submit_by_api) if contender.submit_by_api else None


def start_by_cli(contender: Contender) -> float | None:
    return _start(contender, contender.submit_by_cli) if contender.submit_by_cli else None


def _start(contender: Contender, submit: Callable[[Command], None]) -> float:
    """In ms, on an idle queue."""
    waits = []
    count, longest_pause = (SUBMISSIONS // 2, 0.35) if contender.is_slow else (SUBMISSIONS, 0.1)
    for _ in range(count):
        time.sleep(random.uniform(0.05, longest_pause))  # at no fixed phase of anyone's tick
        stamps, began = Stamps(contender), time.time()
        submit(stamps.command)
        waits.append(stamps.wait(1)[0] - began)
    return median(waits) * 1000


def submissions(contender: Contender) -> float | None:
    """A second. Each client keeps its connection, and sends an environment and a key each time."""
    if not isinstance(contender, Dibs):
        return None
    call, ids = contender.server.connection.call, list[str]()
    job = {"command": ["true"], "cwd": str(contender.folder), "inherited_env": contender.env}
    body = json.dumps(job).encode()
    head = b"POST /api/v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n" % len(body)

    async def client() -> None:
        path = contender.server.connection.endpoint.socket_path
        reader, writer = await asyncio.open_unix_connection(path)
        for _ in range(REQUESTS // CLIENTS):
            writer.write(
                b"%sIdempotency-Key: %s\r\n\r\n%s" % (head, new_idempotency_key().encode(), body)
            )
            headers = await reader.readuntil(b"\r\n\r\n")
            length = int(headers.partition(b"content-length:")[2].split()[0])
            ids.append(json.loads(await reader.readexactly(length))["job_id"])
        writer.close()

    async def crowd() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    frees, began = hold_both_slots(contender), time.perf_counter()
    uvloop.run(crowd())
    took = time.perf_counter() - began
    call("POST", "/api/v1/cancel", {"jobs": ids})
    for free in frees:
        free()
    return len(set(ids)) / took
