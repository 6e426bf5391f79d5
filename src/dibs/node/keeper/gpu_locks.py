"""One lock for each real GPU, shared by every dibs on the machine, whoever runs it.

The keeper holds it, so it lasts as long as the attempt and not as long as the server.
"""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# `is_locked` takes a lock for an instant, so a keeper tries for this long.
_RETRY_FOR_SECONDS = 0.05


def lock_path(uuid: str) -> str:
    # Every account must choose the same folder, so its mode decides, and not our own rights.
    shared = os.path.isdir("/run/lock") and os.stat("/run/lock").st_mode & stat.S_IWOTH
    return f"{'/run/lock' if shared else '/tmp'}/dibs-gpu-{uuid.replace('/', '-')}.lock"


def is_locked(path: str) -> bool:
    try:
        with _opened(path) as fd:
            return not _try_lock(fd, fcntl.LOCK_SH)
    except OSError:
        return False


@contextmanager
def holding(paths: list[str]) -> Iterator[bool]:
    """Holds the locks, and yields whether it got them all. One that cannot be opened is skipped."""
    with ExitStack() as held:
        fds = []
        for path in sorted(paths):
            with suppress(OSError):
                fds.append(held.enter_context(_opened(path)))
        yield all(lock_within(fd, _RETRY_FOR_SECONDS, pause=0.002) for fd in fds)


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
