"""The promises that hold when things break."""

import os
import random
import shlex
import signal
import sys
import threading
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import httpx
import psutil
import pytest

from dibs.node.keeper import cgroup
from dibs.node.keeper.processes import read_process
from dibs.node.keeper.record import Record
from tests.support.counted import counted, main_pid, runs
from tests.support.lab import DIBS, GATED, Lab, eventually, is_alive, read_pid


def keeper_of(pid):
    return psutil.Process(pid).ppid()


def kill_and_wait(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, pids)))


def the_record(lab):
    (path,) = lab.home.glob("run/*/*")
    return path


def edit_state(path, **changes):
    with Record(str(path)) as record:
        record.write_status(record.status() | changes)


@pytest.mark.both_databases
def test_after_kill_9_every_exit_code_is_right_and_nothing_ran_twice(roomy):
    codes = {
        counted(roomy, gate, code, gpus=1): code
        for gate, code in [("meanwhile", 0), ("meanwhile", 7), ("later", 0), ("later", 42)]
    }
    pids = [main_pid(roomy, job_id) for job_id in codes]
    codes |= {counted(roomy, "meanwhile", code, gpus=2): code for code in (0, 3, 0)}
    roomy.kill()
    roomy.open_gate("meanwhile")
    eventually(lambda: not any(map(is_alive, pids[:2])))
    roomy.start()
    # Watched from outside, since the waiting jobs must start without being asked after.
    eventually(lambda: len(runs(roomy)) == 7)
    assert all(map(is_alive, pids[2:]))
    roomy.open_gate("later")
    for job_id, code in codes.items():
        job = roomy.wait(job_id)
        assert job["status"] == ("failed" if code else "completed")
        assert [attempt["exit_code"] for attempt in job["attempts"]] == [code]
    assert runs(roomy) == dict.fromkeys(codes, 1)
    eventually(lambda: not list(roomy.home.glob("run/*/*")), "the records to go")


@pytest.mark.both_databases
def test_kills_at_random_moments_lose_no_acknowledged_job_and_start_none_twice(roomy):
    roomy.open_gate()
    chance, codes, kills = random.Random(1), {}, 0
    while kills < 8 or len(codes) <= 8:  # a busy machine may acknowledge none before a kill
        kills += 1
        killer = threading.Timer(chance.uniform(0.02, 0.4), roomy.kill)
        killer.start()
        with suppress(httpx.TransportError):
            for _ in range(2000):
                code = chance.randrange(4)
                codes[counted(roomy, code=code, gpus=chance.randint(1, 4))] = code
        killer.join()
        roomy.start()
    roomy.dibs("wait", "--all", code=None)
    assert set(runs(roomy).values()) == {1}
    for job_id, code in codes.items():
        assert [attempt["exit_code"] for attempt in roomy.job(job_id)["attempts"]] == [code]


@pytest.mark.parametrize("end", [Lab.kill, Lab.stop])
@pytest.mark.both_databases
def test_a_job_is_adopted_with_its_gpu_and_a_changed_limit_stays(lab, end):
    ended = lab.wait(lab.submit("true"))
    job_id = counted(lab, devices=[2])
    pid = main_pid(lab, job_id)
    lab.limits(local_job_max_concurrent=3)
    end(lab)
    lab.start()
    stats = lab.get("/api/queue/stats")
    assert (stats["local"]["allocated_gpus"], stats["local_job_max_concurrent"]) == ([2], 3)
    assert lab.job(ended["job_id"]) == ended
    lab.cancel(job_id)
    assert lab.wait(job_id)["status"] == "cancelled"
    assert not is_alive(pid)


@pytest.mark.both_databases
def test_a_time_limit_is_kept_while_the_server_is_down(lab):
    job_id = counted(lab, time_limit=1.5)
    pid = main_pid(lab, job_id)
    lab.kill()
    eventually(lambda: not is_alive(pid))
    assert lab.start().wait(job_id)["attempts"][0]["outcome"] == "timed_out"


@pytest.mark.both_databases
def test_a_keeper_that_comes_late_starts_nothing(lab):
    lab.open_gate()
    keeper = int(lab.output(lab.shell("echo $PPID")))
    os.kill(keeper, signal.SIGSTOP)
    try:
        job_id = counted(lab)
        lab.kill()
        job = lab.start().wait(job_id)
    finally:
        os.kill(keeper, signal.SIGCONT)
    eventually(lambda: not is_alive(keeper))
    assert (job["status"], len(job["attempts"]), runs(lab)) == ("completed", 1, {job_id: 1})
    assert "never began" in job["events"][2]["cause"]


def test_a_job_that_is_evicted_before_its_keeper_starts_it_has_made_no_attempt(roomy):
    lab, manifest = (
        roomy,
        "{kind: Queue, metadata: {name: a}, spec: {deserved: {nvidia.com/gpu: 4}}}",
    )
    lab.post("/api/v1/queues", {"manifest": manifest})
    lab.open_gate()
    keeper = int(lab.output(lab.shell("echo $PPID")))
    os.kill(keeper, signal.SIGSTOP)
    try:
        borrower, owner = counted(lab, gpus=4), counted(lab, gpus=4, queue="a")
        assert lab.job(borrower)["stopping"]
    finally:
        os.kill(keeper, signal.SIGCONT)
    assert [attempt["outcome"] for attempt in lab.wait(borrower)["attempts"]] == ["completed"]
    assert list(runs(lab).items()) == [(owner, 1), (borrower, 1)]


@pytest.mark.parametrize("server", ["up", "down"])
@pytest.mark.parametrize("by", ["cgroup", "session and marker"])
def test_a_killed_keepers_processes_are_stopped_before_the_job_runs_again(roomy, needs, server, by):
    strays = {"marked": "setsid sh", "scrubbed": "env -i sh"}
    if by == "cgroup":
        needs(cgroup.find_own(), "a cgroup that it may write to")
        strays["hidden"] = "setsid env -i sh"
    script = 'if [ "$DIBS_ATTEMPT" = 1 ]; then\n' + "".join(
        f"""( {how} -c 'trap "" TERM; echo $$ > {name}; exec sleep 999' >/dev/null 2>&1 & )\n"""
        for name, how in strays.items()
    )
    script += f"""echo $$ > main; exec sleep 999; fi
        for p in $(cat main {" ".join(strays)}); do
            ! grep -qs '(sleep) [^Z]' /proc/$p/stat || exit 1
        done"""
    job_id = roomy.shell(script, gpus=4, grace=0.3)
    main, *_ = [read_pid(roomy.work / name) for name in ("main", *strays)]
    with Record(str(the_record(roomy))) as record:
        group = eventually(lambda: "pid" in record.status() and record.status())["cgroup"]
    if by != "cgroup":
        edit_state(the_record(roomy), cgroup=None)
    if server == "down":
        roomy.kill()
    kill_and_wait(keeper_of(main))
    if server == "down":
        roomy.start()
    assert [a["outcome"] for a in roomy.wait(job_id)["attempts"]] == ["lost", "completed"]
    if group and by != "cgroup":
        cgroup.remove(group)
    assert not (group and os.path.exists(group))


def test_a_job_fails_once_it_has_been_lost_max_attempts_times(lab):
    job_id = counted(lab)
    for attempt in (1, 2, 3):
        kill_and_wait(keeper_of(main_pid(lab, job_id, attempt)))
    job = lab.wait(job_id)
    assert (job["status"], [a["outcome"] for a in job["attempts"]]) == ("failed", ["lost"] * 3)


def test_jobs_still_start_after_the_idle_keeper_and_its_parent_are_killed(lab):
    keeper = int(lab.output(lab.shell("echo $PPID")))
    kill_and_wait(keeper_of(keeper), keeper)
    assert len(lab.wait(lab.submit("true"), "completed")["attempts"]) == 1


def test_a_job_that_is_terminated_by_a_shutdown_is_queued_again(lab):
    job_id = counted(lab)
    pid = main_pid(lab, job_id)
    keeper = keeper_of(pid)
    lab.stop()
    for target in (keeper, pid):
        with suppress(ProcessLookupError):
            os.kill(target, signal.SIGTERM)
    eventually(lambda: not is_alive(keeper))
    lab.open_gate()
    assert [a["outcome"] for a in lab.start().wait(job_id)["attempts"]] == ["lost", "completed"]


@pytest.mark.parametrize("loss", ["another boot", "another boot, no record", "the same boot"])
@pytest.mark.both_databases
def test_after_a_reboot_jobs_run_again_and_a_recycled_pid_is_left_alone(lab, loss):
    job_id = counted(lab)
    pid, path = main_pid(lab, job_id), the_record(lab)
    lab.kill()
    kill_and_wait(psutil.Process(keeper_of(pid)).ppid())  # the spawner, which would stand in
    kill_and_wait(keeper_of(pid), pid)
    stranger = lab.spawn(["sleep", "999"], start_new_session=True)
    started = read_process(stranger.pid).started
    if loss == "the same boot":
        edit_state(path, pid=stranger.pid, pid_started=started - 1, cgroup=None)
    else:
        # In another boot, even the same pid and start time are somebody else's.
        edit_state(path, pid=stranger.pid, pid_started=started, cgroup=None)
        path.unlink() if "no record" in loss else path.rename(path.with_name("earlier-1"))
        lab.sql("UPDATE attempts SET handle = 'earlier-1'")
    lab.open_gate()
    assert [a["outcome"] for a in lab.start().wait(job_id)["attempts"]] == ["lost", "completed"]
    assert stranger.poll() is None


def test_a_job_whose_record_was_removed_never_runs_twice_at_once(lab):
    job_id = counted(lab)
    first = main_pid(lab, job_id)
    lab.kill()
    the_record(lab).unlink()
    lab.start()
    main_pid(lab, job_id, attempt=2)
    assert not is_alive(first)


@pytest.mark.both_databases
def test_a_repeated_submission_is_one_job_even_across_a_restart(lab):
    def submit(path, command="true", **options):
        return lab.post(path, {"command": [command]}, headers={"Idempotency-Key": path}, **options)

    paths = ("/api/v1/jobs", "/api/queue/submit")
    first = [submit(path)["job_id"] for path in paths]
    lab.kill()
    lab.start()
    assert [submit(path)["job_id"] for path in paths] == first
    assert "different request" in submit(paths[0], "false", expect=400)["detail"]
    assert lab.get("/api/v1/jobs")["total"] == 2


def test_times_carry_an_offset_and_are_shown_in_the_readers_zone(idle):
    lab = idle.start(env={"TZ": "CST-8"})
    job = lab.wait(lab.submit(sys.executable, "-c", "import time; print(time.time())"))
    started = datetime.fromisoformat(job["started_at"])
    assert started.utcoffset() == timedelta(0)
    assert abs(started.timestamp() - float(lab.log(job["job_id"]))) < 600
    for zone, hours in [("UTC0", 0), ("EST5", -5)]:
        expected = started.astimezone(timezone(timedelta(hours=hours))).strftime("%H:%M:%S %z")
        assert expected in lab.dibs("show", job["job_id"], env={"TZ": zone}).stdout


def test_a_job_that_saves_its_work_and_exits_0_at_a_shutdown_runs_again(lab):
    script = '[ $DIBS_ATTEMPT = 2 ] && exit; trap "exit 0" TERM; echo $$ > pid; sleep 999 & wait'
    job_id = lab.shell(script)
    pid = read_pid(lab.work / "pid")
    keeper = keeper_of(pid)
    os.kill(keeper, signal.SIGSTOP)
    for target in (pid, keeper):
        os.kill(target, signal.SIGTERM)
    eventually(lambda: not is_alive(pid))
    os.kill(keeper, signal.SIGCONT)
    assert [a["outcome"] for a in lab.wait(job_id)["attempts"]] == ["lost", "completed"]


def test_a_job_that_calls_dibs_while_the_server_is_down_waits_for_it(lab):
    script = (
        f"{GATED.partition('; exit')[0]}; touch calling; exec {shlex.join(DIBS)} submit -- true"
    )
    job_id = lab.json("submit", "--", "sh", "-c", script, "gate")["job_id"]
    lab.kill()
    lab.open_gate()
    eventually((lab.work / "calling").exists)
    assert "started a personal server" not in lab.start().output(job_id)
    assert lab.get("/api/v1/jobs")["total"] == 2


def test_a_job_can_be_cancelled_after_its_record_and_the_socket_were_tidied_away(lab):
    job_id = counted(lab)
    pid = main_pid(lab, job_id)
    the_record(lab).unlink()
    (lab.home / "dibs.sock").unlink()
    lab.dibs("cancel", job_id)
    assert (lab.wait(job_id)["status"], is_alive(pid)) == ("cancelled", False)
