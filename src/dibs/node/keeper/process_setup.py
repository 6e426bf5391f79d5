"""What a job's command finds around it: its limits, its priority and its temporary folders."""

import os
import resource
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from dibs.node.keeper.record import PRIVATE_PREFIX

# These often name a folder that belongs to a login, and goes with it.
_TEMPORARY = ("TMPDIR", "TMP", "TEMP", "TEMPDIR", "XDG_RUNTIME_DIR")


def shaping(rlimits: dict[str, int], nice: int) -> Callable[[], None] | None:
    """What to run between fork and exec, or None if the keeper is as the job should be.

    None lets Popen use vfork, which takes a fraction of the time.
    """
    changes = {}
    for name, wanted in rlimits.items():
        which, (soft, hard) = _own_limit(name)
        if hard != resource.RLIM_INFINITY and not 0 <= wanted <= hard:
            wanted = hard
        if wanted != soft:
            changes[which] = wanted, hard
    if not changes and nice <= os.getpriority(os.PRIO_PROCESS, 0):
        return None

    def shape() -> None:
        os.nice(max(nice - os.getpriority(os.PRIO_PROCESS, 0), 0))
        for which, limit in changes.items():
            resource.setrlimit(which, limit)

    return shape


@cache
def _own_limit(name: str) -> tuple[int, tuple[int, int]]:
    which = getattr(resource, f"RLIMIT_{name.upper()}")
    return which, resource.getrlimit(which)


def mend_temporary_folders(env: dict[str, str], cwd: str, private: Callable[[], str]) -> None:
    """Makes again each one that is gone or, where it cannot, names a private one in its place.

    Never /tmp or nothing, since scripts end with the likes of `rm -rf $TMPDIR/*`.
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


def remove_private_folders(folders: list[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
