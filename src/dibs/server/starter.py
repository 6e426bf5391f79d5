"""Rids a server of the traits of a command that only happened to start it, such as `dibs list`."""

import ctypes
import os
import platform
import resource
from contextlib import suppress
from pathlib import Path

import psutil

from dibs.model.options import RLIMITS
from dibs.model.text import listing
from dibs.node.inheritance import make_ordinary

# The kernel's own defaults. Any other soft limit goes up to its hard one.
_USUAL_SOFT = {"stack": 8 * 2**20, "nofile": 1024, "core": 0}
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_PR_SET_THP_DISABLE, _PR_SET_TIMERSLACK = 41, 29
_USUAL_TIMER_SLACK_NANOSECONDS, _USUAL_COREDUMP_FILTER = 50_000, "0x33"
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def shed_starter() -> str | None:
    """Resets inherited limits and scheduling, and returns a notice of what it cannot undo.

    Call it before any thread starts.
    """
    login = _login()
    make_ordinary(os.getpid())
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    libc = ctypes.CDLL(None)
    libc.personality(0)
    libc.prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)
    libc.prctl(_PR_SET_TIMERSLACK, _USUAL_TIMER_SLACK_NANOSECONDS, 0, 0, 0)
    with suppress(OSError):
        Path("/proc/self/coredump_filter").write_text(_USUAL_COREDUMP_FILTER)
    if number := _SET_MEMPOLICY.get(platform.machine()):
        libc.syscall(number, 0, None, 0)
    lowered = [name for name in RLIMITS if not _restore_limit(name, login)]
    theirs = _traits(login)
    kept = [
        trait
        for name, (value, trait) in _traits(os.getpid()).items()
        if trait and name in theirs and theirs[name][0] != value
    ]
    if lowered:
        kept.append(f"lower hard limits ({', '.join(lowered)})")
    if not kept:
        return None
    return (
        f"this command runs with {listing(kept)}, and so will every job of the server that it "
        "has started; `dibs server restart` from an ordinary shell ends that"
    )


def _login() -> int:
    """Returns the pid of the account's oldest ancestor process, which has its usual limits."""
    found = os.getpid()
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if parent.pid == 1 or parent.uids().real != os.getuid():
                break
            found = parent.pid
    return found


def _restore_limit(name: str, login: int) -> bool:
    """Resets one resource limit. Returns False if its hard limit stays below the login's."""
    which = RLIMITS[name]
    hard = usual = resource.getrlimit(which)[1]
    with suppress(OSError):
        usual = max(hard, resource.prlimit(login, which)[1], key=_size)
    with suppress(OSError, ValueError):
        resource.setrlimit(which, (hard, usual))
        hard = usual
    resource.setrlimit(which, (min(hard, _USUAL_SOFT.get(name, hard), key=_size), hard))
    return hard == usual


def _size(limit: int) -> float:
    return float("inf") if limit == resource.RLIM_INFINITY else limit


def _traits(pid: int) -> dict[str, tuple[object, str | None]]:
    """Returns the readable traits that a process cannot undo: each one's value and description."""
    found: dict[str, tuple[object, str | None]] = {}
    proc = Path(f"/proc/{pid}")
    with suppress(OSError):
        nice = os.getpriority(os.PRIO_PROCESS, pid)
        idle = os.sched_getscheduler(pid) == os.SCHED_IDLE
        found["nice"] = nice, f"nice {nice}" if nice > 0 else None
        found["idle"] = idle, "idle scheduling" if idle else None
    with suppress(OSError):
        rows = (proc / "status").read_bytes().splitlines()
        jail = [row for row in rows if row.startswith((b"NoNewPrivs", b"Seccomp"))]
        spaces = [os.readlink(proc / "ns" / kind) for kind in ("mnt", "net", "user")]
        found["sandbox"] = (jail, spaces), "a sandbox of its own"
    with suppress(OSError):
        caps = _cgroup_limits((proc / "cgroup").read_text().rpartition("0::/")[2].strip())
        found["cgroup"] = caps, "a cgroup that limits its memory or CPU" if caps else None
    return found


def _cgroup_limits(cgroup: str) -> set[str]:
    folders = (_CGROUP_ROOT / folder for folder in (Path(cgroup), *Path(cgroup).parents))
    files = (folder / name for folder in folders for name in ("memory.max", "cpu.max"))
    return {str(f) for f in files if f.exists() and not f.read_text().startswith("max")}
