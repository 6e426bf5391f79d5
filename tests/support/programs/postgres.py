"""A private PostgreSQL, in a temporary folder and on a loopback port of its own."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import psycopg

from dibs.store import Store
from tests.support.lab import eventually
from tests.support.ports import spare_port

PASSWORD = "hunter2-of-the-tests"

# Only PostgreSQL is ever crashed, not the machine, so nothing needs to reach the disk.
_SETTINGS = ("fsync=off", "listen_addresses=127.0.0.1", "unix_socket_directories=")
_STOP_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}  # as pg_ctl's modes


def find_programs():
    """The folder of initdb, which Debian keeps off the path."""
    found = [*glob.glob("/usr/lib/postgresql/*/bin/initdb"), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in found if path), None)


class Postgres:
    def __init__(self, programs):
        self._programs, self._names, self._process = programs, count(), None
        # It refuses to run as root, and no other account can enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="dibs-postgres-"))
        self._how = {"cwd": self._folder}
        if os.geteuid() == 0:
            shutil.chown(self._folder, "nobody")
            self._how |= {"user": "nobody", "extra_groups": []}
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        options = ["-U", "dibs", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "-N"]
        # A collation that is unlike SQLite's, as most real databases have.
        options += ["--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]
        made = subprocess.run(
            [programs / "initdb", *options, "data"], capture_output=True, text=True, **self._how
        )
        assert made.returncode == 0, made.stderr
        self.port = spare_port()
        self._has_template = False

    def url(self, name):
        return f"postgresql://dibs:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-p", str(self.port)]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                [*command, *(f"--{s}" for s in _SETTINGS)], stdout=log, stderr=log, **self._how
            )

        def answers():
            assert self._process.poll() is None, (self._folder / "log").read_text()
            with suppress(psycopg.OperationalError):
                return self._run("SELECT 1")

        eventually(answers, "PostgreSQL")
        return self

    def stop(self, mode="fast"):
        if self._process:
            self._process.send_signal(_STOP_SIGNALS[mode])
            self._process.wait(60)
        self._process = None

    def new_database(self, options=""):
        """The URL of an empty one."""
        name = f"test_{next(self._names)}"
        self._run(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def new_migrated_database(self):
        """A copy, which is quicker than making the tables."""
        if not self._has_template:
            self._run("CREATE DATABASE migrated")
            Store.open(self.url("migrated")).close()
            with psycopg.connect(self.url("migrated")) as connection:
                connection.execute("DELETE FROM meta")
            self._has_template = True
        return self.new_database("TEMPLATE migrated")

    def drop(self, url):
        if self._process is None:  # a test that stopped it has failed
            self.start()
        self._run(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def close(self):
        self.stop("immediate")
        shutil.rmtree(self._folder)

    def _run(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            return connection.execute(statement).statusmessage
