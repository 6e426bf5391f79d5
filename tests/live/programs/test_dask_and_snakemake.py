"""The real dask-jobqueue and Snakemake, with nothing changed but the PATH."""

import json

import pytest

from dibs.slurm.install import install
from tests.support.programs.training import TOOLS

DASK = """
import json, os
from dask_jobqueue import SLURMCluster
from distributed import Client

def square(x):
    return x * x, os.environ["SLURM_JOB_ID"], os.environ["CUDA_VISIBLE_DEVICES"]

with SLURMCluster(
    cores=1, memory="1GB", queue="default", account="lab", walltime="00:10:00", nanny=False,
    job_extra_directives=["--gres=gpu:1"],
    scheduler_options={"host": "127.0.0.1", "dashboard_address": None},
) as cluster, Client(cluster) as client:
    cluster.scale(jobs=1)
    print(json.dumps(client.gather(client.map(square, [2, 3]))))
"""

SNAKEFILE = """
rule report:
    input: "trained"
    output: "report"
    resources: slurm_account="lab", mem_mb=500, runtime=5
    shell: "(cat {input}; echo $SLURM_JOB_ID) > {output}"

rule train:
    output: "trained"
    resources: gres="gpu:1", mem_mb=500, runtime=5
    shell: "echo $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES > {output}"
"""


@pytest.fixture(scope="module")
def lab(shared):
    shared.env["PATH"] = f"{install(str(shared.folder / 'bin')).folder}:{shared.env['PATH']}"
    shared.env["XDG_STATE_HOME"] = str(shared.folder / "state")
    return shared


def test_dask_computes_on_a_worker_that_it_submits_and_then_cancels(lab):
    done = lab.dibs("-c", DASK, program=[TOOLS / "slurm-tools", "python"])
    (four, number, gpus), (nine, *_) = json.loads(done.stdout)
    job = lab.wait(number)
    assert (four, nine, len(gpus.split(","))) == (4, 9, len(job["allocated_gpus"]))
    assert (job["name"], job["time_limit"]) == ("dask-worker", 600)
    assert job["status"] in ("cancelled", "completed")  # a worker may leave before its scancel


def test_snakemake_runs_each_rule_as_a_job(lab):
    (lab.work / "Snakefile").write_text(SNAKEFILE)
    polling = ("--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1")
    lab.dibs("--executor=slurm", "--jobs=2", *polling, program=[TOOLS / "slurm-tools", "snakemake"])
    first, gpus, second = (lab.work / "report").read_text().split()
    train, report = lab.wait(first), lab.wait(second)
    assert (train["status"], report["status"]) == ("completed", "completed")
    assert (len(gpus.split(",")), len(train["allocated_gpus"]), report["allocated_gpus"]) == (
        1,
        1,
        [],
    )
    assert (report["time_limit"], report["annotations"]["slurm.account"]) == (300, "lab")
