"""A file for the next job's log, made while the server decides which job that is.

Making a file can take as long as all else that a keeper does, and naming one is quick.
"""

import math
import os
import time
from contextlib import suppress


class BlankLog:
    def __init__(self, kept_seconds: float = 1.0) -> None:
        """It is not kept for long, since it keeps its mount busy."""
        self._kept_seconds, self._stale_at = kept_seconds, math.inf
        self._folder: str | None = None  # of the last log
        self._fd: int | None = None

    def make(self) -> None:
        """It has no name, so nothing is left if the keeper dies. Not every file system can."""
        if self._folder and self._fd is None:
            with suppress(OSError):
                self._fd = os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
                self._stale_at = time.monotonic() + self._kept_seconds

    def offer(self, path: str) -> None:
        """Has it appear at the path, if that can be done and nothing is there."""
        self._folder = os.path.dirname(path)
        if self._fd is not None:
            with suppress(OSError):
                # Only with a `dir_fd`, which an absolute path ignores, does Python follow the link.
                os.link(f"/proc/self/fd/{self._fd}", path, src_dir_fd=self._fd)
            self._drop()

    def drop_if_stale(self) -> float:
        """Returns the seconds until it is to be asked again."""
        if time.monotonic() >= self._stale_at:
            self._drop()
        return self._stale_at - time.monotonic()

    def _drop(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self._stale_at = None, math.inf
