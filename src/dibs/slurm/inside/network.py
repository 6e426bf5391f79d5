"""Connections between a job's nodes, which only that attempt's runners can make or read.

Each end sends a random number. The keys of the two directions follow from both numbers and the
attempt's secret, so nothing that was recorded is of use in another connection.
"""

import hmac
import os
import socket
import threading
import time
from collections.abc import Callable
from itertools import count

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from dibs.slurm.inside.link import StepLink, in_background, read_exactly

_NONCE_BYTES = 32
_GREETING_SECONDS = 20.0
_LONGEST_GREETING = 64
_MOST_STRANGERS = 256
_PAUSE_SECONDS = 0.1
# Firewalls forget a connection that is silent, some after a few minutes.
_PROBE_SECONDS = 60
# The server decides when a node is lost. TCP by itself would end a step after about 15 minutes.
_OUTAGE_MILLISECONDS = 7 * 86400 * 1000


class SealedLink(StepLink):
    """A link whose messages are encrypted. Making one raises unless the peer knows the secret."""

    def __init__(self, connection: socket.socket, secret: str, has_dialled: bool) -> None:
        super().__init__(connection)
        connection.settimeout(_GREETING_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(ours := os.urandom(_NONCE_BYTES))
        theirs = read_exactly(connection, _NONCE_BYTES)
        both = ours + theirs if has_dialled else theirs + ours
        self._outward, self._inward = (
            ChaCha20Poly1305(hmac.digest(secret.encode(), bytes([side]) + both, "sha256"))
            for side in (has_dialled, not has_dialled)
        )
        self._sent, self._received = count(), count()
        if not (self.send({}) and self.receive(_LONGEST_GREETING)):
            raise ConnectionRefusedError("what answers there is no part of this job")
        connection.settimeout(None)
        _make_lasting(connection)

    def _seal(self, frame: bytes) -> bytes:
        return self._outward.encrypt(next(self._sent).to_bytes(12), frame, None)

    def _open(self, frame: bytes) -> bytes:
        try:
            return self._inward.decrypt(next(self._received).to_bytes(12), frame, None)
        except InvalidTag:
            raise ConnectionAbortedError("a message was not sealed by this job") from None


def _make_lasting(connection: socket.socket) -> None:
    """Has a connection outlast days of silence, and an outage of the network."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, _PROBE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _OUTAGE_MILLISECONDS)


def dial(address: str, port: int, secret: str) -> StepLink:
    connection = socket.create_connection((address, port), _GREETING_SECONDS)
    try:
        return SealedLink(connection, secret, has_dialled=True)
    except OSError:
        connection.close()
        raise


def listen(address: str, port: int) -> socket.socket:
    """Listens on the port. `address` is the one that the other nodes will dial."""
    if address.startswith("127."):
        return socket.create_server((address, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def admit(listener: socket.socket, secret: str, serve: Callable[[StepLink], None]) -> None:
    """Serves, each in a thread, the connections of those who know the secret. Never returns."""
    room = threading.Semaphore(_MOST_STRANGERS)

    def greet(connection: socket.socket) -> None:
        try:
            link = SealedLink(connection, secret, has_dialled=False)
        except OSError:
            connection.close()
            return
        finally:
            room.release()
        serve(link)

    while room.acquire():
        try:
            in_background(greet, listener.accept()[0])
        except (OSError, RuntimeError):  # such as a lack of descriptors or threads, which may pass
            room.release()
            time.sleep(_PAUSE_SECONDS)
