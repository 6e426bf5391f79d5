"""The environment and the limits that a job takes along, by `--export` and `--propagate`."""

import os
import re
from typing import Any

from dibs.client.surroundings import surroundings
from dibs.model.errors import Invalid
from dibs.model.size_limits import MAX_BODY_BYTES
from dibs.model.text import bytes_to_wire, os_to_wire, quote
from dibs.slurm.request import JobRequest

# Slurm always passes on its own variables, and the job's commands need dibs's to find the server.
_ALWAYS_KEPT = ("SLURM_", "DIBS_")
_OF_A_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "LANG", "XDG_STATE_HOME", "XDG_CONFIG_HOME")
_LOGIN_SECONDS = 8


def exported(request: JobRequest) -> dict[str, Any]:
    """Returns the fields for what the job inherits from this process."""
    fields = surroundings()
    own: dict[str, str] = fields["inherited_env"]
    entries = entries_of(os_to_wire(request.stated.get("export", "")))
    if entries or request.has("export-file"):
        words = {entry.upper() for entry in entries}
        env = {} if words & {"ALL", "NIL"} or not entries else _login_variables()
        env |= {name: value for name, value in own.items() if name.startswith(_ALWAYS_KEPT)}
        if request.has("export-file"):
            env |= _variables_in(_read(request.stated["export-file"]))
        fields["inherited_env"] = _with_entries(env, entries, own)
    if (names := request.stated.get("propagate", "").lower().split(",")) not in ([""], ["all"]):
        fields["rlimits"] = {k: v for k, v in fields.get("rlimits", {}).items() if k in names}
    return fields


def entries_of(export: str) -> list[str]:
    """Splits the argument of `--export` at the commas that are not between quotes."""
    return re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", export)


def _with_entries(env: dict[str, str], entries: list[str], own: dict[str, str]) -> dict[str, str]:
    """Applies the entries in their order, so `ALL,A=1` overrides A and `A=1,ALL` does not."""
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not name:
            raise Invalid("Invalid --export specification: a variable has no name")
        if equals:
            env[name] = value
        elif name.upper() == "ALL":
            env |= own
        elif name in own:
            env[name] = own[name]
    return env


def _login_variables() -> dict[str, str]:
    """Returns what a fresh login has, from which Slurm starts a job that does not export ALL."""
    import subprocess

    bare = {name: os.environ[name] for name in _OF_A_LOGIN if name in os.environ}
    bare["PATH"] = "/usr/local/bin:/usr/bin:/bin"
    shell = bare.get("SHELL") or "/bin/sh"
    try:
        # A login's files may print, so a NUL marks where the variables begin.
        printed = subprocess.run(
            [f"-{os.path.basename(shell)}", "-c", r"printf '\0'; exec /usr/bin/env -0"],
            executable=shell,
            env=bare,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LOGIN_SECONDS,
            check=False,
        ).stdout.partition(b"\0")[2]
    except (OSError, subprocess.TimeoutExpired):
        printed = b""
    return {name: os_to_wire(value) for name, value in bare.items()} | _variables_in(printed)


def _read(name: str) -> bytes:
    try:
        with open(int(name) if name.isdecimal() else name, "rb") as file:
            return file.read(MAX_BODY_BYTES)
    except (OSError, TypeError) as error:
        raise Invalid(f"cannot read the --export-file {quote(name)}: {error}") from None


def _variables_in(raw: bytes) -> dict[str, str]:
    pairs = (bytes_to_wire(entry).partition("=") for entry in raw.split(b"\0"))
    return {name: value for name, equals, value in pairs if name and equals}
