"""The systemd unit that runs a home's server, if one is enabled. No other may take its place."""

import glob
import os
import shlex
import subprocess
from contextlib import suppress
from typing import NamedTuple

from dibs.home import Home
from dibs.model.errors import DibsError


class Unit(NamedTuple):
    path: str
    manager: str  # as systemctl's flag

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def start(self, seconds: float) -> str:
        """Returns what systemctl remarks."""
        command = ["systemctl", self.manager, "--no-ask-password", "start", self.name]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise self.failure(str(error)) from None
        if done.returncode:
            raise self.failure(done.stderr.partition("\n")[0].rstrip("."))
        return done.stderr.strip()

    def failure(self, cause: str) -> DibsError:
        log = f"`journalctl {self.manager} -u {self.name}`"
        return DibsError(f"the systemd unit {self.name} did not start ({cause}); see {log}")


def find_unit(home: Home) -> Unit | None:
    if not os.path.isdir("/run/systemd/system"):  # a container may see the units, and no systemd
        return None
    own = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for manager, folder in (("--user", f"{own}/systemd/user"), ("--system", "/etc/systemd/system")):
        for link in glob.glob(f"{glob.escape(folder)}/*.wants/*.service"):
            if _serves(link, home):
                return Unit(os.path.realpath(link), manager)
    return None


def _serves(unit_file: str, home: Home) -> bool:
    with suppress(OSError, ValueError, KeyError), open(unit_file) as file:
        lines = [line.replace("%%", "%").partition("=") for line in file]
        words = [w for key, _, text in lines if key == "Environment" for w in shlex.split(text)]
        its_home = dict(word.split("=", 1) for word in words)["DIBS_HOME"]
        is_server = any(key == "ExecStart" and " server run" in text for key, _, text in lines)
        return is_server and os.path.realpath(its_home) == os.path.realpath(home.path)
    return False
