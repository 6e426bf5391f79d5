"""The pipe that a job writes to, which its keeper copies into its log.

A job that held the log itself would empty it by opening /dev/stdout or /dev/stderr.
"""

import fcntl
import math
import os
import select
import time
from contextlib import suppress
from typing import Self

from dibs.node.keeper.logs.log import Log
from dibs.node.keeper.logs.output_files import OutputFile
from dibs.node.keeper.signals import Signals

_LARGE_PIPE = 2**20
# An account's pipes share an allowance, so a pipe grows only if its job writes this much at once.
_CHATTY_BYTES = 32 * 1024
# Waking for each of a chatty job's writes would cost more than the writes do.
_GATHER_SECONDS = 0.0002


class OutputPipe:
    """The keeper waits on a job's first pipe. A second one, for errors, is an `EventSource`."""

    def __init__(self, read_end: int, write_end: int, log: Log) -> None:
        """Takes both ends, since holding the write end keeps the pipe from reading as ended."""
        self.read_end, self.write_end, self._log = read_end, write_end, log
        os.set_blocking(read_end, False)
        self._buffer = memoryview(bytearray(_CHATTY_BYTES))
        self._is_large = False
        self.file: OutputFile | None = None  # that gets the output too

    @classmethod
    def reopened(cls, path: str, log: Log) -> Self:
        """Opens another keeper's pipe, by the path in /proc of either of its ends."""
        read_end = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        return cls(read_end, os.open(f"/proc/self/fd/{read_end}", os.O_WRONLY), log)

    @property
    def name(self) -> str:
        """The pipe's name, as the links in /proc give it."""
        return f"pipe:[{os.fstat(self.read_end).st_ino}]"

    def copy_for(self, seconds: float, signals: Signals) -> None:
        """Copies the output as it comes, until that long has passed or a signal arrives."""
        until, left = time.monotonic() + seconds, seconds
        while True:
            wanted = None if self._must_wait else self.read_end
            woken = signals.sleep(min(left, self._log.catch_up()), wanted)
            copied = self._copy() if woken.readable else 0
            if woken.signalled or (left := until - time.monotonic()) <= 0:
                return
            if self._is_large and 0 < copied < _LARGE_PIPE // 4:
                time.sleep(_GATHER_SECONDS)

    def events(self) -> dict[int, int]:
        return {} if self._must_wait else {self.read_end: select.POLLIN}

    def seconds_to_next_step(self) -> float:
        return math.inf

    def serve(self, ready: dict[int, int]) -> None:
        if self.read_end in ready:
            self._copy()

    def close(self) -> None:
        """Copies the rest and closes. It takes one pipeful at most, as an outsider may write on."""
        left: float = fcntl.fcntl(self.read_end, fcntl.F_GETPIPE_SZ)
        while left > 0:
            left -= self._copy() or math.inf
        os.close(self.read_end)
        os.close(self.write_end)

    @property
    def _must_wait(self) -> bool:
        return self.file is not None and self.file.is_behind

    def _keep(self, output: memoryview) -> None:
        self._log.write(output)
        if self.file:
            self.file.write(output)

    def _copy(self) -> int:
        try:
            count = os.readv(self.read_end, [self._buffer])
        except BlockingIOError:
            return 0
        # ssh and Node make their output non-blocking, and the job's other processes share that.
        os.set_blocking(self.write_end, True)
        self._keep(self._buffer[:count])
        if count == len(self._buffer) == _CHATTY_BYTES:
            self._buffer = memoryview(bytearray(_LARGE_PIPE))
            with suppress(OSError):
                fcntl.fcntl(self.read_end, fcntl.F_SETPIPE_SZ, _LARGE_PIPE)
                self._is_large = True
        return count
