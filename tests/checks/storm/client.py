"""A client that outlasts the kills, and what all clients have been told."""

import random
import re
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import httpx

from tests.support.lab import DIBS, eventually

SLURM = [sys.executable, "-P", "-m", "dibs.slurm"]


@dataclass
class Submission:
    """What one name was submitted as. Its jobs write that name, and their index, in the ledger."""

    kind: str
    size: int = 1
    ids: list | None = None  # once it is acknowledged; without, all or none of it may be stored
    env_word: str = ""  # that an edit has given its jobs
    in_order: bool = False  # its jobs run one at a time


class Told:
    """What the clients asked for, and were answered."""

    def __init__(self):
        self.submissions = {}  # by name
        self.cancelled = set()  # the jobs whose cancel was acknowledged before they had ended
        self.faults, self.tally = [], Counter()
        self.calm = threading.Event()
        self.commanding = set()  # the clients that are running a command


class Client:
    def __init__(self, lab, told, seed):
        self.lab, self.told, self.chance = lab, told, random.Random(seed)
        transport = httpx.HTTPTransport(uds=str(lab.home / "dibs.sock"), verify=False)
        self.http = httpx.Client(base_url="http://localhost", transport=transport, timeout=60)
        # With the socket named, a command starts no server of its own.
        self.env = {"DIBS_URL": f"unix://{lab.home}/dibs.sock"}

    def close(self):
        self.http.close()

    def rests(self, seconds):
        """Waits, and returns whether the storm goes on."""
        return not self.told.calm.wait(seconds)

    def is_answered(self):
        with suppress(httpx.TransportError):
            return self.http.get("/healthz")

    def insist(self, method, path, after_a_cut=None, refusals=(), **options):
        """Sends a request until it is answered, as a client does after a timeout.

        `after_a_cut` is called whenever the server went away in the middle of it. A reply with a
        status among the `refusals` gives None.
        """
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline:
            try:
                reply = self.http.request(method, path, **options)
            except httpx.TransportError as error:
                if after_a_cut and not isinstance(error, httpx.ConnectError):
                    after_a_cut()
            else:
                if reply.status_code in refusals:
                    return None
                if reply.status_code != 503:
                    assert reply.is_success, f"{method} {path}: {reply.text}"
                    return reply.json()
                self.told.tally[f"503: {reply.json()['detail']}"] += 1
                if method == "DELETE" or path.endswith("/cancel"):  # however full the disk is
                    self.told.faults.append(f"{method} {path} was refused: {reply.text}")
            time.sleep(0.1)
        raise AssertionError(f"{method} {path} was never answered")

    def get(self, path, **query):
        return self.insist("GET", path, params=query)

    def count(self, **query):
        return self.get("/api/v1/jobs", limit=1, **query)["total"]

    def unfinished(self, **query):
        return self.count(status=["pending", "running"], **query)

    def post_job(self, name, body, **options):
        body = {"name": name, "cwd": str(self.lab.work)} | body
        body["env"] = {"LEDGER": self.lab.env["LEDGER"]}
        headers = {"idempotency-key": name}
        return self.insist("POST", "/api/v1/jobs", json=body, headers=headers, **options)

    def submit(self, name, submission, body):
        self.told.submissions[name] = submission
        submission.ids = (reply := self.post_job(name, body))["job_ids"]
        return reply

    def command(self, *words, program=DIBS, env=None, **options):
        """Runs a command once the server answers. Returns its output, or None if it failed."""
        eventually(self.is_answered, "the server", timeout=600)
        env = self.env | (env or {})
        self.told.commanding.add(self)
        done = self.lab.dibs(*words, program=program, code=None, env=env, **options)
        self.told.commanding.remove(self)
        if done.returncode:
            cause = re.sub(r"/\S+|\d+", "_", done.stderr.strip().rpartition("\n")[2])
            self.told.tally[f"`{words[0]}` failed: {cause}"] += 1
        return None if done.returncode else done.stdout

    def delete(self, path):
        self.insist("DELETE", path, refusals=[404])  # its first reply may have been lost
