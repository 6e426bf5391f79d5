"""The systemd unit that runs a home's server, if one is enabled. No other may take its place."""

import glob
import os
import shlex
import subprocess
from contextlib import suppress
from typing import NamedTuple

from dibs.home import Home
from dibs.model.errors import DibsError

_PATIENCE_SECONDS = 120


class SystemdUnit(NamedTuple):
    path: str
    manager: str  # as systemctl's flag
    program: str
    variables: dict[str, str]

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def control(self, verb: str) -> str:
        """Runs `systemctl VERB` on the unit, and returns its warnings."""
        command = ["systemctl", self.manager, "--no-ask-password", verb, self.name]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=_PATIENCE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise self.failure(verb, str(error)) from None
        if done.returncode:
            raise self.failure(verb, done.stderr.partition("\n")[0].rstrip("."))
        return done.stderr.strip()

    def failure(self, verb: str, cause: str) -> DibsError:
        log = f"`journalctl {self.manager} -u {self.name}`"
        return DibsError(f"the systemd unit {self.name} did not {verb} ({cause}); see {log}")


def find_unit(home: Home) -> SystemdUnit | None:
    if not os.path.isdir("/run/systemd/system"):  # a container may see the units, and no systemd
        return None
    own = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for manager, folder in (("--user", f"{own}/systemd/user"), ("--system", "/etc/systemd/system")):
        for link in glob.glob(f"{glob.escape(folder)}/*.wants/*.service"):
            with suppress(OSError, ValueError, KeyError):
                unit = _read_server_unit(os.path.realpath(link), manager)
                if os.path.realpath(unit.variables["DIBS_HOME"]) == os.path.realpath(home.path):
                    return unit
    return None


def _read_server_unit(path: str, manager: str) -> SystemdUnit:
    """Reads a unit with its drop-ins. Raises ValueError if it runs no dibs server."""
    command, variables = list[str](), dict[str, str]()
    for name in (path, *sorted(glob.glob(f"{glob.escape(path)}.d/*.conf"))):
        with open(name) as file:
            for key, _, text in (line.replace("%%", "%").partition("=") for line in file):
                if key == "Environment":
                    variables.update(word.partition("=")[::2] for word in shlex.split(text))
                elif key == "ExecStart":
                    command = shlex.split(text)
    if " server run" not in " ".join(command):
        raise ValueError(path)
    return SystemdUnit(path, manager, command[0], variables)
