"""A real dibs, in a folder of its own, driven as a user would drive it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from dibs.home import read_server_lock, socket_address
from dibs.node.keeper.record import Record
from tests.support.sql import sql

ROOT = Path(__file__).parents[2]
# The server closes an idle connection after 5 s, which is when httpx would stop reusing it.
HTTP_LIMITS = httpx.Limits(keepalive_expiry=2)
DIBS = [sys.executable, "-P", "-m", "dibs"]
# It keeps the right to read, since Python and the checkout may lie where only root can look.
AS_DAEMON = [
    *("setpriv", "--reuid=daemon", "--regid=daemon", "--clear-groups"),
    *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
    *DIBS,
]
ENDED = ("completed", "failed", "cancelled")

# Blocks until the file named by its first argument exists, and then exits with its second.
# Each look starts a process: fifty a second would cost every such job 7% of a core.
GATED = 'until [ -e "$0" ]; do sleep 0.1; done; exit "$1"'


def eventually(condition, what="the condition", timeout=40):
    """Looks less often as the wait grows, which leaves the cores to what it waits for."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"gave up waiting for {what}"
        time.sleep(min(0.02 + waited / 20, 0.1))
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_pid(path):
    return int(eventually(lambda: path.exists() and path.read_text().strip(), f"{path}"))


class Lab:
    def __init__(self, folder, home=None, db=None):
        """`db` is a PostgreSQL URL. Without it, the database is the home's file."""
        self.folder = folder
        self.home = home or folder / "home"
        self.work = folder / "work"
        self.work.mkdir(parents=True)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("DIBS_", "REPLICATE_", "AWS_", "HF_"))
            and "VISIBLE_DEVICES" not in name
        }
        for name in ("COLUMNS", "NO_COLOR", "PYTHONUNBUFFERED"):
            inherited.pop(name, None)
        self.env = inherited | {"DIBS_HOME": str(self.home), "DIBS_PORT": "0"}
        self.env["DIBS_TEAM_SOCKET"] = "none"
        self.db = db or str(self.home / "dibs.db")
        if db:
            self.env["DIBS_DB"] = db
        self.server = None
        self.url = None
        self.http = None
        self._children, self._others, self._opened = [], [], ExitStack()

    # Processes

    def spawn(self, command, env=None, **options):
        options.setdefault("cwd", self.work)
        options.setdefault("stdin", subprocess.DEVNULL)
        env = {k: str(v) for k, v in (self.env | (env or {})).items() if v is not None}
        self._children.append(child := subprocess.Popen(command, env=env, **options))
        return child

    def popen(self, *args, program=DIBS, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        words = [arg if isinstance(arg, bytes) else str(arg) for arg in args]
        return self.spawn([*program, *words], **options)

    def dibs(self, *args, code=0, input=None, **options):
        """A command that hangs is left to the test's own time limit."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        child = self.popen(*args, **options)
        out, err = child.communicate(input)
        assert "Traceback" not in str(err), err
        assert code in (None, child.returncode), f"exit {child.returncode}: {out} {err}"
        return subprocess.CompletedProcess(args, child.returncode, out, err)

    def json(self, *args, **options):
        cut = args.index("--") if "--" in args else len(args)
        return json.loads(self.dibs(*args[:cut], "--format", "json", *args[cut:], **options).stdout)

    # The server

    def start(self, *flags, gpus="a100:4", env=None, program=DIBS, **options):
        flags = [*map(str, flags), *(["--simulate-gpus", gpus] if gpus else [])]
        with open(self.folder / "server.out", "ab") as out:
            command = [*program, "server", "run", *flags]
            self.server = self.spawn(command, env, stdout=out, stderr=out, **options)

        def listening():
            assert self.server.poll() is None, self.server_output
            note = read_server_lock(str(self.home / "server.lock"))[1]
            return note.get("pid") == self.server.pid and note["url"]

        self.attach(eventually(listening, "the server"))
        return self

    def beside(self):
        """Another home on the same PostgreSQL database, as if on another host; closed with this."""
        other = Lab(self.folder / f"beside-{len(self._others)}", db=self.db)
        self._others.append(other)
        return other

    def sql(self, statement):
        return sql(self.db, statement)

    def attach(self, url):
        """Makes `http` a client of the socket, where the owner needs no token."""
        if self.http:
            self.http.close()
        self.url = url
        path = self._opened.enter_context(socket_address(str(self.home / "dibs.sock")))
        # Loading the roots of trust takes longer than many a test does.
        transport = httpx.HTTPTransport(uds=path, verify=False, limits=HTTP_LIMITS)
        self.http = httpx.Client(base_url="http://localhost", transport=transport, timeout=60)
        self.http.get("/")

    def new_token(self):
        return self.post("/api/v1/tokens")["token"]

    def kill(self):
        self.server.kill()
        self.server.wait()

    def stop(self):
        self.server.terminate()
        assert self.server.wait(30) == 0

    @property
    def server_output(self):
        path = self.folder / "server.out"
        return path.read_text(errors="replace") if path.exists() else ""

    # Jobs, over HTTP, which is quicker than the command line

    def call(self, method, path, body=None, expect=(200, 201), **options):
        reply = self.http.request(method, path, json=body, **options)
        assert reply.status_code in (expect if isinstance(expect, tuple) else (expect,)), reply.text
        return reply.json()

    def get(self, path, expect=200, **params):
        return self.call("GET", path, expect=expect, params=params)

    def post(self, path, body=None, **options):
        return self.call("POST", path, body, **options)

    def submit(self, *command, **options):
        body = {"command": [str(word) for word in command], "cwd": str(self.work), **options}
        return self.post("/api/v1/jobs", body)["job_id"]

    def shell(self, script, **options):
        return self.submit("sh", "-c", script, **options)

    def gated(self, gate="gate", code=0, **options):
        """A job that runs until `open_gate`."""
        return self.submit("sh", "-c", GATED, gate, code, **options)

    def open_gate(self, gate="gate"):
        (self.work / gate).touch()

    def limits(self, **settings):
        return self.call("PATCH", "/api/v1/settings", settings)

    def job(self, job_id):
        return self.get(f"/api/v1/jobs/{job_id}")

    def status(self, job_id):
        return self.job(job_id)["status"]

    def reason(self, job_id):
        return self.get(f"/api/v1/jobs/{job_id}/why")["reason"]

    def wait(self, job_id, *statuses, timeout=40):
        wanted = statuses or ENDED
        eventually(lambda: self.status(job_id) in wanted, f"{job_id} to be {wanted}", timeout)
        return self.job(job_id)

    def cancel(self, job_id):
        return self.post(f"/api/v1/jobs/{job_id}/cancel")

    def log(self, job_id, **params):
        reply = self.http.get(f"/api/v1/jobs/{job_id}/logs", params=params)
        assert reply.status_code == 200, reply.text
        return reply.content

    def output(self, job_id):
        job = self.wait(job_id)
        assert job["status"] == "completed", (job["error_message"], self.log(job_id))
        return self.log(job_id).decode()

    def environment_of(self, **options):
        text = self.output(self.submit("env", "-0", **options))
        return dict(entry.split("=", 1) for entry in text.split("\0") if entry)

    def write_config(self, name, values, root=None, **files):
        folder = (root or self.home / "config") / name
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(values))
        for file, text in files.items():
            (folder / file.replace("_", ".")).write_text(text)
        return folder

    # Leaving nothing behind

    def close(self):
        for other in self._others:
            other.close()
        if self.http:
            self.http.close()
        self._opened.close()
        for child in self._children:
            child.kill()
            child.communicate() if child.stdout and not child.stdout.closed else child.wait()
        held, note = read_server_lock(str(self.home / "server.lock"))
        if held and note.get("pid"):
            os.kill(note["pid"], signal.SIGKILL)
        for path in self.home.glob("run/*/*-*"):  # or a keeper that is late would start its job
            with suppress(OSError), Record(str(path)) as record:
                record.request_stop()
        eventually(lambda: not self._kill_jobs(), "the jobs to go")
        for other in self._others:
            assert "Traceback" not in other.server_output, other.server_output

    def _kill_jobs(self):
        """Those of this lab are the ones that work in its folder."""
        found = False
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and Path(process.cwd()).is_relative_to(self.folder):
                    process.kill()
                    found = True
        return found
