"""A job's environment leaves the server's files once the job no longer needs it."""

import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import MetaData, Table, insert, select

from dibs.store import Store, schema
from dibs.store.postgres.dialect import engine_over
from dibs.store.sqlite.files import open_engine
from tests.releases.keep import HERE
from tests.support.homes import files_with
from tests.support.lab import GATED, eventually
from tests.support.sql import sql
from tests.unit.store.test_store import migrate_to

DAY = 24 * 3600


def is_erased(lab, secret):
    return eventually(lambda: not files_with(secret, lab.home), f"{secret} to be erased")


@pytest.mark.sqlite_only
def test_a_secret_leaves_every_file_with_the_last_job_that_has_it(shared):
    # The larger takes pages of its own.
    env = {"AWS_SECRET_ACCESS_KEY": "wJalrXUtnFEMI", "LARGE": "K7MDENG-" * 5000}
    first, last = (shared.gated(gate, env=env) for gate in ("first", "last"))
    shared.open_gate("first")
    shared.wait(first)
    assert (
        sum(b"wJalr" in content for (content,) in shared.sql("SELECT content FROM payloads")) == 1
    )
    # A reader keeps the write-ahead log from being emptied, but not for good.
    with closing(sqlite3.connect(shared.db)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM jobs")
        shared.open_gate("last")
        shared.wait(last)
    assert is_erased(shared, "wJalrXUtnFEMI")
    assert is_erased(shared, "K7MDENG-")
    assert (
        "erased when it completed"
        in shared.post(f"/api/v1/jobs/{last}/retry", expect=400)["detail"]
    )


@pytest.mark.sqlite_only
def test_a_configs_variables_leave_its_snapshot_and_the_rest_stays(shared):
    files = {"config.json": '{"command": ["printenv", "NAME"], "num_processes": 0}'}
    files["config.env"] = "NAME=seen\nHF_TOKEN=hf_of_the_config"
    job = shared.post("/api/v1/jobs", {"config_name": "c", "config_files": files})["job_id"]
    assert shared.output(job) == "seen\n"
    assert is_erased(shared, "hf_of_the_config")
    assert os.listdir(shared.home / "snapshots" / f"{job}.1" / "config") == ["config.json"]


@pytest.mark.sqlite_only
def test_a_sweep_keeps_only_its_urls_for_its_summary_and_then_nothing(shared, hooks):
    body = {"command": ["sh", "-c", GATED, "gate-{n}", "0"], "cwd": str(shared.work)}
    body |= {"sweep": {"n": [1, 2]}, "env": {"KEY": "of-the-sweep"}}
    shared.open_gate("gate-2")
    shared.post("/api/v1/jobs", body | {"notify": hooks.url("secret-hook")})
    newest = shared.get("/api/v1/jobs")["jobs"][0]["job_id"]
    shared.wait(newest)
    ((kept,),) = shared.sql(
        f"SELECT content FROM payloads, jobs WHERE digest = payload_digest AND id = '{newest}'"
    )
    assert (b"secret-hook" in kept, b"of-the-sweep" in kept) == (True, False)
    shared.open_gate("gate-1")
    assert "2 completed" in hooks.one("secret-hook")["title"]
    assert is_erased(shared, "of-the-sweep")
    assert is_erased(shared, "secret-hook")


@pytest.mark.both_databases
def test_a_failed_job_can_be_retried_for_14_days_or_as_long_as_its_sweep_is_in_use(lab):
    def fail(secret, **options):
        body = {"command": ["sh", "-c", 'echo "$KEY" {n} | rev; false'], "env": {"KEY": secret}}
        lab.post("/api/v1/jobs", body | options)
        newest, *_ = [lab.wait(job["job_id"]) for job in lab.get("/api/v1/jobs")["jobs"]]
        return newest["job_id"]

    old, recent, member = fail("of-the-old"), fail("tnecer"), fail("peews", sweep={"n": [1, 2]})
    lab.stop()
    for job, days in ((old, 15), (recent, 13), (member, 15)):
        lab.sql(f"UPDATE jobs SET completed_at = completed_at - {days * DAY} WHERE id = '{job}'")
    lab.start()
    eventually(lambda: len(lab.sql("SELECT 1 FROM payloads")) == 2, "the old one to expire")
    assert is_erased(lab, "of-the-old")
    refusal = lab.post(f"/api/v1/jobs/{old}/retry", expect=400)["detail"]
    assert "environment was erased 14 days after" in refusal
    for job, shown in ((recent, b"recent"), (member, b"sweep")):
        again = lab.wait(lab.post(f"/api/v1/jobs/{job}/retry")["job_id"])
        assert shown in lab.log(again["job_id"])


@pytest.mark.sqlite_only
def test_an_upgrades_copy_expires_under_a_running_server_and_no_other_file_does(idle):
    hurried = "import dibs.server.storage.upkeep as s, dibs.cli.main as m; s._HOUR = 0.1"
    idle.start(program=[sys.executable, "-c", f"{hurried}; m.main()"])
    ages = {"before-0006": 8, "before-0007": 6, "before-the-move": 8, "before-0005": 8}
    for suffix, days in ({"before-0005.lock": 8} | ages).items():
        (copy := idle.home / f"dibs.db.{suffix}").touch()
        os.utime(copy, (time.time() - days * DAY,) * 2)
    eventually(lambda: "before-0006, since it is over 7 days old" in idle.server_output)
    left = {path.name.removeprefix("dibs.db.") for path in idle.home.glob("*.before-*")}
    assert left == {"before-0007", "before-the-move", "before-0005", "before-0005.lock"}


@pytest.mark.both_databases
def test_the_upgrade_erases_what_the_release_completed_and_keeps_the_rest(tmp_path, request):
    location = str(shutil.copy(HERE / "0006.db", tmp_path / "dibs.db"))
    sql(location, "UPDATE jobs SET payload_digest = 'own' WHERE status = 'completed'")
    sql(location, "INSERT INTO payloads VALUES ('own', CAST('of-the-release' AS BLOB))")
    sql(location, f"UPDATE jobs SET request_digest = '{'ab' * 16} 12' WHERE number = 1")
    others = set(sql(location, "SELECT digest FROM payloads")) - {("own",)}
    if request.getfixturevalue("database_kind") == "postgresql":
        location = in_postgres(location, request.getfixturevalue("postgres").new_database())
    Store.open(location).close()
    assert set(sql(location, "SELECT digest FROM payloads")) == others
    assert sql(location, "SELECT request_digest FROM jobs WHERE number = 1") == [("abab 12",)]
    if location.endswith(".db"):
        assert os.path.exists(f"{location}.before-{schema.REVISION}")
        assert files_with("of-the-release", tmp_path) == set()


def in_postgres(file, url):
    """The file's jobs and payloads, in the release's tables."""
    engine = engine_over(lambda: psycopg.connect(url))
    with engine.begin() as target, open_engine(file).connect() as source:
        migrate_to("0006", target)
        for name in ("jobs", "payloads"):
            table = Table(name, MetaData(), autoload_with=target)
            target.execute(insert(table), list(source.execute(select(table)).mappings()))
    engine.dispose()
    return url
