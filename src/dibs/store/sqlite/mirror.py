"""A second copy of a SQLite database, which gets every commit and outlives the first.

It is for a network file system, where SQLite's locks and shared memory cannot be trusted. So it has
one connection, which uses neither, and the server never reads it.
"""

import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote

from sqlalchemy import Connection, Executable, Select, StaticPool, create_engine

from dibs.model.errors import Unavailable
from dibs.model.restores import FILE_IDENTITY, RESTORED
from dibs.model.transaction import Changes
from dibs.store.database import Database, Writing
from dibs.store.sqlite.compiled import Direct

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60.0
_RUINED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# The key, in the mirror's `meta`, of its mark's ctime, which no copy of the folder can keep.
_MARKED = "mirror_marked_at"

_Statement = tuple[Executable, Sequence[Mapping[str, Any]]]


class _Recorder:
    def __init__(self, connection: Writing) -> None:
        self._connection = connection
        self.statements: list[_Statement] = []

    def execute(self, statement: Executable, rows: Sequence[Mapping[str, Any]], /) -> None:
        self._connection.execute(statement, rows)
        self.statements.append((statement, rows))


class MirroredDatabase(Database):
    """SQLite with a mirror. A commit returns once the mirror has it, or is marked as behind."""

    def __init__(self, database: Database, path: str, mirror: str) -> None:
        self._database, self._path, self._mirror = database, path, mirror
        self._file = os.stat(path)
        self._copy: tuple[sqlite3.Connection, Direct] | None = None  # None while it is behind
        self._retry_at = 0.0
        self._copy_whole()

    @property
    def is_cleared(self) -> bool:
        """Whether the database's own file has been removed under this server."""
        try:
            return not os.path.samestat(os.stat(self._path), self._file)
        except FileNotFoundError:
            return True

    def reading(self) -> AbstractContextManager[Connection]:
        self._refuse_if_cleared()
        return self._database.reading()

    def look_up(self, statement: Select[Any], parameters: Mapping[str, object]) -> Any:
        return self._database.look_up(statement, parameters)

    @contextmanager
    def writing(self) -> Iterator[Writing]:
        self._refuse_if_cleared()
        with self._database.writing() as connection:
            yield (recorder := _Recorder(connection))
        if self._copy:
            self._repeat(self._copy[1], recorder.statements)
        else:
            self._fall_behind()
            self.catch_up()

    def catch_up(self) -> None:
        """Copies the database anew if the mirror is behind, unless a copy has just failed."""
        if self._copy is None and time.monotonic() >= self._retry_at:
            self._copy_whole()

    def require_room(self) -> None:
        self._database.require_room()

    def make_room(self, changes: Changes) -> bool:
        return self._database.make_room(changes)

    def scrub(self) -> bool:
        if self.is_cleared:
            return False
        if self._copy:
            self._copy[1].empty_wal()
        return self._database.scrub()

    def close(self) -> None:
        self._close_copy()
        self._database.close()

    def _refuse_if_cleared(self) -> None:
        # Another server may have started from the mirror, which has no lock to keep two apart.
        if self.is_cleared:
            raise Unavailable(f"{self._path} has been removed; the server starts again")

    def _repeat(self, copy: Direct, statements: list[_Statement]) -> None:
        try:
            with copy.transaction():
                for statement, rows in statements:
                    copy.execute(statement, rows)
        except sqlite3.Error as error:
            self._give_up(error)

    def _copy_whole(self) -> None:
        """Copies the database to the mirror in one transaction, so a failure changes nothing."""
        try:
            with closing(sqlite3.connect(self._path)) as source, closing(self._connect()) as copy:
                source.backup(copy)
            driver = self._connect()
            engine = create_engine("sqlite://", creator=lambda: driver, poolclass=StaticPool)
            self._copy = driver, Direct(engine)
            os.close(os.open(_current_mark(self._mirror), os.O_CREAT | os.O_WRONLY, 0o600))
            driver.execute("REPLACE INTO meta VALUES (?, ?)", [_MARKED, _marked_at(self._mirror)])
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) in _RUINED:
                _remove(self._mirror)
            self._give_up(error)

    def _connect(self) -> sqlite3.Connection:
        uri = f"file:{quote(os.fsencode(self._mirror))}?vfs=unix-none"
        driver = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        for pragma in ("locking_mode=EXCLUSIVE", "synchronous=FULL", "secure_delete=ON"):
            driver.execute(f"PRAGMA {pragma}")
        return driver

    def _give_up(self, error: Exception) -> None:
        log.error("cannot keep %s up to date, and will try again: %s", self._mirror, error)
        self._close_copy()
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._fall_behind()

    def _fall_behind(self) -> None:
        """Marks the mirror as behind, by removing the file that says it is current.

        That takes no room, so a full quota stops no cancel or purge.
        """
        try:
            with suppress(FileNotFoundError):
                os.unlink(_current_mark(self._mirror))
        except OSError as error:
            raise Unavailable(f"cannot write to {self._mirror}: {error.strerror}") from None

    def _close_copy(self) -> None:
        if self._copy:
            driver, direct = self._copy
            direct.close()
            driver.close()
        self._copy = None


def recover_from_mirror(mirror: str, path: str) -> None:
    """Rebuilds the database from its mirror; as a restore, if the mirror was behind or copied."""
    partial = f"{path}.partial"
    _remove(path)
    _remove(partial)
    shutil.copyfile(mirror, partial)
    with suppress(FileNotFoundError):
        shutil.copyfile(f"{mirror}-wal", f"{partial}-wal")
    with closing(sqlite3.connect(partial)) as database, database:
        marked = database.execute("SELECT value FROM meta WHERE key = ?", [_MARKED]).fetchall()
        database.execute("DELETE FROM meta WHERE key IN (?, ?)", [FILE_IDENTITY, _MARKED])
        if marked != [(_marked_at(mirror),)]:
            database.execute("REPLACE INTO meta VALUES (?, 'true')", [RESTORED])
    os.rename(partial, path)


def _current_mark(mirror: str) -> str:
    return f"{mirror}.current"


def _marked_at(mirror: str) -> str | None:
    with suppress(FileNotFoundError):
        return str(os.stat(_current_mark(mirror)).st_ctime_ns)
    return None


def _remove(database: str) -> None:
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.unlink(database + suffix)
