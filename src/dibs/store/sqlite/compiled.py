"""Runs SQLAlchemy's statements on SQLite's own driver, compiling each only once.

SQLAlchemy's execution costs several times what SQLite's does, and stands between any two jobs.
The driver takes every type of the schema as it is.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any

from sqlalchemy import ClauseElement, Engine
from sqlalchemy.sql.compiler import SQLCompiler

_SPARE_PAGES = 24
_WAL_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_CACHE_KIB = 16 * 1024  # enough for the index of a million ids, which is written all over

Row = Mapping[str, Any]


class Direct:
    """A driver connection that one thread uses at a time. Its statements must be constants."""

    def __init__(self, engine: Engine) -> None:
        self._dialect, self._pooled = engine.dialect, engine.raw_connection()
        assert self._pooled.driver_connection is not None
        self._driver: sqlite3.Connection = self._pooled.driver_connection
        self._driver.execute(f"PRAGMA cache_size=-{_CACHE_KIB}")
        ((page_bytes,),) = self._driver.execute("PRAGMA page_size")
        self._page_bytes = int(page_bytes)
        self._using = threading.Lock()
        self._compiled: dict[tuple[object, ...], tuple[str, Callable[[Row], Any]]] = {}

    @contextmanager
    def transaction(self, begin: str = "BEGIN") -> Iterator[None]:
        with self._using:
            try:
                self._driver.execute(begin)
                yield
                self._driver.commit()
            except BaseException:
                self._driver.rollback()
                raise

    def execute(self, statement: Any, rows: Sequence[Row], /) -> None:
        """Runs a statement for each row, inside `transaction`. All rows must have the same keys."""
        sql, values_of = self._compile(statement, rows[0])
        self._driver.executemany(sql, map(values_of, rows))

    def scalar(self, statement: ClauseElement, parameters: Row) -> Any:
        sql, values_of = self._compile(statement, parameters)
        with self._using:
            found = self._driver.execute(sql, values_of(parameters)).fetchall()
        return found[0][0] if found else None

    def size_in_bytes(self) -> int:
        """Returns the database's size as it is about to be committed. Call it in `transaction`."""
        ((pages,),) = self._driver.execute("PRAGMA page_count")
        return int(pages) * self._page_bytes

    def keep_spare_pages(self) -> None:
        """Has the database's file hold some free pages, if the disk has room for them.

        On a full disk the write-ahead log can be reused only if the file need not grow to take it.
        """
        with suppress(sqlite3.Error), self.transaction():
            ((free,),) = self._driver.execute("PRAGMA freelist_count")
            if free < _SPARE_PAGES // 2:
                size = _SPARE_PAGES * self._page_bytes
                self._driver.execute(f"INSERT INTO meta VALUES ('spare', zeroblob({size}))")
                self._driver.execute("DELETE FROM meta WHERE key = 'spare'")

    def rewind_wal(self) -> bool:
        """Moves the write-ahead log into the database. False if that fails, as on a full disk."""
        with self._using, suppress(sqlite3.Error):
            self._driver.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()
            return True
        return False

    def empty_wal(self) -> bool:
        """Truncates the write-ahead log without waiting. False if a reader still needs the log."""
        return self._checkpoint("TRUNCATE") is not None

    def blank_wal(self, path: str) -> bool:
        """Does what `empty_wal` does, but by writing zeros, so that the log keeps its room."""
        with suppress(OSError, sqlite3.Error):
            with self._using:
                version = self._data_version()
            if self._checkpoint("RESTART") is None:
                return False
            self.begin_wal()  # after which the log has that one frame, and SQLite reads no other
            if (frames := self._checkpoint("PASSIVE")) == 0:
                # Not even that frame could be written, as on a disk that copies on write.
                return self.empty_wal()
            # The zeros would destroy what another program commits, so that is locked out.
            with self.transaction("BEGIN IMMEDIATE"):
                if frames == 1 and self._data_version() == version:
                    _zero_from(path, _WAL_HEADER_BYTES + _FRAME_HEADER_BYTES + self._page_bytes)
                    return True
        return False

    def _data_version(self) -> int:
        """Returns a number that changes whenever another connection commits."""
        ((version,),) = self._driver.execute("PRAGMA data_version")
        return int(version)

    def _checkpoint(self, mode: str) -> int | None:
        """Returns how many frames the log has, or None if the checkpoint would have to wait."""
        with self._using, suppress(sqlite3.Error):
            ((timeout,),) = self._driver.execute("PRAGMA busy_timeout")
            self._driver.execute("PRAGMA busy_timeout=0")
            try:
                ((busy, frames, _),) = self._driver.execute(f"PRAGMA wal_checkpoint({mode})")
            finally:
                self._driver.execute(f"PRAGMA busy_timeout={timeout}")
            return None if busy else int(frames)
        return None

    def begin_wal(self) -> None:
        """Writes to an emptied write-ahead log, whose first write takes a sync more than others.

        So that sync does not come between the next submission and its start.
        """
        with suppress(sqlite3.Error), self.transaction():
            ((version,),) = self._driver.execute("PRAGMA user_version")
            self._driver.execute(f"PRAGMA user_version={version}")

    def close(self) -> None:
        self._pooled.close()

    def _compile(self, statement: ClauseElement, row: Row) -> tuple[str, Callable[[Row], Any]]:
        if (key := (statement, *row)) not in self._compiled:
            compiled = statement.compile(
                dialect=self._dialect, column_keys=list(row), for_executemany=True
            )
            assert isinstance(compiled, SQLCompiler)
            first, *others = compiled.positiontup or []
            values_of = itemgetter(first, *others) if others else lambda row: (row[first],)
            self._compiled[key] = str(compiled), values_of
        return self._compiled[key]


def _zero_from(path: str, start: int) -> None:
    with open(path, "r+b") as file:
        if (rest := file.seek(0, os.SEEK_END) - start) > 0:
            file.seek(start)
            file.write(bytes(rest))
            file.flush()
            os.fdatasync(file.fileno())
