"""What becomes of a job, and of its output, when its keeper is killed."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.lab import eventually, is_alive, read_pid
from tests.support.workers import QUICK, join

SAVES = """
import os, signal, sys, time
def save(*_):
    for step in range(30_000):  # more than a pipe holds
        print("saving", step)
    print("saved")
    sys.exit()
signal.signal(signal.SIGTERM, save)
time.sleep(0.1)
open("pid", "w").write(str(os.getpid()))
while True:
    print("training")
    time.sleep(0.001)
"""


@pytest.mark.parametrize("server_is_up", [True, False])
def test_a_chatty_job_saves_and_keeps_its_output(lab, server_is_up):
    lab.limits(max_attempts=1)
    job_id = lab.submit(sys.executable, "-c", SAVES)
    pid = read_pid(lab.work / "pid")
    if not server_is_up:
        lab.kill()
    psutil.Process(pid).parent().kill()
    eventually(lambda: not is_alive(pid))
    if not server_is_up:
        lab.start()
    assert "its keeper was killed" in lab.wait(job_id)["error_message"]
    assert lab.log(job_id).endswith(b"saving 29999\nsaved\n")


def fenced_family(lab):
    """An agent, and the processes of a fenced job on it that ignore every signal that they can."""
    worker = join(lab, "w")
    helper = "setsid sh -c 'echo $$ > helper; exec sleep 600'"
    script = f"trap '' TERM HUP IO; {helper} & echo $$ > main; wait"
    lab.shell(script, target="worker", fence=True, grace=600)
    return worker, read_pid(lab.work / "main"), read_pid(lab.work / "helper")


def test_a_fenced_job_dies_with_its_keeper_though_its_agent_is_gone(team):
    worker, main, helper = fenced_family(team)
    worker.kill()
    psutil.Process(main).parent().kill()
    eventually(lambda: not (is_alive(main) or is_alive(helper)))


def await_lifelines(keeper, count):
    """Both ends of a process group's pipe are set to signal it."""

    def armed():
        notes = [path.read_text() for path in Path(f"/proc/{keeper.pid}/fdinfo").iterdir()]
        return sum(bool(int(note.split()[3], 8) & os.O_ASYNC) for note in notes)

    def has_them():
        with suppress(FileNotFoundError):
            return armed() == 2 * count

    eventually(has_them, "the keeper to see the job's process groups")


def test_a_fenced_job_dies_though_no_process_of_dibs_is_left_on_its_machine(team):
    worker, main, helper = fenced_family(team)
    await_lifelines(keeper := psutil.Process(main).parent(), 2)
    spawner = keeper.ppid()
    worker.kill()
    os.kill(spawner, signal.SIGKILL)
    eventually(lambda: not is_alive(spawner))
    assert is_alive(main)
    keeper.kill()
    eventually(lambda: not (is_alive(main) or is_alive(helper)))


def test_a_fenced_job_dies_with_its_lease_though_its_keeper_is_suspended(team):
    team.limits(**QUICK)
    worker, main, helper = fenced_family(team)
    await_lifelines(keeper := psutil.Process(main).parent(), 2)
    keeper.suspend()
    worker.kill()
    eventually(lambda: not (is_alive(main) or is_alive(helper)))


def test_the_spawner_ends_after_the_server_and_the_last_job(lab):
    lab.shell("echo $$ > pid; until [ -e gate ]; do sleep 0.1; done")
    spawner = psutil.Process(read_pid(lab.work / "pid")).parent().ppid()
    lab.stop()
    assert is_alive(spawner)
    lab.open_gate()
    eventually(lambda: not is_alive(spawner))
