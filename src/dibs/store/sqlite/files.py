"""Opens and copies SQLite files, so that what is committed survives a power cut."""

import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, Engine, create_engine, event

from dibs.home import sync_folder

# How long a write waits for a lock that another program holds. The control loop waits with it.
_BUSY_SECONDS = 0.5


def open_engine(path: str) -> Engine:
    # SQLite gives its side files the mode of the main one. Never close a descriptor of a file
    # that SQLite has open: that drops its POSIX locks.
    if not os.path.exists(path):
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    engine = create_engine(
        URL.create("sqlite", database=path),
        connect_args={"timeout": _BUSY_SECONDS},
        hide_parameters=True,
        max_overflow=-1,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA secure_delete=ON")

    # The driver's own BEGIN leaves out SELECT and DDL: a listing would see two states, and a
    # migration could stop half-way.
    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def peek_schema(path: str) -> tuple[set[str], str | None]:
    """Returns the file's tables and schema revision, without changing the file."""
    if not os.path.exists(path):
        return set(), None
    # Without a write-ahead log to read, even a read-only connection would leave one behind.
    mode = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
    with closing(sqlite3.connect(f"file:{quote(os.fsencode(path))}?{mode}", uri=True)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if "alembic_version" not in tables:
            return tables, None
        row = database.execute("SELECT version_num FROM alembic_version").fetchone()
        return tables, row[0] if row else None


def copy_database(path: str, destination: str, overwrite: bool) -> None:
    """Copies a snapshot, even while a server writes. The copy is private, and never partial."""
    folder = os.path.dirname(destination)
    descriptor, partial = tempfile.mkstemp(".partial", "dibs-", folder)
    os.close(descriptor)
    try:
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(partial)) as copy:
            source.backup(copy)
            copy.execute("PRAGMA journal_mode=DELETE")  # so that reading it leaves no side files
        (os.replace if overwrite else _rename_unless_taken)(partial, destination)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
    sync_folder(folder)


def _rename_unless_taken(path: str, destination: str) -> None:
    try:
        os.link(path, destination)
    except OSError:  # it is taken, or the file system has no links
        if os.path.lexists(destination):
            raise FileExistsError(destination) from None
        os.rename(path, destination)
