"""What a job is told of its part of a GPU, and the limits that its framework gets."""

import pytest

from tests.support.rig import Rig

GIB = 2**30
JAX, NEWER_JAX = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
GROWTH, TF_LIMIT = "TF_FORCE_GPU_ALLOW_GROWTH", "TF_PER_DEVICE_MEMORY_LIMIT_MB"


@pytest.fixture
def variables(tmp_path):
    """Runs a job on an 80 GiB card, and returns the variables that are about its GPU."""
    rig = Rig(tmp_path, "h100:1")
    assert rig.backend.node.devices[0].memory == 80 * GIB

    def run(**options):
        env = rig.backend.launches[job := rig.submit(**options)].env
        rig.end(job)
        return {k: v for k, v in env.items() if k.startswith(("DIBS_GPU", "XLA_", "TF_"))}

    return run


def test_a_frameworks_limit_leaves_room_in_the_part_for_the_cuda_context(variables):
    assert variables(gpus=0.25) == {
        "DIBS_GPU_FRACTION": "0.25",
        "DIBS_GPU_MEMORY": str(20 * GIB),
        "DIBS_GPU_ALLOCATOR_FRACTION": "0.2375",
        JAX: "0.2375",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        GROWTH: "true",
        TF_LIMIT: str(19 * 1024),
    }
    share = variables(gpu_share="5Gi")
    assert (share["DIBS_GPU_FRACTION"], share["DIBS_GPU_MEMORY"]) == ("0.063", str(5 * GIB))
    assert (share[JAX], share[TF_LIMIT]) == ("0.05", "4096")
    assert variables(gpus=0.001)[JAX] == "0.00049"


def test_a_job_with_whole_cards_gets_no_limits_and_one_without_gpus_nothing(variables):
    whole = {"DIBS_GPU_FRACTION": "1", "DIBS_GPU_MEMORY": str(80 * GIB)}
    assert variables(gpus=1, inherited_env={JAX: ".9"}) == whole | {JAX: ".9"}
    assert variables(gpus=0) == {}


@pytest.mark.parametrize(
    ("inherited", "stated", "expected"),
    [
        ({JAX: ".95", GROWTH: "false", TF_LIMIT: "0"}, {}, ("0.2375", None, "true", "19456")),
        ({JAX: ".1", TF_LIMIT: "1024"}, {}, (".1", None, "true", "1024")),
        ({JAX: "most"}, {}, ("0.2375", None, "true", "19456")),
        ({NEWER_JAX: ".95"}, {}, ("0.2375", None, "true", "19456")),
        ({}, {JAX: ".9", GROWTH: "false", TF_LIMIT: "0"}, (".9", None, "false", "0")),
        ({NEWER_JAX: ".1"}, {JAX: ".9"}, (".9", None, "true", "19456")),
        ({JAX: ".1"}, {NEWER_JAX: ".9"}, (None, ".9", "true", "19456")),
    ],
)
def test_a_stated_limit_wins_and_an_inherited_one_only_if_it_is_tighter(
    variables, inherited, stated, expected
):
    env = variables(gpus=0.25, inherited_env=inherited, env=stated)
    assert tuple(map(env.get, (JAX, NEWER_JAX, GROWTH, TF_LIMIT))) == expected


@pytest.mark.parametrize("gpus", [0, 0.5, 1])
def test_a_job_that_is_submitted_from_a_part_inherits_none_of_its_limits(variables, gpus):
    assert variables(gpus=gpus, inherited_env=variables(gpus=0.1)) == variables(gpus=gpus)
