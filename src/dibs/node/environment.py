"""The variables that a job gets where its submission has none."""

import json
import os
import pwd
from contextlib import suppress
from functools import cache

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
