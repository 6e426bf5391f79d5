"""A backup is restored: what it has as unfinished may have run since."""

import shutil
import subprocess

import pytest

from dibs.control.jobs import admission
from dibs.control.jobs.staging import in_this_turn
from dibs.control.state.bulk.steps import SLICE_JOBS, at_once
from dibs.model.restores import RESTORED
from dibs.model.transaction import Changes
from tests.support.counted import counted, main_pid, runs
from tests.support.lab import Lab, eventually, is_alive, read_pid
from tests.support.programs.postgres import find_programs
from tests.support.rig import ALICE, Rig
from tests.support.sql import sql
from tests.support.workers import join


@pytest.fixture
def fresh(tmp_path):
    lab = Lab(tmp_path / "fresh")
    yield lab
    lab.close()


def queue_up(lab):
    """A job that runs, one that waits for it, and one that its owner holds."""
    running = counted(lab)
    waiting, held = (counted(lab, after_any=[running]) for _ in range(2))
    lab.post(f"/api/v1/jobs/{held}/hold")
    main_pid(lab, running)
    return running, waiting, held


def let_run(lab, jobs):
    lab.open_gate()
    lab.wait(jobs[1])


def are_held(lab, jobs):
    return [lab.job(job)["held"] for job in jobs]


def assert_held_until_released(lab, jobs, where_they_run):
    running, waiting, held = jobs
    lab.wait(running, "pending")
    for job in (running, waiting):
        why = lab.get(f"/api/v1/jobs/{job}/why")
        assert (why["reason"], "restored from a copy" in why["message"]) == ("held", True)
        assert "dibs release --restored" in why["remedy"]
    assert "holds 2 jobs that may have run already" in lab.server_output
    assert runs(where_they_run) == {running: 1, waiting: 1}
    lab.cancel(running)
    assert lab.dibs("release", "--restored").stdout == "Released 1 job.\n"
    assert lab.wait(waiting)["status"] == "completed"
    assert lab.get(f"/api/v1/jobs/{held}/why")["message"] == "it is held"


@pytest.mark.sqlite_only
def test_a_backup_is_held_over_a_killed_servers_database_and_in_a_fresh_home(lab, fresh):
    jobs = queue_up(lab)
    lab.dibs("server", "backup", backup := lab.folder / "backup.db")
    let_run(lab, jobs)
    later = lab.wait(lab.submit("true"))["job_id"]
    lab.kill()
    shutil.copy(backup, lab.db)  # beside the write-ahead log of the database that it replaces
    assert are_held(fresh.start("--db", backup), jobs) == [True] * 3
    assert_held_until_released(lab.start(), jobs, lab)
    assert lab.submit("true") != later


@pytest.mark.sqlite_only
def test_a_copy_from_the_middle_of_a_large_submission_holds_all_of_its_jobs(tmp_path, fresh):
    rig, size = Rig(tmp_path), 2 * SLICE_JOBS + 1
    drafts = rig.drafts(command=["true"], cwd="/", gpus=0, array=f"1-{size}")
    prepared = at_once(admission.prepare(rig.state, ALICE, drafts, None))
    (admitted,) = rig.controller.turn([lambda state: in_this_turn(state, prepared)])
    rig.store.commit(Changes(meta={RESTORED: True}))
    rig.store.close()
    group = f"/api/v1/groups/{admitted.jobs[0].group_id}"
    fresh.start("--db", rig.db)
    eventually(lambda: fresh.get(group)["held"] == size)


@pytest.mark.sqlite_only
def test_a_copy_of_the_files_is_held_whether_it_replaces_the_home_or_is_laid_over_it(lab, fresh):
    jobs = queue_up(lab)
    lab.stop()
    shutil.copytree(lab.home, copy := lab.folder / "copy")
    let_run(lab.start(), jobs)
    lab.stop()
    shutil.copytree(copy, fresh.home)
    assert are_held(fresh.start(), jobs) == [True] * 3
    shutil.copytree(copy, lab.home, dirs_exist_ok=True)
    assert_held_until_released(lab.start(), jobs, lab)


@pytest.mark.sqlite_only
def test_a_copy_of_the_files_is_held_when_it_is_synced_into_the_homes_own_folders(lab):
    jobs = queue_up(lab)
    lab.stop()
    shutil.copytree(lab.home, copy := lab.folder / "copy")
    let_run(lab.start(), jobs)
    lab.stop()
    # As `rsync -a --delete` does: the folders stay, and the files are new.
    for file in [path for path in lab.home.rglob("*") if path.is_file()]:
        file.unlink()
    shutil.copytree(copy, lab.home, dirs_exist_ok=True)
    assert_held_until_released(lab.start(), jobs, lab)


@pytest.mark.sqlite_only
def test_a_job_that_still_runs_is_not_held_and_a_restore_counts_only_once(lab):
    jobs = queue_up(lab)
    lab.dibs("server", "backup", backup := lab.folder / "backup.db")
    lab.stop()
    assert are_held(lab.start("--db", backup), jobs) == [False, True, True]
    lab.post("/api/v1/release-restored")
    lab.kill()
    assert are_held(lab.start(), jobs) == [False, False, True]
    lab.post(f"/api/v1/jobs/{jobs[1]}/hold")
    assert lab.post("/api/v1/release-restored") == {"released": 0}


@pytest.mark.sqlite_only
def test_a_kill_a_power_cut_and_a_move_of_the_database_are_no_restore(lab):
    job = lab.submit("true", target="worker")
    lab.kill()
    # A power cut undoes the renaming of the mark, which is never synced.
    (mark,) = (lab.home / "progress").iterdir()
    mark.rename(mark.with_suffix(".0"))
    assert are_held(lab.start(), [job]) == [False]
    lab.stop()
    shutil.copy(lab.db, moved := lab.folder / "moved.db")
    assert are_held(lab.start("--db", moved), [job]) == [False]


@pytest.mark.postgres_only
def test_a_dump_is_held_in_any_home_and_a_failover_is_no_restore(lab, fresh, postgres):
    jobs, programs = queue_up(lab), find_programs()
    dump = subprocess.check_output([programs / "pg_dump", "--format=custom", lab.db])
    copies = [postgres.new_database() for _ in range(2)]
    for url in copies:
        subprocess.run([programs / "pg_restore", "--dbname", url], input=dump, check=True)
    lab.stop()
    sql(lab.db, "VACUUM (FULL, FREEZE)")
    standby = lab.beside().start()
    assert are_held(standby, jobs) == [False, False, True]
    standby.stop()
    let_run(lab.start(), jobs)
    lab.stop()
    assert are_held(fresh.start("--db", copies[0]), jobs) == [True] * 3
    assert_held_until_released(lab.start("--db", copies[1]), jobs, lab)


@pytest.mark.postgres_only
def test_postgresql_that_comes_back_without_its_last_commits_has_its_jobs_held(idle, postgres):
    lab, name = idle.start(), idle.db.rpartition("/")[2]
    jobs = queue_up(lab)

    def while_away(*statements):
        admin = postgres.url("postgres")
        sql(admin, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        others = f"FROM pg_stat_activity WHERE datname = '{name}'"
        sql(admin, f"SELECT pg_terminate_backend(pid, 30000) {others}")
        for statement in (*statements, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true"):
            sql(admin, statement)

    while_away(f"CREATE DATABASE {name}_replica TEMPLATE {name}")
    eventually(lambda: "the database is back" in lab.server_output)
    let_run(lab, jobs)
    while_away(f"DROP DATABASE {name}", f"ALTER DATABASE {name}_replica RENAME TO {name}")
    eventually(lambda: "this database is a restored copy" in lab.server_output)
    lab.attach(lab.url)
    assert_held_until_released(lab, jobs, lab)


@pytest.mark.sqlite_only
def test_a_job_that_ran_when_the_copy_was_made_is_not_charged_for_the_time_since(lab):
    job = lab.shell("echo began; until [ -e gate ]; do sleep 0.1; done", gpus=1)
    eventually(lambda: lab.log(job))
    lab.dibs("server", "backup", backup := lab.folder / "backup.db")
    lab.open_gate()
    really_ended = lab.wait(job)["attempts"][0]["ended_at"]
    lab.stop()
    (attempt,) = lab.start("--db", backup).wait(job, "pending")["attempts"]
    assert attempt["ended_at"] <= really_ended
    assert "the record of its end has gone" in attempt["detail"]


@pytest.mark.sqlite_only
def test_a_server_on_an_older_copy_leaves_a_workers_later_job_to_the_right_database(team):
    worker = join(team, "w")
    team.dibs("server", "backup", backup := team.folder / "backup.db")
    job = team.shell(
        "echo $$ > pid; until [ -e gate ]; do sleep 0.1; done; echo done", target="worker"
    )
    pid = read_pid(team.work / "pid")
    team.restart("--db", backup)
    eventually(lambda: f"lacks job {job}" in worker.output)
    assert is_alive(pid)
    team.open_gate()
    worker.until("idle")
    team.restart("--db", team.db)
    assert (team.output(job), len(team.job(job)["attempts"])) == ("done\n", 1)
