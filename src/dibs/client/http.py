"""One HTTP exchange. httptools parses it: `http.client` alone takes longer to import than Python
takes to start."""

import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Self

from dibs.client.endpoint import Endpoint, refuse_plain_http
from dibs.home import socket_address

_CONNECT_SECONDS, _CONNECT_TO_PEER_SECONDS = 10, 3
# With these, a host that has vanished is noticed within 10 s. Not every system has them all.
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}
_READ_BYTES = 256 * 1024


class Exchange:
    """One request and its reply. Any failure of the connection that could pass is an OSError."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._socket = _connect(endpoint)
        self.address = None if endpoint.socket_path else self._socket.getpeername()[:2]
        self._chunks: list[bytes] = []
        self._complete = False
        self.status = 0
        self.headers: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def detach(self) -> socket.socket:
        """Returns the socket, on which nothing has been sent, for another protocol to use."""
        return self._socket

    def send(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout: float | None,
    ) -> None:
        """Sends the request, and returns once the reply's status and headers are in."""
        endpoint = self._endpoint
        lines = [
            f"{method} {endpoint.prefix}{target} HTTP/1.1",
            f"Host: {endpoint.host}:{endpoint.port}",
            f"Content-Length: {len(body)}",
            *(f"{name}: {value}" for name, value in headers.items()),
        ]
        self._socket.settimeout(timeout)
        # A server that refuses a large body may hang up before it is all sent, and still answer.
        with suppress(BrokenPipeError):
            self._socket.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        import httptools  # only now, while the server works on the request

        self._parser = httptools.HttpResponseParser(self)
        self._not_http = httptools.HttpParserError, httptools.HttpParserUpgrade
        while not self.status:
            self._receive()

    def body(self) -> Iterator[bytes]:
        while True:
            chunks, self._chunks = self._chunks, []
            yield from chunks
            if self._complete:
                return
            self._receive()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._complete = True

    def _receive(self) -> None:
        if data := self._socket.recv(_READ_BYTES):
            try:
                self._parser.feed_data(data)
            except self._not_http:
                raise OSError("its answer is not HTTP") from None
        elif self.status and not self.headers.keys() & {"content-length", "transfer-encoding"}:
            self._complete = True
        else:
            plain = not (self._endpoint.tls or self._endpoint.socket_path or self.status)
            hint = " (does it want https?)" if plain else ""
            raise ConnectionResetError(f"it closed the connection{hint}")


def _connect(endpoint: Endpoint) -> socket.socket:
    if endpoint.socket_path:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with socket_address(endpoint.socket_path) as address:
                connection.connect(address)
        except OSError:
            connection.close()
            raise
        return connection
    refuse_plain_http(endpoint)
    connection = connect_tcp(endpoint)
    if not endpoint.tls:
        return connection
    from dibs.client.tls import secure

    return secure(connection, endpoint)


def connect_tcp(endpoint: Endpoint) -> socket.socket:
    patience = _CONNECT_TO_PEER_SECONDS if endpoint.has_peers else _CONNECT_SECONDS
    connection = socket.create_connection((endpoint.bare_host.encode(), endpoint.port), patience)  # type: ignore[arg-type]
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if endpoint.has_peers and hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
