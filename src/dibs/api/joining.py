"""The commands by which people and workers on other machines reach this server."""

from __future__ import annotations

import re
import shlex
import socket
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dibs.model.loopback import is_loopback

if TYPE_CHECKING:
    from dibs.api.v1.service import ServerInfo

_ANY_ADDRESS = re.compile(r"(?<=//)(0\.0\.0\.0|\[::\])(?=:)")


def login_command(info: ServerInfo) -> str | None:
    """Returns the line that signs a person in, unless only this machine can reach the server."""
    if not info.public_url and _is_local(info.url):
        return None
    return shlex.join(["dibs", "login", _url(info), *_trust(info)])


def worker_command(info: ServerInfo, token: str, persistent: bool) -> str:
    words = ["dibs", "worker", "--orchestrator-url", _url(info), *_trust(info)]
    words += ["--worker-token", token]
    if persistent:
        words.append("--persistent")
    return shlex.join(words)


def _url(info: ServerInfo) -> str:
    return info.public_url or _ANY_ADDRESS.sub(socket.gethostname(), info.url)


def _trust(info: ServerInfo) -> list[str]:
    """Returns the flags with which a client accepts what answers at the server's URL."""
    url = info.public_url or info.url
    if url.startswith("http://"):
        return ["--plain-http"] if info.plain_http and not _is_local(url) else []
    # A public URL on port 443, where the server is not, is a proxy's, with its own certificate.
    is_proxy = _port(url) == 443 != _port(info.url)
    # A certificate that the server was given will be renewed, which would break a pin.
    if info.fingerprint and info.own_certificate and not is_proxy:
        return ["--fingerprint", info.fingerprint]
    return []


def _is_local(url: str) -> bool:
    return not _ANY_ADDRESS.search(url) and is_loopback(urlsplit(url).hostname or "")


def _port(https_url: str) -> int:
    return urlsplit(https_url).port or 443
