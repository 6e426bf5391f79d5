"""A home in /var/tmp, which the system may clear: what moves out of it, and what is recovered."""

import glob
import os
import shutil
from contextlib import suppress

from dibs.home import KEPT_FILES, LASTING_LINK, Home
from dibs.model.errors import Invalid
from dibs.model.job import JobRecord
from dibs.model.node import Place
from dibs.model.restores import CLEARED_CAUSE
from dibs.node.keeper.gpu_locks import lock_within
from dibs.node.keeper.record import Record
from dibs.server.storage.restores import holding, notices_of
from dibs.store import Store

_LOCK_PATIENCE_SECONDS = 2.0


def lock_lasting_folder(home: Home) -> None:
    """Locks the lasting folder against a host of the same name, or a server that lost its locks."""
    descriptor = os.open(os.path.join(home.lasting, "server.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    with suppress(OSError):  # Lustre, for one, may be mounted without locks
        if not lock_within(descriptor, _LOCK_PATIENCE_SECONDS):
            raise Invalid(
                f"another dibs server is using {home.lasting}; if it is on another machine "
                "of this name, set DIBS_HOME to a local disk"
            )


def move_kept_files(home: Home) -> None:
    """Moves the options and configs to the lasting folder, and leaves links in their place."""
    links = {name: os.path.join(home.lasting, name) for name in KEPT_FILES}
    for name, far in (links | {LASTING_LINK: home.lasting}).items():
        near = os.path.join(home.path, name)
        if os.path.islink(near):
            if not os.path.lexists(far) and (target := os.readlink(near)) != far:
                os.symlink(os.path.join(home.path, target), far)  # a link of the user's own
            continue
        if os.path.isdir(near):
            shutil.copytree(near, far, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(near)
        elif os.path.exists(near):
            shutil.move(near, far)
        os.symlink(far, near)


def recover_records(home: Home, store: Store) -> list[str]:
    """Puts back the records of running attempts that have been cleared away. Returns notices."""
    records, results = home.records_of(store.installation), home.results_of(store.installation)
    assert results
    for folder in (records, results):
        os.makedirs(folder, 0o700, exist_ok=True)
    for entry in os.scandir(records):
        if entry.is_symlink():  # to a descriptor of the last server's
            os.unlink(entry.path)
    unknown = {}
    for handle, job in running_here(store).items():
        record, result = os.path.join(records, handle), os.path.join(results, handle)
        if os.path.exists(record):
            _note_if_result_is_not_copied(record, result)
        elif not _reopen(record) and os.path.exists(result):
            if os.path.getsize(result):
                shutil.copyfile(result, record)
            else:
                unknown[job.id] = job
    if holds := holding([*unknown.values()], CLEARED_CAUSE):
        store.commit(holds)
    return notices_of(holds, f"{home.path} was cleared")


def remove_spent_results(results: str, store: Store) -> None:
    names = set(os.listdir(results))  # before the query, which may miss a newer result's attempt
    for name in names - running_here(store).keys():
        os.unlink(os.path.join(results, name))


def running_here(store: Store) -> dict[str, JobRecord]:
    """Returns the running jobs, by the handle of each of their replicas on this machine."""
    with store.read() as reader:
        running = reader.running_jobs()
    parts = ((part, job) for job in running for part in job.attempts[-1].parts)
    return {part.handle: job for part, job in parts if part.place is Place.LOCAL and not part.end}


def _note_if_result_is_not_copied(record: str, result: str) -> None:
    """Leaves an empty result file if the keeper is of the first release, which copies no result."""
    with suppress(ValueError), Record(record) as opened:
        if not opened.order().get("result_copy"):
            os.close(os.open(result, os.O_CREAT | os.O_WRONLY, 0o600))


def _reopen(record: str) -> bool:
    """Links a removed record back, until this process ends. False if no keeper has it open."""
    removed = f"/{os.path.basename(record)} (deleted)"
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            is_it = os.readlink(descriptor).endswith(removed)
            if is_it and os.stat(descriptor).st_uid == os.geteuid():
                os.symlink(f"/proc/{os.getpid()}/fd/{os.open(descriptor, os.O_RDWR)}", record)
                return True
    return False
