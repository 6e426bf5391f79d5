"""Backups of SQLite, and the move from it to PostgreSQL."""

import json

import pytest

from dibs.store import schema
from tests.live.server.test_failover import load, more_of
from tests.support.counted import counted, main_pid, runs
from tests.support.programs.postgres import PASSWORD
from tests.support.sql import sql

pytestmark = pytest.mark.sqlite_only


def rows_of(location):
    tables = (table for table in schema.metadata.sorted_tables if table is not schema.meta)
    return {
        table.name: set(sql(location, f"SELECT {', '.join(table.c.keys())} FROM {table.name}"))
        for table in tables
    }


def test_copy_db_moves_everything_and_running_jobs_are_adopted(lab, postgres, hooks):
    url = postgres.new_database()
    hooks.answers["later"] = 503
    ended = lab.wait(lab.submit("echo", "before", name="é", notify=hooks.url("later")))
    lab.dibs("queue", "create", "vision")
    running, waiting = counted(lab, code=7, gpus=4), counted(lab, gpus=1)
    main_pid(lab, running)
    assert "stop it first" in lab.dibs("server", "copy-db", url, code=1).stderr
    lab.stop()
    before, moved = rows_of(lab.db), lab.json("server", "copy-db", url)
    assert (moved["rows"]["jobs"], PASSWORD in json.dumps(moved)) == (3, False)
    assert rows_of(url) == before
    assert (bool(before["payloads"]), rows_of(lab.db)["payloads"]) == (True, set())
    refusal = lab.dibs("server", "start", "--db", lab.db, code=1).stderr
    assert "has moved to postgresql://dibs@" in refusal

    assert "is not empty" in lab.dibs("server", "copy-db", url, code=1).stderr
    del hooks.answers["later"]
    lab.start()
    assert ended["job_id"] in hooks.one("later")["title"]
    assert (lab.job(ended["job_id"]), lab.log(ended["job_id"])) == (ended, b"before\n")
    lab.open_gate()
    after = counted(lab, queue="vision")
    assert [lab.wait(job_id)["exit_code"] for job_id in (running, waiting, after)] == [7, 0, 0]
    assert runs(lab) == {running: 1, waiting: 1, after: 1}


def test_a_copy_that_fails_leaves_both_databases_as_they_were(lab, postgres):
    url = postgres.new_database()
    job_id = lab.wait(lab.submit("true"))["job_id"]
    lab.stop()
    lab.sql("UPDATE usage SET gpus = 'many'")
    assert "cannot copy to" in lab.dibs("server", "copy-db", url, code=1).stderr
    assert sql(url, "SELECT * FROM pg_tables WHERE schemaname = 'public'") == []
    assert "needs a URL like" in lab.dibs("server", "copy-db", "other.db", code=1).stderr
    assert lab.start().status(job_id) == "completed"


def test_a_backup_under_load_is_one_moment_and_can_be_served(roomy):
    copy = roomy.work / "copy.db"
    with load(roomy) as acknowledged:
        more_of(acknowledged)
        before = set(acknowledged.values())
        made = roomy.json("server", "backup", "copy.db", umask=0)
        more_of(acknowledged)
    assert (made["file"], made["bytes"]) == (str(copy), copy.stat().st_size)
    assert (copy.stat().st_mode & 0o777, sql(copy, "PRAGMA integrity_check")) == (0o600, [("ok",)])
    assert {path.name for path in roomy.work.iterdir()} == {"copy.db", "runs"}
    assert before <= {job_id for (job_id,) in sql(copy, "SELECT id FROM jobs")}
    for status, event in [("status", "submitted"), ("'completed'", "completed")]:
        assert sql(copy, f"SELECT count(*) FROM jobs WHERE status = {status}") == sql(
            copy, f"SELECT count(*) FROM events WHERE kind = '{event}'"
        )
    roomy.stop()
    assert roomy.start("--db", copy).get("/api/v1/jobs")["total"] >= len(before)


def test_a_backup_replaces_nothing_unasked_and_never_the_live_database(idle):
    def refusal(*words):
        return idle.dibs("server", "backup", *words, code=1).stderr

    assert "there is no database" in refusal("copy.db")
    idle.start("--db", live := idle.folder / "live.db")
    (idle.work / "copy.db").write_text("precious")
    (idle.work / "link").symlink_to(live)
    assert "--force replaces it" in refusal("copy.db")
    assert (idle.work / "copy.db").read_text() == "precious"
    assert "live database" in refusal("link", "--force")
    assert "live database" in refusal(f"{live}-wal", "--force")
    assert "No such file" in refusal("absent/copy.db")
    assert str(live) in idle.dibs("server", "backup", "copy.db", "--force").stdout
    assert sql(idle.work / "copy.db", "SELECT * FROM alembic_version") == [(schema.REVISION,)]
    assert {path.name for path in idle.work.iterdir()} == {"copy.db", "link"}


def test_the_log_folder_is_made_private_and_an_open_one_is_refused(idle):
    logs = idle.folder / "shared" / "logs"
    job_id = idle.start("--log-dir", logs).submit("echo", "hi")
    assert idle.output(job_id) == (logs / f"{job_id}.1.log").read_text() == "hi\n"
    assert logs.stat().st_mode & 0o777 == 0o700
    idle.stop()
    logs.chmod(0o777)
    assert "others can write" in idle.dibs("server", "run", "--log-dir", logs, code=1).stderr
