"""Output files, copied scripts and warning signals, under real keepers of a server and a worker."""

import os
import pwd
import signal
import sys
from pathlib import Path

import psutil
import pytest

import dibs
from tests.support.disks import counted_to, fill, small_disk_at
from tests.support.lab import DIBS, GATED, eventually, is_alive, read_pid
from tests.support.team import team_lab
from tests.support.workers import join

WAIT = "until [ -e {0} ]; do sleep 0.1; done"
SAVES = """
import os, signal, sys, time
def save(*_):
    for step in range(30_000):  # more than a pipe holds
        print("saving", step)
        print("still", step, file=sys.stderr)
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("before")
time.sleep(0.1)
open("saver", "w").write(str(os.getpid()))
time.sleep(600)
"""


@pytest.fixture(scope="module")
def lab(new_shared_database):
    with team_lab(new_shared_database()) as lab:
        lab.start().limits(drain_after_launch_failures=None)
        lab.ada = lab.add_user("ada")  # whose jobs run as nobody
        lab.client = dibs.Client(f"unix://{lab.home}/dibs.sock")
        join(lab, "w")
        yield lab


@pytest.fixture
def as_root(needs):
    needs(os.geteuid() == 0, "root")


def holds(path, text):
    return path.exists() and path.read_text() == text


def causes(job, kind):
    return [event["cause"] for event in job["events"] if event["kind"] == kind]


@pytest.mark.parametrize("target", ["local", "worker"])
def test_both_files_fill_as_the_job_runs_and_the_log_has_everything(lab, target):
    line = f"echo out; echo err >&2; {WAIT.format(target + '.go')}; seq 300000"
    files = {"output": "{name}/{number:04}.out", "error": f"{lab.work}/{{id}}-{{node}}.err"}
    job = lab.wait(lab.shell(line, name=target, target=target, umask=0o027, **files), "running")
    out = lab.work / target / f"{job['number']:04}.out"
    err = lab.work / f"{job['job_id']}-{job['nodes'][0]}.err"
    assert (job["output_path"], job["error_path"]) == (str(out), str(err))
    eventually(lambda: holds(out, "out\n") and holds(err, "err\n"))
    lab.open_gate(target + ".go")
    logged = lab.output(job["job_id"]).encode()
    assert out.read_bytes() == b"out\n" + counted_to(300000)
    assert sorted(logged[:8].split()) == [b"err", b"out"]
    assert logged[8:] == counted_to(300000)
    assert (out.stat().st_mode & 0o777, out.parent.stat().st_mode & 0o777) == (0o640, 0o750)
    assert causes(lab.job(job["job_id"]), "leftovers") == []


def test_only_a_first_attempt_empties_the_file(lab):
    (file := lab.work / "again").write_text("stale\n")
    job = lab.shell("echo $DIBS_ATTEMPT; echo e >&2; false", output="again", retries=1)
    lab.wait(job)
    lab.wait(lab.post(f"/api/v1/jobs/{job}/retry", {"retries": 0})["job_id"])
    lab.output(lab.submit("echo", "more", output="again", append_output=True))
    assert file.read_text().split() == ["1", "e", "2", "e", "1", "e", "more"]


def test_a_root_keeper_writes_only_what_the_jobs_account_could(lab, as_root):
    (closed := lab.folder / "closed").mkdir(0o755)
    (kept := closed / "kept").write_text("root's")
    (lab.work / "link").symlink_to(kept)
    for target in ("local", "worker"):
        for path in (kept, "link", closed / "new", closed / "folder" / "new"):
            job = lab.wait(lab.ada.submit("echo", "x", error=str(path), target=target))
            assert "its output cannot be written (Permission denied)" in job["error_message"]
    assert ([*closed.iterdir()], kept.read_text()) == ([kept], "root's")
    lab.output(lab.ada.submit("echo", "x", output="adas/file"))
    owners = {(lab.work / name).stat().st_uid for name in ("adas", "adas/file")}
    assert owners == {pwd.getpwnam("nobody").pw_uid}


def test_a_file_that_cannot_be_opened_fails_the_job_before_it_runs(lab):
    os.mkfifo(lab.work / "unread")
    (lab.work / "plain").touch()
    for options, cause in (
        ({"output": "unread"}, "it is a FIFO that nothing reads"),
        ({"output": "."}, "Is a directory"),
        ({"output": "plain/x"}, "Not a directory"),
        ({"output": "x", "cwd": f"{lab.work}/gone"}, "cannot enter the working directory"),
    ):
        assert cause in lab.wait(lab.submit("touch", lab.work / "ran", **options))["error_message"]
    assert not {"ran", "gone"} & set(os.listdir(lab.work))
    lab.wait(lab.submit("nonesuch", output="why"))
    assert (lab.work / "why").read_text() == "dibs: command not found: nonesuch\n"
    assert lab.output(lab.submit("echo", "kept", output="/dev/null")) == "kept\n"


def test_a_reader_that_stalls_loses_nothing_and_cannot_put_off_the_time_limit(lab):
    os.mkfifo(fifo := lab.work / "slow")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        job = lab.shell("echo $$ > flood; exec yes", output="slow", time_limit="1s")
        pid = read_pid(lab.work / "flood")
        eventually(lambda: not is_alive(pid))
        os.set_blocking(reader.fileno(), True)
        read = reader.read()
    assert "reached its time limit" in lab.wait(job)["error_message"]
    assert 0 < len(read) == len(lab.log(job)) < 12 * 2**20


def test_a_full_disk_stops_no_job_and_the_file_says_what_it_lacks(lab, as_root):
    with small_disk_at(lab.work / "small", "64k") as disk:
        filler = fill(disk)
        job = lab.shell(f"echo lost; {WAIT.format('room')}; echo kept", output="small/out")
        eventually(lambda: lab.status(job) == "running" and b"No space left" in lab.log(job))
        filler.unlink()
        lab.open_gate("room")
        assert lab.output(job).split("\n")[::2] == ["lost", "kept"]
        note = "\ndibs: 5 bytes are missing here; `dibs logs` has them\n"
        assert (disk / "out").read_text() == note + "kept\n"
    assert "--output file lacks some output" in causes(lab.job(job), "output_lost")[0]


def test_a_job_outlives_the_process_that_writes_its_file(lab):
    line = f"echo $$ > orphan; {WAIT.format('killed')}; seq 100000"
    job = lab.shell(line, output="orphan.out")
    keeper = psutil.Process(read_pid(lab.work / "orphan")).parent()
    next(child for child in keeper.children() if child.name() == "dibs-output").kill()
    eventually(lambda: b"was killed" in lab.log(job))
    lab.open_gate("killed")
    assert lab.output(job).encode().endswith(counted_to(100000))


def test_a_script_runs_as_it_was_by_its_own_line_and_only_its_account_reads_it(lab, as_root):
    head = b'#!/usr/bin/env bash\necho "$0" "$1"; stat -c "%a %U" "${0%/*}"; tail -c 3 "$0"; exit\n'
    (script := lab.work / "job.sh").write_bytes(head + b"\0\xff\xfe")
    for target in ("local", "worker"):
        flags = ("--target", target, "--at", "+1h", "--script", script, "--parsable")
        job = lab.ada.dibs("submit", *flags, "--", "{script}", "a b").stdout.removesuffix("\n")
        script.write_text("exit 1")
        lab.call("PATCH", f"/api/v1/jobs/{job}", {"at": ""})
        assert (lab.wait(job)["name"], lab.job(job)["exit_code"]) == ("job.sh", 0)
        path, rest = lab.log(job).split(b" ", 1)
        assert rest == b"a b\n700 nobody\n\0\xff\xfe"
        assert not Path(os.fsdecode(path)).parent.exists()
        script.write_bytes(head + b"\0\xff\xfe")
    script.write_text("echo sdk")
    for given in (script, "echo sdk", b"echo sdk"):
        assert lab.output(lab.client.submit(["{script}"], script=given).id) == "sdk\n"


def test_a_job_that_requeues_itself_when_warned_runs_again_though_it_exits_well(lab):
    # With the stop signal ignored, the job ends by itself.
    requeue = f"{' '.join(DIBS)} requeue $DIBS_JOB_ID >/dev/null; exit 0"
    line = f"echo $DIBS_ATTEMPT; [ $DIBS_ATTEMPT = 2 ] && exit; trap '{requeue}' USR1; trap '' TERM"
    line += "; echo $$ > trapped; while :; do sleep 0.1; done"
    warning = {"warn_signal": "USR1", "warn_before": "1h", "time_limit": "2h"}
    job = lab.shell(line, env={"DIBS_HOME": str(lab.home)}, output="requeued", **warning)
    read_pid(lab.work / "trapped")
    lab.call("PATCH", f"/api/v1/jobs/{job}", {"time_limit": "3600.001s"})
    assert [each["outcome"] for each in lab.wait(job)["attempts"]] == ["requeued", "completed"]
    assert (lab.work / "requeued").read_text() == "1\n2\n"


def test_an_untrapped_warning_is_named_as_the_cause(lab):
    warning = {"warn_signal": signal.SIGUSR2, "warn_before": "59.9s", "time_limit": "1m"}
    job = lab.wait(lab.client.submit(["sleep", "600"], target="worker", **warning).id)
    assert "(SIGUSR2), the warning of its time limit" in job["error_message"]


def test_files_and_warnings_need_no_server_and_files_outlast_their_keeper(lab):
    lab.limits(max_attempts=1)
    saver = lab.submit(sys.executable, "-c", SAVES, output="saver.out", error="saver.err")
    line = f"trap 'echo warned' USR1; touch trapping; {GATED}"
    warning = {"warn_signal": "USR1", "warn_before": "3598s", "time_limit": "1h"}
    warned = lab.submit("sh", "-c", line, "back", 0, output="warned", **warning)
    pid = read_pid(lab.work / "saver")
    eventually((lab.work / "trapping").exists)
    lab.kill()
    psutil.Process(pid).parent().kill()
    eventually(lambda: not is_alive(pid) and holds(lab.work / "warned", "warned\n"))
    lab.start()
    lab.open_gate("back")
    assert lab.output(warned) == "warned\n"
    assert "its keeper was killed" in lab.wait(saver)["error_message"]
    saved = "".join(f"saving {step}\n" for step in range(30_000))
    assert (lab.work / "saver.out").read_text() == "before\n" + saved
    assert (lab.work / "saver.err").read_text() == saved.replace("saving", "still")
