"""What whoever controls a worker can do with the token of a Slurm script that runs there."""

import re
import sys

from tests.support.lab import eventually
from tests.support.workers import join

SLURM = [sys.executable, "-P", "-m", "dibs.slurm"]


def test_a_workers_job_gains_no_other_node_until_that_worker_is_trusted(team):
    ada = team.add_user("ada")
    join(team, "far", "--shared-fs")
    script = "cat $DIBS_RUNNER_FOLDER/server.json > a; mv a access; sleep 600"
    ada.dibs("sbatch", "-w", "far", "--wrap", script, program=SLURM)
    eventually((team.work / "access").exists)
    job = team.holding(re.search(r"dibsj_\w+", (team.work / "access").read_text())[0])
    waiting = ada.submit("true", hold=True)
    path, local = f"/api/v1/jobs/{waiting}", team.get("/api/v1/status")["local"]["node"]

    assert team.job(job.submit("true", hold=True))["node"] == ["far"]
    for further in ({"node": [local]}, {"config_name": "any", "command": None}):
        refusal = job.post("/api/v1/jobs", {"command": ["true"]} | further, expect=403)
        assert "trusted_workers" in refusal["detail"]
    edits = {"env": {"A": "x"}, "cwd": "/", "script": "id", "node": ["far"], "name": "x"}
    for edit in ({name: value} for name, value in edits.items()):
        job.call("PATCH", path, edit, expect=403)
        job.post(f"{path}/retry", edit, expect=403)
    job.post("/api/v1/batches", {"jobs": [{"command": ["true"]}]}, expect=403)
    job.call("PATCH", path, {"time_limit": "5m"})
    assert team.job(waiting)["time_limit"] == 300
    job.post(f"/api/v1/jobs/{team.submit('true', hold=True)}/cancel", expect=403)

    team.limits(trusted_workers="far")
    assert team.job(job.submit("true", hold=True))["node"] == []


def test_one_worker_that_is_not_trusted_confines_all_of_a_jobs_tokens(team):
    """That worker could read the first node's token with `srun`. The job's owner is an admin."""
    for name in ("near", "far"):
        join(team, name, "--shared-fs")
    team.limits(trusted_workers="near")
    script = "srun -N1 -n1 -w near sh -c 'cat $DIBS_RUNNER_FOLDER/server.json' > a; mv a access"
    words = ("sbatch", "--parsable", "-w", "near,far", "--wrap", f"{script}; sleep 600")
    number = team.dibs(*words, program=SLURM).stdout.strip()
    eventually((team.work / "access").exists)
    token = re.search(r"dibsj_\w+", (team.work / "access").read_text())[0]
    job = team.holding(token)
    assert team.job(job.submit("true", hold=True))["node"] == ["far", "near"]
    job.post("/api/v1/jobs", {"command": ["true"], "priority": 40}, expect=403)
    job.post(f"/api/v1/jobs/{team.add_user('ada').submit('true', hold=True)}/cancel", expect=403)

    beside = team.dibs("exec", number, "--", "env").stdout
    assert "DIBS_RUNNER_FOLDER" in beside
    assert [word for word in ("dibsj_", '"secret"') if word in beside] == []

    team.limits(trusted_workers="near,far")
    assert team.job(job.submit("true", hold=True))["node"] == []
    team.cancel(number)
    team.wait(number)
    job.call("GET", "/api/v1/jobs", expect=401)
