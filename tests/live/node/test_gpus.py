"""A real server on faked NVML, and on simulated GPUs."""

import os
import sys
from contextlib import suppress

import pytest

from dibs.node.keeper.gpu_locks import lock_path
from tests.support.fakes.nvml import MIB, FakeNvml, card, mig_slice
from tests.support.lab import ROOT, Lab, eventually, read_pid
from tests.support.workers import Worker


@pytest.fixture
def nvml(tmp_path):
    fake = FakeNvml(tmp_path / "nvml.json")
    yield fake
    for one in fake.cards:
        for device in (one, *one.get("slices", [])):
            with suppress(FileNotFoundError):
                os.unlink(lock_path(device["uuid"]))


def start(lab, nvml, **env):
    lab.start(gpus=None, program=nvml.program, env=env)
    return lab


def devices(lab):
    return lab.get("/api/queue/stats")["local"]["devices"]


def granted(lab, **options):
    return lab.environment_of(**options)["CUDA_VISIBLE_DEVICES"]


def test_without_a_driver_the_status_says_why_and_other_jobs_run(idle, nvml):
    nvml.set(driver=False)
    lab = start(idle, nvml)
    assert "none; no NVIDIA driver: Driver Not Loaded" in lab.dibs("status").stdout
    assert "no NVIDIA driver" in lab.dibs("submit", "-g", "1", "--", "true", code=1).stderr
    assert "no GPUs" not in lab.dibs("run", "--", "true").stderr


def test_a_job_runs_on_the_card_that_the_status_shows(idle, nvml):
    nvml.set(card("NVIDIA H100", bus=9), card("Tesla T4", bus=2))
    lab = start(idle, nvml)
    assert [device["name"] for device in devices(lab)] == ["Tesla T4", "NVIDIA H100"]
    env = lab.environment_of(gpus="t4:1", env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("0", "PCI_BUS_ID")


def test_four_mig_slices_take_four_jobs_by_uuid(idle, nvml):
    slices = [mig_slice() for _ in range(4)]
    nvml.set(card(slices=slices))
    lab = start(idle, nvml)
    script = "echo $CUDA_VISIBLE_DEVICES; until [ -e gate ]; do sleep 0.1; done"
    jobs = [lab.shell(script, gpus=1) for _ in range(5)]
    assert lab.reason(jobs[4]) == "gpus_busy"
    lab.open_gate()
    assert [lab.output(job).strip() for job in jobs[:4]] == [one["uuid"] for one in slices]


def test_a_server_under_one_uuid_uses_just_that_gpu(idle, nvml):
    cards = [card(bus=bus) for bus in range(3)]
    nvml.set(*cards)
    lab = start(idle, nvml, CUDA_VISIBLE_DEVICES=cards[2]["uuid"])
    assert [device["uuid"] for device in devices(lab)] == [cards[2]["uuid"]]
    assert granted(lab, gpus=1) == "2"


def test_a_gpu_with_an_outside_process_is_not_handed_out_until_it_leaves(idle, nvml):
    first, second = card(bus=1), card(bus=2)
    nvml.set(first | {"pids": [os.getpid()]}, second)
    lab = start(idle, nvml)
    assert f"outside dibs  process {os.getpid()}" in lab.dibs("status").stdout
    assert granted(lab, gpus=1) == "1"
    both = lab.submit("true", gpus=2)
    assert f"GPU 0: in use by process {os.getpid()}" in lab.dibs("why", both).stdout
    nvml.set(first, second)
    assert lab.wait(both)["status"] == "completed"


def test_an_outside_process_that_came_since_the_last_look_is_caught_at_launch(idle, nvml):
    first, second = card(bus=1), card(bus=2)
    nvml.set(first, second)
    lab = start(idle, nvml, FAKE_NVML_SECONDS=3600)
    nvml.set(first | {"pids": [os.getpid()]}, second)
    job_id = lab.shell("echo $CUDA_VISIBLE_DEVICES $DIBS_ATTEMPT", gpus=1)
    assert lab.output(job_id) == "1 1\n"
    assert f"job {job_id}: allocation of GPUs [0] failed" in lab.server_output


def test_a_jobs_own_use_is_sampled_and_is_not_taken_for_an_outsiders(idle, nvml):
    only = card()
    nvml.set(only)
    lab = start(idle, nvml)
    job_id = lab.shell("echo $$ > pid; sleep 999", gpus=1)
    pid = read_pid(lab.work / "pid")
    nvml.set(only | {"pids": [pid], "busy": 87, "used": 2**30})
    eventually(lambda: lab.job(job_id)["gpu_use"][0]["utilization_percent"] == 87)
    assert "87%, 1Gi" in lab.dibs("show", job_id).stdout
    lab.kill()
    start(lab, nvml)
    assert [(d["job_id"], d["outsider"]) for d in devices(lab)] == [(job_id, None)]
    nvml.set(only | {"pids": [pid], "busy": 0})
    eventually(lambda: "idle for" in lab.dibs("status").stdout)


def test_a_card_that_falls_off_is_taken_out_and_the_rest_go_on(idle, nvml):
    first, second = card(bus=1), card(bus=2)
    nvml.set(first, second)
    lab = start(idle, nvml)
    nvml.set(first | {"error": "GPU_IS_LOST"}, second)
    eventually(lambda: devices(lab)[0]["fault"] == "GPU is lost")
    assert granted(lab, gpus=1) == second["uuid"]
    assert lab.reason(lab.submit("true", gpus=2)) == "gpus_unavailable"


def test_a_running_job_keeps_its_card_when_the_indices_change(idle, nvml):
    held, added = card(bus=5), card(bus=1)
    nvml.set(held)
    lab = start(idle, nvml)
    job_id = lab.shell("echo $$ > pid; sleep 999", gpus=1)
    read_pid(lab.work / "pid")
    lab.kill()
    nvml.set(added, held)
    assert [device["job_id"] for device in devices(start(lab, nvml))] == [None, job_id]


@pytest.mark.parametrize("seconds", [0.1, 20])
def test_two_servers_never_hand_out_the_same_card(idle, nvml, seconds):
    nvml.set(card())
    other = Lab(idle.folder / "other")
    try:
        start(idle, nvml), start(other, nvml, FAKE_NVML_SECONDS=seconds)
        idle.shell("echo $$ > pid; until [ -e gate ]; do sleep 0.1; done", gpus=1)
        pid = read_pid(idle.work / "pid")
        idle.kill()  # the lock is the keeper's
        second = other.shell(f"[ ! -e /proc/{pid} ]", gpus=1)
        eventually(lambda: other.reason(second) == "gpus_unavailable")
        assert "in use by another dibs queue" in other.dibs("why", second).stdout
        idle.open_gate()
        assert len(other.wait(second, "completed")["attempts"]) == 1
    finally:
        other.close()


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ({"gpus": 2}, "0,1"),
        ({"gpus": "V100:2"}, "2,3"),
        ({"gpus": 3}, "0,1,2"),
        ({"gpus": 2, "gpu_memory": "80GB"}, "0,1"),
        ({"devices": "3,0"}, "3,0"),
        ({"devices": [3], "any_gpu": True}, "0"),
        ({"resources": {"nvidia.com/v100": 1}}, "2"),
    ],
)
def test_a_job_gets_the_gpus_that_it_describes(shared, options, gpus):
    assert granted(shared, **options) == gpus


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("-g", "5"), "it needs 5 GPUs"),
        (("-g", "a10:1"), "it needs 1 a10 GPU"),
        (("-g", "3", "--gpu-memory", "40GB"), "3 GPUs with 37.3Gi"),
        (("--devices", "4"), "it needs GPU [4]"),
        (("--cpus", "9999"), "it needs 9999 cpu"),
        (("--memory", "9Pi"), "it needs 9Pi memory"),
        (("--resource", "licence=1"), "has none"),
    ],
)
def test_a_job_that_can_never_fit_is_refused_with_the_reason(shared, flags, cause):
    before = shared.get("/api/v1/jobs")["total"]
    assert cause in shared.dibs("submit", *flags, "--", "true", code=1).stderr
    assert shared.get("/api/v1/jobs")["total"] == before


def test_amd_gpus_are_granted_through_rocr(idle):
    lab = idle.start(gpus="mi300x:3")
    env = lab.environment_of(devices=[2, 1], env={"HIP_VISIBLE_DEVICES": "0"})
    assert (env["ROCR_VISIBLE_DEVICES"], env["CUDA_VISIBLE_DEVICES"]) == ("2,1", "0,1")
    assert "HIP_VISIBLE_DEVICES" not in env
    assert lab.environment_of()["ROCR_VISIBLE_DEVICES"] == ""


def test_a_driver_that_hangs_takes_the_gpus_out_until_it_answers(idle, nvml):
    only = card()
    nvml.set(only)
    lab = start(idle, nvml, FAKE_NVML_PATIENCE=2)
    nvml.set(only | {"hangs": True})
    job_id = lab.submit("true", gpus=1)
    eventually(lambda: "the GPU driver does not answer" in lab.dibs("why", job_id).stdout)
    lab.kill()
    assert start(lab, nvml, FAKE_NVML_PATIENCE=0.5).output(lab.submit("echo", "on")) == "on\n"
    nvml.set(only)
    assert len(lab.wait(job_id, "completed")["attempts"]) == 1


def test_a_card_with_an_xid_takes_no_more_jobs_until_it_is_resumed(idle, nvml):
    broken, sound = card(bus=1), card(bus=2)
    nvml.set(broken, sound)
    lab = idle.start(gpus=None, program=nvml.program, env={"FAKE_NVML_SECONDS": 3600})
    lab.limits(local_job_max_concurrent=1)
    lab.shell("echo $$ > pid; until [ -e gate ]; do sleep 0.1; done; exit 1", gpus=1)
    read_pid(lab.work / "pid")
    waiting = [lab.shell("echo $CUDA_VISIBLE_DEVICES", gpus=1) for _ in range(3)]
    nvml.set(broken | {"xids": [48]}, sound)
    lab.open_gate()
    assert [lab.output(job).strip() for job in waiting] == [sound["uuid"]] * 3
    assert 0 not in nvml.open_cards

    both, node = lab.submit("true", gpus=2), lab.get("/api/v1/status")["local"]["node"]
    said = "GPU 0: Xid 48 (a double-bit ECC error)"
    assert said in lab.dibs("status").stdout
    assert said in lab.dibs("why", both).stdout
    doctor = " ".join(lab.dibs("doctor", code=None).stdout.split())
    assert "GPU 0 (Xid 48" in doctor
    assert f"dibs node resume {node} --gpu 0" in doctor
    assert "takes jobs" in lab.dibs("node", "resume", node, "--gpu", 0).stdout
    assert lab.wait(both)["status"] == "completed"


def test_a_workers_card_is_out_until_the_reset_that_its_driver_asks_for(lab, nvml):
    only = card(recovery_action=1)
    nvml.set(only)
    Worker(lab, "w", "--persistent", gpus=None, program=nvml.program).start()
    job_id = lab.submit("true", gpus=1, target="worker")
    assert "GPU 0: the driver asks for a reset" in lab.dibs("node", "list").stdout
    assert "stays out" in lab.dibs("node", "resume", "w", "--gpu", 0, code=1).stderr
    nvml.set(only | {"recovery_action": 0})
    assert lab.wait(job_id)["status"] == "completed"
    eventually(lambda: nvml.open_cards == [], "NVML to be shut down")


@pytest.mark.parametrize("drains", [True, False])
def test_the_next_job_waits_for_the_memory_of_the_last_to_be_freed(idle, nvml, drains):
    only = card()
    nvml.set(only)
    lab = start(idle, nvml, FAKE_NVML_DRAIN=600 if drains else 0.3)
    first = lab.shell("echo $$ > pid; until [ -e gate ]; do sleep 0.1; done", gpus=1)
    read_pid(lab.work / "pid")
    nvml.set(only | {"used": 70_000 * MIB})
    second = lab.submit("test", "-e", "freed", gpus=1)
    lab.open_gate()
    lab.wait(first)
    if drains:
        eventually(lambda: devices(lab)[0]["memory_used"], "a look at the card after its job")
        assert devices(lab)[0]["outsider"] is None
    else:
        eventually(lambda: "in use by an unseen process" in lab.dibs("why", second).stdout)
    lab.open_gate("freed")
    nvml.set(only)
    assert lab.wait(second)["status"] == "completed"
    assert ("allocation of GPUs" in lab.server_output) is not drains


def test_the_check_on_real_cards_says_what_it_lacks_and_does_not_pass(idle):
    check = [sys.executable, ROOT / "tests" / "checks" / "real-gpu"]
    said = idle.dibs(
        program=check, env={"PATH": idle.work, "PYTHON": sys.executable}, code=2
    ).stderr
    assert "an NVIDIA card and its driver: there is no nvidia-smi" in said
    assert "Python" not in said


def test_a_workers_card_is_rested_when_unlike_jobs_fail_on_it(lab):
    worker = Worker(lab, "w", "--persistent", "--shared-fs").start()
    lab.gated(devices=[1], target="worker")
    script = 'until [ -e ../go ]; do sleep 0.1; done; [ "$CUDA_VISIBLE_DEVICES" != 0 ]'
    jobs = []
    for nth in range(4):
        (folder := lab.work / f"project-{nth}").mkdir()
        jobs.append(lab.shell(script, gpus=1, target="worker", cwd=str(folder)))
    lab.open_gate("go")
    assert [lab.wait(job)["status"] for job in jobs[:3]] == ["failed"] * 3
    assert "GPU 0: rested for 10m: 3 unlike jobs" in lab.dibs("why", jobs[3]).stdout
    lab.open_gate()
    assert lab.wait(jobs[3])["status"] == "completed"
    assert worker.view["devices"][0]["fault"].endswith(f"the last was {jobs[2]}")
