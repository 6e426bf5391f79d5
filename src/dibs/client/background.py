"""Starting and stopping a server in the background."""

import fcntl
import glob
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dibs.client.endpoint import personal_endpoint
from dibs.client.http import Exchange
from dibs.client.logind import logout_warning
from dibs.client.systemd import SystemdUnit, find_unit
from dibs.home import ON_DEMAND_VARIABLE, VISIBILITY_VARIABLES, Home, read_server_lock
from dibs.model.errors import DibsError, Invalid

_START_SECONDS = 120
_STOP_SECONDS = 30
_LARGEST_LOG_BYTES = 16 * 2**20


def start_personal_server(home: Home, say: Callable[[str], None]) -> None:
    """Starts a server on demand. If the last one was killed, its options are used again."""
    if os.environ.get("DIBS_JOB_ID") and not (_runs_in_a_job_of(home) or find_unit(home)):
        raise DibsError(
            "this is a job, and a server that it started would end with it; name its own server "
            "in DIBS_URL and DIBS_TOKEN, or run `dibs login` on this machine"
        )
    _, killed = read_server_lock(home.server_lock)
    env = {name: value for name, value in os.environ.items() if name not in VISIBILITY_VARIABLES}
    env[ON_DEMAND_VARIABLE] = json.dumps(killed.get("plain_environment", {}))
    if url := start_server(home, [], killed.get("variables", {}) | env, say):
        say(f"started a personal server at {url}; `dibs server stop` stops it")


def start_server(
    home: Home, flags: Sequence[str], env: Mapping[str, str], say: Callable[[str], None]
) -> str | None:
    """Starts a server, and returns its URL once it answers; None if another was there first."""
    if sys.platform != "linux":
        raise Invalid("a dibs server needs Linux; set DIBS_URL to use one on another machine")
    if _runs_in_a_job_of(home):
        if _await_return(home):
            return None
        raise DibsError("the server is away, and one that a job started would end with that job")
    home.create()
    try:
        with open(home.start_lock, "ab", opener=_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if _await_other(home):
                return None
            if unit := find_unit(home):
                return _start_unit(unit, home, say)
            report = _spawn(home, flags, env)
    except OSError as error:
        raise DibsError(f"cannot start a server in {home.path}: {error.strerror}") from None
    if "url" not in report:
        # A server in the foreground may have been starting too.
        if _await_other(home) and not read_server_lock(home.server_lock)[1].get("background"):
            return None
        raise DibsError(report.get("error") or f"the server did not start; see {home.server_log}")
    for notice in filter(None, [*report["notices"], logout_warning()]):
        say(notice)
    return str(report["url"])


def stop_server(home: Home) -> int | None:
    """Stops the server, and returns its process id once it is gone; None if none was running."""
    deadline, stopped = time.monotonic() + _STOP_SECONDS, None
    while time.monotonic() < deadline:
        held, note = read_server_lock(home.server_lock)
        pid = note.get("pid")
        if not held or (stopped and pid not in (stopped, None)):
            return stopped
        # While a server starts, the lock may still hold the pid of a killed one, which may have
        # been recycled. A server has written its own by the time that it listens.
        if not stopped and _answers(home):
            stopped = read_server_lock(home.server_lock)[1].get("pid")
            with suppress(ProcessLookupError):
                if stopped:
                    os.kill(stopped, signal.SIGTERM)
        time.sleep(0.02)
    raise DibsError(f"the server (pid {pid}) did not stop; kill -9 is safe, and jobs survive it")


def _runs_in_a_job_of(home: Home) -> bool:
    attempt = os.environ.get("DIBS_ATTEMPT_ID")
    return bool(attempt and glob.glob(f"*/{glob.escape(attempt)}", root_dir=home.records))


def _await_return(home: Home) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while not _answers(home) and time.monotonic() < deadline:
        time.sleep(0.25)
    return _answers(home)


def _await_other(home: Home) -> bool:
    """Whether another server answers, once it has finished starting or stopping."""
    deadline = time.monotonic() + _START_SECONDS
    while read_server_lock(home.server_lock)[0]:
        if _answers(home):
            return True
        if time.monotonic() > deadline:
            raise DibsError(f"a server holds {home.server_lock}, but is not on {home.socket}")
        time.sleep(0.02)
    return False


def _answers(home: Home) -> bool:
    with suppress(OSError), Exchange(personal_endpoint(home)):
        return True
    return False


def _start_unit(unit: SystemdUnit, home: Home, say: Callable[[str], None]) -> str:
    say(f"starting the systemd unit {unit.name}")
    deadline = time.monotonic() + _START_SECONDS
    # The start is repeated, since systemd may not yet have seen the last server end.
    while time.monotonic() < deadline:
        if remark := unit.control("start"):
            say(remark)
        if _await_other(home):
            return str(read_server_lock(home.server_lock)[1].get("url"))
        time.sleep(0.25)
    raise unit.failure("start", "it does not answer")


def _spawn(home: Home, flags: Sequence[str], env: Mapping[str, str]) -> dict[str, Any]:
    with suppress(OSError):
        if os.path.getsize(home.server_log) > _LARGEST_LOG_BYTES:
            os.replace(home.server_log, f"{home.server_log}.1")
    with open(home.server_log, "ab", opener=_private) as log:
        # The server forks, so that it is nobody's child, and writes one report to this pipe.
        done = subprocess.run(
            [sys.executable, "-P", "-m", "dibs", "server", "run", "--detach", *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            start_new_session=True,
        )
    with suppress(ValueError, IndexError):
        return dict(json.loads(done.stdout.splitlines()[-1]))
    return {}


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
