"""Copies of a SQLite database: recognising a backup, and the copy that an upgrade makes."""

import logging
import os
import re
import sqlite3
import time
from contextlib import closing, suppress

from dibs.model.job import SYSTEM
from dibs.model.restores import HOLD_RECORD, RESTORED, RESTORED_CAUSE
from dibs.store import migrate
from dibs.store.sqlite.files import peek_schema

log = logging.getLogger(__name__)

_MAGIC = b"SQLite format 3\0"
_WRITE_VERSION_AT, _ROLLBACK_JOURNAL = 18, b"\1"
_STRAY_WAL = "restore-wal"
_TO_HOLD = "status IN ('blocked', 'pending', 'running') AND NOT held"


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
