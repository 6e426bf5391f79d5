import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from dibs.model.changes import Changes
from dibs.model.errors import Invalid, Unavailable
from dibs.model.job import Attempt, Event, Job, JobFilter, JobSpec
from dibs.model.resources import Request
from dibs.model.states import Outcome, Status
from dibs.store import Store, migrate, schema
from dibs.store.sqlite import open_engine


def a_job(number=1, **fields):
    spec = JobSpec(command=("a", "b c"), cwd="/", name="x", request=Request(gpus=2, devices=(3, 1)))
    common = {"user_id": 1, "user": "u", "payload_digest": "d", "priority": 30, "max_attempts": 3}
    return Job(number=number, id=f"{number:08x}", spec=spec, queued_at=1.5, **common, **fields)


def sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "odd ?#% name.db")


def test_the_migrations_lead_to_the_schema(path):
    with migrate.open_migrated(path).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    assert ScriptDirectory(migrate.MIGRATIONS).get_current_head() == schema.REVISION


def test_a_job_reads_back_whole(path):
    store, job = Store(path), a_job()
    store.commit(Changes(new_jobs={1: job}, events=[(1, Event(2.0, "submitted", "u", "so"))]))
    job.status, job.started_at, job.error = Status.FAILED, 3.0, "exit code 2"
    job.attempts.append(
        Attempt(
            number=1,
            handle="h",
            nodes=("n",),
            gpus=(3, 1),
            gpu_uuids=("c", "a"),
            started_at=3.0,
            started_steady=3.0,
            exit_code=2,
            outcome=Outcome.FAILED,
        )
    )
    store.commit(Changes(changed_jobs={1: job}))
    with Store(path).read() as reader:
        assert reader.jobs(JobFilter()) == [job]
        assert reader.events(job) == [Event(2.0, "submitted", "u", "so")]


def test_a_commit_that_fails_part_way_writes_nothing(path):
    store = Store(path)
    sql(path, "CREATE TRIGGER no BEFORE INSERT ON events BEGIN SELECT RAISE(FAIL, 'nope'); END")
    with pytest.raises(Unavailable, match="nope"):
        store.commit(Changes(new_jobs={1: a_job()}, events=[(1, Event(2.0, "submitted", "u", ""))]))
    assert sql(path, "SELECT * FROM jobs") == []


def test_a_shared_payload_goes_with_the_last_job_that_has_it(path):
    store, first, second = Store(path), a_job(1), a_job(2)
    for job in (first, second):
        store.commit(Changes(new_jobs={job.number: job}, payloads={"d": b"{}"}))
    store.commit(Changes(deleted_jobs=[first]))
    assert len(sql(path, "SELECT * FROM payloads")) == 1
    store.commit(Changes(deleted_jobs=[second]))
    assert sql(path, "SELECT * FROM payloads") == []


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE alembic_version SET version_num = '9999'", "newer release"),
        ("DROP TABLE alembic_version", "not a dibs database"),
    ],
)
def test_a_database_that_is_not_ours_to_change_is_refused_untouched(
    path, tmp_path, statement, message
):
    Store(path).close()
    sql(path, statement)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(Invalid, match=message):
        Store(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "notes").write_text("hello " * 100)
    with pytest.raises(Invalid, match="not a database"):
        Store(str(tmp_path / "notes"))


@pytest.fixture
def next_release(path, tmp_path, monkeypatch):
    """Makes a database with one job, and then has one more migration exist."""

    def add(body):
        store = Store(path)
        store.commit(Changes(new_jobs={1: a_job()}))
        store.close()
        folder = shutil.copytree(migrate.MIGRATIONS, tmp_path / "migrations")
        (folder / "versions" / "next.py").write_text(
            f"from alembic import op\nrevision, down_revision = 'next', '{schema.REVISION}'\n"
            f"def upgrade():\n    op.execute('CREATE TABLE added (x)')\n    {body}\n"
        )
        monkeypatch.setattr(migrate, "MIGRATIONS", str(folder))
        monkeypatch.setattr(schema, "REVISION", "next")

    return add


def test_an_older_database_is_copied_and_then_migrated(path, next_release):
    old = schema.REVISION
    next_release("pass")
    with Store(path).read() as reader:
        assert reader.jobs(JobFilter()) == [a_job()]
    assert sql(path, "SELECT * FROM added") == []
    backup = f"{path}.before-next"
    assert sql(backup, "SELECT version_num, id FROM alembic_version, jobs") == [(old, "00000001")]


def test_a_migration_that_fails_changes_nothing(path, next_release):
    next_release("op.execute('nonsense')")
    with pytest.raises(Invalid, match="syntax error"):
        Store(path)
    assert sql(path, "SELECT name FROM sqlite_master WHERE name = 'added'") == []


def test_the_first_format_opens_whole_and_its_past_counts_as_usage(path):
    config = Config()
    config.set_main_option("script_location", migrate.MIGRATIONS)
    with open_engine(path).begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
    spec = '{"command": ["true"], "cwd": "/", "request": {"gpus": 2}}'
    job = f"1, 'a', 1, 'u', NULL, 'default', '{spec}', 'd', 'completed', 30, NULL, 3, 0, 0, NULL"
    sql(path, f"INSERT INTO jobs VALUES ({job}, 40, 100, 1900, NULL, NULL, NULL, NULL)")
    attempt = """1, 1, 'h', '["n"]', '[0,1]', '["x","y"]', 100, 100, NULL, NULL, 1900, 0, NULL"""
    sql(path, f"INSERT INTO attempts VALUES ({attempt}, 'completed', 'exit code 0')")
    with Store(path).read() as reader:
        (job,) = reader.jobs(JobFilter(provider="local"))
        (used,) = reader.usage(0)
    assert (job.team, job.attempts[0].gpus, job.attempts[0].remote) == (None, (0, 1), None)
    assert (used.user, used.gpu_hours, used.waited) == ("u", 1, 60)
