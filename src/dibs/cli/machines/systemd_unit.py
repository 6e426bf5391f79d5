"""The systemd units that `dibs server unit` and `dibs worker --unit` print."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from dibs.cli.output import say
from dibs.home import UNIT_VARIABLE, VISIBILITY_VARIABLES
from dibs.model.db_url import without_password
from dibs.model.text import listing

_FOR_ROOT = """\
#   {prints} > /etc/systemd/system/{name}.service
#   {first}systemctl daemon-reload && systemctl enable --now {name}"""

_FOR_A_USER = """\
#   mkdir -p ~/.config/systemd/user
#   {prints} > ~/.config/systemd/user/{name}.service
#   {first}systemctl --user daemon-reload && systemctl --user enable --now {name}
#   loginctl enable-linger"""

# With these, `systemctl start` waits until the server answers, also through a migration.
_SAYS_WHEN_READY = """\
Type=notify
TimeoutStartSec=15min
"""

_WORDS = {
    "server": {"name": "dibs", "prints": "dibs server unit", "first": "dibs server stop && "},
    "worker": {"name": "dibs-worker", "prints": "dibs worker ... --unit", "first": ""},
}


# What a server or a worker reads beside its own options.
_CARRIED = re.compile(
    r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|LD_LIBRARY_PATH|"
    + "|".join((*VISIBILITY_VARIABLES, "XDG_DATA_HOME"))
)
_SECRET = re.compile("REPLICATE_.*|PGPASSWORD")


def systemd_unit(role: str, arguments: Sequence[str], variables: Mapping[str, str]) -> str:
    root = os.geteuid() == 0
    carried = {name: value for name, value in os.environ.items() if _CARRIED.fullmatch(name)}
    secrets = [name for name, value in carried.items() if "@" in value]  # a proxy's password
    if role == "server":
        secrets += filter(_SECRET.fullmatch, os.environ)
    if secrets:
        say(
            f"anyone can read a unit, so it lacks your {listing(secrets)}; if dibs needs them, "
            "name a private file of them in an EnvironmentFile= line"
        )
    carried = {name: value for name, value in carried.items() if name not in secrets}
    environment = {"PATH": os.environ.get("PATH", os.defpath), **carried, **variables}
    if database := variables.get("DIBS_DB"):
        environment["DIBS_DB"] = without_password(database)
    settings = "\n".join(f"Environment={_quoted(f'{k}={v}')}" for k, v in environment.items())
    if environment.get("DIBS_DB") != database:
        settings += "\n# Anyone can read a unit, so put the database's password in ~/.pgpass."
    python, *words = (_quoted(word).replace("$", "$$") for word in (sys.executable, *arguments))
    command = " ".join([python, "-P -m dibs", "server run" if role == "server" else role, *words])
    return f"""\
# To keep it running across logouts and reboots:
{(_FOR_ROOT if root else _FOR_A_USER).format_map(_WORDS[role])}

[Unit]
Description=dibs GPU job queue ({role})
# Keep trying, as the database may be slower to start.
StartLimitIntervalSec=0

[Service]
{_SAYS_WHEN_READY if role == "server" else ""}ExecStart={command}
{settings}
Restart=on-failure
RestartSec=1
# Stop only the {role}, so that jobs outlive a restart, and outlive each other's lack of memory.
KillMode=process
OOMPolicy=continue
# Each job's keeper gets a cgroup of its own.
Delegate=yes
# With enforce_memory, so does each job. systemd could not start the unit again without this.
ExecStopPost=-{python} -P -m dibs.node.keeper.memory.limit_cgroup
Environment={UNIT_VARIABLE}=1

[Install]
WantedBy={"multi-user.target" if root else "default.target"}
"""


def _quoted(text: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("%", "%%"), ("\n", "\\n")):
        text = text.replace(plain, escaped)
    return f'"{text}"'
