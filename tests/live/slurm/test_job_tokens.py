"""What whoever controls a worker can do with the token of a Slurm script that runs there."""

import re
import sys

from tests.support.lab import eventually
from tests.support.workers import join


def test_a_workers_job_gains_no_other_node_until_that_worker_is_trusted(team):
    ada = team.add_user("ada")
    join(team, "far", "--shared-fs")
    script = "cat $DIBS_RUNNER_FOLDER/server.json > a; mv a access; sleep 600"
    slurm = [sys.executable, "-P", "-m", "dibs.slurm"]
    ada.dibs("sbatch", "-w", "far", "--wrap", script, program=slurm)
    eventually((team.work / "access").exists)
    job = team.holding(re.search(r"dibsj_\w+", (team.work / "access").read_text())[0])
    waiting = ada.submit("true", hold=True)
    path, local = f"/api/v1/jobs/{waiting}", team.get("/api/v1/status")["local"]["node"]

    assert team.job(job.submit("true", hold=True))["node"] == ["far"]
    for further in ({"node": [local]}, {"config_name": "any", "command": None}):
        refusal = job.post("/api/v1/jobs", {"command": ["true"]} | further, expect=403)
        assert "trusted_workers" in refusal["detail"]
    for edit in ({"env": {"LD_PRELOAD": "x"}}, {"cwd": "/"}, {"script": "id"}, {"node": ["far"]}):
        job.call("PATCH", path, edit, expect=403)
        job.post(f"{path}/retry", edit, expect=403)
    job.post("/api/v1/batches", {"jobs": [{"command": ["true"]}]}, expect=403)
    job.call("PATCH", path, {"time_limit": "5m"})
    assert team.job(waiting)["time_limit"] == 300
    job.post(f"/api/v1/jobs/{team.submit('true', hold=True)}/cancel", expect=403)

    team.limits(trusted_workers="far")
    assert team.job(job.submit("true", hold=True))["node"] == []
