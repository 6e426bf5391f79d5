"""A booking prefers the GPUs of the machine on which it is made, and exports no others."""

import sys

import pytest

from tests.support.workers import join


def on_host(name):
    """The command line, as it runs on a machine of that name."""
    rename = 'hostname "$0" && exec "$@"'
    return ["unshare", "--uts", "sh", "-c", rename, name, sys.executable, "-P", "-m", "dibs"]


@pytest.fixture
def roomy(roomy):
    """A booking works in /, where the lab does not look for what to end."""
    yield roomy
    for job in roomy.post("/api/v1/cancel", {"all": True})["jobs"]:
        roomy.wait(job["job_id"])


def book(lab, *flags, **options):
    """Returns the node that was booked, and what an `eval` of the output would set."""
    booked = lab.dibs("book", "--for", "1h", *flags, **options)
    *exports, news = booked.stdout.splitlines()
    assert ("this shell gets no variables" in booked.stderr) == (not exports)
    (node,) = lab.job(news.split()[1])["nodes"]
    return node, "".join(exports).rpartition(" ")[2]


def test_on_the_server_its_own_gpus_come_before_an_idle_workers(roomy):
    join(roomy, "w", "--shared-fs")
    own = roomy.get("/api/v1/nodes")["nodes"][0]["name"]
    assert book(roomy, "--devices", "1") == (own, "CUDA_VISIBLE_DEVICES=1")
    assert book(roomy, "--devices", "1") == ("w", "")
    assert roomy.json("book", "--for", "1h", "--target", "worker")["here"] is False


def test_on_a_worker_its_gpus_come_first_and_elsewhere_none_are_exported(roomy, needs):
    needs(roomy.spawn([*on_host("probe")[:6], "true"]).wait() == 0, "a UTS namespace")
    join(roomy, "idle", "--shared-fs", program=on_host("idle"))
    join(roomy, "desk", program=on_host("desk"))
    assert book(roomy, program=on_host("desk")) == ("desk", "CUDA_VISIBLE_DEVICES=0")
    assert book(roomy, "--target", "local", program=on_host("desk"))[1] == ""
    assert book(roomy, program=on_host("laptop")) == ("idle", "")


def test_a_whole_card_lifts_the_limits_that_an_earlier_part_left_in_the_shell(roomy):
    earlier = {"DIBS_GPU_FRACTION": "0.1", "DIBS_GPU_ALLOCATOR_FRACTION": "0.08"}
    printed = roomy.dibs("book", "--for", "1h", env=earlier).stdout
    assert printed.startswith("unset DIBS_GPU_ALLOCATOR_FRACTION DIBS_GPU_FRACTION; export CUDA")
