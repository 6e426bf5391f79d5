"""A real server and a real worker that are not root."""

import os

import pytest

from tests.support.lab import AS_DAEMON
from tests.support.workers import Worker


@pytest.fixture(autouse=True)
def _as_root(needs):
    needs(os.geteuid() == 0, "root, to become another account")


def test_a_server_runs_anothers_job_or_their_edit_only_once_its_owner_trusts_them(idle_team):
    lab = idle_team
    lab.folder.chmod(0o777)
    lab.env["DIBS_TRUSTED_USERS"] = None
    lab.dibs("server", "start", program=AS_DAEMON)

    def as_owner(*words, **options):
        return lab.dibs(*words, program=AS_DAEMON, **options)

    try:
        lab.url = lab.json("server", "status", program=AS_DAEMON)["url"]
        added = lab.json("user", "add", "eve", "--role", "admin", program=AS_DAEMON)
        eve = lab.holding(added["token"])
        owner = lab.holding(lab.json("token", "create", program=AS_DAEMON)["token"])
        failed = owner.wait(owner.shell('test "$X"'))["job_id"]
        edited, renamed = (owner.submit("true", at="+1h") for _ in range(2))
        eve.call("PATCH", f"/api/v1/jobs/{edited}", {"env": {"LD_PRELOAD": "/x"}, "at": "+0s"})
        eve.call("PATCH", f"/api/v1/jobs/{renamed}", {"name": "other", "at": "+0s"})
        same = eve.post(f"/api/v1/jobs/{failed}/retry", {})["job_id"]
        changed = eve.post(f"/api/v1/jobs/{failed}/retry", {"env": {"X": "1"}})["job_id"]
        hers = eve.submit("id", "-un")
        assert [owner.wait(job)["status"] for job in (renamed, same)] == ["completed", "failed"]
        assert [eve.reason(job) for job in (hers, edited, changed)] == ["untrusted"] * 3
        refusal = eve.dibs("limits", "set", "trusted_users=eve", code=1).stderr
        assert "only daemon can" in refusal
        line = eve.dibs("why", hers).stdout.rpartition("run: dibs ")[2].splitlines()[0]
        as_owner(*line.split())
        assert eve.output(hers) == "daemon\n"
        assert [owner.wait(job)["status"] for job in (edited, changed)] == ["completed"] * 2
    finally:
        as_owner("server", "stop")


def test_a_worker_runs_anothers_job_only_once_its_agent_trusts_them(team):
    team.folder.chmod(0o777)
    ada, own = team.add_user("ada"), team.add_user("dan", unix_user="daemon")
    worker = Worker(team, "w", "--persistent", "--shared-fs", program=AS_DAEMON, gpus=None).start()
    job = ada.submit("id", "-un", target="worker")
    assert own.output(own.submit("id", "-un", target="worker")) == "daemon\n"
    said = ada.dibs("why", job).stdout
    assert "w runs every job as daemon" in said
    worker.kill()
    worker.flags += said.rpartition("on w: ")[2].splitlines()[0].split()
    worker.start(wait=False)
    assert ada.output(job) == "daemon\n"
