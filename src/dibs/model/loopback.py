"""Which hosts are loopback. Every command loads this, so it stays apart from `addresses`."""

import re

# Connecting to the address of all interfaces leads to loopback too.
_LOOPBACK = r"localhost\.?|(::ffff:)?(127(\.[0-9]{1,3}){3}|0\.0\.0\.0)|(0*:){2,7}0*1?"

# Where a server listens unless it is told otherwise.
DEFAULT_PORT = 8000


def is_loopback(host: str) -> bool:
    """Whether dialling a name or an address leads to one's own machine. No name is looked up."""
    return re.fullmatch(_LOOPBACK, host.lower()) is not None
