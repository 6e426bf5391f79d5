"""The order in which a job's processes get the stop signal."""

import gzip
import os
import shutil
import signal
import sys
import time

import psutil
import pytest

from tests.support.lab import Lab, eventually, is_alive, read_pid
from tests.support.workers import join

pytestmark = pytest.mark.xdist_group("stopping")  # they share a server

# It follows the recipe of the docs, and cannot save without its helper or its output.
TRAINER = """
import os, signal, subprocess, sys, time
told = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: told.append(number))
dies = "import signal, time; signal.signal(15, lambda *_: exit()); print(); time.sleep(999)"
helper = subprocess.Popen([sys.executable, "-uc", dies], stdout=subprocess.PIPE)
helper.stdout.readline()
name = "".join(sys.argv[1:])
open(f"pid{name}", "w").write(str(os.getpid()))
while not told:
    time.sleep(0.01)
time.sleep(0.3)
while os.path.exists("slow"):
    time.sleep(0.01)
print("x" * 99_999)  # more than a pipe holds
if helper.poll() is None:
    print("saved")
    open(f"saved{name}", "w").write(str(told))
"""
WRAPPERS = {
    "steps.py": "subprocess.run(TRAIN); open('next', 'w')",
    "relay.py": (
        "child = subprocess.Popen(TRAIN, stdout=subprocess.PIPE, text=True)\n"
        "for line in child.stdout: print(line, end='')\n"
        "open('next', 'w')"
    ),
    "forward.py": (
        "signal.signal(15, lambda *_: child.terminate())\n"
        "child = subprocess.Popen(TRAIN); child.wait()"
    ),
    "timeout.py": "subprocess.run(TRAIN, timeout=999); open('next', 'w')",
    "polls.py": "p = subprocess.Popen(TRAIN)\nwhile p.poll() is None: pass\nopen('next', 'w')",
    "awaits.py": (
        "import asyncio\n"
        "async def main(): await (await asyncio.create_subprocess_exec(*TRAIN)).wait()\n"
        "asyncio.run(main()); open('next', 'w')"
    ),
    "pool.py": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "list(ThreadPoolExecutor(1).map(subprocess.run, [TRAIN, ['touch', 'next']]))"
    ),
    "forks.py": (
        "import multiprocessing.connection, runpy\n"
        "child = multiprocessing.Process(target=runpy.run_path, args=TRAIN[1:]); child.start()\n"
        "multiprocessing.connection.wait([child.sentinel]); open('next', 'w')"
    ),
    "relays_in_a_thread.py": (
        "import threading\n"
        "child = subprocess.Popen(TRAIN, stdout=subprocess.PIPE, text=True)\n"
        "threading.Thread(target=sys.stdout.writelines, args=[child.stdout]).start()\n"
        "child.wait(); open('next', 'w')"
    ),
    "flag.py": "signal.signal(15, lambda *_: None); subprocess.run(TRAIN)",
    "flag_and_timeout.py": "signal.signal(15, lambda *_: None); subprocess.run(TRAIN, timeout=999)",
    "exit_and_capture.py": (
        "signal.signal(15, lambda *_: exit(143))\n"
        "child = subprocess.Popen(TRAIN, stdout=subprocess.PIPE, text=True)\n"
        "try: sys.stdout.writelines(child.stdout)\n"
        "finally: child.kill()"
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("stopping")).start()
    lab.limits(cpu_job_max_concurrent=None, cancel_settle_seconds=0)
    yield lab
    lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output


def write_scripts(folder):
    (folder / "train.py").write_text(TRAINER)
    for name, text in WRAPPERS.items():
        head = "import signal, subprocess, sys\nTRAIN = [sys.executable, 'train.py']\n"
        (folder / name).write_text(head + text)
    (folder / "Makefile").write_text("all:\n\tpython train.py\n\ttouch next\n")


@pytest.fixture
def lab(server):
    server.work = server.folder / f"work-{len(os.listdir(server.folder))}"
    server.work.mkdir()
    write_scripts(server.work)
    return server


def start(lab, line, shell="bash", **options):
    """With so long a grace, a stop that waits it out fails the test."""
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    return lab.submit(shell, "-c", line, **{"grace": "10m", "env": env} | options)


def stop(lab, job_id, ready="pid"):
    read_pid(lab.work / ready)
    lab.cancel(job_id)
    return lab.wait(job_id)


@pytest.mark.parametrize(
    ("shell", "line"),
    [
        ("sh", "exec python train.py"),
        ("sh", "python train.py; touch next"),
        ("bash", "python train.py && touch next"),
        ("zsh", "python train.py; touch next"),
        ("fish", "python train.py; touch next"),
        ("bash", "for n in 1 2; do (python train.py; touch next); done"),
        ("bash", "python train.py & wait; touch next"),
        ("bash", "setsid python train.py & sleep 999; touch next"),
        ("bash", "trap 'touch cleaned' EXIT; python train.py; touch next"),
        ("bash", "python train.py & trap 'kill $!; wait; exit' TERM; wait; touch next"),
        ("sh", "python train.py 2>&1 | tee log; touch next"),
        ("bash", "yes | python train.py | cat | grep saved; touch next"),
        ("bash", "python train.py | while read -r line; do echo $line | cut -c -9; done"),
        ("bash", "exec > >(tee log) 2>&1; python train.py; touch next"),
        ("bash", "mkfifo f; cat f & python train.py > f; touch next"),
        ("bash", "timeout 1h python train.py | tee log; touch next"),
        ("bash", "flock lock python train.py; touch next"),
        ("bash", "script -qec 'python train.py; touch next' /dev/null; touch next"),
        ("bash", "echo train.py | xargs python; touch next"),
        ("bash", "make"),
        *(("bash", f"python {name}") for name in WRAPPERS),
    ],
)
def test_a_trainer_saves_with_its_helper_and_its_whole_log_and_no_next_step_runs(
    lab, needs, shell, line
):
    needs(shutil.which(shell) and shutil.which("make"), f"{shell} and make")
    job_id = start(lab, line, shell)
    assert stop(lab, job_id)["status"] == "cancelled"
    assert (lab.work / "saved").read_text() == "[15]"
    assert b"saved" in lab.log(job_id)
    assert not (lab.work / "next").exists()
    assert (lab.work / "cleaned").exists() == ("cleaned" in line)


@pytest.mark.parametrize("name", ["INT", "USR1"])
@pytest.mark.parametrize("line", ["python train.py | tee log", "python steps.py"])
def test_another_stop_signal_goes_the_same_way(lab, name, line):
    stop(lab, start(lab, f"{line}; touch next", stop_signal=name))
    assert (lab.work / "saved").read_text() == f"[{signal.Signals[f'SIG{name}'].value}]"
    assert not (lab.work / "next").exists()


def test_a_filter_that_catches_the_signal_still_gets_all_of_the_output(lab):
    packs = (
        "import gzip, signal, sys; signal.signal(15, lambda *_: sys.exit(1)); "
        "open('packing', 'w').write('1'); "
        "open('log.gz', 'wb').write(gzip.compress(sys.stdin.buffer.read()))"
    )
    job_id = start(lab, f'python train.py | python -c "{packs}"')
    read_pid(lab.work / "packing")
    stop(lab, job_id)
    assert gzip.decompress((lab.work / "log.gz").read_bytes()).endswith(b"saved\n")


def test_each_of_several_trainers_saves(lab):
    job_id = start(lab, "python train.py 1 | cat & python train.py 2; wait; touch next")
    read_pid(lab.work / "pid1")
    stop(lab, job_id, "pid2")
    assert sorted(path.name for path in lab.work.glob("[sn][ae][vx]*")) == ["saved1", "saved2"]


def test_a_parent_goes_on_feeding_the_trainer_until_it_has_saved(lab):
    (lab.work / "train.py").write_text(
        TRAINER.replace("time.sleep(0.3)", "sys.stdin.buffer.read(2**20)")  # many pipefuls
    )
    feeds = (
        "import contextlib, subprocess, sys\n"
        "child = subprocess.Popen([sys.executable, 'train.py'], stdin=subprocess.PIPE)\n"
        "with contextlib.suppress(OSError): child.stdin.writelines(iter(lambda: b'batch', None))\n"
        "open('next', 'w')"
    )
    (lab.work / "feeds.py").write_text(feeds)
    stop(lab, start(lab, "python feeds.py"))
    assert (lab.work / "saved").exists()
    assert not (lab.work / "next").exists()


def test_what_a_trainer_starts_in_order_to_save_is_left_alone_while_it_waits(lab):
    (lab.work / "upload.py").write_text(
        "import signal, time; signal.signal(15, lambda *_: exit())\n"
        "time.sleep(5); open('saved', 'w')"
    )
    (lab.work / "train.py").write_text(
        "import os, signal, subprocess, sys\n"
        "signal.signal(15, lambda *_: exit(subprocess.call([sys.executable, 'upload.py'])))\n"
        "open('pid', 'w').write(str(os.getpid())); signal.pause()"
    )
    stop(lab, start(lab, "python train.py", grace=15))
    assert (lab.work / "saved").exists()


def test_a_script_may_turn_the_signal_into_another(lab):
    only_usr1 = TRAINER.replace("signal.SIGTERM, signal.SIGINT, ", "signal.SIGHUP, ")
    (lab.work / "train.py").write_text(only_usr1.replace("signal.signal(15,", "signal.signal(1,"))
    stop(lab, start(lab, "trap 'kill -USR1 $!; wait; exit' TERM; python train.py & wait"))
    assert (lab.work / "saved").read_text() == f"[{signal.SIGUSR1.value}]"


def test_what_a_trap_starts_is_left_to_finish(lab):
    line = "trap 'sleep 0.3 && touch saved; exit' TERM; echo $$ > pid; sleep 999"
    stop(lab, start(lab, line))
    assert (lab.work / "saved").exists()


@pytest.mark.parametrize(
    "line",
    [
        "sleep 999; touch next",
        "sleep 999 | sleep 999; touch next",
        "trap 'echo bye' EXIT; sleep 999 & sleep 999; touch next",
        "timeout 1h sleep 999; touch next",
        'python -c \'import subprocess; subprocess.run(["sleep", "999"]); open("next", "w")\'',
    ],
)
def test_a_program_that_catches_nothing_does_not_wait_for_its_grace(lab, line):
    job_id = start(lab, f"echo $$ > pid; {line}")
    shell = psutil.Process(read_pid(lab.work / "pid"))
    eventually(lambda: "sleep" in [child.name() for child in shell.children(recursive=True)])
    assert stop(lab, job_id)["signal"] == signal.SIGTERM
    assert not (lab.work / "next").exists()


def test_a_filter_drains_even_if_nobody_saves(lab):
    job_id = start(lab, "sh -c 'echo last words; echo $$ > pid; exec sleep 999' | sort > log")
    stop(lab, job_id)
    assert (lab.work / "log").read_text() == "last words\n"


def test_everyone_has_had_the_signal_before_the_grace_ends_and_nothing_outlives_it(lab):
    (lab.work / "slow").touch()
    notes = "import signal, time; signal.signal(15, lambda *_: open('told', 'w')); print(1); "
    notes += "time.sleep(999)"
    job_id = start(lab, f'python train.py | python -uc "{notes}" > reading', grace=4)
    read_pid(lab.work / "reading")
    trainer = psutil.Process(read_pid(lab.work / "pid"))
    everyone = [trainer.parent(), *trainer.parent().children(recursive=True)]
    assert stop(lab, job_id)["signal"] == signal.SIGTERM
    assert (lab.work / "told").exists()
    assert not any(is_alive(process.pid) for process in everyone)


def test_a_time_limit_lets_it_save_too(lab):
    began = time.monotonic()
    job_id = start(lab, "python train.py | tee log; touch next", time_limit="1h")
    read_pid(lab.work / "pid")
    lab.call("PATCH", f"/api/v1/jobs/{job_id}", {"time_limit": time.monotonic() - began + 3})
    assert lab.wait(job_id)["attempts"][0]["outcome"] == "timed_out"
    assert (lab.work / "log").read_text().endswith("saved\n")
    assert not (lab.work / "next").exists()


def test_it_saves_when_its_keeper_is_killed(lab):
    job_id = start(lab, '[ "$DIBS_ATTEMPT" = 2 ] || { python train.py | tee log; touch next; }')
    shell = psutil.Process(read_pid(lab.work / "pid")).parent()
    shell.parent().kill()
    assert [a["outcome"] for a in lab.wait(job_id)["attempts"]] == ["lost", "completed"]
    assert (lab.work / "log").read_text().endswith("saved\n")
    assert not (lab.work / "next").exists()


def test_it_saves_on_a_worker(team):
    join(team, "w", "--shared-fs")
    write_scripts(team.work)
    job_id = start(team, "python train.py 2>&1 | tee log; touch next", target="worker")
    stop(team, job_id)
    assert team.log(job_id).endswith(b"saved\n")
    assert not (team.work / "next").exists()


def test_the_log_and_the_story_name_what_the_command_left_running(lab):
    (lab.work / "a.sh").write_text("#!/bin/sh\nsleep 999 & echo $! > pid; wait\n")
    (lab.work / "a.sh").chmod(0o755)
    line = "./a.sh s3cret & until grep -q sleep /proc/$(cat pid)/comm; do :; done 2> /dev/null"
    job = lab.wait(start(lab, line))
    said = "what it left running was stopped: sh a.sh, sleep"
    assert job["status"] == "completed"
    assert lab.log(job["job_id"]).decode() == f"dibs: the command has ended, so {said}\n"
    assert said in lab.dibs("show", job["job_id"]).stdout


def test_a_filter_that_outlasts_the_command_drains_and_is_not_reported(lab):
    job_id = start(lab, "exec > >(sleep 0.3; sort); echo b; echo a")
    assert lab.output(job_id) == "a\nb\n"
