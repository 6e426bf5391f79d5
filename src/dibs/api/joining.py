"""Where this server is, and the commands by which other machines reach it."""

import re
import shlex
import socket
from urllib.parse import urlsplit

from msgspec import Struct

from dibs.model.loopback import is_loopback
from dibs.model.runners import ServerAddress

_ANY_ADDRESS = re.compile(r"(?<=//)(0\.0\.0\.0|\[::\])(?=:)")


class ServerInfo(Struct, frozen=True, kw_only=True):
    pid: int
    url: str
    socket: str
    home: str
    database: str
    config_dir: str
    log_dir: str
    version: str
    public_url: str | None = None
    plain_http: bool = False
    fingerprint: str | None = None
    certificate: str | None = None  # as PEM
    own_certificate: bool = False  # whether the server made it


def login_command(info: ServerInfo) -> str | None:
    """Returns the line that signs a person in, unless only this machine can reach the server."""
    if not info.public_url and _is_local(info.url):
        return None
    return shlex.join(["dibs", "login", _url(info), *_trust(info)])


def address_for_jobs(info: ServerInfo, path: str | None) -> ServerAddress:
    """Returns where a job on this machine finds the server: at that socket, or else on its port."""
    url = _ANY_ADDRESS.sub(lambda any_: "[::1]" if ":" in any_[0] else "127.0.0.1", info.url)
    return {
        "url": f"unix://{path}" if path else url,
        "fingerprints": [info.fingerprint] if info.fingerprint and not path else [],
        "ca_cert": None,
        "plain_http": info.plain_http,
    }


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
