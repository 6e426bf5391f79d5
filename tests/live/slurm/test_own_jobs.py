"""`salloc`, and `srun` outside any job, on the machine of a server with users."""

import os
import pwd
import re
import signal
import sys

import pytest

from tests.support.lab import eventually
from tests.support.team import team_lab
from tests.support.terminals import UserTerminal

SLURM = [sys.executable, "-P", "-m", "dibs.slurm"]


@pytest.fixture(scope="module")
def lab():
    with team_lab() as lab:
        lab.start()
        lab.ada = lab.add_user("ada", "admin")
        yield lab


def slurm(lab, *words, **options):
    return lab.dibs(*words, program=SLURM, **options)


def test_srun_keeps_its_streams_apart_and_exits_as_its_tasks_do(lab):
    task = "read word; echo $word $SLURM_JOB_NAME $SLURM_STEP_GPUS; echo oh >&2; exit $SLURM_PROCID"
    done = slurm(lab, "srun", "-ln2", "--gpus-per-task=1", "sh", "-c", task, input="hi\n", code=1)
    assert sorted(done.stdout.splitlines()) == ["0: hi sh 0", "1: hi sh 1"]
    errors = sorted(re.sub(r"error: \S+ ", "", done.stderr).splitlines())
    assert errors == ["0: oh", "1: oh", "srun: task 1: Exited with exit code 1"]
    assert "execve(): nothing" in slurm(lab, "srun", "nothing", code=2).stderr


def test_an_interrupted_srun_cancels_its_job(lab):
    srun = lab.popen("srun", "sh", "-c", "echo $SLURM_JOB_ID; exec sleep 600", program=SLURM)
    number = srun.stdout.readline().strip()
    srun.send_signal(signal.SIGINT)
    assert f"job {number} has ended" in srun.communicate()[1]
    assert (lab.status(number), srun.returncode) == ("cancelled", 143)


def test_srun_gives_a_terminal(lab):
    shell = UserTerminal(lab, "srun", "--pty", "bash", "--norc", program=SLURM, size=(30, 90))
    shell.type("stty size; echo step $SLURM_STEP_ID\r").shows("30 90", "step 0").resize(20, 70)
    eventually(lambda: "20 70" in shell.type("stty size\r").text)
    shell.type("sh -c 'echo asleep $?; sleep 600'\r").shows("asleep 0").type("\x03")
    shell.type("exit 5\r").ends(5)


def test_salloc_runs_a_shell_in_which_srun_makes_steps(lab):
    shell = UserTerminal(lab, "salloc", "-N2", "--gres=gpu:1", program=SLURM)
    shell.shows("Granted job allocation").type("srun -l printenv SLURM_NODEID; echo code $?\r")
    shell.shows("0: 0", "1: 1", "code 0").type("exit 4\r").ends(4).shows(
        "Relinquishing job allocation"
    )


def test_only_its_owner_starts_a_step_in_a_job_from_outside(lab):
    said = slurm(lab, "salloc", "--no-shell", "--gres=gpu:4").stderr
    number = re.search(r"allocation (\d+)", said)[1]
    step = ("srun", "--jobid", number, "--gres=gpu:3", "sh", "-c", "cat; echo $SLURM_STEP_GPUS")
    assert slurm(lab, *step, input="in\n").stdout == "in\n0,1,2\n"
    assert "only" in slurm(lab.add_user("bob"), *step, code=1).stderr
    assert "nodes are busy" in slurm(lab, "srun", "-I", "-G1", "true", code=1).stderr
    lab.cancel(number)
    assert lab.wait(number)["status"] == "cancelled"


def test_a_job_of_another_account_submits_as_its_owner_with_a_token_that_ends(lab, needs):
    needs(os.geteuid() == 0, "root")
    script = """#!/bin/bash -l
        cp $DIBS_RUNNER_FOLDER/server.json access; srun id -u > uid
        sbatch --parsable -H --wrap true > child
        until [ -e gate ]; do sleep 0.1; done; kill -SEGV $$
    """
    number = slurm(lab.ada, "sbatch", "--parsable", input=script).stdout.strip()
    child = eventually(lambda: (lab.work / "child").exists() and (lab.work / "child").read_text())
    assert int((lab.work / "uid").read_text()) == pwd.getpwnam("nobody").pw_uid
    assert lab.job(child.strip())["user"] == "ada"
    job = lab.holding(re.search(r"dibsj_\w+", (lab.work / "access").read_text())[0])
    assert job.get("/api/v1/me")["role"] == "researcher"
    job.post("/api/v1/tokens", {}, expect=403)
    job.get(f"/api/v1/jobs/{number}/logs", expect=403)
    job.dibs("exec", number, "--", "true", code=1)
    job.cancel(child.strip())
    lab.open_gate()
    assert lab.wait(number)["signal"] == signal.SIGSEGV
    job.get("/api/v1/me", expect=401)
