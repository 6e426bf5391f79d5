"""Starts a script or a task, and finds what a step's tasks have left running."""

import errno
import fcntl
import os
import resource
import signal
import termios
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn


class TaskSetting(NamedTuple):
    """What a task takes from its `srun`."""

    streams: Sequence[int]  # its standard input, output and error
    cwd: str
    umask: int
    rlimits: Mapping[str, int]  # soft limits, by names such as NOFILE
    node: str  # for messages


def original_environment() -> dict[str, str]:
    """Returns this process's variables as it was given them. Python may since have set a locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def spawn(command: Sequence[str], env: Mapping[str, str], task: TaskSetting | None = None) -> int:
    """Starts a script or, in a session of its own, a task. Returns its process id.

    One that cannot start says why and exits. `subprocess` could not tell it its own id.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if not (pid := os.fork()):
            try:
                _become(command, {**env, "SLURM_TASK_PID": str(os.getpid())}, task)
            finally:
                os._exit(1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _become(command: Sequence[str], env: dict[str, str], task: TaskSetting | None) -> NoReturn:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    doing = f"cannot enter {task.cwd}" if task else ""
    try:
        if task:
            _take_on(task)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        doing = f"execve(): {command[0]}" if task else f"cannot run {command[0]}"
        _execute(command, env, [os.curdir] if task else [])
    except OSError as error:
        speaker = f"slurmstepd-{task.node}: error" if task else "dibs"
        os.write(2, os.fsencode(f"{speaker}: {doing}: {error.strerror}\n"))
        if task:  # Slurm exits with the error's number
            os._exit(error.errno or 1)
        os._exit(127 if error.errno == errno.ENOENT else 126)


def _take_on(task: TaskSetting) -> None:
    os.setsid()
    for number, descriptor in enumerate(task.streams):
        os.dup2(descriptor, number)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    os.umask(task.umask)
    for name, wanted in task.rlimits.items():
        which = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(which)[1]
        fits = hard == resource.RLIM_INFINITY or 0 <= wanted <= hard
        resource.setrlimit(which, (wanted if fits else hard, hard))
    os.chdir(task.cwd)


def _execute(command: Sequence[str], env: dict[str, str], last_folders: list[str]) -> NoReturn:
    folders = [*env.get("PATH", os.defpath).split(":"), *last_folders]
    failure = errno.ENOENT
    for folder in [""] if "/" in command[0] else folders:
        try:
            os.execve(os.path.join(folder, command[0]), list(command), env)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                failure = error.errno or failure
    raise OSError(failure, os.strerror(failure))


def signal_group(leader: int, number: int) -> None:
    """Signals a child's process group, or the child itself if it has yet to make one."""
    try:
        os.killpg(leader, number)
    except ProcessLookupError:
        with suppress(OSError):
            os.kill(leader, number)
    except PermissionError:
        pass  # all that is left of it runs as another account


def started_by(script: int) -> list[int]:
    """Returns a script's descendants, less each `srun`, whose tasks get signals by another way."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            name, _, rest = file.read().rpartition(b")")
            if rest and not name.endswith(b"(srun"):
                children.setdefault(int(rest.split()[1]), []).append(int(pid))
    found = children.pop(script, [])
    for parent in found:
        found += children.pop(parent, ())
    return found


def kill_marked(name: str, value: str) -> None:
    """Kills the processes that have this variable, which finds those that left their group."""
    entry = os.fsencode(f"\0{name}={value}\0")
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if entry in b"\0" + file.read():
                os.kill(int(pid), signal.SIGKILL)
