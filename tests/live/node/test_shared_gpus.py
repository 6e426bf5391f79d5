"""Real jobs that share faked cards, overuse them, trespass on them and leave them idle."""

import os
import sys
from contextlib import suppress

import pytest

from dibs.node.keeper.gpu_locks import lock_path
from tests.support.fakes.nvml import MIB, FakeNvml, card
from tests.support.lab import Lab, eventually, read_pid
from tests.support.web.browser import Tab, chromium, find_chromium
from tests.support.web.pages import audit, shows
from tests.support.workers import QUICK, Worker

GIB = 1024 * MIB
UNTIL_GATE = "until [ -e gate ]; do sleep 0.1; done"


class Machine:
    """Two cards of 80 GiB, and what NVML says runs on them."""

    def __init__(self, path):
        self.nvml = FakeNvml(path)
        self.cards = [card(bus=bus, memory=80 * GIB, reserved=500 * MIB) for bus in (1, 2)]
        self.show({})

    def show(self, *held, busy=()):
        """Each of `held` has the GiB of each process on a card. The pids in `busy` are at work."""
        self.nvml.set(
            *(
                one
                | {"pids": [[pid, gib * GIB] for pid, gib in on_it.items()]}
                | {"used": sum(on_it.values()) * GIB, "busy": 50 * any(p in busy for p in on_it)}
                | {"activity": [[pid, 50] for pid in on_it if pid in busy]}
                for one, on_it in zip(self.cards, (*held, {}), strict=False)
            )
        )


@pytest.fixture
def machine(tmp_path):
    yield (made := Machine(tmp_path / "nvml.json"))
    for one in made.cards:
        with suppress(FileNotFoundError):
            os.unlink(lock_path(one["uuid"]))


def begin(lab, name, **options):
    """Starts a job, and returns it with the pid of a daemon of its own, which has no variables."""
    script = f"(setsid env -i sleep 999 & echo $! > {name}); {UNTIL_GATE}"
    return lab.shell(script, **options), read_pid(lab.work / name)


def gpus(lab):
    nodes = lab.get("/api/v1/nodes")["nodes"]
    return [device for node in nodes for device in node["devices"]]


@pytest.mark.parametrize("place", ["local", "worker"])
def test_an_overuser_is_warned_keeps_others_off_and_goes_when_it_takes_a_promise(
    idle, machine, place
):
    def restart():
        if worker:
            worker.kill()
            worker.start()
        else:
            lab.kill()
            lab.start(gpus=None, program=machine.nvml.program)

    lab, worker, on_0 = idle, None, {"devices": [0], "target": place}
    if place == "worker":
        lab.start("--no-local-jobs").limits(**QUICK | {"worker_timeout_seconds": 60})
        flags = "--persistent", "--shared-fs"
        worker = Worker(lab, "w", *flags, gpus=None, program=machine.nvml.program).start()
    else:
        lab.start(gpus=None, program=machine.nvml.program)
    greedy, first = begin(lab, "greedy", gpus=0.25, **on_0)
    modest, second = begin(lab, "modest", gpus=0.5, **on_0)
    machine.show({first: 30, second: 10}, busy=[second])
    (warning,) = eventually(lambda: lab.job(greedy)["warnings"])
    assert "it held 30Gi of GPU 0" in warning
    eventually(lambda: [use["memory_used"] for use in lab.job(greedy)["gpu_use"]] == [30 * GIB])
    eventually(lambda: lab.get("/api/v1/usage")["usage"][0]["idle_gpu_hours"])
    assert lab.job(modest)["gpu_use"][0]["idle_seconds"] is None

    restart()
    late = lab.submit("true", gpus=0.25, **on_0)
    eventually(lambda: gpus(lab)[0]["overdrawn_fraction"] == 0.13 and lab.status(late) == "pending")
    assert (gpus(lab)[0]["outsider"], lab.job(greedy)["warnings"]) == (None, [warning])

    machine.show({first: 45, second: 10}, busy=[second])
    error = lab.wait(greedy, "failed")["error_message"]
    assert "it held 45Gi of GPU 0" in error
    assert "its part is 20Gi" in error
    assert lab.status(late) != "completed"
    machine.show({second: 10}, busy=[second])
    lab.wait(late, "completed")

    machine.show({second: 10, os.getpid(): 65}, busy=[second])
    eventually(lambda: f"process {os.getpid()} " in (gpus(lab)[0]["outsider"] or ""))
    assert gpus(lab)[0]["free_fraction"] == 0
    lab.open_gate()
    events = lab.wait(modest, "completed")["events"]
    assert "warning" not in [event["kind"] for event in events]


def test_a_part_is_looked_at_again_before_its_launch_and_four_quarters_fit(idle, machine):
    lab = idle.start(gpus=None, program=machine.nvml.program, env={"FAKE_NVML_SECONDS": 3600})
    pids = [begin(lab, f"job{n}", gpus=0.25, devices=[0])[1] for n in range(3)]
    machine.show(dict.fromkeys(pids, 20))
    lab.wait(lab.submit("true", gpus=0.25, devices=[0]), "completed")
    lab.kill()  # the next server has seen no job end, and so waits for no memory to be freed
    lab.start(gpus=None, program=machine.nvml.program, env={"FAKE_NVML_SECONDS": 3600})
    machine.show(dict.fromkeys(pids, 22))
    job = lab.submit("true", gpus=0.25, devices=[0])
    eventually(lambda: "its part is not free" in str(lab.job(job)["events"]))
    assert lab.status(job) == "pending"


def test_the_parts_of_two_queues_never_share_a_card(idle, machine):
    other = Lab(idle.folder / "other")
    try:
        for lab in (idle, other):
            lab.start(gpus=None, program=machine.nvml.program, env={"FAKE_NVML_SECONDS": 1})
        begin(idle, "first", gpus=0.25, devices=[0])
        second = other.submit("true", gpus=0.25, devices=[0])
        eventually(lambda: "another dibs queue" in str(other.job(second)["waiting"]))
        idle.open_gate()
        assert len(other.wait(second, "completed")["attempts"]) == 1
    finally:
        other.close()


def test_a_trespasser_is_named_to_those_who_may_see_it_and_its_owner_is_told(team, machine):
    lab = team.restart(gpus=None, program=machine.nvml.program)
    lab.limits(job_visibility="own")
    ada, bob = lab.add_user("ada"), lab.add_user("bob")
    holder, holders_pid = begin(bob, "holder", devices=[0])
    job, pid = begin(ada, "trespasser")
    following = ada.popen("logs", "-f", job)
    machine.show({holders_pid: 5, pid: 1}, {pid: 1}, busy=[holders_pid])
    eventually(lambda: [gpu["trespassers"] for gpu in gpus(lab)] == [[job], [job]])
    assert f"GPU 0: job {job} computes on it, and was not given it" in lab.dibs("status").stdout
    assert "GPU 1: someone else's job computes on it" in bob.dibs("status").stdout
    assert job not in str(bob.get("/api/v1/status")) + str(gpus(bob))

    said = "it computed on GPU 0, 1, which it was not given"
    assert f"{job} has a warning: {said}" in following.stderr.readline()
    for command in (["show", job], ["list"]):
        assert said in " ".join(ada.dibs(*command, env={"COLUMNS": 300}).stdout.split())
    assert bob.job(holder)["warnings"] == []
    machine.show({holders_pid: 5})
    eventually(lambda: [gpu["trespassers"] for gpu in gpus(lab)] == [[], []])


def test_an_idle_job_makes_way_under_its_queues_timeout_and_its_hours_are_shown(idle, machine):
    lab = idle.start(gpus=None, program=machine.nvml.program)
    lab.dibs("queue", "create", "strict", "--idle-timeout", "1s")
    assert "dibs/idle-timeout: 1s" in lab.dibs("queue", "get", "strict", "-o", "yaml").stdout
    lazy, first = begin(lab, "lazy", gpus=0.5, queue="strict", devices=[0])
    busy, second = begin(lab, "busy", gpus=0.5, queue="strict", devices=[0])
    machine.show({first: 5, second: 5}, busy=[second])
    eventually(lambda: lab.job(busy)["gpu_use"][0]["utilization_percent"])
    waiting = lab.submit(sys.executable, "-c", "", gpus=0.5, devices=[0])
    assert "the idle_timeout of queue strict is 1s" in lab.wait(lazy, "failed")["error_message"]
    machine.show({second: 5}, busy=[second])
    lab.wait(waiting, "completed")
    assert lab.status(busy) == "running"
    (total, *_) = lab.json("usage", "--by", "queue")
    assert 0.5 / 3600 <= total["idle_gpu_hours"] <= total["gpu_hours"]
    (charted, *_) = lab.get("/api/v1/dashboard/usage", by="queue")["usage"]
    assert charted["idle_gpu_hours"] == pytest.approx(total["idle_gpu_hours"], abs=1e-3)


@pytest.mark.sqlite_only
def test_the_dashboard_names_a_trespasser_and_shows_warnings_and_idle_hours(team, machine, needs):
    needs(find_chromium(), "chromium")
    lab = team.restart(gpus=None, program=machine.nvml.program)
    admin = lab.add_user("ada", "admin")
    job, pid = begin(admin, "trespasser", gpus=0.5, devices=[0])
    machine.show({pid: 50}, {pid: 1})
    eventually(lambda: len(lab.job(job)["warnings"]) == 2)
    with chromium() as browser:
        page = (tab := Tab(browser, lab.url)).sign_in(admin.token)
        shows(page, f"Job {job} computes on GPU 1 of")
        audit(page)
        shows(tab.go(f"jobs/{job}"), "Warning: It held 50Gi of GPU 0, where its part is 40Gi")
        shows(tab.go("admin/usage"), "Of which idle")
        tab.check()
