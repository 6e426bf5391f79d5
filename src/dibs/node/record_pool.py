"""Blank files for new records. On ext4, a new file for each job can cost more than the job."""

import os
from contextlib import suppress

_MOST = 4
_LARGEST_BYTES = 64 * 1024


class RecordPool:
    def __init__(self, prefix: str) -> None:
        self._unused = [f"{prefix}.{nth}" for nth in range(_MOST)]
        self._ready: list[tuple[str, int]] = []  # each with its size

    def keep(self, path: str) -> bool:
        """Blanks the file, which nobody may have open, and takes it. False leaves it in place."""
        with suppress(OSError):
            fd = os.open(path, os.O_WRONLY)
            try:
                size = os.lseek(fd, 0, os.SEEK_END)
                if (
                    self._unused
                    and size <= _LARGEST_BYTES
                    and os.pwrite(fd, bytes(size), 0) == size
                ):
                    os.rename(path, self._unused[-1])
                    self._ready.append((self._unused.pop(), size))
                    return True
            finally:
                os.close(fd)
        return False

    def become(self, path: str, content: bytes) -> bool:
        """Has a spare appear at the path, with the content and perhaps spaces after it."""
        if not self._ready:
            return False
        spare, size = self._ready.pop()
        self._unused.append(spare)
        with suppress(OSError):
            fd = os.open(spare, os.O_WRONLY)
            try:
                if os.write(fd, content := content.ljust(size)) == len(content):
                    os.rename(spare, path)
                    return True
            finally:
                os.close(fd)
        with suppress(OSError):
            os.unlink(spare)
        return False
