"""The real submitit, and Hydra through it, with nothing changed but the PATH."""

import json

import pytest

from dibs.slurm.install import install
from tests.support.lab import eventually
from tests.support.programs.training import TOOLS

PYTHON = [TOOLS / "slurm-tools", "python"]

SUBMITS = """
import json, os, time
import submitit

def describe(x):
    print("printed", x)
    env = submitit.JobEnvironment()
    return [x * x, env.job_id, env.num_tasks, os.environ["CUDA_VISIBLE_DEVICES"].count(",")]

def divide():
    return 1 / 0

def final_state(job):
    while not job.watcher.is_done(job.job_id, "force"):
        time.sleep(0.5)
    return job.state

executor = submitit.AutoExecutor("runs/%j")
executor.update_parameters(gpus_per_node=2, mem_gb=1)
executor.update_parameters(slurm_partition="dev", slurm_array_parallelism=1)
one, failing = executor.submit(describe, 5), executor.submit(divide)
many = executor.map_array(describe, [2, 3])
print(json.dumps({
    "cluster": executor.cluster,
    "one": [one.job_id, one.result(), one.stdout()],
    "many": [[job.job_id, job.result()] for job in many],
    "failing": [failing.job_id, str(failing.exception()), final_state(failing)],
}))
"""

RESUMES = """
import json, os, pathlib, time
import submitit

class Resumes(submitit.helpers.Checkpointable):
    runs = 0

    def __call__(self):
        self.runs += 1
        pathlib.Path("training").touch()
        while self.runs == 1:
            time.sleep(0.1)
        return [self.runs, os.environ["SLURM_RESTART_COUNT"]]

executor = submitit.AutoExecutor("runs/%j")
executor.update_parameters(timeout_min=9, slurm_signal_delay_s=120)
job = executor.submit(Resumes())
print(job.job_id, flush=True)
print(json.dumps([job.result(), job.stdout() + job.stderr()]))
"""

SWEEPS = """
import os
import hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base=None)
def train(config):
    with open(os.path.join(HydraConfig.get().runtime.output_dir, "result"), "w") as file:
        index, gpus = os.environ["SLURM_ARRAY_TASK_ID"], os.environ["SLURM_GPUS_ON_NODE"]
        print(config.lr, index, gpus, file=file)

if __name__ == "__main__":
    train()
"""


@pytest.fixture(scope="module")
def lab(shared):
    shared.env["PATH"] = f"{install(str(shared.folder / 'bin')).folder}:{shared.env['PATH']}"
    return shared


@pytest.fixture(scope="module")
def results(lab):
    return json.loads(lab.dibs("-c", SUBMITS, program=PYTHON).stdout)


def test_submitit_returns_the_result_of_a_function(lab, results):
    number, result, output = results["one"]
    assert (results["cluster"], result) == ("slurm", [25, number, 1, 1])
    assert "printed 5" in output
    assert lab.wait(number)["request"]["resources"]["memory"] == "1Gi"


def test_submitit_maps_over_an_array(lab, results):
    group = lab.job(results["many"][0][0])["group_number"]
    assert results["many"] == [
        [f"{group}_0", [4, f"{group}_0", 1, 1]],
        [f"{group}_1", [9, f"{group}_1", 1, 1]],
    ]


def test_submitit_raises_what_the_function_raised(lab, results):
    number, error, state = results["failing"]
    assert "ZeroDivisionError" in error
    assert (lab.wait(number)["status"], state) == ("failed", "FAILED")


def test_submitit_checkpoints_at_the_time_limit_and_is_requeued(lab):
    """The limit is brought near in place of waiting, and put back before the job runs again."""
    submitter = lab.popen("-c", RESUMES, program=PYTHON)
    path = f"/api/v1/jobs/{(number := int(submitter.stdout.readline()))}"
    eventually((lab.work / "training").exists)
    lab.post("/api/v1/nodes/drain", {"all": True})
    lab.call("PATCH", path, {"time_limit": "121s"})
    lab.wait(number, "pending")
    lab.call("PATCH", path, {"time_limit": "9m"})
    lab.post("/api/v1/nodes/resume", {"all": True})
    result, log = json.loads(submitter.stdout.readline())
    assert result == [2, "1"]
    assert "this job is timed-out" in log
    job = lab.wait(number)
    assert (job["status"], job["attempt"]) == ("completed", 2)


def test_a_hydra_multirun_goes_through_its_submitit_launcher(lab):
    (lab.work / "train.py").write_text(SWEEPS)
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=1")
    lab.dibs("train.py", "-m", "+lr=0.1,0.2", *launcher, "hydra.sweep.dir=out", program=PYTHON)
    written = [(lab.work / f"out/{n}/result").read_text() for n in (0, 1)]
    assert written == ["0.1 0 1\n", "0.2 1 1\n"]
