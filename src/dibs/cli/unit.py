"""The systemd unit that `dibs server unit` prints."""

import os
import sys
from collections.abc import Mapping

from dibs.home import Home

_FOR_ROOT = """\
#   dibs server unit > /etc/systemd/system/dibs.service
#   dibs server stop && systemctl daemon-reload && systemctl enable --now dibs"""

_FOR_A_USER = """\
#   mkdir -p ~/.config/systemd/user
#   dibs server unit > ~/.config/systemd/user/dibs.service
#   dibs server stop && systemctl --user daemon-reload && systemctl --user enable --now dibs
#   loginctl enable-linger"""


def systemd_unit(home: Home, variables: Mapping[str, str]) -> str:
    root = os.geteuid() == 0
    environment = {"DIBS_HOME": home.path, "PATH": os.environ.get("PATH", os.defpath), **variables}
    settings = "\n".join(f"Environment={_quoted(f'{k}={v}')}" for k, v in environment.items())
    return f"""\
# To keep dibs running across logouts and reboots:
{_FOR_ROOT if root else _FOR_A_USER}

[Unit]
Description=dibs GPU job queue

[Service]
ExecStart={_quoted(sys.executable).replace("$", "$$")} -P -m dibs server run
{settings}
Restart=on-failure
RestartSec=1
# Stop only the server, so that jobs outlive a restart, and outlive each other's lack of memory.
KillMode=process
OOMPolicy=continue
# Each job's keeper gets a cgroup of its own.
Delegate=yes

[Install]
WantedBy={"multi-user.target" if root else "default.target"}
"""


def _quoted(text: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("%", "%%"), ("\n", "\\n")):
        text = text.replace(plain, escaped)
    return f'"{text}"'
