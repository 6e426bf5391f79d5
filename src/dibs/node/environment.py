"""The variables that a job gets where its submission has none."""

import os
from functools import cache

from dibs.accounts import PLAIN_PATH, Account
from dibs.home import account_name
from dibs.model.text import os_to_wire


@cache
def plain_environment(account: Account | None = None) -> dict[str, str]:
    """All of this process's environment that a job may see."""
    plain = {"PATH": PLAIN_PATH, "LANG": "C.UTF-8"}
    if account:
        return plain | {"HOME": account.home, "USER": account.name}
    plain |= {"HOME": os.path.expanduser("~"), "USER": account_name()}
    return {name: os_to_wire(os.environ.get(name) or fallback) for name, fallback in plain.items()}
