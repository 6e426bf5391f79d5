"""One lock for each real GPU, shared by every dibs on the machine, whoever runs it.

The keeper holds it, so it lasts as long as the attempt and not as long as the server. A job with
a whole card locks the file exclusively. Jobs with parts lock it shared, and each also locks the one
byte that stands for its queue, by which the sharers of two queues find each other.
"""

import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# `is_locked` takes a lock for an instant, so a keeper tries for this long.
_RETRY_FOR_SECONDS = 0.05
# The kernel's `struct flock`: kind, whence, start, length and process id.
_RANGE_LOCK = struct.Struct("hhqqi4x")


def lock_path(uuid: str) -> str:
    # Every account must choose the same folder, so its mode decides, and not our own rights.
    shared = os.path.isdir("/run/lock") and os.stat("/run/lock").st_mode & stat.S_IWOTH
    return f"{'/run/lock' if shared else '/tmp'}/dibs-gpu-{uuid.replace('/', '-')}.lock"


def is_locked(path: str) -> bool:
    try:
        with _opened(path) as fd:
            return not _try_lock(fd, fcntl.LOCK_SH) or _is_marked(fd, 0, 0)
    except OSError:
        return False


@contextmanager
def holding(paths: list[str], mark: int | None = None) -> Iterator[bool]:
    """Holds the locks, and yields whether it got them all. One that cannot be opened is skipped.

    With a `mark`, which is above 0, it shares them with whoever gives the same.
    """
    with ExitStack() as held:
        fds = []
        for path in sorted(paths):
            with suppress(OSError):
                fds.append(held.enter_context(_opened(path)))
        if mark:
            yield all(_share(fd, mark) for fd in fds)
        else:
            yield all(lock_within(fd, _RETRY_FOR_SECONDS, pause=0.002) for fd in fds)


def _share(fd: int, mark: int) -> bool:
    # It marks first and looks afterwards, so of two queues that come at once, one sees the other.
    try:
        fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, mark)
    except (BlockingIOError, PermissionError):
        return False
    is_alone = not (_is_marked(fd, 0, mark) or _is_marked(fd, mark + 1, 0))
    return is_alone and _try_lock(fd, fcntl.LOCK_SH)


def _is_marked(fd: int, start: int, length: int) -> bool:
    """Whether another process has locked any of those bytes. A length of 0 runs to the end."""
    asked = _RANGE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    return bool(_RANGE_LOCK.unpack(fcntl.fcntl(fd, fcntl.F_GETLK, asked))[0] != fcntl.F_UNLCK)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o444)
        os.fchmod(fd, 0o444)
    except FileExistsError:
        fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def lock_within(fd: int, seconds: float, pause: float = 0.02) -> bool:
    """Tries for that long to lock any open file exclusively, and returns whether it did."""
    deadline = time.monotonic() + seconds
    while not _try_lock(fd, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
