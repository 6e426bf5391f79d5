"""Which hosts are loopback, or on a private network."""

import ipaddress
import re
from urllib.parse import urlsplit

_PRIVATE_DOMAINS = ("localhost", "local", "internal", "lan", "svc", "arpa")


def is_private_url(url: str) -> bool:
    """Whether a URL's host is this machine or on a private network, as far as its name tells."""
    try:
        host = (urlsplit(url.strip()).hostname or "").rstrip(".")
    except ValueError:
        return False
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return bool(host) and ("." not in host or host.rpartition(".")[2] in _PRIVATE_DOMAINS)


# Connecting to the address of all interfaces leads to loopback too.
_LOOPBACK = r"localhost\.?|127(\.[0-9]{1,3}){3}|::1|0\.0\.0\.0|::"


def is_loopback(host: str) -> bool:
    """Whether a name or an address is loopback, by its spelling. No name is looked up."""
    return re.fullmatch(_LOOPBACK, host.lower()) is not None
