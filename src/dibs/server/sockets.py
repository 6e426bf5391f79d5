"""The sockets that a server listens on."""

import errno
import ipaddress
import os
import socket
import stat
from collections.abc import Callable
from contextlib import suppress

from dibs.home import socket_address
from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.server.locks import ServerLock

_BACKLOG = 2048
_NEIGHBOURING_PORTS = 20


def listen_on_unix(path: str, mode: int = 0o600) -> socket.socket:
    """Listens on a Unix socket, replacing any file there. The caller must hold the path's lock."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        with suppress(FileNotFoundError):
            os.unlink(path)
        with socket_address(path) as address:
            listener.bind(address)
        os.chmod(path, mode)
    except OSError as error:
        raise Invalid(f"cannot listen on {path}: {error.strerror}") from None
    listener.listen(_BACKLOG)
    return listener


def listen_on_tcp(
    address: str, port: int, may_move: bool, say: Callable[[str], None]
) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    others = [*range(port + 1, min(port + _NEIGHBOURING_PORTS, 65536)), 0] if may_move else []
    for candidate in (port, *others):
        try:
            listener = socket.create_server((address, candidate), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            cause = os.strerror(error.errno or 0)
            raise Invalid(f"cannot listen on {address} port {candidate}: {cause}") from None
        if candidate != port:
            say(f"port {port} is taken, so the server listens on {listener.getsockname()[1]}")
        return listener
    raise Invalid(
        f"port {port} is taken; choose another with --port, or any free one with --port 0"
    )


def url_of(listener: socket.socket, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def address_of(host: str, team_mode: bool) -> tuple[str, bool]:
    """Returns the address to listen on, and whether it is loopback."""
    address = None
    with suppress(ValueError):
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    if not (team_mode or (address and address.is_loopback)):
        raise Invalid(
            f"a personal server listens only on loopback, not on {quote(host)}, since whoever "
            "reaches it can run code; start it without --host, and run `dibs user add` first"
        )
    try:
        address = address or ipaddress.ip_address(socket.gethostbyname(host))
    except (OSError, ValueError):
        raise Invalid(f"the host {quote(host)} has no address; 0.0.0.0 means all of them") from None
    return str(address), address.is_loopback


class TeamSocket:
    """The socket that every account can reach.

    It stays when the server stops, so that nobody's command starts a personal one instead.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock: ServerLock | None = None

    def listen(self) -> socket.socket:
        if not os.path.isdir(folder := os.path.dirname(self.path)):
            try:
                os.makedirs(folder)
                os.chmod(folder, 0o755)
            except OSError as error:
                raise Invalid(f"cannot listen on {self.path}: {error.strerror}") from None
        if os.path.lexists(self.path) and not stat.S_ISSOCK(os.lstat(self.path).st_mode):
            raise Invalid(f"cannot listen on {self.path}: it exists, and is not a socket")
        self._lock = self._lock or ServerLock(f"{self.path}.lock", self.path)
        return listen_on_unix(self.path, 0o666)
