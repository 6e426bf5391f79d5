"""Cleaning up changes no outcome. `DIBS_TEST_HISTORIES=200` tries more histories."""

import os
import random
import shutil
from contextlib import closing
from itertools import count

import psycopg
import pytest
from msgspec.structs import replace
from sqlalchemy import MetaData

from dibs.control.drafting import sweeps
from dibs.control.drafting.spec import draft_retry, draft_submission
from dibs.control.drafting.start_conditions import references_in
from dibs.control.jobs import actions, admission, lookup
from dibs.control.jobs.admission import Idempotency
from dibs.control.policy import server_settings
from dibs.model.errors import DibsError, Invalid, NotFound, Rejected
from dibs.model.job import JobFilter, Payload
from dibs.model.states import ENDED
from dibs.model.submission import JobOptions, Submission
from dibs.model.transaction import Changes
from dibs.store import Store, history, rows
from dibs.store.postgres.dialect import engine_over
from dibs.store.rows import tombstone_row
from dibs.store.schema import metadata
from dibs.store.sqlite.files import open_engine
from tests.releases.keep import HERE
from tests.support.rig import ALICE, BOB, Rig
from tests.support.sql import sql
from tests.unit.control.jobs.test_groups import retry
from tests.unit.store.test_store import migrate_to

NAMES = ["prep", "data", "scan"]
SEEDS, STEPS = int(os.environ.get("DIBS_TEST_HISTORIES", "4")), 70


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, cpu_job_max_concurrent=None, cancel_settle_seconds=0)


def admit(rig, caller=ALICE, once=None, old=None, **options):
    """Submits, or retries `old`, with references read as the server reads them. Returns the ids."""
    request = JobOptions(**options) if old else Submission(command=["true"], **options)
    ids = {r: lookup.id_to_follow(rig.state, caller, r) for r in references_in(request)}
    context = replace(rig.context(request), ids=ids)
    if old:
        drafts = [draft_retry(rig.job(old), Payload(), request, context)]
    else:
        draft = draft_submission(request, context)
        drafts = sweeps.expand(draft, request, context) if request.makes_group else [draft]
    jobs = rig.run(admission.admit, drafts, once, caller=caller).jobs
    rig.clock.advance(1)
    return [job.id for job in jobs]


def ended(rig, code, **options):
    (job,) = admit(rig, **options)
    rig.end(job, exit_code=code)
    return job


def purge(rig, *statuses):
    with rig.store.read() as reader:
        chosen = reader.jobs(JobFilter(statuses=frozenset(statuses or ENDED)))
    rig.run(actions.purge, chosen)


def follower_status(rig, **options):
    return rig.statuses(*admit(rig, **options))[0]


class Twins:
    """Two servers with one history, of which only the second is ever cleaned up."""

    def __init__(self, folder, seed, new_database):
        self.dice, self.requests, self.keys = random.Random(seed), [], count()
        self.kept, self.cleaned = self.rigs = [
            self._rig(new_database() or str(folder / f"{seed}-{nth}.db")) for nth in range(2)
        ]

    def _rig(self, db):
        store = Store.open(db)
        store.commit(Changes(meta={"installation": "0123456789abcdef"}))  # so ids are the same
        store.close()
        return Rig(None, db=db, cpu_job_max_concurrent=None, cancel_settle_seconds=0)

    def step(self):
        steps = {self.submit: 8, self.end: 9, self.retry: 5, self.repeat: 1, self.rename: 1}
        steps |= {self.delete: 4, self.purge: 2, self.purge_waiting: 1, self.restart: 1}
        (step,) = self.dice.choices(list(steps), steps.values())
        step()
        kept, cleaned = (
            (
                list(rig.backend.launches),
                {j.id: (j.status, j.awaits) for j in rig.state.jobs.values()},
            )
            for rig in self.rigs
        )
        assert cleaned == kept

    def both(self, action):
        def result(rig):
            try:
                return action(rig)
            except DibsError as refusal:
                return type(refusal)

        assert result(self.cleaned) == result(self.kept)

    def jobs(self, rig, *statuses):
        with rig.store.read() as reader:
            return reader.jobs(JobFilter(statuses=frozenset(statuses) or None))

    def reference(self):
        job = self.dice.choice(self.jobs(self.kept)[:8])
        group = job.group_id or job.id
        return self.dice.choice(
            [job.id, job.id[:1], job.id[:3], group, group[:2], *NAMES[:2], "scan"]
        )

    def submit(self):
        dice = self.dice
        options = {"name": dice.choice([None, *NAMES]), "array": dice.choice([None, None, "0-1"])}
        if self.requests and dice.random() < 0.7:
            options[dice.choice(["after", "after_any"])] = [self.reference()]
        options["caller"] = dice.choice([ALICE, ALICE, BOB])
        options["once"] = Idempotency(f"key-{next(self.keys)}", "digest")
        self.both(lambda rig: admit(rig, **options))
        self.requests.append(options)

    def repeat(self):
        if self.requests:
            options = self.dice.choice(self.requests)
            self.both(lambda rig: admit(rig, **options))

    def end(self):
        if running := self.jobs(self.kept, "running"):
            job, code = self.dice.choice(running), self.dice.choice([0, 1])
            self.both(lambda rig: rig.end(job.id, exit_code=code).exit_code)

    def retry(self):
        """Of a job that both still have, since a deleted job's command is gone."""
        if failures := self.jobs(self.cleaned, "failed", "cancelled"):
            job = self.dice.choice(failures)
            owner = ALICE if job.user_id == ALICE.id else BOB
            self.both(lambda rig: admit(rig, owner, old=job.id))

    def rename(self):
        if groups := [j.group_id for j in self.jobs(self.kept, "pending", "running") if j.group_id]:
            group, title = self.dice.choice(groups), self.dice.choice(NAMES)
            self.both(lambda rig: rig.edit_group(group, title=title))

    def delete(self):
        if jobs := self.jobs(self.cleaned, *ENDED):
            self.cleaned.run(actions.delete, self.dice.choice(jobs).id)

    def purge(self):
        purge(self.cleaned, *self.dice.sample(sorted(ENDED), self.dice.randint(1, 3)))

    def purge_waiting(self):
        if waiting := self.jobs(self.cleaned, "pending"):
            job = self.dice.choice(waiting)
            self.kept.run(actions.cancel_named, [job.id])
            self.cleaned.run(actions.purge, [job])

    def restart(self):
        self.cleaned.restart()


def run_histories(folder, seeds, new_database):
    for seed in seeds:
        twins = Twins(folder, seed, new_database)
        for _ in range(STEPS):
            twins.step()
        for job in twins.jobs(twins.kept):
            with twins.cleaned.store.read() as reader:
                assert history.job(reader, job.id).status == job.status


@pytest.mark.both_databases
def test_any_history_starts_and_cancels_the_same_followers_with_clean_ups_mixed_in(
    tmp_path, new_database, database_kind
):
    run_histories(tmp_path, range(SEEDS if database_kind == "sqlite" else 1), new_database)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "forgotten",
    [
        {"name_digest": None},
        {"retry_of": None},
        {"group_id": None},
        {"key_digest": None},
        {"status": "completed"},
    ],
    ids=lambda fact: next(iter(fact)),
)
def test_the_property_fails_if_a_tombstone_forgets_a_fact(
    tmp_path, monkeypatch, new_database, forgotten
):
    monkeypatch.setattr(rows, "tombstone_row", lambda job: tombstone_row(job) | forgotten)
    with pytest.raises(AssertionError):
        run_histories(tmp_path, range(20), new_database)


def test_a_name_whose_retry_completed_and_was_purged_can_be_followed(rig):
    rig.end(retry(rig, ended(rig, 1, name="prep")))
    purge(rig, "completed")
    assert follower_status(rig, after=["prep"]) == "running"


def test_a_follower_waits_for_the_last_retry_when_one_before_it_is_deleted(rig):
    first = ended(rig, 1, name="train")
    rig.end(second := retry(rig, first), exit_code=1)
    third = retry(rig, second)
    rig.run(actions.delete, second)
    (follower,) = admit(rig, after_any=[first])
    assert rig.statuses(follower) == ["pending"]
    assert lookup.resolve(rig.state, ALICE, "train").id == third
    rig.end(third)
    assert rig.statuses(follower) == ["running"]


def test_a_purged_failure_does_not_hand_its_name_to_an_older_success(rig):
    old, new = ended(rig, 0, name="data"), ended(rig, 1, name="data")
    purge(rig, "failed")
    assert follower_status(rig, after=["data"]) == "cancelled"
    with pytest.raises(Invalid, match=rf"{new} \(failed, deleted\), {old} \(completed\)"):
        lookup.resolve(rig.state, ALICE, "data", to_destroy=True)
    with pytest.raises(NotFound, match=f"{new} was deleted"):
        lookup.resolve(rig.state, ALICE, "data")


def test_a_name_can_be_used_again_once_its_job_has_ended(rig):
    ended(rig, 1, name="data")
    purge(rig)
    (anew,) = admit(rig, name="data")
    assert lookup.resolve(rig.state, ALICE, "data").id == anew
    assert lookup.id_to_follow(rig.state, ALICE, "data") == anew
    rig.end(newest := admit(rig, name="data")[0])
    rig.end(anew)
    purge(rig)
    assert lookup.id_to_follow(rig.state, ALICE, "data") == newest


def test_the_name_of_ones_deleted_job_does_not_pass_to_a_colleagues(rig):
    admit(rig, BOB, name="train")
    own = ended(rig, 0, name="train")
    purge(rig)
    with pytest.raises(NotFound, match=f"{own} was deleted"):
        lookup.resolve(rig.state, ALICE, "train")


def test_a_deleted_job_is_hidden_from_those_who_could_not_see_it(rig):
    rig.run(server_settings.change_settings, {"job_visibility": "team"})
    ada, ben, cy = (rig.add_user(n, team=t) for n, t in [("ada", "a"), ("ben", "a"), ("cy", "c")])
    job = ended(rig, 0, caller=ada, name="private")
    purge(rig)
    for reference in (job, job[:4], "private"):
        assert lookup.id_to_follow(rig.state, ben, reference) == job
        for find in (lookup.id_to_follow, lookup.id_to_await, lookup.resolve):
            with pytest.raises(NotFound) as refusal:
                find(rig.state, cy, reference)
            assert "deleted" not in str(refusal.value)


@pytest.mark.both_databases
def test_nothing_that_a_user_wrote_is_left_of_a_deleted_job(rig):
    drafts = rig.drafts(
        command=["run", "hush-{v}"], sweep={"v": ["hush"]}, env={"A": "hush"}, cwd="/hush"
    )
    named = rig.drafts(command=["hush"], name="hush")
    for nth, each in enumerate((drafts, named)):
        (job,) = rig.run(admission.admit, each, Idempotency(f"hush-{nth}", "digest")).jobs
        rig.end(job.id, exit_code=1, detail="hush")
    purge(rig)
    left = {table: sql(rig.db, f"SELECT * FROM {table}") for table in metadata.tables}
    assert len(left["tombstones"]) == 2
    assert "hush" not in repr(left)


def as_of_0006_on_postgresql(path, postgres):
    """Returns the URL of a copy of a SQLite database that has that schema."""
    url, source, old = postgres.new_database(), open_engine(path), MetaData()
    target = engine_over(lambda: psycopg.connect(url))
    with source.connect() as reading, target.begin() as writing:
        migrate_to("0006", writing)
        old.reflect(
            reading, only=["jobs", "erased_members", "payloads", "records", "queues", "meta"]
        )
        for table in old.sorted_tables:
            writing.execute(table.insert(), reading.execute(table.select()).mappings().all())
    source.dispose()
    target.dispose()
    return url


@pytest.mark.both_databases
def test_what_the_last_release_stored_and_deleted_keeps_its_outcome(
    tmp_path, request, database_kind
):
    shutil.copy(HERE / "0006.db", db := str(tmp_path / "dibs.db"))
    (done, group), (failed, _) = sql(db, "SELECT id, group_id FROM jobs WHERE number < 3")
    columns = "number, id, group_id, status, retry_of"
    sql(db, f"INSERT INTO erased_members SELECT {columns} FROM jobs WHERE id = '{failed}'")
    sql(db, f"DELETE FROM jobs WHERE id = '{failed}'")
    sql(db, "DELETE FROM records WHERE kind = 'user' AND key = '2'")  # a Rig adds bob
    if database_kind == "postgresql":
        db = as_of_0006_on_postgresql(db, request.getfixturevalue("postgres"))
    rig = Rig(tmp_path, db=db, cpu_job_max_concurrent=None)
    for _ in range(2):
        statuses = [follower_status(rig, after=[each]) for each in (done, failed, group)]
        assert statuses == ["running", "cancelled", "cancelled"]
        purge(rig)


@pytest.mark.sqlite_only
def test_an_index_means_the_retry_that_the_last_release_deleted_and_not_the_job_before(tmp_path):
    shutil.copy(HERE / "0006.db", db := str(tmp_path / "dibs.db"))
    ((failed, group),) = sql(db, "SELECT id, group_id FROM jobs WHERE number = 2")
    sql(db, """UPDATE jobs SET spec = replace(spec, '[["lr",', '[["index",') WHERE number < 3""")
    retries = f"(7, 'e7', '{group}', 'failed', '{failed}'), (8, 'e8', '{group}', 'completed', 'e7')"
    sql(db, f"INSERT INTO erased_members VALUES {retries}")
    with closing(Store.open(db)) as store, store.read() as reader:
        number = reader.job(failed).group_number
        found = history.in_numbered_group(reader, number, 2, JobFilter())
    assert (found.id, found.status, found.deleted) == ("e8", "completed", True)


def test_the_retry_of_a_follower_is_refused_if_what_it_followed_left_no_tombstone(rig):
    follower = admit(rig, after=[ended(rig, 1)])[0]
    purge(rig, "failed")
    sql(rig.db, "DELETE FROM tombstones")
    with pytest.raises(Rejected, match="--after none"):
        retry(rig, follower)
