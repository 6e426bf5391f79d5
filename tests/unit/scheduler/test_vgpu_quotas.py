"""Volcano's quotas on virtual GPUs do what they say."""

import pytest

from dibs.control.queues import apply
from dibs.manifests.queues import manifest_of, read_manifests
from dibs.model.errors import Rejected
from tests.support.rig import Rig

NUMBER, MEMORY, CORES, PERCENTAGE = (
    f"volcano.sh/vgpu-{name}" for name in ("number", "memory", "cores", "memory-percentage")
)


def with_queues(tmp_path, gpus="h100:2", **specs):
    rig = Rig(tmp_path, gpus, min_runtime_seconds=0)
    text = "\n---\n".join(
        str({"kind": "Queue", "metadata": {"name": name}, "spec": spec})
        for name, spec in specs.items()
    )
    rig.warnings = rig.run(apply.apply, read_manifests(text, "the test"), False).warnings
    return rig


@pytest.mark.parametrize(
    ("capability", "asked", "started"),
    [
        ({NUMBER: "3"}, {"gpus": 0.1}, 3),
        ({NUMBER: "1"}, {"gpus": 1}, 1),
        ({MEMORY: "40960"}, {"gpus": 0.25}, 2),
        ({MEMORY: "15360"}, {"gpu_share": "5Gi"}, 3),
        ({MEMORY: "100k"}, {"gpus": 1}, 1),
        ({CORES: "150"}, {"gpus": 0.5}, 3),
        ({PERCENTAGE: "50"}, {"gpu_share": "8Gi"}, 5),
        ({NUMBER: "4", CORES: "200", MEMORY: "20480"}, {"gpus": 0.1}, 2),
    ],
)
def test_a_capability_holds_under_its_own_name(tmp_path, capability, asked, started):
    rig = with_queues(tmp_path, q={"capability": capability})
    jobs = [rig.submit(queue="q", **asked) for _ in range(started + 1)]
    rig.restart()
    assert rig.statuses(*jobs) == ["running"] * started + ["pending"]
    reason = rig.state.scheduler.explain(jobs[-1])
    assert (reason.code, [*capability][-1] in reason.message) == ("capability", True)
    assert rig.statuses(rig.submit(queue="q", gpus=0), rig.submit(gpus=0.1)) == ["running"] * 2
    rig.end(jobs[0])
    assert rig.statuses(jobs[-1]) == ["running"]


def test_a_job_above_a_capability_is_refused(tmp_path):
    rig = with_queues(tmp_path, q={"capability": {MEMORY: 20480}})
    with pytest.raises(Rejected, match=f"needs 40960 {MEMORY}, and the capability .* is 20480"):
        rig.submit(queue="q", gpus=0.5)
    with pytest.raises(Rejected, match="--gpu-share 5GB"):
        rig.submit(gpus=0, resources={MEMORY: 3000})


@pytest.mark.parametrize("gpus", ["h100:1,t4:1", "t4:1,h100:1"])
def test_a_job_takes_the_card_that_its_quota_of_memory_has_room_for(tmp_path, gpus):
    rig = with_queues(tmp_path, gpus, q={"capability": {MEMORY: 20480}})
    first, second = rig.submit(queue="q"), rig.submit(queue="q")
    assert rig.backend.launches[first].devices[0].memory == 16 * 2**30
    assert MEMORY in rig.state.scheduler.explain(second).message


@pytest.mark.parametrize("deserved", [{MEMORY: 81920}, {CORES: 100, NUMBER: 10}, {NUMBER: 1}])
def test_a_queue_reclaims_what_it_deserves_and_no_more(tmp_path, deserved):
    rig = with_queues(tmp_path, a={"deserved": deserved}, b={"deserved": deserved, "weight": 9})
    halves = [rig.submit(queue="b", gpus=0.5) for _ in range(4)]
    assert rig.state.scheduler.borrowers() == set(halves[2:])
    claimants = [rig.submit(queue="a", gpus=0.5) for _ in range(3)]
    for victim in rig.backend.stops:
        rig.end(victim, signal=15)
    assert len(rig.backend.stops) == 2
    assert rig.statuses(*claimants) == ["running", "running", "pending"]


def test_a_guarantee_keeps_its_part_free(tmp_path):
    rig = with_queues(tmp_path, q={"guarantee": {"resource": {MEMORY: 40960}}})
    others = [rig.submit(gpus=0.5) for _ in range(4)]
    own = rig.submit(queue="q", gpus=0.5)
    assert rig.statuses(*others, own) == ["running"] * 3 + ["pending", "running"]


def test_the_quotas_are_written_back_as_stated_and_bytes_get_a_warning(tmp_path):
    spec = {"deserved": {CORES: "50", MEMORY: "3000"}, "capability": {MEMORY: "40Gi", NUMBER: "2"}}
    rig = with_queues(tmp_path, q=spec)
    assert manifest_of(rig.state.queues["q"])["spec"].items() >= spec.items()
    assert f"queue q: {MEMORY} counts MiB, so 40Gi limits nothing; write 40960" in rig.warnings
