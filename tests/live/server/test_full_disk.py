"""A disk that a log, or anything else, fills."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from dibs.control.jobs import actions, admission
from dibs.model.errors import NoRoom
from tests.support.counted import counted, main_pid, runs
from tests.support.disks import (
    counted_to,
    ext4_disk_at,
    fill,
    free_bytes,
    missing_from,
    small_disk_at,
    story_of_loss,
)
from tests.support.fakes.replicate import the_prediction
from tests.support.lab import AS_DAEMON, Lab, eventually, is_alive, read_pid
from tests.support.programs.predictor import CLOUD_CONFIG
from tests.support.rig import ALICE, Rig
from tests.support.sql import sql
from tests.support.team import team_lab
from tests.support.workers import Worker, join

pytestmark = pytest.mark.sqlite_only

WAIT = "until [ -e {} ]; do sleep 0.1; done"
LINES = 3_000_000  # 22 MB, for a disk of 16


@pytest.fixture
def cramped(tmp_path, needs):
    """A home on a small disk, in which no server runs yet."""
    needs(os.geteuid() == 0, "root, to mount a small disk")
    with small_disk_at(tmp_path / "disk", "16m") as disk:
        lab = Lab(tmp_path, home=disk)
        lab.env |= {"DIBS_CANCEL_SETTLE_SECONDS": "0", "DIBS_CPU_JOB_MAX_CONCURRENT": "none"}
        yield lab
        lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output


def test_a_flood_leaves_room_for_other_logs_and_for_the_commands_that_end_it(cramped):
    lab = cramped.start()
    flood = lab.shell("echo first; yes", gpus=4)
    eventually(lambda: b"the disk is nearly full" in lab.log(flood, tail=1))
    assert lab.dibs("run", "--", "seq", 1000).stdout == counted_to(1000).decode()
    waiting = lab.submit("echo", "next", gpus=4)
    lab.dibs("cancel", flood)
    assert lab.output(waiting) == "next\n"
    assert "missing from its log" in story_of_loss(lab.job(flood))
    assert lab.log(flood).startswith(b"first\ny\n")
    lab.dibs("delete", flood)
    eventually(lambda: free_bytes(lab.home) > 12 * 2**20)


@pytest.mark.parametrize("target", ["local", "worker"])
def test_a_log_that_does_not_fit_loses_its_middle_and_says_how_much(cramped, target):
    lab = cramped.start()
    if target == "worker":
        join(lab, "w")
    job = lab.wait(lab.submit("seq", LINES, target=target))
    missing = missing_from(lab.log(job["job_id"]), counted_to(LINES))
    assert job["status"] == "completed"
    assert story_of_loss(job).startswith(f"{missing:,} bytes")
    assert free_bytes(lab.home) > 2**20


def test_a_cloud_jobs_log_that_does_not_fit_loses_its_middle(cramped, replicate):
    cramped.env |= replicate.env
    cramped.write_config("train", CLOUD_CONFIG)
    lab, output = cramped.start(), counted_to(300_000)
    job_id = lab.json("submit", "train", "--target", "cloud", env={"HF_TOKEN": "hf_x"})["job_id"]
    prediction = the_prediction(replicate)
    before = lab.log(job_id)
    fill(lab.home, but=3 * 2**20)
    replicate.finish(prediction, output.decode())
    job = lab.wait(job_id)
    assert story_of_loss(job).startswith(
        f"{missing_from(lab.log(job_id), before + output):,} bytes"
    )


def test_output_that_waited_for_room_is_whole_once_there_is_some(cramped):
    lab = cramped.start()
    script = f"echo $$ > pid; {WAIT.format('go')}; seq 9000; touch said; {WAIT.format('gate')}"
    job_id = lab.shell(script)
    read_pid(lab.work / "pid")
    filler = fill(lab.home)
    lab.open_gate("go")
    eventually((lab.work / "said").exists)
    filler.unlink()
    eventually(lambda: lab.log(job_id) == counted_to(9000))


def test_a_jobs_last_words_are_kept_on_a_disk_that_it_filled_itself(cramped):
    lab = cramped.start()
    script = f"sleep 0.2; cat /dev/zero > {lab.home}/checkpoint; seq {LINES}; exit 3"
    job = lab.wait(lab.shell(script))
    assert job["exit_code"] == 3
    assert lab.log(job["job_id"], tail=2) == b"%d\n%d\n" % (LINES - 1, LINES)


def test_cancel_delete_and_purge_work_while_something_takes_all_room_that_comes_free(cramped):
    lab = cramped.start()
    done = [lab.wait(lab.submit("echo", n))["job_id"] for n in range(5)]
    waiting = lab.post("/api/v1/jobs", {"command": ["true"], "at": "+1h", "array": "1-50"})
    greedy = lab.shell(f"echo $$ > pid; while :; do cat /dev/zero >> {lab.home}/junk; done 2>&-")
    pid = read_pid(lab.work / "pid")
    eventually(lambda: free_bytes(lab.home) == 0)
    lab.dibs("delete", done[0])
    lab.dibs("cancel", waiting["group_id"])
    lab.dibs("purge", "--status", "completed")
    lab.dibs("cancel", greedy)
    assert (lab.wait(greedy)["status"], is_alive(pid)) == ("cancelled", False)
    lab.dibs("purge", "--all")
    assert lab.get("/api/v1/jobs")["total"] == 0


def test_a_long_history_is_purged_on_a_full_disk(cramped):
    lab = cramped.start()
    jobs = {"command": ["echo", "x" * 200], "at": "+1h", "array": "1-1500"}
    lab.dibs("cancel", lab.post("/api/v1/jobs", jobs)["group_id"])
    lab.stop()  # which gives up the room of the write-ahead log
    fill(lab.home)
    lab.start().dibs("purge", "--all")
    assert lab.get("/api/v1/jobs")["total"] == 0


def test_a_cancel_is_not_refused_for_the_submission_that_shares_its_turn(cramped):
    rig = Rig(cramped.home)
    job_id = rig.submit()
    drafts = rig.drafts(command=["true"], array="1-2000")
    fill(cramped.home)
    submitted, _ = rig.controller.turn(
        [
            lambda state: admission.admit(state, ALICE, drafts, None),
            lambda state: actions.cancel_named(state, ALICE, [job_id]),
        ]
    )
    assert (type(submitted), rig.backend.stops) == (NoRoom, [job_id])


def test_a_full_disk_refuses_new_jobs_and_starts_none_and_loses_nothing(cramped):
    lab = cramped.start()
    running, waiting = counted(lab, code=5, gpus=4), counted(lab, gpus=4)
    main_pid(lab, running)
    filler = fill(lab.home)
    for path in ("/api/v1/jobs", "/api/queue/submit"):
        many = {"command": ["true"], "array": "1-2000"}
        assert "disk is full" in lab.post(path, many, expect=503)["detail"]
    lab.open_gate()
    assert lab.wait(running)["exit_code"] == 5
    assert (lab.reason(waiting), waiting in runs(lab)) == ("disk_full", False)

    filler.unlink()
    assert lab.wait(waiting)["exit_code"] == 0
    assert lab.get("/readyz")["status"] == "ok"
    assert lab.get("/api/v1/jobs")["total"] == 2


def test_a_job_that_waits_for_room_on_its_worker_says_so_in_its_log(cramped):
    lab = Lab(cramped.folder / "lab").start()
    try:
        Worker(lab, "w", "--persistent").start(env={"DIBS_HOME": cramped.home})
        filler = fill(cramped.home, but=300 * 1024)
        job_id = lab.submit("echo", "ran", target="worker")
        eventually(lambda: b"will start when it has room" in lab.log(job_id))
        filler.unlink()
        assert lab.output(job_id).endswith("\nran\n")
    finally:
        lab.close()


def test_a_server_starts_on_a_full_disk_so_that_a_job_can_be_cancelled(cramped):
    lab = cramped.start()
    pid = main_pid(lab, job_id := counted(lab))
    lab.stop()
    fill(lab.home)
    lab.dibs("cancel", job_id)
    eventually(lambda: not is_alive(pid))


def test_a_server_with_no_room_at_all_says_so_and_waits_for_some(cramped):
    lab = cramped.start()
    main_pid(lab, job_id := counted(lab, code=5))
    lab.stop()
    (lab.home / "dibs.db.reserve").unlink()
    filler = fill(lab.home)
    assert "the disk is full" in lab.dibs("server", "start", code=1).stderr
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(lab.start)
        eventually(lambda: "; waiting for room" in lab.server_output)
        filler.unlink()
        starting.result()
    lab.open_gate()
    assert (lab.wait(job_id)["exit_code"], runs(lab)) == (5, {job_id: 1})


def test_a_workers_job_can_be_cancelled_while_the_server_has_no_room_for_its_log(cramped):
    lab = cramped.start()
    join(lab, "w")
    script = f"echo $$ > pid; {WAIT.format('go')}; seq {LINES}; touch said; sleep 600"
    job_id = lab.shell(script, target="worker")
    read_pid(lab.work / "pid")
    fill(lab.home)
    lab.open_gate("go")
    eventually((lab.work / "said").exists)
    lab.cancel(job_id)
    assert "missing from its log" in story_of_loss(lab.wait(job_id, "cancelled"))


def test_removing_a_running_jobs_log_frees_its_room(cramped):
    lab = cramped.start()
    job_id = lab.shell(f"seq {LINES}; touch said; {WAIT.format('gate')}; echo last")
    eventually((lab.work / "said").exists)
    (lab.home / "logs" / f"{job_id}.1.log").unlink()
    eventually(lambda: free_bytes(lab.home) > 12 * 2**20)
    lab.open_gate()
    log = lab.output(job_id)
    assert log.startswith("dibs: the earlier output was removed")
    assert log.endswith(f"{LINES}\nlast\n")


def test_a_job_waits_for_room_for_its_snapshot_and_outlives_the_removal_of_the_logs(cramped):
    lab = Lab(cramped.folder / "lab")
    try:
        lab.write_config("c", {"command": ["echo", "ran"]})
        (lab.home / "snapshots").symlink_to(cramped.home)
        lab.start()
        (lab.home / "logs").rmdir()
        filler = fill(cramped.home)
        job_id = lab.post("/api/v1/jobs", {"config_name": "c"})["job_id"]
        eventually(lambda: list(cramped.home.glob("*/config/config.json")), "its first try")
        filler.unlink()
        assert lab.output(job_id) == "ran\n"
    finally:
        lab.close()


def test_an_ordinary_account_keeps_its_logs_and_can_clear_a_disk_that_root_has_filled(needs):
    """Once root has used the room that ext4 keeps for it, whatever others free goes to that."""
    needs(os.geteuid() == 0 and shutil.which("mkfs.ext4"), "root and mkfs.ext4, for a real disk")
    with team_lab() as lab, ext4_disk_at(lab.home) as disk:
        shutil.chown(disk, "daemon")
        lab.dibs("server", "start", "--simulate-gpus", "a100:1", program=AS_DAEMON)
        try:
            lab.url = lab.json("server", "status", program=AS_DAEMON)["url"]
            owner = lab.holding(lab.json("token", "create", program=AS_DAEMON)["token"])
            done = [owner.wait(owner.submit("true", env={"N": str(n)}))["job_id"] for n in range(9)]
            short = owner.shell(f"sleep 0.2; echo $$ > pid; {WAIT.format('go')}; echo result")
            long = owner.gated(gpus=1)
            read_pid(lab.work / "pid")
            fill(disk)
            lab.open_gate("go")
            assert owner.output(short) == "result\n"
            owner.post("/api/v1/jobs", {"command": ["true"]}, expect=503)
            for job_id in done:
                fill(disk)
                owner.call("DELETE", f"/api/v1/jobs/{job_id}")
            owner.cancel(long)
            assert owner.wait(long)["status"] == "cancelled"
        finally:
            lab.dibs("server", "stop", program=AS_DAEMON)


def test_the_write_ahead_log_is_used_again_though_a_sweep_has_grown_the_database(tmp_path, needs):
    needs(os.geteuid() == 0, "root, to mount a small disk")
    with small_disk_at(tmp_path / "disk", "32m") as disk:
        rig = Rig(disk, cancel_settle_seconds=0)
        _, ids = rig.sweep(array="1-1500", hold=True)
        os.unlink(f"{rig.db}.reserve")  # as if a job had taken each part that it gave up
        fill(disk)
        assert rig.store.database.scrub()  # which begins with a checkpoint
        rig.run(actions.cancel_named, ids[:1])
        rig.restart()
        assert rig.statuses(*ids[:2]) == ["cancelled", "pending"]
        assert sql(rig.db, "PRAGMA integrity_check") == [("ok",)]
        rig.store.close()


def test_a_filler_that_wins_every_race_gets_neither_the_logs_room_nor_the_reserve(tmp_path, needs):
    """Before each write, all that is free is taken."""
    needs(os.geteuid() == 0, "root, to mount a small disk")
    with small_disk_at(tmp_path / "disk", "64m") as disk:
        rig = Rig(disk, cancel_settle_seconds=0)
        _, ids = rig.sweep(array="1-1000", hold=True, env={"KEY": "a-secret-value"})
        database, write = rig.store.database, rig.store._write
        fill(disk, but=2**20)
        assert database.scrub()  # with too little room left to give the log any of its own

        def write_on_full_disk(changes):
            fill(disk)
            write(changes)

        rig.store._write = write_on_full_disk
        for part in (ids[at : at + 200] for at in range(0, 1000, 200)):
            rig.run(actions.purge, [rig.job(each) for each in part])
            fill(disk)
            assert database.scrub()
        assert not any(b"a-secret-value" in file.read_bytes() for file in disk.glob("*-wal"))
        assert os.path.getsize(f"{rig.db}.reserve") > 2**20
        rig.add_user("later")
        crashed = shutil.copytree(disk, tmp_path / "crashed", ignore=lambda *_: ["filler"])
        rig.store.close()
    copy = str(crashed / "dibs.db")
    assert sql(copy, "PRAGMA integrity_check") == [("ok",)]
    assert sql(copy, "SELECT COUNT(*) FROM tombstones") == [(1000,)]
    assert sql(copy, "SELECT COUNT(*) FROM records WHERE body LIKE '%later%'") == [(1,)]
