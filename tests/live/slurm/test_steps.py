"""`srun` in batch scripts, on two workers that are hosts of their own, under a server with TLS."""

import os
import shutil
import subprocess
import sys
import time
from signal import SIGTERM

import httpx
import pytest

from tests.support.lab import ROOT, eventually, is_alive, read_pid
from tests.support.network import Network
from tests.support.programs.training import PATIENCE, THRIFTY, trainer_bin
from tests.support.team import team_lab
from tests.support.workers import Worker

SLURM = [sys.executable, "-P", "-m", "dibs.slurm"]

# It saves only once both ranks have had the signal, and the first node's rank is done first.
TRAINER = """
import os, signal, sys, time
rank, signals = os.environ["SLURM_PROCID"], []
signal.signal(signal.SIGTERM, lambda *_: signals.append(open(f"told{rank}", "w").close()))
open(f"training{rank}", "w").close()
while not all(map(os.path.exists, ["told0", "told1", *["saved0"][: int(rank)]])):
    time.sleep(0.05)
time.sleep(0.5 * int(rank))
print("rank", rank, "saved after", len(signals), "signal")
open(f"saved{rank}", "w").close()
"""

DDP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([dist.get_rank() + 1.0])).backward()
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: {model.module.weight.grad.item()}")
# The model holds on to the group, whose threads can abort an interpreter that exits under them.
del model
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def cluster(needs):
    """A lab whose workers n1 and n2 have names that resolve nowhere. n2 has a dibs of its own."""
    needs(os.geteuid() == 0 and shutil.which("ip"), "root and ip")
    with Network("server", "n1", "n2") as (hub, *hosts), team_lab() as lab:
        lab.start(program=hub.dibs, gpus=None).post("/api/v1/users", {"name": "ada"})
        flags = ("--host", "0.0.0.0", "--no-local-jobs")
        lab.revive = lambda: lab.restart(*flags, program=hub.dibs, gpus=None)
        url = f"https://{hub.address}:{httpx.URL(lab.revive().url).port}"
        pin = {"DIBS_FINGERPRINT": lab.get("/api/v1/server")["fingerprint"]}
        shutil.copytree(ROOT / "src" / "dibs", lab.folder / "elsewhere" / "dibs")
        offer = ("--persistent", "--shared-fs", "--resources", "cpu=8")
        # The one that joins first is each job's first node.
        Worker(lab, "n1", *offer, url=url, program=hosts[0].dibs).start(env=pin)
        moved = pin | {"PYTHONPATH": lab.folder / "elsewhere"}
        lab.second = Worker(lab, "n2", *offer, url=url, program=hosts[1].dibs).start(env=moved)
        lab.revive_second = lambda: lab.second.start(env=moved)
        lab.hosts = hosts
        yield lab


@pytest.fixture
def lab(cluster, request):
    """The cluster, with a folder for this test alone."""
    cluster.work = cluster.folder / request.node.name[:60]
    cluster.work.mkdir()
    yield cluster
    if cluster.server.poll() is not None:
        cluster.revive()
    for job in cluster.get("/api/v1/jobs", status=["pending", "running"])["jobs"]:
        cluster.cancel(job["job_id"])


def sbatch(lab, script, *options, env=None):
    """Submits a script for both nodes, and returns its job's number. Its output goes to `out`."""
    words = ("sbatch", "--parsable", "-N2", "--gres=gpu:2", "-o", "out", *options)
    return lab.dibs(*words, program=SLURM, input=f"#!/bin/bash\n{script}", env=env).stdout.strip()


def lines(lab, name="out"):
    return (lab.work / name).read_text().splitlines()


def exists(lab, *names):
    eventually(lambda: all((lab.work / name).exists() for name in names), f"{names}")


def test_a_script_runs_once_and_its_tasks_run_on_both_nodes(lab):
    script = """
        echo $SLURM_JOB_NODELIST $SLURM_NTASKS $SLURM_TASKS_PER_NODE ${MASTER_ADDR-unset}
        export SET_LATER=yes; cd ..; ulimit -Sn 500
        srun -l --gpus-per-task=1 sh -c 'echo $SLURMD_NODENAME $SLURM_LOCALID $SLURM_STEP_GPUS \\
            $(ip -br -4 addr show eth0 | grep -o 10.77.0..) $SET_LATER $(ulimit -n) ${PWD##*/} \\
            $(grep -c elsewhere $(which srun)) $(echo $CUDA_VISIBLE_DEVICES | tr , " " | wc -w)' |
            sort
        cd - >/dev/null
        echo fed | srun -n2 -o task%t.out sh -c 'cat; echo $SLURM_PROCID >&2'
        srun -K -n2 sh -c '[ $SLURM_PROCID = 1 ] && exit 3; sleep 600' 2>&1 | grep -c error
        srun -N1 -n1 -w n2 srun -N1 -n1 -r0 printenv SLURMD_NODENAME
        srun -n2 sh -c 'exit $((SLURM_PROCID + 5))' 2>/dev/null
    """
    number = sbatch(lab, script, "--ntasks-per-node=2")
    job = lab.wait(number)
    assert (job["status"], job["exit_code"]) == ("failed", 6)
    here = f"yes 500 {lab.folder.name}"
    assert lines(lab) == [
        "10.77.0.[2-3] 4 2(x2) unset",
        f"0: 10.77.0.2 0 0 10.77.0.2 {here} 0 1",
        f"1: 10.77.0.2 1 1 10.77.0.2 {here} 0 1",
        f"2: 10.77.0.3 0 0 10.77.0.3 {here} 1 1",
        f"3: 10.77.0.3 1 1 10.77.0.3 {here} 1 1",
        "2",
        "10.77.0.2",
    ]
    assert [sorted(lines(lab, f"task{n}.out")) for n in (0, 1)] == [["0", "fed"], ["1", "fed"]]
    assert b"fed" in lab.log(number)
    assert b"fed" in lab.log(number, rank=1)


def test_a_step_outlasts_the_server_and_a_worker_and_admits_no_stranger(lab):
    task = "touch began$SLURM_PROCID; until [ -e gate ]; do sleep 0.1; done; echo done"
    number = sbatch(lab, f"srun sh -c '{task}' && srun touch again")
    exists(lab, "began0", "began1")
    lab.kill()
    lab.second.kill()
    # What a runner with another job's secret would do, from the job's own second node.
    dial = """if True:
        import subprocess, sys
        from dibs.slurm.inside.network import dial
        listed = subprocess.check_output([*sys.argv[1:], "ss", "-Htln"], text=True)
        dial("10.77.0.2", int(listed.split()[3].rpartition(":")[2]), "another secret")
    """
    first, second = lab.hosts
    stranger = lab.popen("-c", dial, *first.enter, program=[*second.enter, sys.executable])
    assert "no part of this job" in stranger.communicate()[1]
    lab.open_gate()
    exists(lab, "again")
    lab.revive()
    lab.revive_second()
    assert lab.wait(number)["status"] == "completed"
    assert lines(lab) == ["done", "done"]


def test_a_step_outlasts_an_outage_that_tcp_would_give_up_in(lab):
    first, second = lab.hosts
    task = "touch began; until [ -e gate ]; do echo more; sleep 0.1; done; echo done"
    number = sbatch(lab, f"srun -N1 -n1 -w n2 sh -c '{task}'")
    exists(lab, "began")
    listing = [*second.enter, "ss", "-Htno", "dst", first.address]
    eventually(lambda: "keepalive" in subprocess.check_output(listing, text=True))
    second.run("sysctl -qw net.ipv4.tcp_retries2=1")  # under a second, in place of 15 minutes
    first.run(f"ip route add blackhole {second.address}")
    try:
        time.sleep(3)
    finally:
        first.run(f"ip route del blackhole {second.address}")
        second.run("sysctl -qw net.ipv4.tcp_retries2=15")
    lab.open_gate()
    assert (lab.wait(number)["status"], lines(lab)[-1]) == ("completed", "done")


def test_a_stop_lets_the_trainers_on_both_nodes_save_and_the_script_go_no_further(lab):
    (lab.work / "train.py").write_text(TRAINER)
    train = f"srun sh -c '{sys.executable} train.py; touch went-on' | tee copy"
    number = sbatch(lab, f"{train}\ntouch published")
    exists(lab, "training0", "training1")
    lab.cancel(number)
    assert lab.wait(number)["status"] == "cancelled"
    assert lines(lab, "copy") == [f"rank {n} saved after 1 signal" for n in (0, 1)]
    assert not {"went-on", "published"} & set(os.listdir(lab.work))


def test_a_stop_of_the_first_node_alone_reaches_the_other_nodes_trainer_in_time(lab):
    (lab.work / "train.py").write_text(TRAINER)
    script = f"""
        [ "$SLURM_RESTART_COUNT" ] && exit
        ps -o ppid= -p $PPID > keeper; srun {sys.executable} train.py
    """
    number = sbatch(lab, script)
    exists(lab, "training0", "training1")
    os.kill(read_pid(lab.work / "keeper"), SIGTERM)  # as when that machine shuts down
    assert [attempt["outcome"] for attempt in lab.wait(number)["attempts"]] == ["lost", "completed"]
    assert "rank 0 saved after 1 signal" in lines(lab)
    assert b"rank 1 saved after 1 signal" in lab.log(number, rank=1, attempt=1)


@pytest.mark.parametrize(
    ("signal", "warned"), [("USR1", ["task 0", "task 1"]), ("B:USR1", ["script"])]
)
def test_a_warning_goes_to_the_tasks_or_to_the_script_alone(lab, signal, warned):
    task = 'trap "echo task \\$SLURM_PROCID; exit" USR1; touch on$SLURM_PROCID; sleep 600 & wait'
    script = f"trap 'echo script; exit' USR1\nsrun sh -c '{task}' &\nwait"
    number = sbatch(lab, script, f"--signal={signal}@3000", "--time=2:00:00")
    exists(lab, "on0", "on1")
    lab.dibs("edit", number, "--time-limit", "3001s")
    assert lab.wait(number)["status"] == "completed"
    assert sorted(line for line in lines(lab) if not line.startswith("srun:")) == warned


def test_steps_share_the_gpus_and_a_killed_srun_takes_its_tasks_along(lab):
    script = """
        task='echo $SLURMD_NODENAME $SLURM_STEP_GPUS >> had
            setsid sleep 600 & echo $! > pid$0; wait'
        for n in 1 2 3 4; do srun -N1 -n1 --exact --gres=gpu:1 sh -c "$task" $n & done
        until [ "$(cat pid? 2>/dev/null | wc -l)" = 4 ]; do sleep 0.1; done
        srun -N1 -n1 --overlap echo beside
        srun -N1 -n1 --exact --gres=gpu:1 sh -c 'echo $SLURMD_NODENAME $SLURM_STEP_GPUS' 2>said &
        until [ -s said ]; do sleep 0.1; done
        kill -9 %1; wait $!; touch fifth
        until [ -e gate ]; do sleep 0.1; done
    """
    number = sbatch(lab, script, "-c4")
    exists(lab, "fifth")
    assert sorted(lines(lab, "had")) == [f"10.77.0.{n} {gpu}" for n in (2, 3) for gpu in (0, 1)]
    assert "step creation temporarily disabled" in lines(lab, "said")[0]
    assert lines(lab)[0] == "beside"
    assert set(lines(lab)) & set(lines(lab, "had"))
    pids = [read_pid(lab.work / f"pid{n}") for n in (1, 2, 3, 4)]
    assert list(map(is_alive, pids)) == [False, True, True, True]
    lab.open_gate()
    assert lab.wait(number)["status"] == "completed"
    assert not any(map(is_alive, pids))


def test_a_job_on_a_worker_reaches_the_server_and_hands_no_variables_down(lab):
    script = f"""
        unset DIBS_HOME
        [ "$SLURM_RESTART_COUNT" ] || {{ scontrol requeue $SLURM_JOB_ID; sleep 600; }}
        env | grep -c dibsj_
        srun -N1 -n1 -w n2 squeue -h -j $SLURM_JOB_ID -o %T
        sbatch -Q --wait -o child --wrap 'echo $SLURM_NNODES $SLURM_RESTART_COUNT $SLURM_NTASKS'
        DIBS_HOME={lab.home} {sys.executable} -m dibs run -- env > plain 2>/dev/null
    """
    job = lab.wait(sbatch(lab, script, "-n2"))
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["requeued", "completed"]
    assert (lines(lab)[-2:], lines(lab, "child")) == (["0", "RUNNING"], ["1"])
    assert "DIBS_JOB_NUMBER" in (plain := "\n".join(lines(lab, "plain")))
    assert [word for word in ("SLURM", "RUNNER", "dibs-attempt-", "BATCH") if word in plain] == []


@pytest.mark.timeout(PATIENCE)
def test_torchrun_trains_on_two_nodes_under_srun(lab, needs):
    needs(shutil.which("micromamba"), "micromamba, to install PyTorch")
    (lab.work / "ddp.py").write_text(DDP)
    script = """
        head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
        srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 1 --rdzv_id $SLURM_JOB_ID \\
            --rdzv_backend c10d --rdzv_endpoint $head:29500 ddp.py
    """
    env = THRIFTY | {"PATH": f"{trainer_bin()}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "eth0"}
    job = lab.wait(sbatch(lab, script, "--ntasks-per-node=1", env=env), timeout=PATIENCE)
    assert job["status"] == "completed", "\n".join(lines(lab))
    # The gradient is the mean of the ranks' inputs, 1 and 2.
    assert sorted(x for x in lines(lab) if x.startswith("rank")) == [
        "rank 0 of 2: 1.5",
        "rank 1 of 2: 1.5",
    ]
