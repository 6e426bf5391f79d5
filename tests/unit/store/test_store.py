import shutil
from contextlib import closing

import psycopg
import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import inspect

from dibs.model.accounting import AuditEntry
from dibs.model.db_url import is_postgres
from dibs.model.errors import DibsError, Invalid, Unavailable
from dibs.model.job import Attempt, Event, JobFilter, JobRecord, JobSpec
from dibs.model.resources import Request
from dibs.model.states import Outcome, Status
from dibs.model.transaction import Changes
from dibs.store import Store, history, migrate, schema
from dibs.store.postgres.dialect import engine_over
from dibs.store.sqlite.files import open_engine
from tests.releases import schema_0006
from tests.releases.keep import HERE
from tests.support.sql import sql


def a_job(number=1, **fields):
    spec = JobSpec(command=("a", "b c"), cwd="/", name="x", request=Request(gpus=2, devices=(3, 1)))
    common = {"user_id": 1, "user": "u", "payload_digest": "d", "priority": 30, "max_attempts": 3}
    return JobRecord(
        number=number, id=f"{number:08x}", spec=spec, queued_at=1.5, **common, **fields
    )


@pytest.fixture
def path(tmp_path, database_kind, request):
    """Where an empty database is."""
    if database_kind == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return str(tmp_path / "odd ?#% name.db")


@pytest.fixture
def store(path):
    with closing(Store.open(path)) as store:
        yield store


def tables(path):
    in_postgres = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    found = sql(path, in_postgres if is_postgres(path) else "SELECT tbl_name FROM sqlite_master")
    return {name for (name,) in found}


def migrate_to(revision, connection):
    """Gives an empty database the first release's tables, and migrates it from there."""
    schema_0006.metadata.create_all(connection)
    config = Config()
    config.set_main_option("script_location", migrate.MIGRATIONS)
    config.attributes["connection"] = connection
    command.stamp(config, schema_0006.REVISION)
    command.upgrade(config, revision)


def _with_text(index):
    options = index.get("dialect_options", {})
    return index | {"dialect_options": {name: str(value) for name, value in options.items()}}


def layout(connection):
    """Every column, key, index and row."""
    found, facts = inspect(connection), {}
    for table in found.get_table_names():
        facts[table] = (
            {c["name"]: c | {"type": repr(c["type"])} for c in found.get_columns(table)},
            found.get_pk_constraint(table),
            [_with_text(index) for index in found.get_indexes(table)],
            found.get_unique_constraints(table),
            connection.exec_driver_sql(f"SELECT * FROM {table}").all(),
        )
    return facts


def test_the_migrations_lead_to_what_a_new_database_gets(path):
    engine = engine_over(lambda: psycopg.connect(path)) if is_postgres(path) else open_engine(path)
    with engine.connect() as connection:
        migrate.upgrade(connection, None)
        new = layout(connection)
        connection.rollback()
        migrate_to("head", connection)
        assert layout(connection) == new
    engine.dispose()
    assert new.keys() == {*schema.metadata.tables, "alembic_version"}


@pytest.mark.sqlite_only
def test_the_migrations_start_from_the_tables_that_the_release_made(path, tmp_path):
    released, built = open_engine(shutil.copy(HERE / "0006.db", str(tmp_path))), open_engine(path)
    with released.connect() as theirs, built.connect() as ours:
        migrate_to("0006", ours)
        for table in schema_0006.metadata.tables:
            theirs.exec_driver_sql(f"DELETE FROM {table}")
        assert layout(ours) == layout(theirs)
    released.dispose()
    built.dispose()


@pytest.mark.sqlite_only
def test_commits_are_durable(store):
    with store.database.reading() as connection:
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_any_text_reads_back_and_is_found_as_it_was_written(store):
    texts = ["a\0b", "a\1\1b", "\1\2\0\0", "a", "ab", "100%\\", "é\U0010ff80"]
    jobs = {n: a_job(n, error=text) for n, text in enumerate(texts, 1)}
    for job in jobs.values():
        job.user = job.error
    events = [Event(2.0, "failed", text, text) for text in texts]
    store.commit(Changes(new_jobs=jobs, events=[(1, event) for event in events]))
    with store.read() as reader:
        assert reader.events(jobs[1]) == events
        assert [reader.jobs(JobFilter(user=text)) for text in texts] == [[j] for j in jobs.values()]
        assert reader.job("\0") is None


def test_integers_have_64_bits(store):
    job = a_job(2**62 - 1, priority_override=-(2**40))
    job.user_id = job.max_attempts = 2**63 - 1
    store.commit(Changes(new_jobs={job.number: job}, submissions=[(job.user_id, 1.0, 2**40)]))
    with store.read() as reader:
        assert reader.jobs(JobFilter(user_id=job.user_id), limit=2**53) == [job]
        assert reader.jobs(JobFilter(), limit=1, offset=2**53) == []
        assert reader.jobs_submitted(job.user_id, 0) == 2**40


def test_text_is_ordered_by_its_bytes(store):
    names = ["B", "a-c", "a0", "aa", "ab", "b", "é"]
    store.commit(Changes(records={("word", name): 1 for name in reversed(names)}))
    store.commit(Changes(new_jobs={n: a_job(n) for n in (0x9F, 0xA0, 0xAA, 0xAF, 0xB0)}))
    store.commit(Changes(audit=[AuditEntry(1.0, "u", a, "", "") for a in ("user.add", "users.x")]))
    with store.read() as reader:
        assert list(reader.records("word", int)) == names
        found = history.ids_starting(reader, "id", "000000a", JobFilter(), 9)
        assert found == ["000000a0", "000000aa", "000000af"]
        assert [entry.action for entry in reader.audit(None, "User", 0, 9, 0)] == ["user.add"]


def test_a_reader_sees_one_moment(store):
    with store.read() as reader:
        assert reader.count(JobFilter()) == 0
        store.commit(Changes(new_jobs={1: a_job()}))
        assert reader.jobs(JobFilter()) == []
    with store.read() as reader:
        assert reader.count(JobFilter()) == 1


def test_a_job_reads_back_whole(path, store):
    job = a_job()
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
    store.close()
    with closing(Store.open(path)) as again, again.read() as reader:
        assert reader.jobs(JobFilter()) == [job]
        assert reader.events(job) == [Event(2.0, "submitted", "u", "so")]


def test_a_commit_that_fails_part_way_writes_nothing(path, store):
    sql(path, "ALTER TABLE events RENAME COLUMN cause TO other")
    with pytest.raises(Unavailable, match="cause"):
        store.commit(Changes(new_jobs={1: a_job()}, events=[(1, Event(2.0, "submitted", "u", ""))]))
    assert sql(path, "SELECT * FROM jobs") == []


def test_a_shared_payload_goes_with_the_last_job_that_has_it(path, store):
    first, second = a_job(1), a_job(2)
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
        ("UPDATE alembic_version SET version_num = '0001'", "before the first release"),
        ("UPDATE alembic_version SET version_num = '0005'", "before the first release"),
        ("DROP TABLE alembic_version", "not a dibs database"),
        ("DROP TABLE attempts", "not a dibs database"),
    ],
)
def test_a_database_that_is_not_ours_to_change_is_refused_untouched(
    path, tmp_path, statement, message
):
    def contents():
        if is_postgres(path):
            return {table: sql(path, f"SELECT * FROM {table}") for table in tables(path)}
        return {file: file.read_bytes() for file in tmp_path.iterdir()}

    Store.open(path).close()
    sql(path, statement)
    before = contents()
    with pytest.raises(Invalid, match=message):
        Store.open(path)
    assert contents() == before


@pytest.mark.sqlite_only
def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "notes").write_text("hello " * 100)
    with pytest.raises(Invalid, match="not a database"):
        Store.open(str(tmp_path / "notes"))


@pytest.fixture
def next_release(path, tmp_path, monkeypatch):
    """Makes a database with one job, and then has one more migration exist."""

    def add(body):
        store = Store.open(path)
        store.commit(Changes(new_jobs={1: a_job()}))
        store.close()
        folder = shutil.copytree(migrate.MIGRATIONS, tmp_path / "migrations")
        (folder / "versions" / "next.py").write_text(
            f"from alembic import op\nrevision, down_revision = 'next', '{schema.REVISION}'\n"
            f"def upgrade():\n    op.execute('CREATE TABLE added (x TEXT)')\n    {body}\n"
        )
        monkeypatch.setattr(migrate, "MIGRATIONS", str(folder))
        monkeypatch.setattr(schema, "REVISION", "next")

    return add


def test_an_older_database_is_migrated(path, next_release):
    next_release("pass")
    with closing(Store.open(path)) as store, store.read() as reader:
        assert reader.jobs(JobFilter()) == [a_job()]
    assert sql(path, "SELECT * FROM added") == []


@pytest.mark.sqlite_only
def test_an_older_file_is_copied_first(path, next_release):
    old = schema.REVISION
    next_release("pass")
    Store.open(path).close()
    backup = f"{path}.before-next"
    assert sql(backup, "SELECT version_num, id FROM alembic_version, jobs") == [(old, "00000001")]


def test_a_migration_that_fails_changes_nothing(path, next_release):
    next_release("op.execute('nonsense')")
    with pytest.raises(DibsError, match="syntax error"):
        Store.open(path)
    assert "added" not in tables(path)
