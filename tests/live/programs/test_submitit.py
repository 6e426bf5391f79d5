"""The real submitit, and Hydra through it, with nothing changed but the PATH."""

import json

import pytest

from dibs.slurm.install import install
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

class Resumes(submitit.helpers.Checkpointable):
    runs = 0

    def __call__(self):
        self.runs += 1
        while self.runs == 1:
            time.sleep(0.1)
        return [self.runs, os.environ["SLURM_RESTART_COUNT"]]

def final_state(job):
    while not job.watcher.is_done(job.job_id, "force"):
        time.sleep(0.5)
    return job.state

executor = submitit.AutoExecutor("runs/%j")
executor.update_parameters(timeout_min=1, slurm_partition="dev", slurm_signal_delay_s=50)
resumed = executor.submit(Resumes())
executor.update_parameters(timeout_min=9, gpus_per_node=2, mem_gb=1, slurm_array_parallelism=1)
one, failing = executor.submit(describe, 5), executor.submit(divide)
many = executor.map_array(describe, [2, 3])
print(json.dumps({
    "cluster": executor.cluster,
    "one": [one.job_id, one.result(), one.stdout()],
    "many": [[job.job_id, job.result()] for job in many],
    "failing": [failing.job_id, str(failing.exception()), final_state(failing)],
    "resumed": [resumed.job_id, resumed.result(), resumed.stderr() + resumed.stdout()],
}))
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


def test_submitit_checkpoints_at_the_time_limit_and_is_requeued(lab, results):
    number, result, log = results["resumed"]
    assert result == [2, "1"]
    assert "Caught signal SIGUSR2" in log
    job = lab.wait(number)
    assert (job["status"], job["attempt"]) == ("completed", 2)


def test_a_hydra_multirun_goes_through_its_submitit_launcher(lab):
    (lab.work / "train.py").write_text(SWEEPS)
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=1")
    lab.dibs("train.py", "-m", "+lr=0.1,0.2", *launcher, "hydra.sweep.dir=out", program=PYTHON)
    written = [(lab.work / f"out/{n}/result").read_text() for n in (0, 1)]
    assert written == ["0.1 0 1\n", "0.2 1 1\n"]
