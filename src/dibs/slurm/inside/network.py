"""Connections between a job's nodes, which only that attempt's runners can make or read.

Each end sends a random number. The keys of the two directions follow from both numbers and the
attempt's secret, so nothing that was recorded is of use in another connection. Whoever dials
signs their number, so a listener gives strangers no thread, and no place that others wait for.
"""

import hmac
import os
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from dibs.model.loopback import is_loopback
from dibs.slurm.inside.link import StepLink, in_background, read_exactly

_NONCE_BYTES = 32
_OPENING_BYTES = 64  # a nonce and its signature
_GREETING_SECONDS = 20.0
_LONGEST_GREETING = 64
_MOST_STRANGERS = 256
_DIAL_TRIES = 5
_PAUSE_SECONDS = 0.1
# Firewalls forget a connection that is silent, some after a few minutes.
_PROBE_SECONDS = 60
# The server decides when a node is lost. TCP by itself would end a step after about 15 minutes.
_OUTAGE_MILLISECONDS = 7 * 86400 * 1000
_STRANGER = "what answers there is no part of this job"


class SealedLink(StepLink):
    """A link whose messages are encrypted. Making one raises unless the peer knows the secret.

    The end that was dialled gives `theirs`, the nonce that it has read.
    """

    def __init__(self, connection: socket.socket, secret: str, theirs: bytes | None = None) -> None:
        super().__init__(connection)
        connection.settimeout(_GREETING_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours, has_dialled = os.urandom(_NONCE_BYTES), theirs is None
        connection.sendall(_signed(ours, secret) if has_dialled else ours)
        theirs = theirs or read_exactly(connection, _NONCE_BYTES)
        both = ours + theirs if has_dialled else theirs + ours
        self._outward, self._inward = (
            ChaCha20Poly1305(hmac.digest(secret.encode(), bytes([side]) + both, "sha256"))
            for side in (has_dialled, not has_dialled)
        )
        self._sent, self._received = count(), count()
        if not (self.send({}) and self.receive(_LONGEST_GREETING)):
            raise ConnectionRefusedError(_STRANGER)
        connection.settimeout(None)
        _make_lasting(connection)

    def _seal(self, frame: bytes) -> bytes:
        return self._outward.encrypt(next(self._sent).to_bytes(12), frame, None)

    def _open(self, frame: bytes) -> bytes:
        try:
            return self._inward.decrypt(next(self._received).to_bytes(12), frame, None)
        except InvalidTag:
            raise ConnectionAbortedError("a message was not sealed by this job") from None


def _signed(nonce: bytes, secret: str) -> bytes:
    return nonce + hmac.digest(secret.encode(), b"opening" + nonce, "sha256")


def _make_lasting(connection: socket.socket) -> None:
    """Has a connection outlast days of silence, and an outage of the network."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, _PROBE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _OUTAGE_MILLISECONDS)


def dial(address: str, port: int, secret: str) -> StepLink:
    # A listener that strangers crowd hangs up on whoever is slow to speak.
    for _ in range(_DIAL_TRIES):
        connection = socket.create_connection((address, port), _GREETING_SECONDS)
        try:
            return SealedLink(connection, secret)
        except OSError as error:
            connection.close()
            if not isinstance(error, ConnectionResetError | BrokenPipeError):
                raise
    raise ConnectionRefusedError(_STRANGER)


def listen(address: str, port: int) -> socket.socket:
    """Listens on the port. `address` is the one that the other nodes will dial."""
    is_local = is_loopback(address)
    is_dual = not is_local and socket.has_dualstack_ipv6()
    return socket.create_server(
        (address if is_local else "", port),
        family=socket.AF_INET6 if is_dual else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=is_dual,
    )


class Admission:
    """Serves, each in a thread, the connections of those who know the secret."""

    def __init__(
        self, listener: socket.socket, secret: str, serve: Callable[[StepLink], None]
    ) -> None:
        self._listener, self._secret, self._serve = listener, secret, serve
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[socket.socket, bytes] = {}  # oldest first, with what each has sent
        self._greeting: set[bytes] = set()  # the nonces of those who are being greeted

    def run(self) -> None:
        """Takes connections for as long as the process lives."""
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._listener:
                    self._accept()
                elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._strangers:
                    self._hear(key.fileobj)

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # such as a lack of descriptors, which strangers may be holding
            if self._strangers:
                self._take_out(next(iter(self._strangers))).close()
            else:
                time.sleep(_PAUSE_SECONDS)
            return
        if len(self._strangers) == _MOST_STRANGERS:
            self._take_out(next(iter(self._strangers))).close()
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ)
        self._strangers[connection] = b""

    def _hear(self, connection: socket.socket) -> None:
        heard, piece = self._strangers[connection], b""
        with suppress(OSError):
            piece = connection.recv(_OPENING_BYTES - len(heard))
        self._strangers[connection] = heard = heard + piece
        if piece and len(heard) < _OPENING_BYTES:
            return
        self._take_out(connection)
        nonce = heard[:_NONCE_BYTES]
        # Whoever repeats an opening that they have overheard holds one thread with it, at most.
        if hmac.compare_digest(heard, _signed(nonce, self._secret)) and nonce not in self._greeting:
            self._greeting.add(nonce)
            with suppress(RuntimeError):  # a lack of threads, which may pass
                in_background(self._greet, connection, nonce)
                return
            self._greeting.remove(nonce)
        connection.close()

    def _take_out(self, connection: socket.socket) -> socket.socket:
        del self._strangers[connection]
        self._selector.unregister(connection)
        return connection

    def _greet(self, connection: socket.socket, nonce: bytes) -> None:
        try:
            link = SealedLink(connection, self._secret, nonce)
        except OSError:
            connection.close()
            return
        finally:
            self._greeting.remove(nonce)
        self._serve(link)
