"""Which hosts are loopback. Every command loads this, so it stays apart from `addresses`."""

import re

# Connecting to the address of all interfaces leads to loopback too.
_LOOPBACK = r"localhost\.?|127(\.[0-9]{1,3}){3}|::1|0\.0\.0\.0|::"

# Where a server listens unless it is told otherwise.
DEFAULT_PORT = 8000


def is_loopback(host: str) -> bool:
    """Whether a name or an address is loopback, by its spelling. No name is looked up."""
    return re.fullmatch(_LOOPBACK, host.lower()) is not None
