"""Reaches files below a folder without following a link, whatever is changed there meanwhile."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MOST_SYNCED_SINGLY = 200


@contextmanager
def opened_folder(path: str, parent: int | None = None) -> Iterator[int]:
    """Yields a folder's descriptor. The last part of its path may not be a link."""
    descriptor = os.open(path, _FOLDER, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def parent_of(top: int, path: str, create: bool = False) -> Iterator[tuple[int, str]]:
    """Yields the folder that a checked path is in, and the last part of the path.

    A link on the way raises NotADirectoryError, as a file does.
    """
    *names, last = path.split("/")
    folder = os.dup(top)
    try:
        for name in names:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            try:
                inner = os.open(name, _FOLDER, dir_fd=folder)
            except OSError as error:
                if error.errno == errno.ELOOP:  # where Linux gives ENOTDIR, a Mac gives this
                    raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
                raise
            os.close(folder)
            folder = inner
        yield folder, last
    finally:
        os.close(folder)


def open_regular(path: str, parent: int | None = None) -> IO[bytes]:
    """Opens a regular file to read. A link, a FIFO or a device raises OSError."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return open(descriptor, "rb", buffering=0)


def open_below(top: int, path: str) -> IO[bytes]:
    with parent_of(top, path) as (folder, name):
        return open_regular(name, folder)


def sync_below(top: int, paths: Sequence[str]) -> None:
    """Makes new files survive a power cut. For many, syncing their whole disk is much quicker."""
    if len(paths) > _MOST_SYNCED_SINGLY:
        import ctypes

        if ctypes.CDLL(None, use_errno=True).syncfs(top):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        return
    for path in paths:
        try:
            file = open_below(top, path)
        except OSError:  # its owner may not read it, or a link or a folder has taken its place
            continue
        with file:
            os.fsync(file.fileno())
    os.fsync(top)


def signature(found: os.stat_result) -> list[int]:
    """Returns what any write to a file changes, unless it falls in the same tick of the clock."""
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]
