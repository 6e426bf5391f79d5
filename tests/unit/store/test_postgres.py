"""What only PostgreSQL has: a URL, a lock, and a network in between."""

import subprocess
import sys
import threading
from contextlib import closing, suppress

import pytest

from dibs.control.jobs import actions
from dibs.control.jobs.admission import Idempotency
from dibs.control.policy.server_settings import change_settings
from dibs.home import Home
from dibs.model.db_url import without_password
from dibs.model.errors import DatabaseAway, Invalid, Standby, Unavailable
from dibs.model.transaction import Changes
from dibs.server.options import load_options
from dibs.store import Store
from dibs.store.postgres import driver
from dibs.store.postgres.session import LOCK_KEY
from tests.support.lab import eventually
from tests.support.programs.postgres import PASSWORD
from tests.support.rig import ALICE, Rig
from tests.support.sql import LOCK_HOLDER, connect, end_lock_session, sql

on_postgres = pytest.mark.postgres_only


def comes_back(store):
    def reads():
        with suppress(DatabaseAway), store.read():
            return True

    eventually(reads, "the store to hold its lock again")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://u:secret@h:1/d", "postgresql://u@h:1/d"),
        (
            "postgres://u:sec:r%40t?@[::1],b/d?sslmode=require",
            "postgres://u@[::1],b/d?sslmode=require",
        ),
        ("postgresql://h/d?password=secret&user=u&sslpassword=secret", "postgresql://h/d?user=u"),
        ("postgresql:///d?host=/run&p%61ssword=secret", "postgresql:///d?host=/run"),
        ("postgresql://:secret@h", "postgresql://h"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert without_password(url) == shown


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:p@secret@h/d",
        "postgresql://u:p/secret@h/d",
        "postgresql://u:secret%zz@h/d",
        "postgresql://u:secret@[h/d",
        "postgresql://h/d?password=p&secret",
        "postgresql:/u:secret@h/d",
        "postgresql+psycopg://u:secret@h/d",
        "host=h password=secret",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(tmp_path, url):
    with pytest.raises(Invalid, match=r"db: .*postgresql://USER") as refusal:
        load_options(Home(str(tmp_path)), {"db": url})
    assert "secret" not in str(refusal.value)


def test_the_driver_is_loaded_only_for_a_url_and_its_absence_is_explained(tmp_path):
    script = """if True:
        import sys, dibs.cli.machines.server, dibs.server.run
        dibs.server.run.Store.open("dibs.db")
        print([n for n in sys.modules if n.startswith(("psycopg", "dibs.store.post"))])
        sys.modules["psycopg"] = None
        dibs.server.run.Store.open("postgresql://127.0.0.1:1/d")"""
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.stdout == "[]\n"
    assert ran.stderr.endswith("needs psycopg; install the extra dibs-queue[postgres]\n")


@on_postgres
def test_a_failure_to_connect_names_its_cause_and_not_the_password(postgres):
    latin = postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    for url, cause in [
        (postgres.url("absent"), 'database "absent" does not exist'),
        (postgres.url("postgres").replace("@", "x@"), "password authentication failed"),
        (latin, "has the encoding LATIN1"),
    ]:
        with pytest.raises((Unavailable, Invalid), match=cause) as failure:
            Store.open(url)
        assert PASSWORD not in str(failure.value)


@on_postgres
def test_commits_are_durable_whatever_the_databases_default(new_database):
    url = new_database()
    sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    with closing(Store.open(url)) as store, store.database.writing() as connection:
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "on"


@on_postgres
def test_a_store_that_lost_its_lock_to_another_never_writes_again(new_database):
    with closing(Store.open(url := new_database())) as first:
        with pytest.raises(Standby):
            Store.open(url)
        with connect(url) as thief:
            # It stands in line for the lock, so that the first cannot get it back in between.
            take = f"SELECT pg_advisory_lock({LOCK_KEY})"
            waiting = threading.Thread(target=thief.execute, args=(take,))
            waiting.start()
            eventually(lambda: sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            end_lock_session(url)
            waiting.join()
            for _ in range(2):  # when it finds out, and once it knows
                with pytest.raises(DatabaseAway):
                    first.commit(Changes(meta={"late": 1}))
            assert not first.database.is_surely_held()
            thief.execute("""UPDATE meta SET value = '"another"' WHERE key = 'term'""")
        eventually(lambda: first.database.superseded)
        with pytest.raises(Standby):
            first.commit(Changes(meta={"late": 1}))
        eventually(lambda: not sql(url, LOCK_HOLDER), "the lock to be left to others")
    assert sql(url, "SELECT * FROM meta WHERE key = 'late'") == []


@on_postgres
def test_an_idle_store_notices_a_lost_lock_and_takes_it_again(new_database):
    with closing(Store.open(url := new_database())) as store:
        changes = []
        store.database.watch(lambda: changes.append(True))
        end_lock_session(url)
        eventually(lambda: len(changes) == 2)
        store.commit(Changes(meta={"after": 1}))
        assert len(sql(url, LOCK_HOLDER)) == 1
        eventually(store.database.is_surely_held)


@on_postgres
def test_a_session_that_is_stuck_in_a_batch_counts_as_lost(new_database):
    def stop_halfway(store):
        with store.database.writing() as connection:
            connection.exec_driver_sql("SELECT 1")
            libpq = connection.connection.driver_connection.pgconn
            libpq.enter_pipeline_mode()
            libpq.send_query_params(b"SELECT 1", None)

    with closing(Store.open(new_database())) as store:
        with pytest.raises(DatabaseAway):
            stop_halfway(store)
        comes_back(store)
        store.commit(Changes(meta={"after": 1}))


@on_postgres
def test_a_hung_database_fails_reads_and_writes_until_it_answers(new_database, relay, monkeypatch):
    monkeypatch.setattr(driver, "_SILENCE_SECONDS", 1)
    monkeypatch.setattr(driver.Driver, "patience", 1)
    with closing(Store.open(relay.url_for(new_database()))) as store:
        with store.read() as reader:
            reader.meta()
        with pytest.raises(DatabaseAway, match="no answer in 1s"), store.read() as reader:  # noqa: PT012
            relay.flowing.clear()
            reader.meta()
        with pytest.raises(DatabaseAway, match="no answer in 1s"):
            store.commit(Changes(meta={"during": 1}))
        relay.flowing.set()
        comes_back(store)
        store.commit(Changes(meta={"after": 1}))
        with store.read() as reader:
            assert reader.meta().keys() & {"during", "after"} == {"after"}


@on_postgres
@pytest.mark.parametrize("made", [True, False])
class TestACommitInDoubt:
    @pytest.fixture
    def rig(self, tmp_path, new_database, relay):
        return Rig(tmp_path, db=relay.url_for(new_database()), cancel_settle_seconds=0)

    @pytest.fixture
    def in_doubt(self, rig, relay, made):
        def turn(command, **where):
            relay.cut_next_commit(made, **where)
            with pytest.raises(DatabaseAway, match="may or may not have been made"):
                rig.do(command)
            comes_back(rig.store)
            rig.wait(1)

        return turn

    def test_a_job_is_launched_if_it_was_stored_and_a_repeat_is_the_same_job(
        self, rig, in_doubt, made
    ):
        submission = rig.submission(once=Idempotency("key", "digest"))
        in_doubt(submission)
        assert len(rig.backend.launches) == made
        job_id = rig.do(submission)
        assert list(rig.state.jobs) == list(rig.backend.launches) == [job_id]
        assert rig.backend.launches[job_id].ref.handle == rig.job(job_id).attempts[0].handle

    def test_a_cloud_job_is_started_if_it_was_stored(self, rig, in_doubt, made):
        in_doubt(rig.submission(target="cloud"))
        assert list(rig.cloud.launches) == list(rig.state.jobs)
        assert len(rig.cloud.launches) == made

    def test_a_work_tree_is_checked_if_the_start_was_stored(self, rig, in_doubt, made):
        job_id = rig.submit(git_root="/tree", git_commit="a" * 40, at="+1h", gpus=0)
        rig.clock.advance(3600)
        checks = []
        rig.backend.check_tree = checks.append
        in_doubt(lambda state: None)
        assert [check.job_id for check in checks] == [job_id]

    def test_the_back_ends_get_settings_that_were_stored(self, rig, in_doubt, made):
        timeouts = []
        rig.workers.configure = lambda settings: timeouts.append(settings.worker_timeout_seconds)
        longer = {"worker_timeout_seconds": 777}
        in_doubt(lambda state: change_settings(state, ALICE, longer), after=b"INSERT INTO audit")
        assert timeouts == [777] * made

    def test_a_stop_is_sent_if_it_was_stored(self, rig, in_doubt, made):
        job_id = rig.submit()
        in_doubt(lambda state: actions.cancel(state, ALICE, [state.find(job_id)]))
        assert rig.backend.stops == [job_id] * made

    def test_files_are_erased_if_the_deletion_was_stored(self, rig, in_doubt, made):
        rig.end(job_id := rig.submit())
        rig.backend.erased = []
        in_doubt(lambda state: actions.delete(state, ALICE, job_id), after=b"DELETE FROM jobs")
        assert rig.backend.erased == [(job_id, 1)] * made

    def test_an_end_counts_once_and_the_next_job_starts(self, rig, relay, made):
        first, second = rig.submit(), rig.submit()
        relay.cut_next_commit(made)
        rig.end(first, exit_code=7)
        assert (rig.backend.released, list(rig.backend.launches)) == ([], [first])
        comes_back(rig.store)
        rig.wait(1)
        assert [attempt.exit_code for attempt in rig.job(first).attempts] == [7]
        assert (rig.backend.released, list(rig.backend.launches)) == ([first], [first, second])
        assert rig.backend.launches[second].ref.handle == rig.job(second).attempts[0].handle
        assert sql(rig.db, "SELECT job_id FROM usage") == [(first,)]


@pytest.mark.postgres_only
def test_a_new_database_has_partial_indexes(tmp_path, new_database):
    rig = Rig(tmp_path, db=new_database())
    query = "SELECT indexdef FROM pg_indexes WHERE indexname = 'jobs_by_group'"
    ((definition,),) = sql(rig.db, query)
    assert "WHERE (group_id IS NOT NULL)" in definition
