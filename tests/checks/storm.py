"""Kills a real server at random moments under load, on a disk that jobs fill.

The verdict comes from a ledger that the jobs write themselves. It needs root, to mount a small
tmpfs in a mount namespace of its own:

    .venv/bin/python -m tests.checks.storm [--kills 500] [--seed 0]
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import httpx

from tests.support.disks import free_bytes, small_disk_at
from tests.support.lab import DIBS, ENDED, ROOT, Lab, eventually

# Appends are atomic, so the ledger's order is the order in which things happened.
JOB = """
note() { echo "$1 $0 $DIBS_JOB_ID $DIBS_ATTEMPT ${CUDA_VISIBLE_DEVICES:--}" >> ledger; }
trap 'note stopped; exit 143' TERM
note began
echo "some output"
sleep "$1" & wait $! || { note stopped; exit 143; }
trap '' TERM
note "exit$2"
exit "$2"
"""
MOST_WAITING = 30
# Each fills the disk until it is cancelled. The second also takes whatever room comes free.
FILLERS = {"log": "yes", "file": 'while :; do cat /dev/zero >> "$0"; sleep 0.002; done 2>&-'}
DISK_BYTES = 128 * 2**20


class Storm:
    def __init__(self, folder, seed):
        self.disk, self.seed = folder / "disk", seed
        self.lab = Lab(folder, home=self.disk / "home")
        self.lab.env |= {"DIBS_CANCEL_SETTLE_SECONDS": "0"}
        self.calm = threading.Event()
        self.acknowledged = {}  # each job's id, by the name that it writes in the ledger
        self.cancelled = set()  # the jobs whose cancel was acknowledged before they had ended
        self.tally = Counter()
        self.server_log, self.logged_before = folder / "server.out", 0  # bytes, of earlier servers
        self.unbidden_exits = 0
        self.refusals = []  # of cancels and deletes, which must work however full the disk is

    def blow(self, kills):
        self.lab.start().dibs("queue", "apply", "-f", ROOT / "examples/two-teams.yaml")
        with ThreadPoolExecutor() as pool:
            load = [pool.submit(self.submit_jobs, name) for name in ("vision", "speech")]
            load.append(pool.submit(self.fill_and_empty))
            try:
                self.kill_repeatedly(kills, load)
            finally:
                self.calm.set()
                self.kill()
                self.lab.start()
            for part in load:
                part.result()
        eventually(lambda: not self.unfinished(self.lab.http), "every job to end", timeout=600)

    def kill_repeatedly(self, kills, load):
        """One kill in four comes while the server starts, and so may hit its recovery."""
        chance, start_up = random.Random(self.seed), 1.0
        with self.connect() as http, open(self.server_log, "ab") as out:
            for _ in range(kills - 1):  # the last one ends the storm
                if any(part.done() for part in load):
                    return
                self.kill()
                began, command = time.monotonic(), [*DIBS, "server", "run"]
                server = self.lab.server = self.lab.spawn(
                    [*command, "--simulate-gpus", "a100:4"], stdout=out, stderr=out
                )
                if chance.random() < 0.25:
                    time.sleep(start_up * chance.uniform(0.6, 1))
                    continue
                eventually(lambda s=server: s.poll() is not None or answers(http), timeout=300)
                if server.poll() is None:
                    start_up = time.monotonic() - began
                    time.sleep(chance.expovariate(1 / 0.4))

    def kill(self):
        """Any other end of a server is a fault. It is told at once, lest the storm break off."""
        was_up = self.lab.server.poll() is None
        self.lab.kill()
        with open(self.server_log, "rb") as log:
            log.seek(self.logged_before)
            output, self.logged_before = log.read().decode(errors="replace"), log.tell()
        if was_up and self.lab.server.returncode == -signal.SIGKILL:
            self.tally["kills"] += 1
            return
        self.unbidden_exits += 1
        print(
            f"a server exited by itself, with status {self.lab.server.returncode}; "
            f"its disk now has {shutil.disk_usage(self.disk).free} bytes free",
            *(output.splitlines()[-20:] or ["(it wrote nothing)"]),
            sep="\n    ",
            flush=True,
        )

    def fill_and_empty(self):
        chance, ballast = random.Random(f"{self.seed} disk"), self.disk / "ballast"
        with self.connect() as http:
            for number in count():
                if self.calm.wait(chance.uniform(5, 25)):
                    return
                kind, script = chance.choice([*FILLERS.items()])
                body = {"command": ["sh", "-c", script, str(ballast)], "cpus": "0.1", "grace": 1}
                body |= {"cwd": str(self.lab.work), "priority": 50}
                headers = {"idempotency-key": f"filler-{number}"}
                reply = self.insist(http, "POST", "/api/v1/jobs", json=body, headers=headers)
                eventually(lambda: free_bytes(self.disk) <= DISK_BYTES // 8, timeout=300)
                self.tally[f"disks filled by a {kind}"] += 1
                time.sleep(chance.uniform(1, 6))
                self.clear_away(http, f"/api/v1/jobs/{reply['job_id']}")
                ballast.unlink(missing_ok=True)

    def clear_away(self, http, path):
        self.insist(http, "POST", f"{path}/cancel")
        while not self.insist(http, "GET", f"{path}/wait", params={"timeout": 5})["is_terminal"]:
            pass
        self.insist(http, "DELETE", path)

    def submit_jobs(self, queue):
        """In bursts, so that each queue in turn borrows, and is reclaimed from."""
        chance = random.Random(f"{self.seed} {queue}")
        with self.connect() as http:
            for number in count():
                if self.calm.wait(chance.uniform(1, 8) if chance.random() < 0.04 else 0.01):
                    return
                if self.unfinished(http, queue=queue) >= MOST_WAITING:
                    continue
                name, size = f"{queue}-{number}", chance.choice([1, 1, 1, 3])
                words = [chance.choice([0, 0, 0.05, 0.3, 2]), chance.choice([0, 0, 0, 3, 7])]
                body = {
                    "command": ["sh", "-c", JOB, name + ".{index}", *map(str, words)],
                    "cwd": str(self.lab.work),
                    "gpus": chance.choice([0, 1, 1, 2]),
                    "queue": queue,
                }
                body |= {"array": f"1-{size}", "max_parallel": 2} if size > 1 else {}
                headers = {"idempotency-key": name}
                ids = self.insist(http, "POST", "/api/v1/jobs", json=body, headers=headers)
                indices = range(1, size + 1) if size > 1 else ["{index}"]
                for index, job_id in zip(indices, ids["job_ids"], strict=True):
                    self.acknowledged[f"{name}.{index}"] = job_id
                if chance.random() < 0.1:
                    job_id = chance.choice([*self.acknowledged.values()][-40:])
                    job = self.insist(http, "POST", f"/api/v1/jobs/{job_id}/cancel")
                    if job["status"] not in ("completed", "failed"):
                        self.cancelled.add(job_id)

    def unfinished(self, http, **query):
        query |= {"status": ["pending", "running"], "limit": 1}
        return self.insist(http, "GET", "/api/v1/jobs", params=query)["total"]

    def insist(self, http, method, path, **options):
        """As a client does after a timeout: the same request, until it is answered."""
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                reply = http.request(method, path, **options)
                if method == "DELETE" and reply.status_code == 404:  # its first reply was lost
                    return None
                if reply.status_code != 503:
                    assert reply.is_success, f"{method} {path}: {reply.text}"
                    return reply.json()
                self.tally[f"503: {reply.json()['detail']}"] += 1
                if method == "DELETE" or path.endswith("/cancel"):
                    self.refusals.append(f"{method} {path} was refused: {reply.text}")
            time.sleep(0.1)
        raise AssertionError(f"{method} {path} was never answered")

    def connect(self):
        transport = httpx.HTTPTransport(uds=str(self.lab.home / "dibs.sock"), verify=False)
        return httpx.Client(base_url="http://localhost", transport=transport, timeout=60)

    def faults(self):
        lines = [line.split() for line in (self.lab.work / "ledger").read_text().splitlines()]
        yield from overlaps(lines)
        runs = defaultdict(dict)  # the last word of each attempt, by job
        for word, name, job_id, attempt, _ in lines:
            if self.acknowledged.get(name) != job_id:
                yield f"{name} ran as {job_id}, and was acknowledged as another job"
            runs[job_id][int(attempt)] = word
        if (stored := self.lab.get("/api/v1/jobs", limit=1)["total"]) != len(self.acknowledged):
            yield f"{len(self.acknowledged)} jobs were acknowledged, and {stored} are stored"
        for job_id in self.acknowledged.values():
            job = self.lab.job(job_id)
            self.tally.update(
                [job["status"], *(f"attempts {a['outcome']}" for a in job["attempts"])]
            )
            for fault in disagreements(job, runs[job_id], job_id in self.cancelled):
                yield f"{job_id} {fault}: it wrote {runs[job_id]}, and dibs has {job['attempts']}"
            if job["status"] == "completed" and not self.lab.log(job_id).endswith(b"some output\n"):
                yield f"{job_id} completed, and its log lacks its output"
        yield from self.refusals
        if self.unbidden_exits:
            yield f"servers that exited by themselves, as told above: {self.unbidden_exits}"
        if "Traceback" in self.lab.server_output:
            yield "the server's log has a traceback"


def answers(http):
    with suppress(httpx.TransportError):
        return http.get("/healthz")


def overlaps(lines):
    holders, begun = {}, set()
    for word, _, job_id, attempt, gpus in lines:
        run = job_id, attempt
        if word != "began":
            holders = {what: holder for what, holder in holders.items() if holder != run}
            continue
        if run in begun:
            yield f"attempt {attempt} of {job_id} started twice"
        begun.add(run)
        for what in (f"job {job_id}", *(f"GPU {gpu}" for gpu in gpus.split(",") if gpu != "-")):
            if holders.setdefault(what, run) != run:
                yield f"{what} was in use by {holders[what]} when {run} began"


def disagreements(job, runs, was_cancelled):
    outcomes = {attempt["number"]: attempt["outcome"] for attempt in job["attempts"]}
    if job["status"] not in ENDED or (job["status"] == "cancelled") != was_cancelled:
        yield f"is {job['status']}, and was {'' if was_cancelled else 'not '}cancelled"
    if not runs.keys() <= outcomes.keys():
        yield "ran more often than dibs knows"
    if job["status"] != "cancelled":
        last = runs.get(len(outcomes))
        if last != f"exit{job['exit_code']}" or (last == "exit0") != (job["status"] == "completed"):
            yield f"is {job['status']} with exit code {job['exit_code']}"
    # No keeper is killed here, so only an eviction is a reason to run again.
    if any(outcomes[number] != "evicted" for number in range(1, len(outcomes))):
        yield "ran again without cause"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.unshared:
        os.execvp("unshare", ["unshare", "--mount", *sys.orig_argv, "--unshared"])
    storm = Storm(folder := Path(tempfile.mkdtemp(prefix="dibs-storm-")), options.seed)
    print(f"the ledger and the server's log are in {folder}, and stay if it fails", flush=True)
    with small_disk_at(storm.disk, DISK_BYTES), closing(storm.lab):
        storm.blow(options.kills)
        faults = list(storm.faults())
    print(f"{len(storm.acknowledged):>7} jobs")
    for what, number in sorted(storm.tally.items()):
        print(f"{number:>7} {what}")
    if faults:
        sys.exit("\n".join(faults))
    shutil.rmtree(folder)
    print(
        "no job was lost, started twice or misreported, no GPU was held twice, and no log was lost"
    )


if __name__ == "__main__":
    main()
