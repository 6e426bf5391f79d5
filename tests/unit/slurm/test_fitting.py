"""A request that was written for another site is fitted to the nodes that there are."""

import pytest

from dibs.model.errors import Invalid, Rejected
from dibs.slurm import features
from dibs.slurm.fitting import fit, needs_nodes
from tests.unit.slurm.test_request import request


def node(name, cpus, memory, gpus=0, card="", gigabytes=0, **more):
    gpu = {"name": card, "memory": gigabytes * 2**30, "fault": None, "outsider": None}
    return {
        "name": name,
        "place": "worker",
        "shared_fs": True,
        "labels": {},
        "resources": {"cpu": str(cpus), "memory": f"{memory}Gi"},
        "devices": [gpu | {"drained": None} for _ in range(gpus)],
    } | more


BIG = node("big1", 64, 512, 4, "NVIDIA A100-SXM4-80GB", 80, labels={"net": "ib"})
LAB = [
    node("head", 8, 32, resources={"cpu": "8", "memory": "32Gi", "matlab": "2"}),
    node("small", 16, 64, 2, "NVIDIA GeForce RTX 2080 Ti", 11),
    BIG,
    BIG | {"name": "big2"},
    node("far", 256, 2048, 8, "NVIDIA H100 NVL", 94, shared_fs=False),
]
PLAIN = {"gpus": 0, "cpus": 1}


@pytest.mark.parametrize(
    ("line", "fields", "remark"),
    [
        ("--gres gpu:A100:2 -c8 --mem 9G", {"gpus": "A100:2", "cpus": 8, "memory": "9216Mi"}, None),
        ("-G nvidia_a100-80gb:1", {"gpus": "nvidia_a100-80gb:1"}, None),
        ("-G a100l:1", {"gpus": "a100:1"}, "'a100l' is taken for NVIDIA A100-SXM4-80GB"),
        ("-G a100_40g", {"gpus": "a100:1", "gpu_memory": "40GB"}, "with at least 40GB"),
        ("-G rtx2080ti:1", {"gpus": "2080:1"}, "is taken for NVIDIA GeForce RTX 2080 Ti"),
        ("-c 128", {"cpus": 64}, "64 CPUs on a node, in place of 128"),
        ("-c 9999999999t", {"cpus": 64}, "64 CPUs on a node"),
        ("-c 32 --gres gpu:2080ti", {"gpus": "2080ti:1", "cpus": 16}, "16 CPUs"),
        ("-G 8", {"gpus": 4, "nodes": 2}, None),
        ("-n 100", {"cpus": 50, "nodes": 2}, None),
        ("-n 100 -N 1", {"cpus": 64}, "in place of 100"),
        ("-n 100 --gres gpu:1", {"gpus": 1, "cpus": 64}, "in place of 100"),
        ("-N 2 -G 3", {"gpus": 2, "nodes": 2}, "each of its nodes gets 2 GPUs"),
        ("-N 2 -n 1", {}, "1 node, one for each of its tasks"),
        ("--mem 0 --gres gpu:1", {"gpus": 1, "memory": "65536Mi"}, None),
        ("--mem 0 --gres gpu:3", {"gpus": 3, "memory": "524288Mi"}, None),
        ("--exclusive", {"cpus": 8, "node": ["head"]}, None),
        ("--exclusive --gres gpu:1", {"gpus": 2, "cpus": 16, "node": ["small"]}, None),
        ("--exclusive -N2 --gres gpu:1",
         {"gpus": 4, "cpus": 64, "nodes": 2, "node": ["big1", "big2"]}, None),
        ("-w big[1-2]", {"nodes": 2, "node": ["big1", "big2"]}, None),
        ("-w big[1-2] -N1", {"node": ["big1", "big2"]}, None),
        ("-x big[1-2] -c 32", {"cpus": 16, "exclude_node": ["big1", "big2"]}, "16 CPUs"),
        ("-C 'a100|v100'", {"node": ["big1", "big2"]}, None),
        ("-L matlab:2", {"resources": {"matlab": 2}}, None),
        ("--gres mps:25", {"gpus": 0.25}, None),
        ("--gres shard:2", {"gpus": 1}, "a shard has no size here"),
    ],
)  # fmt: skip
def test_a_request_becomes_what_the_nodes_can_give(line, fields, remark):
    made = fit(request(line), LAB)
    assert (made.fields, made.ignored) == (PLAIN | fields, {})
    assert [remark in each for each in made.remarks] == ([True] if remark else [])


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("-C haswell", "--constraint"),
        ("-L SCRATCH", "--licenses=SCRATCH"),
        ("--gres lscratch:10", "--gres=lscratch"),
        ("-x node[02-03]", "--exclude=node02, node03"),
    ],
)
def test_what_only_another_site_has_is_named_and_left_out(line, option):
    made = fit(request(line), LAB)
    assert (made.fields, list(made.ignored)) == (PLAIN, [option])
    assert needs_nodes(request(line))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--mem 600G", "asks for 600Gi on a node, and the most is 512Gi"),
        ("--mem 100G --gres gpu:2080ti:1", "the most is 64Gi"),
        ("--gres gpu:a10:1", "no GPU here is of the type 'a10'; ask for 2080, a100"),
        ("--gres gpu:h100:1", "no GPU here is of the type 'h100'"),
        ("-w big3", "there is no 'big3'; the nodes are head, small"),
    ],
)
def test_what_would_make_it_another_job_is_refused(line, cause):
    with pytest.raises((Invalid, Rejected), match=cause):
        fit(request(line), LAB)


def test_a_job_that_brings_its_files_may_use_a_node_without_them():
    made = fit(request("-G h100-80 -c 200"), LAB, portable=True)
    assert made.fields == {"gpus": "h100:1", "gpu_memory": "80GB", "cpus": 200}


def test_only_the_nodes_of_its_queue_count():
    made = fit(request("--exclusive --mem 0"), LAB, within={"big1", "big2"})
    assert made.fields == {"gpus": 4, "cpus": 64, "memory": "524288Mi"}


def test_tasks_get_fewer_cpus_each_where_the_jobs_nodes_share_one_machine():
    made = fit(request("-N2 --ntasks-per-node 2 -c 32 --gres gpu:2"), [BIG])
    assert (made.fields["cpus"], made.request.cpus_per_task) == (32, 16)


def test_a_whole_node_leaves_out_a_card_that_it_would_wait_for_for_ever():
    cards = [*BIG["devices"][:3], BIG["devices"][3] | {"fault": "GPU is lost"}]
    assert fit(request("--exclusive"), [BIG | {"devices": cards}]).fields["gpus"] == 3


def test_a_list_of_nodes_may_be_a_file(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfbig1 # the first\r\nbig2\r\nbig1\r\n")
    assert fit(request(f"-F {tmp_path}/hosts"), LAB).fields["node"] == ["big1", "big2"]


@pytest.mark.parametrize(
    ("constraint", "is_met"),
    [
        ("gpu", True),
        ("IB&a100-80g", True),
        ("ib,v100", False),
        ("[v100|a100]", True),
        ("a100-96gb", False),
        ("net|v100&intel", False),
        ("net|(v100&intel)", True),
        ("a100*2", True),
    ],
)
def test_a_constraint_is_read_from_left_to_right(constraint, is_met):
    assert features.meets(BIG, constraint) is is_met
