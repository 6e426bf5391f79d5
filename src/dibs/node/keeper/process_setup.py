"""Sets up a job's resource limits, niceness, temporary folders and script."""

import fcntl
import os
import resource
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress

from dibs.node.keeper.record import PRIVATE_PREFIX

# These variables often name a folder that is removed when its login session ends.
_TEMPORARY = ("TMPDIR", "TMP", "TEMP", "TEMPDIR", "XDG_RUNTIME_DIR")


def limit_setter(rlimits: dict[str, int], nice: int) -> Callable[[], None] | None:
    """Returns a function that sets the limits and niceness between fork and exec.

    It is None if the keeper's own are right already, which lets Popen use the much quicker vfork.
    """
    changes = {}
    for name, wanted in rlimits.items():
        which = getattr(resource, f"RLIMIT_{name.upper()}")
        soft, hard = resource.getrlimit(which)
        if hard != resource.RLIM_INFINITY and not 0 <= wanted <= hard:
            wanted = hard
        if wanted != soft:
            changes[which] = wanted, hard
    if not changes and nice <= os.getpriority(os.PRIO_PROCESS, 0):
        return None

    def set_limits() -> None:
        os.nice(max(nice - os.getpriority(os.PRIO_PROCESS, 0), 0))
        for which, limit in changes.items():
            resource.setrlimit(which, limit)

    return set_limits


def ensure_temporary_folders(env: dict[str, str], cwd: str, private: Callable[[], str]) -> None:
    """Recreates each missing folder that TMPDIR or its like names, or names a private one.

    It never falls back to /tmp or to no value, since scripts end with `rm -rf $TMPDIR/*`.
    """
    for name in _TEMPORARY:
        # A TEMP that is no path is more likely a temperature.
        if (folder := env.get(name)) and (name == "TMPDIR" or folder.startswith("/")):
            path = os.path.join(cwd, folder)
            if not os.path.lexists(path) and os.path.isdir(cwd):
                with suppress(OSError):
                    os.makedirs(path, 0o700)
            if not (os.path.isdir(path) and os.access(path, os.W_OK, effective_ids=True)):
                env[name] = private()


def make_private_folder() -> str:
    os.mkdir(folder := f"/tmp/{PRIVATE_PREFIX}{os.urandom(8).hex()}", 0o700)
    return folder


def keep_from_cleaners(folder: str, until_closed: ExitStack) -> None:
    """Locks a folder, so that systemd-tmpfiles clears no old file out of it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        until_closed.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def write_script(path: str, text: str) -> None:
    """Writes a job's script into a new folder that only the present account can enter."""
    os.mkdir(os.path.dirname(path), 0o700)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
        file.write(os.fsencode(text))


def remove_private_folders(folders: list[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
