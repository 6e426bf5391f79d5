"""Which addresses mean something only on this side of the internet."""

import ipaddress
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
