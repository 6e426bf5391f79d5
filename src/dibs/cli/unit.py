"""The systemd units that `dibs server unit` and `dibs worker --unit` print."""

import os
import sys
from collections.abc import Mapping, Sequence

_FOR_ROOT = """\
#   {prints} > /etc/systemd/system/{name}.service
#   {first}systemctl daemon-reload && systemctl enable --now {name}"""

_FOR_A_USER = """\
#   mkdir -p ~/.config/systemd/user
#   {prints} > ~/.config/systemd/user/{name}.service
#   {first}systemctl --user daemon-reload && systemctl --user enable --now {name}
#   loginctl enable-linger"""

_WORDS = {
    "server": {"name": "dibs", "prints": "dibs server unit", "first": "dibs server stop && "},
    "worker": {"name": "dibs-worker", "prints": "dibs worker ... --unit", "first": ""},
}


def systemd_unit(role: str, arguments: Sequence[str], variables: Mapping[str, str]) -> str:
    root = os.geteuid() == 0
    environment = {"PATH": os.environ.get("PATH", os.defpath), **variables}
    settings = "\n".join(f"Environment={_quoted(f'{k}={v}')}" for k, v in environment.items())
    python, *words = (_quoted(word).replace("$", "$$") for word in (sys.executable, *arguments))
    command = " ".join([python, "-P -m dibs", "server run" if role == "server" else role, *words])
    return f"""\
# To keep it running across logouts and reboots:
{(_FOR_ROOT if root else _FOR_A_USER).format_map(_WORDS[role])}

[Unit]
Description=dibs GPU job queue ({role})

[Service]
ExecStart={command}
{settings}
Restart=on-failure
RestartSec=1
# Stop only the {role}, so that jobs outlive a restart, and outlive each other's lack of memory.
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
