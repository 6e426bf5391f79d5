"""dibs with 100,000 jobs waiting for its one GPU, and 1,000,000 that have ended."""

import sqlite3
import subprocess
import time
from contextlib import closing

import psutil
from contenders import Dibs
from harness import DIBS

from dibs.model.job_numbers import scrambled_id

WAITING, ENDED = 100_000, 1_000_000


class CrowdedDibs(Dibs):
    name = "dibs, crowded"

    def start(self) -> None:
        super().start()
        call = self.server.connection.call
        self.client.submit(["true"], gpus=0, cwd=self.folder).wait()
        self.run(DIBS, "server", "stop")
        self._copy_the_ended_job()
        self.restart()
        self.client.submit(["sleep", "1d"], gpus=1, cwd=self.folder)
        for first in range(0, WAITING, 10_000):
            commands = (["python", "train.py", f"--seed={n}"] for n in range(first, first + 10_000))
            call("POST", "/api/v1/batches", {"jobs": [{"command": c, "gpus": 1} for c in commands]})

    def restart(self) -> float:
        """Seconds until it answers again."""
        began = time.perf_counter()
        self.run(DIBS, "server", "restart", "--port=0", "--simulate-gpus=a100:1")
        self.server.connection.get("/api/v1/server")
        return time.perf_counter() - began

    def resident_mib(self) -> float:
        pid = self.server.connection.get("/api/v1/server")["pid"]
        return psutil.Process(pid).memory_info().rss / 2**20

    def _copy_the_ended_job(self) -> None:
        """With its attempt, its story and its usage: running a million would take half an hour."""
        with closing(sqlite3.connect(self.server.folder / "home/dibs.db")) as db, db:
            (name,) = db.execute(
                "SELECT value ->> '$' FROM meta WHERE key = 'installation'"
            ).fetchone()
            db.create_function("job_id", 1, lambda number: scrambled_id(name, number))
            db.execute("PRAGMA cache_size = -500000")
            db.execute("CREATE TEMP TABLE copies (n INTEGER PRIMARY KEY)")
            db.executemany("INSERT INTO copies VALUES (?)", zip(range(2, ENDED + 1)))
            changes = {
                "jobs": {
                    "number": "n",
                    "id": "job_id(n)",
                    "idempotency_key": "printf('%036x', n)",
                },
                "attempts": {"job_number": "n"},
                "events": {"number": "NULL", "job_number": "n"},
                "usage": {"number": "NULL", "job_id": "job_id(n)"},
            }
            for table, new in changes.items():
                columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
                values = ", ".join(new.get(column, column) for column in columns)
                db.execute(f"CREATE TEMP TABLE one_{table} AS SELECT * FROM {table}")
                db.execute(
                    f"INSERT INTO {table} SELECT {values} FROM copies CROSS JOIN one_{table}"
                )
        subprocess.run(["sync"], check=True)
