"""The allow-list: reading an entry, and which connections it covers."""

import ipaddress
import re
from collections.abc import Collection
from urllib.parse import unquote

from msgspec import Struct

from dibs.model.errors import Invalid
from dibs.model.notifications import ANY_HOST, ANY_PORT, AllowlistEntry

WEB_SCHEMES = ("http", "https")
SMTP = "smtp"

_USUAL_PORTS = {"http": (80,), "https": (443,), SMTP: (25, 465, 587)}
_PATTERN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9]{0,31})(?:://"
    r"(?P<host>\*|(?:\*\.)?[\w-]+(?:\.[\w-]+)*\.?|\[[0-9a-f:.]+\])?"
    r"(?::(?P<port>\*|[0-9]{1,5}))?(?P<path>/[\w.~%@:+=,/-]*\*?)?)?",
    re.ASCII | re.IGNORECASE,
)
_LONGEST_PATTERN = 1000


class ConnectionTarget(Struct, frozen=True):
    """Where a connection is about to go."""

    protocol: str  # http, https or smtp
    host: str
    port: int | None = None
    path: str = ""

    @property
    def on_usual_port(self) -> bool:
        return self.port is None or self.port in _USUAL_PORTS[self.protocol]

    def __str__(self) -> str:
        # Some services put the secret in the host's first label.
        host = re.sub(r"^(?=[^.]*\d)[^.]{12,}(?=\..*\.)", "***", self.host)
        host = f"[{host}]" if ":" in host else host
        return host if self.on_usual_port else f"{host}:{self.port}"


def read_allowlist_entry(pattern: str) -> AllowlistEntry:
    """Parses an allow-list entry. Errors never quote it, since it may be a whole secret URL."""
    found = _PATTERN.fullmatch(pattern.strip()) if len(pattern) <= _LONGEST_PATTERN else None
    if found is None:
        raise Invalid(
            "write it as SCHEME://, or SCHEME://HOST with an optional :PORT and /PATH; the host "
            "may be *.DOMAIN and the port *, and there is no user, password or query"
        )
    port = ANY_PORT if found["port"] == "*" else found["port"] and int(found["port"])
    if found["port"] not in (None, "*") and not 0 < int(port) < 2**16:
        raise Invalid("the port must be from 1 to 65535, or *")
    path = found["path"] or ""
    if (path.endswith("*") and not path.endswith("/*")) or _segments(path) is None:
        raise Invalid("the path must be whole segments, without . or ..; all below it is allowed")
    return AllowlistEntry(
        scheme=found["scheme"].lower(),
        host=plain_host(found["host"] or ANY_HOST),
        port=None if found["port"] is None else int(port),
        path=path.rstrip("/*"),
    )


def plain_host(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")


def covers(entry: AllowlistEntry, schemes: Collection[str], target: ConnectionTarget) -> bool:
    """Returns whether an entry allows a connection. `schemes` name the destination's service."""
    if entry.scheme in WEB_SCHEMES:
        same_kind = target.protocol in (entry.scheme, "https")
    else:
        same_kind = entry.scheme in schemes
    return (
        same_kind
        and _covers_host(entry.host, target.host)
        and _covers_port(entry.port, target)
        and _covers_path(entry.path, target.path)
    )


def is_public(address: str) -> bool:
    found = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(found, ipaddress.IPv6Address):
        translated = found in ipaddress.ip_network("64:ff9b::/96")
        inner = ipaddress.IPv4Address(found.packed[-4:]) if translated else None
        found = found.ipv4_mapped or found.sixtofour or inner or found
    return found.is_global and not found.is_multicast


def _covers_host(pattern: str, host: str) -> bool:
    return pattern in (ANY_HOST, host) or (pattern.startswith("*.") and host.endswith(pattern[1:]))


def _covers_port(port: int | None, target: ConnectionTarget) -> bool:
    if port is None:
        return target.on_usual_port
    return port in (ANY_PORT, target.port or _USUAL_PORTS[target.protocol][0])


def _covers_path(prefix: str, path: str) -> bool:
    wanted, segments = _segments(prefix), _segments(path)
    return not wanted or (segments is not None and segments[: len(wanted)] == wanted)


def _segments(path: str) -> list[str] | None:
    """Returns a path's decoded segments, or None if some server might resolve it upwards."""
    plain = path
    while (decoded := unquote(plain)) != plain:
        plain = decoded
    if any(re.fullmatch(r"[.\s]+", part) for part in re.split(r"[/\\;\0?#]", plain)):
        return None
    return [unquote(segment) for segment in path.split("/") if segment]
