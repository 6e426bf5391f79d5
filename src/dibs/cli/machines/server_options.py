"""Where a server's options come from: its systemd unit, or the server before it."""

import os
import sys

from dibs.cli.output import say
from dibs.client.systemd import SystemdUnit, find_unit
from dibs.home import Home, read_server_lock
from dibs.model.db_url import without_password
from dibs.model.errors import Invalid
from dibs.model.text import listing


def take_over_options(home: Home) -> None:
    """Sets the unit's or the last server's options in the environment, where they are unset."""
    unit = find_unit(home)
    for name, value in (unit.variables if unit else _noted(home)).items():
        os.environ.setdefault(name, value)


def defer_to(unit: SystemdUnit, home: Home, has_flags: bool) -> None:
    """Leaves this process with the unit's options alone, and says what that ignores."""
    from dibs.server.options import is_option

    if has_flags:
        raise Invalid(
            f"systemd runs this server, so flags cannot reach it; put its options in "
            f"{home.config_file}, or in {unit.path}, which comes first, and run "
            "`dibs server restart` without them"
        )
    own = {name: os.environ.pop(name) for name in list(os.environ) if is_option(name)}
    os.environ.update({name: value for name, value in unit.variables.items() if is_option(name)})
    if ignored := [n for n, v in own.items() if without_password(v) != unit.variables.get(n)]:
        say(f"the options are those of {unit.path}, which ignores your {listing(ignored)}")
    if os.path.dirname(unit.program) != os.path.dirname(sys.executable):
        say(f"{unit.path} runs the dibs of {unit.program}, and not this one")


def unsaved_options(home: Home) -> list[str]:
    """Returns the running server's options that a server started from here would lack."""
    noted = {} if find_unit(home) else _noted(home)
    unsaved = (name for name in noted if name not in ("DIBS_DB", "DIBS_LOG_DIR"))  # those persist
    return [name for name in unsaved if os.environ.get(name) != noted[name]]


def _noted(home: Home) -> dict[str, str]:
    return dict(read_server_lock(home.server_lock)[1].get("variables", {}))
