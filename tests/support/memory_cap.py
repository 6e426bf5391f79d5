"""A cgroup with little memory, below the tests' own, in which dibs can run short without harm."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from dibs.node.keeper import cgroup
from dibs.node.keeper.memory.kernel_files import memory_cgroup
from tests.support.lab import DIBS, eventually

_HIDE = 'mount -t tmpfs none /sys/fs/cgroup; mount --bind /dev/null /dev/kmsg; exec "$@"'
# Runs dibs where it can see neither a cgroup nor the kernel's log.
WITHOUT_CGROUPS = ["unshare", "--mount", "sh", "-ec", _HIDE, "sh", *DIBS]


def can_cap():
    own = memory_cgroup()
    return os.geteuid() == 0 and own and own.is_v1 and os.access(own.folder, os.W_OK)


def inside(folder, program=DIBS):
    """Returns the words that run a program in that cgroup."""
    return ["sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec "$@"', str(folder), *program]


@contextmanager
def memory_cap(size):
    """Yields the folder of a new cgroup without swap, and ends whatever is left in it."""
    folder = Path(memory_cgroup().folder, f"dibs-test-{os.getpid()}-{os.urandom(4).hex()}")

    def is_gone():
        for pid in cgroup.members(str(folder)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        cgroup.remove(str(folder))
        return not folder.exists()

    folder.mkdir()
    try:
        (folder / "memory.limit_in_bytes").write_text(str(size))
        (folder / "memory.swappiness").write_text("0")
        yield folder
    finally:
        eventually(is_gone, "the cgroup to empty")
