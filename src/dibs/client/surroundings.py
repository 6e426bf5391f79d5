"""What a submission takes from the process that makes it."""

import os
import resource
import sys
import time
import warnings
from contextlib import suppress
from datetime import datetime
from typing import Any

from dibs.client.connection import Connection
from dibs.model.errors import Invalid
from dibs.model.options import DEPENDENCY_OPTIONS, RLIMITS, canonical_target
from dibs.model.text import os_to_wire, quote, wire_to_os

_HALF_A_YEAR_SECONDS = 183 * 86400


def surroundings() -> dict[str, Any]:
    """Returns the fields for what a command would inherit if it were run here."""
    # Names with an = in them exist, though no program can set one.
    env = {
        os_to_wire(name): os_to_wire(value)
        for name, value in os.environ.items()
        if name and "=" not in name
    }
    found: dict[str, Any] = {"inherited_env": env, "umask": _umask()}
    if sys.platform == "linux":  # a Mac's limits, such as 256 open files, would cripple a job
        found["rlimits"] = {name: resource.getrlimit(each)[0] for name, each in RLIMITS.items()}
        found["nice"] = max(os.getpriority(os.PRIO_PROCESS, 0), 0)
    return found


def runs_here(connection: Connection, body: dict[str, Any]) -> bool:
    """Whether this machine's files say anything about those that the job will find."""
    return connection.endpoint.socket_path is not None and not _goes_elsewhere(body)


def check_cwd(
    connection: Connection, body: dict[str, Any], job: dict[str, Any] | None = None
) -> None:
    """Refuses a directory that is missing, unless a job that this one follows may yet make it.

    `job` is the one that a retry or an edit starts from.
    """
    whole = (job or {}) | body
    if "cwd" not in body or _goes_elsewhere(whole) or follows_others(whole):
        return
    if os.path.isdir(cwd := wire_to_os(body["cwd"])):
        return
    if runs_here(connection, whole) or os.path.exists(connection.get("/api/v1/server")["socket"]):
        raise Invalid(
            f"cwd: {quote(cwd)} is not a directory; if only a worker has it, make that the target"
        )


def follows_others(body: dict[str, Any]) -> bool:
    """Whether the job follows another, which may yet make what it needs."""
    return any(map(body.get, DEPENDENCY_OPTIONS))


def in_image(body: dict[str, Any]) -> bool:
    """Whether the job runs in a container, which has directories and programs of its own."""
    return bool(body.get("image")) or canonical_target(body.get("target", "")) == "kubernetes"


def _goes_elsewhere(body: dict[str, Any]) -> bool:
    labels = body.get("label") or body.get("worker_labels") or body.get("labels")
    return bool(labels or body.get("node")) or body.get("target") == "worker" or in_image(body)


def _umask() -> int:
    """Returns the umask, from /proc if it can: `os.umask` briefly changes it for every thread."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        if words := status.read().partition(b"\nUmask:")[2].split():
            return int(words[0], 8)
    os.umask(umask := os.umask(0o077))
    return umask


def local_zone() -> str:
    """Returns the time zone's name or else its present offset, which ignores summer time."""
    from zoneinfo import ZoneInfo

    import tzlocal

    now = time.time()
    with suppress(LookupError, ValueError, OSError), warnings.catch_warnings(action="ignore"):
        name = tzlocal.get_localzone_name() or "UTC"
        # Where TZ holds a rule rather than a name, tzlocal gives the system's zone.
        if all(
            datetime.fromtimestamp(at, ZoneInfo(name)).strftime("%z")
            == time.strftime("%z", time.localtime(at))
            for at in (now, now + _HALF_A_YEAR_SECONDS)
        ):
            return name
    offset = time.strftime("%z")
    return f"{offset[:3]}:{offset[3:5]}"
