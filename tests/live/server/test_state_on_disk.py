"""The server's files: when they cannot be written, and when others get at them."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.counted import counted, main_pid, runs
from tests.support.lab import eventually, is_alive


def test_a_job_waits_rather_than_fails_while_its_record_cannot_be_written(lab):
    (lab.home / "run").rename(lab.home / "away")
    (lab.home / "run").write_text("in the way")
    job_id = lab.submit("true")
    eventually(lambda: "cannot launch it yet" in lab.server_output)
    (lab.home / "run").unlink()
    assert lab.wait(job_id)["status"] == "completed"


@pytest.mark.sqlite_only
def test_a_second_server_refuses_and_names_the_first(lab):
    other_home = {"DIBS_HOME": lab.folder / "other"}
    for flags, env in [((), {}), (("--db", f"sqlite:///{lab.home}/dibs.db"), other_home)]:
        error = lab.dibs("server", "run", *flags, env=env, code=1).stderr
        assert f"pid {lab.server.pid}, at {lab.url}" in error
    assert lab.dibs("run", "--", "echo", "still here").stdout == "still here\n"


@pytest.mark.sqlite_only
def test_a_database_is_not_parted_from_the_records_of_its_running_jobs(lab):
    main_pid(lab, counted(lab))
    lab.stop()
    flags, env = ("--db", lab.home / "dibs.db"), {"DIBS_HOME": lab.folder / "other"}
    assert f"DIBS_HOME={lab.home}" in lab.dibs("server", "run", *flags, env=env, code=1).stderr


@pytest.mark.both_databases
def test_a_database_from_a_newer_release_stops_the_start_with_its_cause(lab):
    lab.stop()
    lab.sql("UPDATE alembic_version SET version_num = '9999'")
    assert "newer release" in lab.dibs("list", code=1).stderr


@pytest.mark.sqlite_only
def test_state_is_private(idle):
    idle.home.mkdir(mode=0o755)
    idle.write_config("c", {"command": ["sleep", "999"], "num_processes": 0}, idle.work / "config")
    idle.dibs("submit", "c", umask=0)
    eventually(lambda: list(idle.home.glob("snapshots/*/config/config.json")))
    paths = [idle.home, *idle.home.rglob("*")]
    assert {Path("dibs.db-wal"), Path("dibs.sock")} < {p.relative_to(idle.home) for p in paths}
    assert {(p.is_dir(), p.stat().st_mode & 0o777) for p in paths} == {
        (True, 0o700),
        (False, 0o600),
    }


@pytest.mark.sqlite_only
def test_a_server_on_another_database_leaves_the_homes_other_files_alone(idle):
    (idle.home / "run").mkdir(parents=True)
    (idle.home / "run" / "train.sh").write_text("mine")
    flags = ("--db", idle.folder / "other.db")
    job_id = counted(idle.start(*flags), code=3)
    pid = main_pid(idle, job_id)
    idle.stop()
    idle.open_gate()
    eventually(lambda: not is_alive(pid))
    idle.start("--db", idle.db).stop()
    assert "--db brings them back" in idle.server_output
    assert (idle.start(*flags).wait(job_id)["exit_code"], runs(idle)) == (3, {job_id: 1})
    assert (idle.home / "run" / "train.sh").read_text() == "mine"


def test_a_server_says_when_it_has_none_of_its_jobs_logs(lab):
    lab.output(job_id := lab.submit("echo", "kept"))
    lab.stop()
    assert lab.start().log(job_id) == b"kept\n"
    lab.stop()
    assert "logs are missing" not in lab.server_output
    shutil.rmtree(lab.home / "logs")
    lab.start("--log-dir", lab.folder / "elsewhere")
    assert "elsewhere is empty, so earlier jobs' logs are missing" in lab.server_output


@pytest.mark.sqlite_only
def test_an_older_copy_is_refused_while_a_job_runs_that_it_does_not_know(lab):
    lab.dibs("server", "backup", copy := lab.folder / "copy.db")
    pid = main_pid(lab, job_id := counted(lab))
    lab.stop()
    refusal = lab.dibs("server", "start", "--db", copy, code=1).stderr
    assert f"still run here ({job_id})" in refusal
    assert lab.start().status(job_id) == "running"
    lab.stop()

    os.kill(keeper := int(re.search("`kill ([0-9]+)`", refusal)[1]), signal.SIGTERM)
    eventually(lambda: not (is_alive(pid) or is_alive(keeper)))
    assert lab.start("--db", copy).get("/api/v1/jobs")["total"] == 0


def test_a_job_on_another_machine_starts_no_server_there(idle):
    assert "DIBS_URL" in idle.dibs("list", env={"DIBS_JOB_ID": "5c1e08d2"}, code=1).stderr
    assert not idle.home.exists()
