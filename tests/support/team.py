"""A lab that has users, and acting as one of them."""

import copy
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.lab import HTTP_LIMITS, Lab
from tests.support.ports import spare_port

HUB_TOKEN = {"HF_TOKEN": "hf_of_the_submitter"}


class TeamLab(Lab):
    """Its folder is open to other accounts, since a root server runs jobs as those."""

    def __init__(self, db):
        super().__init__(Path(tempfile.mkdtemp(prefix="dibs-test-")), db=db)
        self.folder.chmod(0o755)
        self.work.chmod(0o1777)
        self.env |= {"DIBS_DEFAULT_UNIX_USER": "nobody", "DIBS_CANCEL_SETTLE_SECONDS": "0"}
        self.env |= {"DIBS_CPU_JOB_MAX_CONCURRENT": "none"}
        self.env["DIBS_TRUSTED_USERS"] = "all"  # for when the tests do not run as root
        self.env["DIBS_PORT"] = str(spare_port())
        self._clients = []

    def add_user(self, name, role="researcher", **form):
        added = self.post("/api/v1/users", {"name": name, "role": role, **form})
        person = self.holding(added["token"])
        person.id, person.name = added["id"], name
        return person

    def holding(self, token):
        """This lab, over TCP with that token."""
        person, headers = copy.copy(self), {"authorization": f"Bearer {token}"} if token else {}
        person.token, person.env = token, self.env | {"DIBS_URL": self.url, "DIBS_TOKEN": token}
        person.http = httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=60,
            trust_env=False,
            verify=False,
            limits=HTTP_LIMITS,
        )
        self._clients.append(person.http)
        return person

    def restart(self, *flags, **options):
        """On the same port, so that people's clients go on working."""
        self.kill()
        return self.start("--port", httpx.URL(self.url).port, *flags, **options)

    def in_cloud(self, config="train", **options):
        body = {"config_name": config, "target": "cloud", "inherited_env": HUB_TOKEN}
        return self.post("/api/queue/submit", body | options)

    def budget(self, **form):
        return self.post("/api/v1/budgets", form)

    def rule(self, condition, threshold=None, **form):
        form = {"name": condition, "condition": condition, "threshold": threshold, **form}
        return self.post("/api/approvals/rules", form)


@contextmanager
def team_lab(db=None):
    lab = TeamLab(db)
    try:
        yield lab
    finally:
        for client in lab._clients:
            client.close()
        lab.close()
        output = lab.server_output
        for installation in os.listdir(lab.home / "run") if (lab.home / "run").exists() else ():
            shutil.rmtree(f"/var/lib/dibs-snapshots-{installation}", ignore_errors=True)
        shutil.rmtree(lab.folder)
    assert "Traceback" not in output, output
