"""Ties running local jobs to the home that has their records, lest they run twice."""

import os
import secrets
import socket
from contextlib import suppress

from dibs.home import Home
from dibs.model.db_url import is_postgres
from dibs.model.errors import Invalid
from dibs.model.restores import NO_JOURNAL_CAUSE, SUCCESSORS
from dibs.model.text import listing
from dibs.model.transaction import Changes
from dibs.node.keeper.hand_over import journal_path
from dibs.node.keeper.record import Record
from dibs.server.storage.clearing import running_here
from dibs.server.storage.restores import holding, notices_of
from dibs.store import Store


def claim_file(store: Store, home: Home) -> None:
    """Binds a SQLite database to this home. Refuses if its jobs still run under another home."""
    with store.read() as reader:
        before = reader.meta().get("home")
    if before != home.path:
        there, here = (h.records_of(store.installation) for h in (Home(before or home.path), home))
        if has_files(there) and os.path.realpath(there) != os.path.realpath(here):
            raise Invalid(f"this database has jobs running under DIBS_HOME={before}; use that")
        store.commit(Changes(meta={"home": home.path}))


def claim_shared(store: Store, home: Home) -> list[str]:
    """Binds a PostgreSQL database to this home, and returns notices.

    A takeover cannot be refused, so attempts that run under other homes are marked as foreign.
    """
    here, records = place_of(home), home.records_of(store.installation)
    with store.read() as reader:
        meta = reader.meta()
    local = running_here(store)
    known, before = meta.get("elsewhere", {}), meta.get("place", here)
    owners = {handle: before | {"job": job.id} for handle, job in local.items()} | known
    elsewhere = {
        handle: place
        for handle, place in owners.items()
        # A record is proof, whatever the host is called by now.
        if not (here.items() <= place.items() or os.path.exists(os.path.join(records, handle)))
    }
    for cancelled in known.keys() - elsewhere.keys() - local.keys():
        with suppress(FileNotFoundError), Record(os.path.join(records, cancelled)) as record:
            record.request_stop()
    store.commit(Changes(meta={"place": here, "elsewhere": elsewhere}))
    return [_unwatched_notice(job.id, elsewhere[h]) for h, job in local.items() if h in elsewhere]


def refuse_unknown_jobs(store: Store, home: Home) -> None:
    """Raises Invalid if jobs run here that the database does not know of.

    It may be an older copy, which would hand out their GPUs and start them again. Stopping them
    instead would let a slip of `--db` end a week's work.
    """
    if not has_files(records := home.records_of(store.installation)):
        return
    with store.read() as reader:
        running = reader.running_jobs()
        meta = reader.meta()
    known = {*meta.get("elsewhere", {}), *(meta.get(SUCCESSORS) or {}).values()}
    known |= {part.handle for job in running for part in job.attempts[-1].parts}
    keepers: dict[str, str] = {}
    for handle in set(os.listdir(records)) - known:
        with suppress(OSError, ValueError), Record(os.path.join(records, handle)) as record:
            is_leaving = record.stop_requested or "ended_at" in record.status()
            if record.claimed and not is_leaving and not record.lock(wait=False):
                keepers[str(record.keeper_pid)] = record.order()["env"].get("DIBS_JOB_ID", handle)
    if keepers:
        jobs = listing([*keepers.values()])
        raise Invalid(
            f"this database does not know of jobs that still run here ({jobs}), so it may be an "
            "older copy; use the database that started them, wait for their end, or stop them "
            f"with `kill {' '.join(keepers)}`"
        )


def is_beside_database(home: Home, database: str) -> bool:
    """Whether any server that gets the database will also find what keepers write in the home.

    Only then may they start successors. A standby has a home of its own.
    """
    if is_postgres(database) or home.may_be_cleared:
        return False
    return os.stat(database).st_dev == os.stat(home.records).st_dev


def hold_untraceable_successors(store: Store, home: Home) -> list[str]:
    """Holds an earlier server's successors if their journal has gone. Returns notices."""
    if os.path.exists(journal_path(home.records_of(store.installation))):
        return []
    with store.read() as reader:
        jobs = map(reader.job, reader.meta().get(SUCCESSORS) or {})
        holds = holding([job for job in jobs if job], NO_JOURNAL_CAUSE)
    if holds:
        store.commit(holds)
    return notices_of(holds, "the journal of starts has gone")


def place_of(home: Home) -> dict[str, str]:
    """Returns a home's host, path and random id. Two hosts may share a name and paths."""
    try:
        with open(home.id_file, "a+") as file:
            file.seek(0)
            if not (drawn := file.read()):
                file.write(drawn := secrets.token_hex(8))
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise Invalid(f"cannot write {home.id_file}: {error.strerror}") from None
    return {"host": socket.gethostname(), "home": home.path, "id": drawn}


def has_files(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))


def _unwatched_notice(job_id: str, place: dict[str, str]) -> str:
    return (
        f"job {job_id}: it was started on {place['host']} under DIBS_HOME={place['home']}, and "
        "counts as running until that server is active again, or `dibs requeue --force` gives it up"
    )
