"""A default home on NFS, which works in /var/tmp, and the clearing of that."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from dibs.home import read_server_lock
from tests.support.counted import COUNTED, counted, main_pid, runs
from tests.support.homes import NfsLab, files_with, other_disk
from tests.support.lab import eventually, is_alive, read_pid

pytestmark = pytest.mark.sqlite_only


@pytest.fixture
def nfs(tmp_path):
    with other_disk() as folder:
        lab = NfsLab(tmp_path, folder)
        yield lab
        lab.close()
    assert "Traceback" not in lab.server_output, lab.server_output


def test_history_waiting_jobs_logs_and_running_jobs_outlive_a_clearing(nfs):
    nfs.write_config("mine", {"command": ["echo", "from the config"], "num_processes": 0})
    (nfs.home / "config.toml").write_text("cpu_job_max_concurrent = 7")
    lab = nfs.start()
    done = lab.wait(lab.submit("echo", "kept", env={"KEY": "s3cr3t-of-a-job"}))["job_id"]
    ends_unseen, goes_on, stopped = (counted(lab, gate, 7) for gate in ("first", "second", "never"))
    waiting = counted(lab, "first", after_any=[goes_on])
    pids = [main_pid(lab, job) for job in (ends_unseen, goes_on, stopped)]
    eventually(lambda: not files_with("s3cr3t-of-a-job", lab.lasting, lab.home))
    lab.kill()
    lab.open_gate("first")
    # The server's upkeep may or may not have removed the result of the job that completed.
    eventually(lambda: files_with('"exit_code": 7', lab.lasting / "results"), "its result")
    lab.clear()

    lab.start()
    assert (lab.log(done), lab.wait(ends_unseen)["exit_code"]) == (b"kept\n", 7)
    assert lab.get("/api/v1/settings")["cpu_job_max_concurrent"] == 7
    assert lab.output(lab.post("/api/v1/jobs", {"config_name": "mine"})["job_id"]).startswith(
        "from"
    )
    assert [is_alive(pid) for pid in pids] == [False, True, True]
    lab.cancel(stopped)
    lab.open_gate("second")
    assert [lab.wait(job)["exit_code"] for job in (goes_on, waiting)] == [7, 0]
    assert (lab.wait(stopped)["status"], is_alive(pids[2])) == ("cancelled", False)
    assert runs(lab) == dict.fromkeys((ends_unseen, goes_on, stopped, waiting), 1)


def test_a_result_outlives_a_kill_of_the_server_and_a_clearing(nfs):
    lab = nfs.start()
    job = lab.shell(
        "echo $$ > pid; until [ -e gate ]; do sleep 0.1; done; echo '{\"n\": 77}' > $DIBS_RESULT"
    )
    read_pid(lab.work / "pid")
    lab.kill()
    lab.open_gate()
    eventually(lambda: files_with('{"n": 77}', lab.lasting / "results"), "its result")
    lab.clear()
    assert lab.start().wait(job)["result"] == {"n": 77}


def test_a_server_whose_home_is_cleared_under_it_starts_again_by_itself(nfs):
    lab = nfs.start()
    running = counted(lab, code=7)
    waiting = counted(lab, after_any=[running])
    main_pid(lab, running)
    lab.clear()
    lab.attach(eventually(lambda: read_server_lock(str(lab.home / "server.lock"))[1].get("url")))
    lab.open_gate()
    assert [lab.wait(job)["exit_code"] for job in (running, waiting)] == [7, 0]
    assert runs(lab) == {running: 1, waiting: 1}


def test_a_full_quota_stops_no_command_and_what_the_mirror_missed_is_held(tmp_path, needs):
    needs(os.geteuid() == 0, "root, to mount a small disk")
    (disk := tmp_path / "nfs").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "dibs", disk], check=True)
    lab = NfsLab(tmp_path, disk)
    try:
        job = lab.start().submit("true", target="worker")
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(5 * 2**20))
        lab.submit("true", target="worker", env={"LARGE": "x" * 100_000})
        assert lab.cancel(job)["status"] == "cancelled"
        lab.kill()
        (disk / "filler").unlink()
        lab.clear()
        assert lab.start().reason(job) == "held"
    finally:
        lab.close()
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_backup_of_the_lasting_folder_that_is_put_back_has_its_jobs_held(nfs):
    lab = nfs.start()
    job = lab.submit("true", target="worker")
    lab.stop()
    shutil.copytree(lab.lasting, backup := lab.folder / "backup")
    lab.clear()
    assert not lab.start().job(job)["held"]
    lab.stop()
    lab.clear()
    shutil.rmtree(lab.lasting)
    shutil.copytree(backup, lab.lasting)
    assert lab.start().job(job)["held"]


def test_a_move_to_postgresql_retires_the_mirror_too(nfs, postgres):
    lab = nfs.start()
    lab.submit("true", target="worker", env={"KEY": "s3cr3t-of-a-job"})
    lab.stop()
    lab.dibs("server", "copy-db", postgres.new_database())
    assert files_with("s3cr3t-of-a-job", lab.lasting, lab.home) == set()
    lab.clear()
    assert "has moved to" in lab.dibs("server", "start", "--db", lab.db, code=1).stderr


def test_a_home_that_the_release_put_in_var_tmp_is_taken_over_whole(nfs, released_source):
    lab, old = nfs, {"PYTHONPATH": f"{nfs.hook}:{released_source}"}

    def submit(gate):
        command = ["sh", "-c", f"echo before; trap 'echo after' EXIT; {COUNTED}", gate, 7]
        return lab.json("submit", "--", *command, env=old)["job_id"]

    lab.dibs("run", "--name", "done", "--", "echo", "kept", env=old)
    taken_over, ends_unseen = submit("first"), submit("second")
    pids = [main_pid(lab, job) for job in (taken_over, ends_unseen)]
    (lab.home / "config.toml").write_text("max_attempts = 9")
    with closing(sqlite3.connect(lab.db)) as database:
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [("0006",)]
    lab.dibs("server", "stop")

    lab.start().open_gate("first")
    assert lab.wait(taken_over)["exit_code"] == 7
    eventually(lambda: not list(lab.home.glob(f"logs/{taken_over}*")), "its log to be moved")
    lab.stop()
    lab.open_gate("second")
    eventually(lambda: not is_alive(pids[1]))
    lab.clear()

    lab.start()
    assert (lab.log("done"), lab.log(taken_over)) == (b"kept\n", b"before\nafter\n")
    assert lab.get("/api/v1/settings")["max_attempts"] == 9
    # Its keeper was the release's, which leaves its result in the record alone.
    lab.wait(ends_unseen, "pending")
    assert "may have run to its end" in lab.get(f"/api/v1/jobs/{ends_unseen}/why")["message"]
    assert runs(lab) == {taken_over: 1, ends_unseen: 1}
