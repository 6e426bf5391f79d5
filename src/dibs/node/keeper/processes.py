"""Finding and signalling processes, without mistaking a recycled id for one of ours."""

import ctypes
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_PR_SET_DUMPABLE, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 4, 15, 36

_prctl = ctypes.CDLL(None).prctl


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    started: int
    dead: bool  # a zombie, which holds nothing any more


def set_name(name: str) -> None:
    """Names this process for `ps` and `top`."""
    _prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def hide_memory() -> None:
    """Keeps the other processes of this one's account from reading its memory."""
    _prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def become_subreaper() -> None:
    """Makes this process the parent of each descendant whose own parent has ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def read_process(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            # The command's name comes first, and may hold spaces and brackets.
            fields = file.read(4096).rpartition(b")")[2].split()
        parent, group, session = map(int, fields[1:4])
        # A process whose first thread has exited reads as a zombie while its others run on.
        dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
        return Process(pid, parent, group, session, int(fields[19]), dead)
    except (OSError, ValueError):
        return None


def all_processes() -> list[Process]:
    found = (read_process(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [process for process in found if process]


def descendants(roots: Iterable[int], among: Iterable[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in among:
        children.setdefault(process.parent, []).append(process)
    found, frontier = [], list(roots)
    while frontier:
        for child in children.pop(frontier.pop(), []):
            found.append(child)
            frontier.append(child.pid)
    return found


def has_variable(process: Process, name: str, value: str) -> bool:
    return f"{name}={value}".encode() in read_file(process.pid, "environ").split(b"\0")


def writes_to(process: Process, pipe: str) -> bool:
    """Whether the pipe is the process's standard output or standard error."""
    return any(read_link(f"/proc/{process.pid}/fd/{fd}") == pipe for fd in (1, 2))


def descriptors(pid: int) -> dict[str, str]:
    """Maps the path in /proc of each of a process's descriptors to what it has open."""
    with suppress(OSError):
        paths = (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))
        return {path: read_link(path) for path in paths}
    return {}


def read_file(pid: int, name: str) -> bytes:
    """Returns a file of /proc/PID, or no bytes if it cannot be read."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def read_link(path: str) -> str:
    """Returns a link's target, or an empty string if the link cannot be read."""
    with suppress(OSError):
        return os.readlink(path)
    return ""


def signal_each(processes: Iterable[Process], number: int) -> None:
    """Signals each process, unless its id has been given to another since it was read."""
    for process in processes:
        now = read_process(process.pid)
        if now and now.started == process.started:
            _send(process.pid, number)


def kill_groups(processes: list[Process]) -> None:
    """Kills the processes' whole groups, which reaches even a child that was forked just now.

    The caller must know that those groups hold no other job's processes.
    """
    for group in {process.group for process in processes}:
        _send(-group, signal.SIGKILL)


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
        if number != signal.SIGSTOP:  # a suspended process cannot act on a signal until it runs
            os.kill(pid, signal.SIGCONT)
