"""SQLite's files: opening one so that commits survive a power cut, and its backups and copies."""

import logging
import os
import re
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, Engine, create_engine, event

from dibs.home import sync_folder
from dibs.model.job import SYSTEM
from dibs.model.restores import HOLD_RECORD, RESTORED, RESTORED_CAUSE
from dibs.store import migrate

log = logging.getLogger(__name__)

# How long a write waits for a lock that another program holds. The control loop waits with it.
_BUSY_SECONDS = 0.5

_MAGIC = b"SQLite format 3\0"
_WRITE_VERSION_AT, _ROLLBACK_JOURNAL = 18, b"\1"
_STRAY_WAL = "restore-wal"
_TO_HOLD = "status IN ('blocked', 'pending', 'running') AND NOT held"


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


def mark_if_backup(path: str) -> None:
    """Marks the file as restored if it is a backup. Once opened, it would look like a live one.

    A live database is in WAL mode, and no copy that dibs or `VACUUM INTO` makes is.
    """
    try:
        with open(path, "rb") as file:
            header = file.read(_WRITE_VERSION_AT + 1)
    except FileNotFoundError:
        return
    if not (header.startswith(_MAGIC) and header[_WRITE_VERSION_AT:] == _ROLLBACK_JOURNAL):
        return
    # SQLite would apply the log of the database that the backup replaced, and corrupt the backup.
    with suppress(FileNotFoundError):
        os.replace(f"{path}-wal", f"{path}.before-{_STRAY_WAL}")
    tables, revision = peek_schema(path)
    if tables:
        migrate.is_current(path, tables, revision)  # which refuses one that is not ours to change
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("REPLACE INTO meta VALUES (?, 'true')", [RESTORED])


def prepare_upgrade_copy(path: str) -> None:
    """Blanks completed jobs' environments in the copy, and holds its unfinished jobs.

    The release that the copy is kept for does neither by itself.
    """
    with closing(sqlite3.connect(path)) as copy, copy:
        copy.execute("PRAGMA secure_delete=ON")
        copy.execute(
            "UPDATE payloads SET content = ? WHERE NOT EXISTS (SELECT 1 FROM jobs"
            " INDEXED BY jobs_by_payload WHERE payload_digest = digest AND status != 'completed')",
            [b"{}"],
        )
        copy.execute(
            "INSERT INTO events (job_number, at, kind, actor, cause)"
            f" SELECT number, ?, 'held', ?, ? FROM jobs WHERE {_TO_HOLD}",
            [time.time(), SYSTEM, RESTORED_CAUSE],
        )
        copy.execute(
            f"REPLACE INTO records SELECT ?, id, ? FROM jobs WHERE {_TO_HOLD}",
            [HOLD_RECORD, f'"{RESTORED_CAUSE}"'],
        )
        copy.execute(f"UPDATE jobs SET held = 1 WHERE {_TO_HOLD}")


def upgrade_copies(path: str) -> dict[str, float]:
    """Returns the copies that dibs has left beside a database, each with when it was made."""
    folder, name = os.path.split(path)
    ours = re.compile(rf"{re.escape(name)}\.before-([0-9]{{4}}|{_STRAY_WAL})")
    found = {}
    with suppress(OSError):
        for entry in os.scandir(folder):
            # A file with a lock has since been a server's own database, and is no longer a copy.
            if ours.fullmatch(entry.name) and not os.path.exists(f"{entry.path}.lock"):
                found[entry.path] = entry.stat().st_mtime
    return found


def remove_upgrade_copy(copy: str, cause: str) -> None:
    try:
        os.unlink(copy)
    except OSError as error:
        log.error("cannot remove %s, which holds secrets: %s", copy, error.strerror)
    else:
        log.warning("removed %s, since %s", copy, cause)
