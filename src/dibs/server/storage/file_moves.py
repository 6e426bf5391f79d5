"""Brings jobs' logs and snapshots from folders that a home used before to those that it uses now.

A file that is being written, or that is on another file system, is linked at once and moved later.
So a server starts without waiting for a copy, and every log can be read meanwhile.
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress

from dibs.node.job_files import content_folder_in
from dibs.store import Store


class FileMoves:
    def __init__(self, store: Store, folders: Mapping[str, str]) -> None:
        """`folders` gives the new folder for each old one."""
        self._store = store
        self._folders = {old: new for old, new in folders.items() if _has_files_for(old, new)}
        self._job_ids: set[str] = set()  # other databases, or people, may have files there too
        if self._folders:
            with store.read() as reader:
                self._job_ids = reader.job_ids()

    def begin(self) -> list[str]:
        """Renames or links each file. Returns notices."""
        running, moved = self._running(), {}
        for job_id, source, target in self._entries():
            moved[os.path.dirname(source)] = os.path.dirname(target)
            if job_id in running or not _rename(source, target):
                _link(source, target)
        return [f"jobs' files move from {old} to {new}" for old, new in moved.items()]

    def move_idle_files(self) -> bool:
        """Moves the files that no job writes to, which may be slow. True if any file is left."""
        running, is_left = self._running(), False
        for job_id, source, target in self._entries():
            if job_id in running:
                _link(source, target)
                is_left = True
                continue
            if not _rename(source, target):
                _copy(source, target)
                _remove(source)
            with self._store.read() as reader:
                if reader.job(job_id) is None:  # it was deleted, and only its link was erased
                    _remove(target)
        return is_left

    def _running(self) -> set[str]:
        if not self._folders:
            return set()
        with self._store.read() as reader:
            return {job.id for job in reader.running_jobs()}

    def _entries(self) -> Iterator[tuple[str, str, str]]:
        """Yields the job's id, the old path and the new path of each file that is to move."""
        for old, new in self._folders.items():
            for name in os.listdir(old):
                job_id, source, target = name.partition(".")[0], f"{old}/{name}", f"{new}/{name}"
                if job_id not in self._job_ids or "." not in name:
                    continue
                if os.path.islink(source) and self._is_ours(os.readlink(source)):
                    os.unlink(source)  # a link of an earlier move, which this move finishes
                elif os.path.islink(target) or not os.path.exists(target):
                    yield job_id, source, target

    def _is_ours(self, path: str) -> bool:
        return os.path.dirname(path) in (*self._folders, *self._folders.values())


def move_content(old_logs: str, new_logs: str, installation: str) -> None:
    """Moves the store of snapshots, which lies among the logs. Waiting jobs need it at once."""
    source, target = (content_folder_in(logs, installation) for logs in (old_logs, new_logs))
    if os.path.isdir(source) and not os.path.exists(target):
        os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
        if not _rename(source, target):
            _copy(source, target)
            _remove(source)


def _has_files_for(old: str, new: str) -> bool:
    with suppress(OSError):
        is_same = os.path.exists(new) and os.path.samefile(old, new)
        return not is_same and bool(os.listdir(old))
    return False


def _rename(source: str, target: str) -> bool:
    """Renames a file. False if it must be copied, as to another disk or from a read-only one."""
    os.makedirs(os.path.dirname(target), 0o711, exist_ok=True)
    try:
        _replace(source, target)
    except OSError:
        return False
    return True


def _replace(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except NotADirectoryError:  # a folder cannot take the place of a link
        os.unlink(target)
        os.replace(source, target)


def _link(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), 0o711, exist_ok=True)
    if os.path.islink(target) and os.readlink(target) != source:
        os.unlink(target)
    with suppress(FileExistsError):
        os.symlink(source, target)


def _copy(source: str, target: str) -> None:
    partial = os.path.join(os.path.dirname(target), f".{os.path.basename(target)}.partial")
    _remove(partial)
    try:
        if os.path.isdir(source):
            shutil.copytree(source, partial, symlinks=True, copy_function=_copy_file)
        else:
            _copy_file(source, partial)
        _replace(partial, target)
    finally:
        _remove(partial)


def _copy_file(source: str, target: str) -> None:
    """Copies a file durably, without its mode, which another account's job may have chosen."""
    shutil.copyfile(source, target)
    with open(target, "rb") as copy:
        os.fsync(copy.fileno())


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
