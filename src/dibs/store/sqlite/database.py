"""A SQLite file as the store's database. A lock beside the file keeps other servers off it."""

import errno
import logging
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from typing import Any

from sqlalchemy import Connection, Engine, Select
from sqlalchemy.exc import DBAPIError

from dibs.model.errors import Invalid, NoRoom, Unavailable
from dibs.model.transaction import Changes
from dibs.store import migrate, schema
from dibs.store.database import Database
from dibs.store.sqlite.compiled import Direct
from dibs.store.sqlite.files import copy_database, open_engine, peek_schema, prepare_upgrade_copy
from dibs.store.sqlite.reserve import DiskReserve, Urgency, urgency_of

log = logging.getLogger(__name__)

# The first connection makes the log's index anew, so even opening needs room.
# SQLite reports an account's full quota as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)


class DiskFull(Invalid):
    """The database cannot be opened until its disk has room."""


# On a full disk this much may be added all the same, for which a checkpoint draws on the reserve.
_MOST_UNBACKED_BYTES = 128 * 1024
# How a file system says that it cannot set room aside, unless the C library makes up for that.
_NO_FALLOCATE = (errno.EOPNOTSUPP, errno.EINVAL)


class SqliteDatabase(Database):
    def __init__(self, path: str) -> None:
        self._has_rewound = False  # whether the log was rewound for the write being retried
        self._file_lacks_room = False  # whether that write failed since the file could not grow
        try:
            self._reserve = DiskReserve(path)
            self._engine, self._direct = self._open(path)
            # It stays open as long as SQLite's own, whose locks any close of the file would drop.
            self._file = FileIO(path, "r+")
            self._reserve.widen_wal()
        except (DBAPIError, OSError, sqlite3.Error) as error:
            what = f"cannot open the database {path}"
            if _lacks_room(error):
                remedy = "remove some files there, as root if root's have filled it"
                raise DiskFull(f"{what}: the disk is full; {remedy}") from None
            raise Invalid(f"{what}: {_cause_of(error)}") from None

    def _open(self, path: str) -> tuple[Engine, Direct]:
        while True:
            try:
                engine = _open_migrated(path)
                return engine, Direct(engine)
            except (DBAPIError, sqlite3.Error) as error:
                if not (_lacks_room(error) and self._reserve.release(Urgency.LAST_RESORT)):
                    self._reserve.refill()
                    raise

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with _reporting("read"), self._engine.connect() as connection:
            yield connection

    def look_up(self, statement: Select[Any], parameters: Mapping[str, object]) -> Any:
        with _reporting("read"):
            return self._direct.scalar(statement, parameters)

    @contextmanager
    def writing(self) -> Iterator[Direct]:
        self._file_lacks_room = False
        with _reporting("write to"), self._direct.transaction():
            yield self._direct
            self._back_growth()
        self._has_rewound = False
        self._reserve.refill()

    def _back_growth(self) -> None:
        """Takes the room for what a transaction has added, or refuses it if that is much.

        Otherwise the file would grow only at a checkpoint. If that then met a full disk, the
        write-ahead log could not be used again, and not even a cancel could be stored.
        """
        size = os.fstat(self._file.fileno()).st_size
        if (growth := self._direct.size_in_bytes() - size) > 0:
            try:
                os.posix_fallocate(self._file.fileno(), size, growth)
            except OSError as error:
                if growth <= _MOST_UNBACKED_BYTES or error.errno in _NO_FALLOCATE:
                    return
                self._file_lacks_room = True
                kind = NoRoom if error.errno in (errno.ENOSPC, errno.EDQUOT) else Unavailable
                raise kind(f"cannot write to the database: {error.strerror}") from None

    def require_room(self) -> None:
        if self._reserve.disk_is_full:
            raise NoRoom("cannot write to the database: the disk is full")

    def make_room(self, changes: Changes) -> bool:
        urgency = urgency_of(changes)
        if urgency:
            # The log's own room is used again first. If that is not enough, it gets more.
            is_first_try, self._has_rewound = not self._has_rewound, True
            is_for_wal = self._direct.rewind_wal() and not self._file_lacks_room
            if is_first_try or self._reserve.release(urgency, to_wal=is_for_wal):
                return True
        while not self._direct.rewind_wal() and self._reserve.release(Urgency.LAST_RESORT):
            pass
        self.scrub()
        self._has_rewound = False
        self._reserve.refill()
        return False

    def scrub(self) -> bool:
        if self._reserve.freed_room_may_be_lost:
            return False
        if self._reserve.disk_is_full:  # whatever has filled it would take the log's room
            return self._direct.blank_wal(self._reserve.wal_path)
        self._direct.keep_spare_pages()
        if not self._direct.empty_wal():
            return False
        self._reserve.widen_wal()
        self._reserve.refill()  # before whatever filled the disk takes the log's room
        if not self._reserve.disk_is_full:
            self._direct.begin_wal()
        return True

    def close(self) -> None:
        self._direct.close()
        self._engine.dispose()
        self._file.close()


def _open_migrated(path: str) -> Engine:
    tables, revision = peek_schema(path)
    if migrate.is_current(path, tables, revision):
        return open_engine(path)
    if revision is not None:
        backup = f"{path}.before-{schema.REVISION}"
        copy_database(path, backup, overwrite=True)
        prepare_upgrade_copy(backup)
        log.warning("upgrading the database; a copy of the old one is at %s", backup)
    engine = open_engine(path)
    with engine.begin() as connection:
        migrate.upgrade(connection, revision)
    return engine


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, sqlite3.Error) as error:
        kind = NoRoom if _lacks_room(error) else Unavailable
        raise kind(f"cannot {action} the database: {_cause_of(error)}") from None


def _cause_of(error: Exception) -> BaseException | None:
    return error.orig if isinstance(error, DBAPIError) else error


def _lacks_room(error: Exception) -> bool:
    return getattr(_cause_of(error), "sqlite_errorcode", None) in _NO_ROOM
