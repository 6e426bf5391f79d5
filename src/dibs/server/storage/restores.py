"""Tells a restored copy from the database that a server left, and holds its unfinished jobs.

There are three signs. A backup or a dump may say that it is one. A mark in the home says how far
the database had got. And a SQLite database knows its own file and that mark's, neither of which a
copy of the whole home has.
"""

import fcntl
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Raw

from dibs.home import Home
from dibs.model.bulk_changes import CHANGE_RECORD, hold_key
from dibs.model.db_url import is_postgres
from dibs.model.job import SYSTEM, Event, JobFilter, JobRecord
from dibs.model.restores import (
    FILE_IDENTITY,
    HOLD_RECORD,
    PROGRESS,
    RESTORE_ID,
    RESTORED,
    RESTORED_CAUSE,
)
from dibs.model.states import UNFINISHED
from dibs.model.text import plural
from dibs.model.transaction import Changes
from dibs.node.keeper.record import Record
from dibs.store import Store
from dibs.store.sqlite.files import mark_if_backup

_FS_IOC_GETVERSION = 0x80087601
_NUMBERS_SKIPPED = range(10**6, 10**7)

# An inode's number, and its generation where the file system has one, since numbers are reused.
_Identity = Sequence[int]


class RestoreCheck:
    def __init__(self, home: Home, database: str) -> None:
        """Inspects the file. Call it before SQLite opens that, as closing it here drops locks."""
        self._home = home
        self._file: _Identity | None = None
        os.makedirs(home.progress, 0o700, exist_ok=True)
        if not is_postgres(database):
            if not os.path.exists(database):
                os.close(os.open(database, os.O_CREAT | os.O_WRONLY, 0o600))
            mark_if_backup(database)
            self._file = _identity_of(database)

    def hold_if_restored(self, store: Store) -> list[str]:
        """Holds the unfinished jobs if the database is a restored copy, and returns notices.

        From then on, the home's mark follows the database's progress.
        """
        with store.read() as reader:
            meta = reader.meta()
        mark, changes = _ProgressMark(self._home.progress, store), Changes()
        before = meta.get(FILE_IDENTITY, [])
        identities = [self._file, *mark.identities()] if self._file else []
        # The same file is no copy, and the same mark knows whether another file is behind.
        is_elsewhere = before and identities and not any(map(_same, before, identities))
        if meta.get(RESTORED) or store.progress < mark.progress or is_elsewhere:
            with store.read() as reader:
                unfinished = reader.jobs(JobFilter(statuses=UNFINISHED), newest=False)
                last = max(reader.last_job_number(), meta.get("last_job_number", 0))
                underway = reader.records(CHANGE_RECORD, Raw)
            records = self._home.records_of(store.installation)
            changes = holding([j for j in unfinished if not _is_kept(j, records)], RESTORED_CAUSE)
            changes.records |= {(HOLD_RECORD, hold_key(each)): RESTORED_CAUSE for each in underway}
            # Past whatever any home has seen, so that no standby takes it for a second restore.
            store.progress = max(store.progress, mark.progress, time.time_ns() // 1000)
            changes.meta = {RESTORED: False, PROGRESS: store.progress}
            changes.meta[RESTORE_ID] = secrets.token_hex(8)
            # Later jobs' ids are in scripts and in logs' names, so they must not be given out
            # again, even if the same copy is restored twice.
            changes.meta["last_job_number"] = last + secrets.choice(_NUMBERS_SKIPPED)
        if before != identities:
            changes.meta[FILE_IDENTITY] = identities
        if changes:
            store.commit(changes)
        mark.advance()
        store.after_commit.append(mark.follow)
        return notices_of(changes, "this database is a restored copy")


def holding(jobs: Sequence[JobRecord], cause: str) -> Changes:
    """Returns the changes that hold these jobs. A running job goes on, and is not rerun."""
    changes, event = Changes(), Event(time.time(), "held", SYSTEM, cause)
    for job in jobs:
        if not job.held:
            job.held = True
            changes.changed_jobs[job.number] = job
            changes.events.append((job.number, event))
            changes.records[HOLD_RECORD, job.id] = cause
    return changes


def notices_of(holds: Changes, cause: str) -> list[str]:
    if not holds.changed_jobs:
        return []
    return [
        f"{cause}, so dibs holds {plural(len(holds.changed_jobs), 'job')} that may have run "
        "already; cancel those that have, and `dibs release --restored` lets the rest start"
    ]


class _ProgressMark:
    """An empty file, whose name says how far the database has got.

    It is renamed after a commit and never synced, so a power cut can only leave it behind. Being a
    name, it also outlasts a backup of the home that is unpacked over it.
    """

    def __init__(self, folder: str, store: Store) -> None:
        self._store, self._stem = store, os.path.join(folder, store.installation)
        names = (name.partition(".") for name in os.listdir(folder))
        marks = [int(n) for stem, _, n in names if stem == store.installation and n.isdecimal()]
        self.progress = max(marks, default=0)

    def identities(self) -> list[_Identity]:
        """Returns the identity of its file, which is made if need be; or none, on a full disk."""
        with suppress(OSError):
            os.close(os.open(path := f"{self._stem}.{self.progress}", os.O_CREAT, 0o600))
            return [_identity_of(path)]
        return []

    def follow(self, changes: Changes) -> None:
        if changes.new_jobs or changes.changed_jobs:
            self.advance()

    def advance(self) -> None:
        new = f"{self._stem}.{self._store.progress}"
        with suppress(OSError):  # a full disk must not stop the commands that would free it
            try:
                os.rename(f"{self._stem}.{self.progress}", new)
            except FileNotFoundError:
                os.close(os.open(new, os.O_CREAT | os.O_WRONLY, 0o600))
            self.progress = self._store.progress


def _is_kept(job: JobRecord, records: str) -> bool:
    """Returns whether a keeper here runs the job's attempt, which proves that none came later."""
    if attempt := job.running_attempt:
        with suppress(OSError), Record(os.path.join(records, attempt.handle)) as record:
            return not record.lock(wait=False)
    return False


def _identity_of(path: str) -> list[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        identity = [os.fstat(descriptor).st_ino]
        with suppress(OSError):
            generation = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
            identity.append(int.from_bytes(generation, "little"))
        return identity
    finally:
        os.close(descriptor)


def _same(one: _Identity, other: _Identity) -> bool:
    return all(a == b for a, b in zip(one, other, strict=False))
