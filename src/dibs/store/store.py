"""The one place that writes to the database."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from typing import TypeVar

from msgspec import json
from sqlalchemy import bindparam, delete, func, select

from dibs.model.bulk_changes import CHANGE_RECORD, SLICE_RECORD
from dibs.model.db_url import is_postgres
from dibs.model.errors import Invalid, NoRoom, Standby
from dibs.model.job import Payload
from dibs.model.restores import PROGRESS
from dibs.model.transaction import Changes
from dibs.store.database import Database
from dibs.store.reader import PAYLOAD, Reader
from dibs.store.rows import fingerprint
from dibs.store.schema import jobs, payloads, records, tombstones
from dibs.store.sqlite.database import SqliteDatabase
from dibs.store.writer import update_meta, write

_KEPT_BY_KEY = select(jobs.c.id).where(
    jobs.c.user_id == bindparam("user_id"), jobs.c.idempotency_key == bindparam("key")
)
_DELETED_BY_KEY = select(tombstones.c.id).where(
    tombstones.c.user_id == bindparam("user_id"), tombstones.c.key_digest == bindparam("digest")
)
_BY_KEY = select(func.coalesce(_KEPT_BY_KEY.scalar_subquery(), _DELETED_BY_KEY.scalar_subquery()))
_RECORD = select(records.c.body).where(
    records.c.kind == bindparam("kind"), records.c.key == bindparam("key")
)
_ERASE_PAYLOADS = delete(payloads).where(payloads.c.digest != bindparam("none"))
_ERASE_RECORDS = delete(records).where(records.c.kind == bindparam("old"))

T = TypeVar("T")


class Store:
    """Reads and writes a database. Only the control loop may `commit`; any thread may `read`."""

    def __init__(self, database: Database) -> None:
        """`database.take()` must have succeeded."""
        self.database = database
        # The jobs of a sweep share one payload, and a digest's payload never changes.
        self.payload = lru_cache(maxsize=1)(self._read_payload)
        with self.read() as reader:
            meta = reader.meta()
        self.installation: str = meta.get("installation") or secrets.token_hex(8)
        # A counter that rises with each commit that changes a job, so older copies are behind.
        self.progress: int = meta.get(PROGRESS, 0)
        self.after_commit: list[Callable[[Changes], None]] = []
        needed = {"installation": self.installation, PROGRESS: self.progress}
        if missing := {key: value for key, value in needed.items() if key not in meta}:
            self.commit(Changes(meta=missing))

    @classmethod
    def open(cls, location: str) -> "Store":
        """Opens the store at a path or a PostgreSQL URL. Raises Standby if a server is active."""
        database = database_at(location)
        try:
            if not database.take():
                raise Standby("a server is active on this database; stop it first")
            return cls(database)
        except BaseException:
            database.close()
            raise

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def read(self) -> Iterator[Reader]:
        with self.database.reading() as connection:
            yield Reader(connection)

    def submitted_with(self, user_id: int, key: str) -> str | None:
        """Returns the id of the job that has an idempotency key, even if the job is deleted."""
        parameters = {"user_id": user_id, "key": key, "digest": fingerprint(key)}
        found: str | None = self.database.look_up(_BY_KEY, parameters)
        return found

    def record(self, kind: str, key: str, of_type: type[T]) -> T:
        return json.decode(self.database.look_up(_RECORD, {"kind": kind, "key": key}), type=of_type)

    def has_payload(self, digest: str) -> bool:
        return self.database.look_up(PAYLOAD, {"digest": digest}) is not None

    def erase_payloads(self) -> None:
        """Erases every environment, for a database whose jobs will never run from it."""
        with self.database.writing() as connection:
            connection.execute(_ERASE_PAYLOADS, [{"none": ""}])
            connection.execute(_ERASE_RECORDS, [{"old": CHANGE_RECORD}, {"old": SLICE_RECORD}])
        self.database.scrub()

    def _read_payload(self, digest: str) -> Payload:
        return json.decode(self.database.look_up(PAYLOAD, {"digest": digest}), type=Payload)

    def commit(self, changes: Changes) -> None:
        """Writes all of the changes durably, or none. After an error, they may have been made."""
        if changes.new_jobs:
            self.database.require_room()
        while True:
            try:
                self._write(changes)
                break
            except NoRoom:
                if not self.database.make_room(changes):
                    raise
        for listener in self.after_commit:
            listener(changes)

    def _write(self, changes: Changes) -> None:
        changes_jobs = bool(changes.new_jobs or changes.changed_jobs)
        with self.database.writing() as connection:
            write(connection, changes)
            if changes_jobs:
                self.progress += 1
                update_meta(connection, PROGRESS, self.progress)
        if changes_jobs:
            self.database.progress = self.progress


def database_at(location: str) -> Database:
    if not is_postgres(location):
        return SqliteDatabase(location)
    check_postgres_url(location)
    from dibs.store.postgres.database import PostgresDatabase

    return PostgresDatabase(location)


def check_postgres_url(url: str) -> None:
    """Raises Invalid for a malformed URL or a missing driver. Only a URL may load the driver."""
    remedy = "install the extra dibs-queue[postgres]"
    if not find_spec("psycopg"):
        raise Invalid(f"PostgreSQL needs psycopg; {remedy}")
    try:
        from dibs.store.postgres.driver import read_url
    except ImportError as error:
        raise Invalid(f"cannot load psycopg: {str(error).splitlines()[0]}; {remedy}") from None
    read_url(url)
