"""Has the kernel kill a fenced job's command when its keeper dies, with no process's help.

The command inherits one end of a pipe, which is set to send SIGKILL to its process group when
the other end closes. Its processes in other groups are left to the keeper that takes over.
"""

import fcntl
import os
import signal

# Above the descriptors that scripts choose for themselves.
_LOWEST_DESCRIPTOR = 40


class Lifeline:
    def __init__(self) -> None:
        read_end, self._keepers_end = os.pipe()
        self.jobs_end = fcntl.fcntl(read_end, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR)
        os.close(read_end)

    def tie_to(self, group: int) -> None:
        fcntl.fcntl(self.jobs_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(self.jobs_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(self.jobs_end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        os.close(self.jobs_end)
        os.close(self._keepers_end)
