"""SimpleTuner's own, unmodified client, against a real server."""

import json
import re
import sys

import httpx
import pytest

from tests.support.lab import ROOT

CLIENT = [str(ROOT / "tests" / "tools" / "simpletuner-client"), "jobs"]


@pytest.fixture
def client(lab):
    env = {"SIMPLETUNER_HOST": "127.0.0.1", "SIMPLETUNER_PORT": httpx.URL(lab.url).port}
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
