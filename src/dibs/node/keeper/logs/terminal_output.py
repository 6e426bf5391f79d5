"""The output of a job's terminal, which its keeper copies to its log and to whoever is attached."""

import os
import time
from collections.abc import Callable

from dibs.node.keeper import processes
from dibs.node.keeper.logs.log import Log
from dibs.node.keeper.logs.output_pipe import OutputPipe

# A terminal holds far less than this, and an outsider may write on to it.
_MOST_LEFT_BYTES = 2**20
_HUNG_UP_PAUSE_SECONDS = 0.02


class TerminalOutput(OutputPipe):
    def __init__(
        self, master: int, slave: int, log: Log, show: Callable[[bytes], None] | None
    ) -> None:
        """Takes both sides of the terminal, which stay their owner's to close."""
        super().__init__(master, slave, log)
        self._show = show

    @classmethod
    def inherited(cls, log: Log) -> "TerminalOutput | None":
        """Returns the output of the terminal that the spawner has kept open for a dead keeper."""
        for path, target in processes.descriptors(os.getpid()).items():
            if target.endswith("/ptmx"):
                return cls(int(os.path.basename(path)), -1, log, None)
        return None

    def close(self) -> None:
        left = _MOST_LEFT_BYTES
        while left > 0 and (copied := self._copy()):
            left -= copied

    def _copy(self) -> int:
        try:
            count = os.readv(self.read_end, [self._buffer])
        except BlockingIOError:
            return 0
        except OSError:  # nobody has the other side open, so this one stays readable
            time.sleep(_HUNG_UP_PAUSE_SECONDS)
            return 0
        if self._show:
            self._show(bytes(self._buffer[:count]))
        self._keep(self._buffer[:count])
        return count
