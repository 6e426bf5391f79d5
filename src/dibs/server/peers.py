"""Asks the kernel who is at the other end of a connection."""

import socket
import struct
from contextlib import suppress
from typing import Any

from dibs.control.services.auth.authentication import Peer


def identify_peer(connection: Any) -> Peer:
    """Returns the Unix account on a Unix socket, and only the address on TCP.

    The account that made a TCP connection proves nothing: it may be forwarding someone else's.
    """
    if connection.family == socket.AF_UNIX:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return Peer(struct.unpack("=iII", credentials)[1], over_tcp=False)
    address = None
    with suppress(OSError):  # it has hung up already
        address = connection.getpeername()[0]
    return Peer(None, True, address)
