"""What a step gets of its job. The expected values are what Slurm 22.05 gives."""

import pytest

from dibs.model.errors import Invalid
from dibs.slurm.inside.layout import Layout, Room
from dibs.slurm.inside.step_options import exported_to_tasks, shape_of, step_request
from dibs.slurm.options import flags_of
from dibs.slurm.parser import parse

# As from `sbatch -N2 --ntasks-per-node=2 -c2 --gres=gpu:4`.
JOB = {"SLURM_NTASKS": "4", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "2"}
WHOLE = [Room([name], 4, range(4)) for name in ("n1", "n2")]


def request(options, env=JOB):
    return step_request(parse(options.split(), flags_of("srun"))[0], env)


def placed(options, free=WHOLE, env=JOB):
    """Each node's tasks, written like `n1 0=01 1=23`: a rank, and the GPUs that it sees."""
    shape = shape_of(request(options, env), env, is_nested=False)
    shares = Layout(shape, WHOLE, "7", lambda _: None).place(free)
    return shares and "; ".join(
        f"n{share.node + 1} "
        + " ".join(
            f"{rank}={''.join(map(str, gpus))}"
            for rank, gpus in zip(share.ranks, share.gpus_of_tasks, strict=True)
        )
        for share in shares
    )


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ("", "n1 0=0123 1=0123; n2 2=0123 3=0123"),
        ("-n1", "n1 0=0123"),
        ("-n1 -w n2", "n2 0=0123"),
        ("-r1 -N1 -n1 --gres=gpu:1", "n2 0=0"),
        ("-x n1 -N1 -n2 --gres=none", "n2 0= 1="),
        ("-n3 -G2", "n1 0=0 1=0; n2 2=0"),
        ("-m cyclic --gpus-per-task=2", "n1 0=01 2=23; n2 1=01 3=23"),
        ("--gpu-bind=single:1", "n1 0=0 1=1; n2 2=0 3=1"),
        ("--gpu-bind=map_gpu:2,0", "n1 0=2 1=0; n2 2=2 3=0"),
        ("-N1 --ntasks-per-gpu=2", "n1 0=0 1=0 2=1 3=1"),
    ],
)
def test_tasks_get_their_nodes_and_gpus(options, tasks):
    assert placed(options) == tasks


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-n40", "More processors requested than permitted"),
        ("-c9", "More processors requested than permitted"),
        ("-N3", "Only allocated 2 nodes asked for 3"),
        ("-w n9", "Requested node configuration is not available"),
        ("--gpus-per-task=3", "Insufficient GRES available in allocation"),
        ("-rx", "Invalid --relative specification"),
    ],
)
def test_a_step_that_its_job_cannot_hold_is_refused(options, cause):
    with pytest.raises(Invalid, match=cause):
        placed(options)


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ("-N1 -n1 --exact --gres=gpu:2", "n1 0=23"),
        ("-N1 -n1 -c3 --gres=gpu:1", "n2 0=0"),
        ("-N1 -n1", "n2 0=0123"),
        ("-N1 -n1 -w n1", None),
        ("", None),
        ("-n2 --overlap", "n1 0=0123; n2 1=0123"),
    ],
)
def test_a_step_takes_what_others_have_left_or_waits(options, tasks):
    assert placed(options, [Room(["n1"], 2, [2, 3]), WHOLE[1]]) == tasks


def test_a_steps_own_gpus_replace_the_jobs_gpus_for_each_task():
    env = JOB | {"SLURM_GPUS_PER_TASK": "2"}
    assert placed("-n2", env=env) == "n1 0=01; n2 1=01"
    assert placed("-n2 --gres=gpu:1", env=env) == "n1 0=0; n2 1=0"


@pytest.mark.parametrize(
    ("option", "kept"),
    [("ALL", "A=1 B=2"), ("NONE", ""), ("B,C=3", "B=2 C=3"), ("ALL,A=4", "A=4 B=2")],
)
def test_export_chooses_the_variables_of_tasks(option, kept):
    env = {"A": "1", "B": "2", "SLURM_JOB_ID": "7"}
    expected = dict(entry.split("=") for entry in kept.split()) | {"SLURM_JOB_ID": "7"}
    assert exported_to_tasks(request(f"--export={option}", env), env) == expected


def test_a_huge_number_of_tasks_or_of_gpus_for_each_is_never_written_out():
    assert placed("-O -N1 -n512").count("=") == 512
    with pytest.raises(Invalid, match="a node runs 512 tasks"):
        placed("-O -n9999999999")
    assert placed("-N1 -n2 --gpu-bind=per_task:999999999") == "n1 0=0123 1=0123"
