"""Real PyTorch and its launchers, on the CPU."""

import json
import shlex
import subprocess

import pytest

from tests.live.cli.test_docs import blocks_of
from tests.support.lab import ROOT, eventually
from tests.support.programs.training import (
    PATIENCE,
    TOOLS,
    evict,
    give_trainer,
    save_accelerate_config,
    trainer_bin,
)

# One after another, so that they leave a core to the other tests.
pytestmark = [pytest.mark.timeout(2 * PATIENCE), pytest.mark.xdist_group("pytorch")]

# Each rank needs its loaders and its output after the signal. Rank 1 saves only once rank 0 has
# exited with an error code, which makes every launcher end the other ranks.
TRAINER = """
import os, signal, subprocess, sys, time
import torch, torch.distributed as dist

told = []
def catch():
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
if "everywhere" in sys.argv:
    catch()

def train(rank):
    catch()
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    context = "spawn" if "spawned" in sys.argv else "fork"
    data = torch.utils.data.DataLoader(range(10**9), num_workers=2, multiprocessing_context=context)
    batches = iter(data)
    next(batches), next(batches)
    open(f"pid{rank}", "w").write(str(os.getpid()))
    while not told:
        next(batches), time.sleep(0.01)
    if dist.is_initialized():
        dist.barrier(dist.new_group())  # a new group meets through the launcher's store
    while rank and "children" not in sys.argv and is_running(open("pid0").read()):
        time.sleep(0.01)
    for _ in range(20):
        next(batches), time.sleep(0.03)
    print(f"rank {rank} saves")
    open(f"saved{rank}", "w").close()
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank == 0 and "children" in sys.argv:
        child.wait()
    sys.exit(143)

def is_running(pid):
    try:
        return "zombie" not in open(f"/proc/{pid}/status").read()
    except OSError:
        return False

if __name__ == "__main__":
    if "mp" in sys.argv:
        torch.multiprocessing.spawn(train, nprocs=2)
        open("next", "w")
    if "children" in sys.argv and "RANK" not in os.environ:  # as Lightning starts its ranks
        port = os.environ["PET_MASTER_PORT"]
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", RANK="0")
        env = os.environ | {"RANK": "1", "LOCAL_RANK": "1"}
        child = subprocess.Popen([sys.executable, *sys.argv], env=env)
    train(int(os.environ.get("RANK", 0)))
"""
REPORT = """
import json, os
names = ("WORLD_SIZE", "RANK", "CUDA_VISIBLE_DEVICES", "MASTER_PORT", "ACCELERATE_USE_FSDP")
with open(f"{os.environ['DIBS_JOB_ID']}.{os.environ.get('RANK', 0)}.json", "w") as file:
    json.dump({name: os.environ.get(name) for name in names}, file)
"""
MEETS = """
import accelerate, torch
accelerator = accelerate.Accelerator()
print("sum", accelerator.reduce(torch.tensor(accelerator.process_index + 1)).item())
accelerator.wait_for_everyone()
accelerator.end_training()  # or gloo's threads may abort the interpreter as it exits
"""


@pytest.fixture
def lab(idle, needs):
    give_trainer(idle, needs).start()
    idle.limits(cancel_settle_seconds=0)
    (idle.work / "train.py").write_text(TRAINER)
    (idle.work / "report.py").write_text(REPORT)
    return idle


def submit(lab, line, *flags):
    return lab.json("submit", *flags, "--shell", line)["job_id"]


def reports(lab, job_id):
    job = lab.wait(job_id, timeout=PATIENCE)
    assert job["status"] == "completed", lab.log(job_id).decode()
    return [json.loads(path.read_text()) for path in sorted(lab.work.glob(f"{job_id}.*.json"))]


@pytest.mark.parametrize(
    ("ranks", "line"),
    [
        (1, "python train.py 2>&1 | tee log"),
        (1, "python train.py spawned"),
        (1, "uv run --no-project --offline python train.py"),
        (1, "{conda} run --prefix {prefix} python train.py"),
        (2, "torchrun --max-restarts 3 train.py 2>&1 | tee log"),
        (2, "accelerate launch train.py"),
        (2, "python train.py mp"),
        (2, "python train.py mp everywhere"),
        (2, "python train.py children"),
    ],
)
def test_each_rank_saves_with_its_loaders_and_its_output(lab, ranks, line):
    line = line.format(conda=TOOLS / "conda", prefix=trainer_bin().parent)
    job_id = submit(lab, f"{line}; touch next", "--gpus", ranks, "--grace", "15m")

    def all_train():
        assert lab.status(job_id) == "running", lab.log(job_id).decode()
        return len(list(lab.work.glob("pid*"))) == ranks

    eventually(all_train, timeout=PATIENCE)
    lab.cancel(job_id)
    lab.wait(job_id, timeout=300)
    log = lab.log(job_id).decode()
    assert len(list(lab.work.glob("saved*"))) == ranks, log
    assert all(f"rank {rank} saves" in log for rank in range(ranks)), log
    assert not (lab.work / "next").exists()


def test_torchrun_gives_its_ranks_the_whole_grace(lab):
    """This is what counts in a Pod, where the signal goes to torchrun itself."""
    asks = (
        "from torch.distributed.launcher import LaunchConfig as C; print(C(1,1,1).shutdown_timeout)"
    )
    assert lab.dibs("run", "--grace", "5m", "--", "python", "-c", asks).stdout == "300\n"


def test_the_example_is_evicted_twice_and_ends_as_if_it_never_was(lab):
    (lab.work / "examples").symlink_to(ROOT / "examples")
    line = shlex.split(blocks_of("admin/quotas.md")[-1])[-1]
    line = line.replace(" 2>&1", " --steps 600 2>&1").replace("train.log", "$DIBS_JOB_ID.log")
    stopped = submit(lab, line, "--gpus", 2, "--grace", "5m")
    for attempt in (1, 2):

        def has_made_progress(attempt=attempt):
            assert lab.status(stopped) in ("pending", "running"), lab.log(stopped).decode()
            return lab.job(stopped)["attempt"] == attempt and b": loss" in lab.log(stopped)

        eventually(has_made_progress, timeout=PATIENCE)
        evict(lab, stopped)
    undisturbed = submit(lab, line, "--gpus", 2)
    attempts = lab.wait(stopped, timeout=PATIENCE)["attempts"]
    assert [attempt["outcome"] for attempt in attempts] == ["evicted", "evicted", "completed"]
    assert lab.wait(undisturbed, timeout=PATIENCE)["status"] == "completed"

    def losses(job_id):
        lines = (lab.work / f"{job_id}.log").read_text().splitlines()
        assert "training with 2 ranks" in "".join(lines)
        return [line for line in lines if ": loss" in line]

    assert losses(stopped) == losses(undisturbed)  # so no step was lost, or made twice
    compare = (
        "import sys, torch; a, b = (torch.load(f'saved/{job}.pt') for job in sys.argv[1:]); "
        "assert a['step'] == 600; "
        "torch.testing.assert_close(a['model'], b['model'], rtol=0, atol=0)"
    )
    python = trainer_bin() / "python"
    subprocess.run([python, "-c", compare, stopped, undisturbed], cwd=lab.work, check=True)


def test_torchrun_uses_every_gpu_on_a_port_of_its_own_unless_it_is_told_otherwise(lab):
    jobs = [submit(lab, "torchrun report.py", "--gpus", 2) for _ in range(2)]
    jobs.append(submit(lab, "torchrun --nproc-per-node 1 report.py", "--gpus", 2))
    first, second, told = (reports(lab, job_id) for job_id in jobs)
    assert [each["WORLD_SIZE"] for each in (*first, *second, *told)] == [*"2222", "1"]
    assert first[0]["MASTER_PORT"] != second[0]["MASTER_PORT"]


@pytest.mark.parametrize(
    ("saved", "flags", "devices", "fsdp"),
    [
        ({"distributed_type": "NO", "gpu_ids": "0"}, "", "2,3", None),
        ({"distributed_type": "MULTI_GPU", "num_processes": 8, "gpu_ids": "0,1"}, "", "3", None),
        ({"distributed_type": "FSDP", "num_processes": 8, "num_machines": 2}, "", "2,3", "true"),
        ({"distributed_type": "NO"}, "--gpu_ids 0,1", "2,3", None),
    ],
)
def test_accelerate_uses_just_the_granted_gpus_whatever_was_saved(lab, saved, flags, devices, fsdp):
    save_accelerate_config(lab, **saved)
    (lab.work / "job").write_text(f"{trainer_bin()}/accelerate launch {flags} report.py")
    found = reports(lab, submit(lab, "bash job", "--devices", devices))
    seen = [(each["CUDA_VISIBLE_DEVICES"], each["ACCELERATE_USE_FSDP"]) for each in found]
    assert seen == [(devices, fsdp)] * len(devices.split(","))


def test_accelerate_keeps_to_the_grant_behind_make_and_with_a_config_file_of_its_own(lab):
    (lab.work / "own.yaml").write_text(
        "{compute_environment: LOCAL_MACHINE, distributed_type: 'NO', gpu_ids: '0'}"
    )
    (lab.work / "Makefile").write_text("all:\n\taccelerate launch --config_file own.yaml report.py")
    found = reports(lab, submit(lab, "make", "--devices", "2,3"))
    assert [each["CUDA_VISIBLE_DEVICES"] for each in found] == ["2,3"] * 2


def test_two_gangs_of_accelerate_on_one_host_are_each_one_world(lab):
    (lab.work / "meet.py").write_text(MEETS + REPORT)
    words = ("--nodes", 2, "--gpus", 1, "--", "accelerate", "launch", "meet.py")
    jobs = [lab.json("submit", *words)["job_id"] for _ in range(2)]
    first, second = (reports(lab, job_id) for job_id in jobs)
    assert [(each["RANK"], each["WORLD_SIZE"]) for each in first] == [("0", "2"), ("1", "2")]
    assert first[0]["MASTER_PORT"] != second[0]["MASTER_PORT"]
    assert all(b"sum 3" in lab.log(job_id, rank=1) for job_id in jobs)


def test_the_flags_that_the_docs_give_for_accelerate_make_one_world_without_the_hook(lab):
    recipe = blocks_of("guides/launchers.md")[-1].replace("train.py", "report.py")
    found = reports(lab, submit(lab, f"unset PYTHONPATH; {recipe}", "--nodes", 2, "--gpus", 1))
    assert [(each["RANK"], each["WORLD_SIZE"]) for each in found] == [("0", "2"), ("1", "2")]


MISMATCH = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    torch.ones(2, 3) @ torch.ones(4, 5)
dist.all_reduce(torch.ones(1))
"""


def test_the_error_line_under_torchrun_is_the_real_one_of_the_rank_that_failed(idle, needs):
    lab = give_trainer(idle, needs).start()
    (lab.work / "train.py").write_text(MISMATCH)
    job = lab.wait(lab.submit(trainer_bin() / "torchrun", "train.py", gpus=2), timeout=PATIENCE)
    assert b"ChildFailedError" in lab.log(job["job_id"])
    assert (
        job["error_line"] == "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)"
    )
