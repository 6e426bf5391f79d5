"""SimpleTuner's own, unmodified client, against a real server."""

import json
import re
import sys

import httpx
import pytest

from tests.support.lab import ROOT

pytestmark = pytest.mark.timeout(900)  # the first use installs the client

CLIENT = [str(ROOT / "tests" / "tools" / "simpletuner-client"), "jobs"]


@pytest.fixture
def client(lab):
    env = {"SIMPLETUNER_HOST": "127.0.0.1", "SIMPLETUNER_PORT": httpx.URL(lab.url).port}
    env["SIMPLETUNER_API_KEY"] = lab.dibs("token", "create").stdout.strip()
    lab.limits(config_cwd=str(lab.work), cancel_settle_seconds=600)
    lab.write_config("long", {"command": ["sleep", "999"]})
    return lambda *args, code=0: lab.dibs(*args, program=CLIENT, env=env, code=code).stdout


def job_id_in(output):
    return re.search(r"\b[0-9a-f]{8}\b", output)[0]


def test_it_trains_from_a_named_config_on_the_gpus_that_were_granted(lab, client):
    config = {
        "command": [sys.executable, str(ROOT / "examples" / "train.py"), "--config-dir", "{dir}"],
        "max_train_steps": 120,
        "num_processes": 2,
        "accelerate_visible_devices": [1, 3],
        "tracker_run_name": "line-fit",
    }
    lab.write_config("fit", config)
    assert "fit" in client("submit", "fit", "--dry-run")
    assert lab.get("/api/v1/jobs")["total"] == 0
    job_id = job_id_in(client("submit", "fit"))

    followed = client("logs", job_id, "--follow")
    for expected in ("training on GPUs [1,3]", "step 120", "y = 3.0x + 2.0", "Job completed"):
        assert expected in followed
    assert "fitted" in client("logs", job_id)
    assert "completed" in client("get", job_id).lower()
    assert re.search(f"{job_id} +line-fit", client("list", "-o", "job_id,metadata.run_name"))
    assert json.loads(client("status", "--format", "json"))["by_status"]["completed"] == 1
    assert "Completed:       1" in client("status")


def test_it_lists_cancels_retries_and_deletes(lab, client):
    running, waiting = (job_id_in(client("submit", "long", "--target", "local")) for _ in range(2))
    assert "at most 1 GPU job" in client("submit", "long", "--no-wait", "--any-gpu", code=1)
    assert "there is no config" in client("submit", "absent", code=1)
    queued = json.loads(client("list", "--status", "queued", "-l", "5", "--format", "json"))
    assert [job["job_id"] for job in queued] == [waiting]
    assert running in client("list")

    client("cancel", waiting)
    retried = job_id_in(client("retry", waiting).partition("New")[2])
    client("delete", waiting, "--force")
    lab.get(f"/api/v1/jobs/{waiting}", expect=404)

    client("cancel", "--all", "--force")
    assert [lab.wait(job)["status"] for job in (running, retried)] == ["cancelled"] * 2
    assert lab.job(retried)["attempts"] == []
    client("purge", "--all", "--force")
    assert lab.get("/api/v1/jobs")["total"] == 0


def test_every_command_works_in_team_mode_and_touches_nobody_elses_jobs(team):
    def client_of(person):
        env = {"SIMPLETUNER_HOST": "127.0.0.1", "SIMPLETUNER_PORT": httpx.URL(team.url).port}
        env["SIMPLETUNER_API_KEY"] = person.token
        return lambda *args, code=0: team.dibs(*args, program=CLIENT, env=env, code=code).stdout

    ada, bob, lead = team.add_user("ada"), team.add_user("bob"), team.add_user("lead", "lead")
    as_ada, as_lead = client_of(ada), client_of(lead)
    team.limits(config_cwd=str(team.work))
    team.write_config("quick", {"command": ["echo", "trained"]})
    team.write_config("long", {"command": ["sleep", "999"], "num_processes": 2})
    team.rule("cost_exceeds", 50)

    assert "quick" in as_ada("submit", "quick", "--dry-run")
    approved, rejected = (job_id_in(as_ada("submit", "quick", "--for-approval")) for _ in range(2))
    assert approved in as_lead("approval", "pending")
    assert "cost_exceeds" in as_lead("approval", "rules")
    as_ada("approval", "approve", "1", code=1)
    as_lead("approval", "approve", "1", "--reason", "fine")
    as_lead("approval", "reject", "2", "--reason", "twice")
    assert "rejected" in as_lead("approval", "list")
    assert "trained" in as_ada("logs", approved, "--follow")
    assert "trained" in as_ada("logs", approved)
    assert "twice" in as_ada("get", rejected)
    as_ada("delete", approved, "--force")
    blocked = job_id_in(as_ada("retry", rejected).partition("New")[2])

    own = job_id_in(as_ada("submit", "long", "--no-wait", "--any-gpu", "--target", "local"))
    waiting = [job_id_in(as_ada("submit", "long", "--target", "worker")) for _ in range(2)]
    others = [bob.gated(gpus=2), bob.gated(gpus=2), bob.wait(bob.submit("false"))["job_id"]]
    assert others[0] in as_ada(
        "list", "--status", "running", "-l", "9", "-o", "job_id,metadata.run_name"
    )
    assert len(json.loads(as_ada("list", "--format", "json"))) == 8
    assert json.loads(as_ada("status", "--format", "json"))["by_status"]["blocked"] == 1
    assert "Running" in as_ada("status")
    as_ada("cancel", others[0], code=1)
    as_ada("cancel", waiting[0])
    as_ada("cancel", "--status", "queued", "--force")
    as_ada("purge", "--status", "failed", "--force")
    as_ada("cancel", "--all", "--force")
    assert [team.wait(job)["status"] for job in (blocked, own, *waiting)] == ["cancelled"] * 4
    as_ada("purge", "--all", "--force")
    assert {job["job_id"] for job in team.json("list")} == set(others)
    assert "cancelled" not in map(team.status, others)
