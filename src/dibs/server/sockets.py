"""The two sockets that a server listens on."""

import errno
import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from dibs.home import socket_address
from dibs.model.errors import Invalid
from dibs.model.text import quote

_BACKLOG = 2048
_NEIGHBOURING_PORTS = 20


def listen_on_unix(path: str) -> socket.socket:
    """Only the holder of the home's lock may call this."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        with suppress(FileNotFoundError):
            os.unlink(path)
        with socket_address(path) as address:
            listener.bind(address)
        os.chmod(path, 0o600)
    except OSError as error:
        raise Invalid(f"cannot listen on {path}: {error.strerror}") from None
    listener.listen(_BACKLOG)
    return listener


def listen_on_tcp(
    host: str, port: int, may_move: bool, say: Callable[[str], None]
) -> socket.socket:
    address = _loopback_address(host)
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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _loopback_address(host: str) -> str:
    with suppress(ValueError):
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
        if address.is_loopback:
            return str(address)
    raise Invalid(
        f"a personal server listens only on loopback, not on {quote(host)}, since whoever reaches "
        "it can run code; use --host 127.0.0.1"
    )
