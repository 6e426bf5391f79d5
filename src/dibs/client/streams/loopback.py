"""A forward's listening sockets, and which account a connection to them comes from."""

import errno
import os
import socket
from collections.abc import Collection

from dibs.model.errors import Invalid
from dibs.model.tcp_table import TABLES, socket_at

_ADDRESSES = (("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6))
_NO_IPV6 = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
_TRIES = 20
# The kernel may skip a row of its table while sockets come and go.
_LOOKS = 3


def require_peer_accounts() -> None:
    if not os.path.exists(TABLES[0]):
        raise Invalid(
            f"a forward admits only your own account, and without {TABLES[0]} this system does "
            "not tell whose a connection is; forward from a Linux machine"
        )


def peer_account(connection: socket.socket) -> int | None:
    """Returns the owner of the socket at the other end, or None if no process has that open."""
    ends = connection.getpeername()[:2], connection.getsockname()[:2]
    for _ in range(_LOOKS):
        # A socket that has been closed is listed as root's.
        if (peer := socket_at(*ends)) and peer.inode:
            return peer.uid
    return None


def listen_at(port: int, of_dashboard: Collection[int]) -> list[socket.socket]:
    """Listens on the port that the user chose."""
    if port in of_dashboard:
        raise Invalid(
            f"port {port} is the dashboard's, and a page that was served there could act as you; "
            "choose another local port"
        )
    try:
        return _listen(port)
    except OSError as error:
        raise Invalid(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None


def listen_near(port: int, of_dashboard: Collection[int]) -> list[socket.socket]:
    """Listens on that port if it can be had, and otherwise on any."""
    cause = "only the dashboard's port is free"
    for wanted in (0 if port in of_dashboard else port, *[0] * _TRIES):
        try:
            listeners = _listen(wanted)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            continue
        if listeners[0].getsockname()[1] not in of_dashboard:
            return listeners
        for listener in listeners:
            listener.close()
    raise Invalid(f"cannot listen on loopback: {cause}")


def _listen(port: int) -> list[socket.socket]:
    """Listens on both loopback addresses, or `localhost` might lead to someone else's program."""
    listeners: list[socket.socket] = []
    for address, family in _ADDRESSES:
        try:
            listeners.append(socket.create_server((address, port), family=family))
        except OSError as error:
            if listeners and error.errno in _NO_IPV6:
                break
            for listener in listeners:
                listener.close()
            raise
        port = listeners[0].getsockname()[1]
    return listeners
