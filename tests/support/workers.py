"""Real worker agents for a lab."""

import os
import subprocess

from tests.support.lab import DIBS, eventually

QUICK = {"worker_heartbeat_seconds": 0.2, "worker_timeout_seconds": 3}


class Worker:
    def __init__(self, lab, name, *flags, gpus="a100:2", url=None, program=DIBS, **form):
        self.lab, self.name, self._program = lab, name, program
        added = lab.post("/api/admin/workers", {"name": name, **form})
        self.id, self.token, self.url = added["worker_id"], added["token"], url or lab.url
        self.flags = [*flags, *(["--simulate-gpus", gpus] if gpus else [])]
        if os.geteuid() != 0:
            self.flags.append("--trust=all")
        self.home, self._output = lab.folder / f"{name}-home", lab.folder / f"{name}.out"

    def start(self, wait=True, env=None):
        joining = ["worker", "--orchestrator-url", self.url, "--worker-token", self.token]
        with open(self._output, "ab") as out:
            options = {"stdout": out, "stderr": subprocess.STDOUT, "program": self._program}
            env = {"DIBS_HOME": self.home} | (env or {})
            self.agent = self.lab.popen(*joining, *self.flags, env=env, **options)
        return self.until("idle", "busy", "draining") if wait else self

    def until(self, *statuses):
        def reached():
            assert "Traceback" not in self.output, self.output
            return self.view["status"] in statuses

        eventually(reached, f"{self.name} to be {statuses}")
        return self

    def kill(self):
        self.agent.kill()
        self.agent.wait()

    @property
    def view(self):
        listed = self.lab.get("/api/admin/workers")["workers"]
        return next(each for each in listed if each["worker_id"] == self.id)

    @property
    def output(self):
        return self._output.read_text()


def join(lab, name, *flags, **options):
    return Worker(lab, name, "--persistent", *flags, **options).start()
