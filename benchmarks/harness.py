"""What the benchmarks share: a private server, and a table of figures against their targets."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from dibs.client.connection import Connection
from dibs.client.endpoint import personal_endpoint
from dibs.home import Home

DIBS = str(Path(sys.executable).with_name("dibs"))


class Server(NamedTuple):
    pid: int
    folder: Path
    env: dict[str, str]
    connection: Connection


def median_seconds(server: Server, path: str) -> float:
    """Returns how long a GET takes, as the median of 20."""
    took = []
    for _ in range(20):
        began = time.perf_counter()
        server.connection.get(path)
        took.append(time.perf_counter() - began)
    return median(took)


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None


class ServerMeter:
    def __init__(self, pid: int) -> None:
        self._proc = Path(f"/proc/{pid}")
        self._clock = (~pid << 3) | 2  # Linux's id for the CPU clock of a process

    def seconds(self) -> float:
        return time.clock_gettime(self._clock)

    def mib(self, field: str) -> float:
        return int((self._proc / "status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    def reset_peak(self) -> None:
        (self._proc / "clear_refs").write_text("5")

    def await_quiet(self) -> None:
        """Waits out work that an earlier request has left going, such as a forecast."""
        for _ in range(100):
            before = self.seconds()
            time.sleep(0.01)
            if self.seconds() - before < 0.0005:
                return


@contextmanager
def private_server(gpus: str, *flags: str) -> Iterator[Server]:
    """With the defaults for durability, in TMPDIR: point that at the disk to be measured."""
    with tempfile.TemporaryDirectory() as folder:
        home = f"{folder}/home"
        env = {k: v for k, v in os.environ.items() if not k.startswith(("DIBS_", "CUDA_"))}
        env["DIBS_HOME"] = home
        start = [DIBS, "server", "start", "--port=0", f"--simulate-gpus={gpus}", "--format=json"]
        pid = json.loads(subprocess.check_output([*start, *flags], env=env))["pid"]
        connection = Connection([personal_endpoint(Home(home))], print, may_start=False)
        try:
            yield Server(pid, Path(folder), env, connection)
        finally:
            connection.call("POST", "/api/v1/cancel", {"all": True})
            subprocess.run([DIBS, "server", "stop"], env=env, capture_output=True)


def report(figures: list[Figure]) -> int:
    """Prints them, and returns 1 if any misses its target."""
    missed = False
    for name, value, unit, at_most, at_least in figures:
        verdict = ""
        if at_most is not None or at_least is not None:
            holds = value <= at_most if at_most is not None else value >= (at_least or 0)
            target = f"at most {at_most:g}" if at_most is not None else f"at least {at_least:g}"
            verdict = f"{'ok' if holds else 'MISSED'} ({target})"
            missed |= not holds
        print(f"{name:<56}{value:>10.2f} {unit:<8}{verdict}".rstrip())
    return int(missed)
