"""The file that DIBS_RESULT names: where it lies, and reading it with the job's own rights."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import nullcontext, suppress

from dibs.node.keeper.command import CannotStart, JobAccount
from dibs.node.keeper.record import Order, Record, RunStatus

RESULT_VARIABLE = "DIBS_RESULT"
MOST_RESULT_BYTES = 64 * 1024


class ResultFolder:
    """The folder for the results of one account's jobs, which only that account can enter.

    Its jobs share it, since making and removing a folder would slow down every job.
    """

    def __init__(self) -> None:
        self._fd: int | None = None

    def path_for(self, handle: str, private: Callable[[], str]) -> str:
        """Returns the path of an attempt's result. Call it with the rights of the job's account."""
        self.close()
        folder = f"/tmp/dibs-results-{os.geteuid()}"
        with suppress(OSError):
            self._fd = _open_folder(folder)
            found = os.fstat(self._fd)
            if found.st_uid == os.geteuid() and stat.S_IMODE(found.st_mode) == 0o700:
                # systemd-tmpfiles spares a locked folder, which may lie empty for weeks.
                fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return f"{folder}/{handle}.json"
        with suppress(OSError):  # another account may have taken that name
            return f"{private()}/result.json"
        return os.devnull  # no job is kept from starting for the sake of its result

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def _open_folder(folder: str) -> int:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        return os.open(folder, flags)
    except FileNotFoundError:
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        return os.open(folder, flags)


def collect_result(record: Record, order: Order, status: RunStatus) -> None:
    """Moves what the job wrote, if anything, into its record, once its processes are gone."""
    path = status.get("result_path", os.devnull)
    if path == os.devnull or not os.access(path, os.F_OK, follow_symlinks=False):
        return
    try:
        name = order.get("account")
        with JobAccount(name).assumed() if name else nullcontext():
            try:
                record.write_result(_read(path))
                status["has_result"] = True
                record.write_status(status)  # for whoever cleans up if this keeper dies now
            finally:
                with suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
    except OSError as error:
        # A link is never followed, since one into /proc/self would reach the keeper's own files.
        cause = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
        status["result_error"] = f"the file could not be kept: {cause}"
    except CannotStart as error:
        status["result_error"] = f"the file could not be kept: {error}"


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not stat.S_ISREG((found := os.fstat(fd)).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        if found.st_size > MOST_RESULT_BYTES:
            sizes = f"it has {found.st_size:,} bytes, and the limit is {MOST_RESULT_BYTES:,}"
            raise OSError(errno.EFBIG, sizes)
        return os.pread(fd, MOST_RESULT_BYTES, 0)
    finally:
        os.close(fd)
