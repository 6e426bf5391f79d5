"""What a job inherits from the server or worker that runs it: a few variables, and a priority."""

import json
import os
import pwd
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import psutil

from dibs.accounts import PLAIN_PATH, Account
from dibs.home import ON_DEMAND_VARIABLE, account_name
from dibs.model.text import os_to_wire


@cache
def plain_environment(account: Account | None = None) -> dict[str, str]:
    """Returns PATH, LANG, HOME and USER: all that a job may inherit from this process.

    A server that was started on demand passes on none of the environment of whoever started it.
    """
    plain = {"PATH": PLAIN_PATH, "LANG": "C.UTF-8"}
    if account:
        return plain | {"HOME": account.home, "USER": account.name}
    plain |= {"HOME": os.path.expanduser("~"), "USER": account_name()}
    if ON_DEMAND_VARIABLE in os.environ:
        with suppress(KeyError):  # as in a container that is run with a bare user id
            plain["HOME"] = pwd.getpwuid(os.geteuid()).pw_dir
        former: dict[str, str] = json.loads(os.environ[ON_DEMAND_VARIABLE])
        return {name: os_to_wire(value) for name, value in plain.items()} | former
    return {name: os_to_wire(os.environ.get(name) or fallback) for name, fallback in plain.items()}


def make_ordinary(pid: int) -> None:
    """Undoes what `nice`, `ionice`, `chrt` and `choom` did to a process, as far as rights allow."""
    with suppress(OSError):
        os.sched_setscheduler(pid, os.SCHED_OTHER, os.sched_param(0))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, 0)
    with suppress(OSError, psutil.Error):
        psutil.Process(pid).ionice(psutil.IOPRIO_CLASS_NONE)
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as file:
        file.write("0")


@cache
def least_nice() -> int:
    """The least niceness that this process's jobs can have, since lowering one takes a right."""

    def try_to_lower() -> int:
        with suppress(OSError):  # on Linux this affects only the calling thread
            os.setpriority(os.PRIO_PROCESS, 0, 0)
        return os.getpriority(os.PRIO_PROCESS, 0)

    if os.getpriority(os.PRIO_PROCESS, 0) <= 0:
        return 0
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(try_to_lower).result()
