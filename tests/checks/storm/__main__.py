"""Kills a real server at random moments, while its clients work."""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from tests.checks.storm import loads, verdict
from tests.checks.storm.client import Client, Told
from tests.support.disks import small_disk_at
from tests.support.lab import DIBS, ROOT, Lab, eventually

LOADS = [partial(loads.plain_jobs, queue=queue) for queue in loads.QUEUES]
LOADS += [loads.short_jobs, loads.batch_scripts, loads.snapshots, loads.terminals]
LOADS += [loads.small_sweeps, loads.large_sweeps, loads.full_disks]
FLAGS = ("--resources", "cpu=64")


class Storm:
    def __init__(self, folder, seed):
        self.disk, self.seed, self.told = folder / "disk", seed, Told()
        self.lab = Lab(folder, home=self.disk / "home")
        self.lab.env |= {"DIBS_CANCEL_SETTLE_SECONDS": "0", "LEDGER": str(self.lab.work / "ledger")}
        self.server_log, self.logged_before = folder / "server.out", 0  # bytes, of earlier servers
        self.unbidden_exits = 0

    def blow(self, kills):
        self.lab.start(*FLAGS).dibs("queue", "apply", "-f", ROOT / "examples/two-teams.yaml")
        queues = [{"kind": "Queue", "metadata": {"name": n}} for n in (loads.PARKED, loads.MOVED)]
        self.lab.post("/api/v1/queues", {"manifest": json.dumps(queues)})
        with ThreadPoolExecutor(len(LOADS)) as pool:
            load = [pool.submit(self.as_client, each, nth) for nth, each in enumerate(LOADS)]
            try:
                self.as_client(partial(self.kill_repeatedly, kills=kills, load=load))
            finally:
                self.told.calm.set()
                self.kill()
                self.lab.start(*FLAGS)
            for part in load:
                part.result()
        self.as_client(lambda c: eventually(lambda: not c.unfinished(), "every job", timeout=600))

    def as_client(self, work, number=0):
        with closing(Client(self.lab, self.told, f"{self.seed} {number}")) as client:
            return work(client)

    def kill_repeatedly(self, client, kills, load):
        """One kill in four comes while the server starts, and so may hit its recovery.

        A command takes longer than most servers live, so some servers are left to answer those.
        """
        chance, start_up = random.Random(self.seed), 1.0
        with open(self.server_log, "ab") as out:
            for _ in range(kills - 1):  # the last one ends the storm
                if any(part.done() for part in load):
                    return
                self.kill()
                began, command = time.monotonic(), [*DIBS, "server", "run", *FLAGS]
                server = self.lab.server = self.lab.spawn(
                    [*command, "--simulate-gpus", "a100:4"], stdout=out, stderr=out
                )
                if chance.random() < 0.25:
                    time.sleep(start_up * chance.uniform(0.6, 1))
                    continue
                eventually(
                    lambda s=server: s.poll() is not None or client.is_answered(), timeout=300
                )
                if server.poll() is None:
                    start_up = time.monotonic() - began
                    time.sleep(min(start_up, 4) * chance.expovariate(1 / 0.4))
                    if chance.random() < 0.3:
                        self.await_commands()

    def await_commands(self):
        running, deadline = set(self.told.commanding), time.monotonic() + 5
        while running & self.told.commanding and time.monotonic() < deadline:
            time.sleep(0.02)

    def kill(self):
        """Any other end of a server is a fault. It is told at once, lest the storm break off."""
        was_up = self.lab.server.poll() is None
        self.lab.kill()
        with open(self.server_log, "rb") as log:
            log.seek(self.logged_before)
            output, self.logged_before = log.read().decode(errors="replace"), log.tell()
        if was_up and self.lab.server.returncode == -signal.SIGKILL:
            self.told.tally["kills"] += 1
            return
        self.unbidden_exits += 1
        print(
            f"a server exited by itself, with status {self.lab.server.returncode}; "
            f"its disk now has {shutil.disk_usage(self.disk).free} bytes free",
            *(output.splitlines()[-20:] or ["(it wrote nothing)"]),
            sep="\n    ",
            flush=True,
        )

    def faults(self):
        yield from self.as_client(lambda client: list(verdict.faults(client)))
        if self.unbidden_exits:
            yield f"servers that exited by themselves, as told above: {self.unbidden_exits}"
        if "Traceback" in self.lab.server_output:
            yield "the server's log has a traceback"


def main():
    parser = argparse.ArgumentParser("python -m tests.checks.storm", description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.unshared:
        os.execvp("unshare", ["unshare", "--mount", *sys.orig_argv, "--unshared"])
    storm = Storm(folder := Path(tempfile.mkdtemp(prefix="dibs-storm-")), options.seed)
    print(f"the ledger and the server's log are in {folder}, and stay if it fails", flush=True)
    with small_disk_at(storm.disk, loads.DISK_BYTES), closing(storm.lab):
        storm.blow(options.kills)
        faults = list(storm.faults())
    for what, number in sorted(storm.told.tally.items()):
        print(f"{number:>7} {what}")
    if faults:
        sys.exit("\n".join(faults))
    shutil.rmtree(folder)
    print("no job was lost, started twice or misreported, and no GPU was held twice")


if __name__ == "__main__":
    main()
