"""Reuses the files of ended attempts' records, since on ext4 a new file for each job is slow."""

import os
from contextlib import suppress

_MOST = 128  # successors have theirs made and released in batches
_LARGEST_BYTES = 64 * 1024


class RecordPool:
    def __init__(self, prefix: str) -> None:
        self._unused = [f"{prefix}.{nth}" for nth in range(_MOST)]
        self._ready: list[tuple[str, int]] = []  # each with its size

    def keep(self, path: str) -> bool:
        """Blanks a record that nobody has open, and keeps its file. Returns False if it cannot."""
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
        """Moves a spare file to the path with the content, padded. Returns False if it has none."""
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
