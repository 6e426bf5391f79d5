"""PostgreSQL as the store's database: taking its lock, keeping it, and knowing when it is lost.

Each server that takes the lock stores a new term. One that lost its session may carry on only if
it gets the lock back and finds its own term, since then nobody else has written meanwhile.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Select, text

from dibs.model.db_url import without_password
from dibs.model.errors import DatabaseAway, Invalid, Standby, Unavailable
from dibs.model.restores import ACTIVE_LEASE_SECONDS, PROGRESS, RESTORED
from dibs.model.transaction import Changes
from dibs.store import migrate, schema
from dibs.store.database import Database
from dibs.store.postgres.dialect import engine_over
from dibs.store.postgres.driver import FAILURES, cause_of, connect, is_transient
from dibs.store.postgres.session import Session
from dibs.store.reader import Reader
from dibs.store.writer import write

log = logging.getLogger(__name__)

_PING_SECONDS, _RETRY_SECONDS = 1.0, 0.25
# After an outage, the server that was active gets this long to come back before a standby tries.
_HEAD_START_SECONDS = 3.0
_FOR_READERS = {"lock_timeout": "1s", "idle_session_timeout": "0"}
_IN_DOUBT = "the database went away during the commit, which may or may not have been made"
# dibs never writes these two rows in one transaction, and loading a dump does. A row keeps the id
# of its transaction through vacuums, replication and pg_upgrade.
_LOADED_FROM_A_DUMP = text(
    "SELECT a.xmin = b.xmin FROM meta a, meta b WHERE a.key = 'term' AND b.key = 'installation'"
)


class PostgresDatabase(Database):
    def __init__(self, url: str) -> None:
        self._url, self._name = url, without_password(url)
        self._readers = engine_over(
            lambda: connect(url, _FOR_READERS), isolation_level="REPEATABLE READ", max_overflow=-1
        )
        self._session: Session | None = None
        self._using_session = threading.Lock()
        self._term: str | None = None  # set once this server has taken the database
        self._away: str | None = None  # why the lock is not held
        self._heard_at = 0.0  # when the session last answered while it held the lock
        self._holds_back = False
        self._changed: Callable[[], object] = lambda: None
        self._closed = threading.Event()

    def take(self) -> bool:
        try:
            if self._session is None:
                self._session = Session(self._url)
                migrate.is_current(self._name, *self._session.peek_schema())
                if self._holds_back:
                    time.sleep(_HEAD_START_SECONDS)
            if not self._session.try_lock():
                return False
            self._begin_term(self._session)
        except FAILURES as error:
            self._drop_session()
            self._holds_back = True
            kind = DatabaseAway if is_transient(error) else Unavailable
            raise kind(f"cannot open the database {self._name}: {cause_of(error)}") from None
        # A thread, so that neither a long turn costs the lock, nor an outage holds up the loop.
        threading.Thread(target=self._keep_lock, name="database lock", daemon=True).start()
        return True

    def is_surely_held(self) -> bool:
        return not self._away and time.monotonic() - self._heard_at < ACTIVE_LEASE_SECONDS

    def watch(self, changed: Callable[[], object]) -> None:
        self._changed = changed

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        # Until the lock is back, the lost session may still be finishing a commit.
        self._refuse_if_away("read")
        try:
            with self._readers.connect() as connection:
                yield connection
        except FAILURES as error:
            kind = DatabaseAway if is_transient(error) else Unavailable
            raise kind(f"cannot read the database: {cause_of(error)}") from None

    def look_up(self, statement: Select[Any], parameters: Mapping[str, object]) -> Any:
        with self.reading() as connection:
            return connection.scalar(statement, parameters)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._using_session:
            self._refuse_if_away("write to")
            if not (self._term and (session := self._session)):
                raise Standby("this server does not hold the database's lock")
            what = "cannot write to the database"
            try:
                with session.transaction() as connection:
                    yield connection
                    what = _IN_DOUBT
                self._heard_at = time.monotonic()
            except FAILURES as error:
                if not session.broken:
                    raise Unavailable(f"cannot write to the database: {cause_of(error)}") from None
                self._lose(cause_of(error))
                raise DatabaseAway(f"{what}: {cause_of(error)}") from None

    def close(self) -> None:
        self._closed.set()
        with self._using_session:
            self._drop_session()
        self._readers.dispose()

    def _begin_term(self, session: Session) -> None:
        tables, revision = session.peek_schema()
        current, term = migrate.is_current(self._name, tables, revision), secrets.token_hex(8)
        if revision and not current:
            log.warning("upgrading the database from schema %s to %s", revision, schema.REVISION)
        with session.transaction(patient=not current) as connection:
            if revision and connection.scalar(_LOADED_FROM_A_DUMP):
                write(connection, Changes(meta={RESTORED: True}))
            if not current:
                migrate.upgrade(connection, revision)
            write(connection, Changes(meta={"term": term}))
        self._term, self._heard_at = term, time.monotonic()

    def _keep_lock(self) -> None:
        while not self.superseded:
            if self._closed.wait(_RETRY_SECONDS if self._away else _PING_SECONDS):
                return
            if self._away:
                self._regain()
                continue
            with self._using_session:
                try:
                    if self._session:
                        self._session.ping()
                        self._heard_at = time.monotonic()
                except FAILURES as error:
                    self._lose(cause_of(error))

    def _lose(self, cause: str) -> None:
        log.error("lost the database, and its lock: %s", cause)
        self._away = cause
        self._drop_session()
        self._changed()

    def _regain(self) -> None:
        session = None
        try:
            session = Session(self._url)
            locked = session.try_lock()
            with session.transaction() as connection:
                meta = Reader(connection).meta()
            # A database that lost commits is taken anew, which holds the jobs that may have run.
            is_behind = meta.get(PROGRESS, 0) < self.progress
            self.superseded = meta.get("term") != self._term or is_behind
            # If the lock is not free, PostgreSQL has yet to notice that the lost session is gone.
            if locked and not self.superseded:
                self._readers.dispose()
                with self._using_session:
                    if not self._closed.is_set():
                        self._session, session, self._away = session, None, None
                log.warning("the database is back, and this server holds its lock again")
        except (*FAILURES, Invalid) as error:
            self._away = cause_of(error)
        finally:
            if session:
                session.close()
        if self.superseded or not self._away:
            self._changed()

    def _refuse_if_away(self, action: str) -> None:
        if self.superseded:
            raise Standby("another server has taken over, and this one is becoming a standby")
        if cause := self._away:
            raise DatabaseAway(f"cannot {action} the database: {cause}")

    def _drop_session(self) -> None:
        if self._session:
            self._session.close()
        self._session = None
