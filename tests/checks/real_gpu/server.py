"""The server under test, and ways to wait for it."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

MIB = 2**20
PATIENCE_SECONDS = 60
PROGRAMS = [sys.executable, str(Path(__file__).resolve().with_name("programs.py"))]


class Failed(Exception):
    pass


class Missing(Exception):
    pass


def run(command, **options):
    try:
        return subprocess.run(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
            **options,
        )
    except subprocess.TimeoutExpired as error:
        raise Failed(str(error)) from None


def expect(condition, complaint):
    if not condition:
        raise Failed(complaint)


def eventually(look, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := look()):
        expect(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.5)
    return found


class Dibs:
    """A server of this checkout, driven through its command line."""

    def __init__(self, python, env, folder):
        self.python, self.folder = python, folder
        self.env = dict(env, DIBS_HOME=str(folder / "home"), DIBS_PORT="0", DIBS_TEAM_SOCKET="none")

    def __call__(self, *words):
        done = run([self.python, "-m", "dibs", *words], env=self.env, cwd=self.folder)
        expect(not done.returncode, f"`dibs {words[0]}` failed: {done.stderr.strip()}")
        return done.stdout

    def json(self, command, *words):
        return json.loads(self(command, "--format", "json", *words))

    def gpus(self):
        return self.json("status")["local"]["devices"]

    def gpu(self, uuid):
        return next(gpu for gpu in self.gpus() if gpu["uuid"] == uuid)

    def submit(self, gpus, *program, flags=()):
        wanted = ["--devices", ",".join(str(gpu["index"]) for gpu in gpus)] if gpus else []
        return self.json("submit", *wanted, *flags, "--", *PROGRAMS, *program)["job_id"]

    def has_ended(self, job):
        """True once it has completed. Any other end fails the check."""
        status = self.json("show", job)["status"]
        if status in ("failed", "cancelled"):
            raise Failed(f"job {job} {status}: {self('logs', job).strip()}")
        return status == "completed"

    def seen_by(self, job):
        eventually(lambda: self.has_ended(job), f"job {job} to end")
        return json.loads(self("logs", job))

    def open_cards(self):
        pid = json.loads((self.folder / "home" / "server.lock").read_text())["pid"]
        found = set()
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                found.update(re.findall(r"^/dev/nvidia[0-9]+$", os.readlink(descriptor)))
        return found


@contextmanager
def removed_afterwards(ready):
    try:
        yield ready
    finally:
        ready.unlink(missing_ok=True)
