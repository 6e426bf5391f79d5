"""The HTTP server: uvicorn, changed to identify each caller and to sleep while it is idle."""

import asyncio
import logging
import os
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

import uvicorn
from litestar.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dibs.api.auth_middleware import PEER
from dibs.backends.multiplexer import keep_send_queue_short
from dibs.control.services.people.authentication import Peer
from dibs.home import Home
from dibs.model import worker_protocol
from dibs.model.errors import Invalid
from dibs.model.size_limits import MAX_BODY_BYTES
from dibs.node.streams.plumbing import read_no_tls_ahead
from dibs.server.options import ServerOptions
from dibs.server.sockets import TeamSocket, listen_on_unix

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.3
_LOOK_AFTER_SECONDS = 3
# A stream's client, which may be behind a pager, has this long to take what came before its end.
_LAST_BYTES_SECONDS = 3600.0


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peer = _identify_peer(transport.get_extra_info("socket"))
        self.app_state = {**self.app_state, PEER: peer}

    def handle_websocket_upgrade(self) -> None:
        keep_send_queue_short(self.transport.get_extra_info("socket"))
        if self.url == worker_protocol.PATH.encode():
            return super().handle_websocket_upgrade()
        # A message is read whole before it can be refused, and only workers send large ones.
        self.config = copy(self.config)
        self.config.ws_max_size = MAX_BODY_BYTES
        read_no_tls_ahead(self.transport)
        super().handle_websocket_upgrade()
        websocket: Any = self.transport.get_protocol()
        websocket.close_timeout = _LAST_BYTES_SECONDS
        return None


def _websocket_protocol(**arguments: Any) -> asyncio.Protocol:
    """Makes a WebSocket protocol, importing it late to save memory on a server without workers."""
    from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

    return WebSocketsSansIOProtocol(**arguments)


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        home: Home,
        options: ServerOptions,
        stop: asyncio.Event,
        ready: Callable[[], Awaitable[None]],
    ) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws=_websocket_protocol,  # type: ignore[arg-type]
            ws_max_size=worker_protocol.LARGEST_MESSAGE,
            ws_ping_interval=None,
            ws_per_message_deflate=False,
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            access_log=False,
            log_config=None,
            log_level="warning",
        )
        super().__init__(config)
        self._home, self._stop, self._ready = home, stop, ready
        self._tls = options.tls
        self._team_socket = options.team_socket and TeamSocket(options.team_socket)
        self._open_to_team = False

    async def open_to_team(self) -> str | None:
        """Listens on the team's socket, at the first call. Returns a notice if that fails."""
        if not self._team_socket or self._open_to_team:
            return None
        self._open_to_team = True
        try:
            await self._listen(self._team_socket.listen())
        except Invalid as error:
            self._team_socket = None
            return f"{error}. Users need their tokens, unless --team-socket names another"
        log.info("linked Unix accounts need no token on %s", self._team_socket.path)
        return None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Listens on the sockets. Uvicorn's own method would put TLS on the Unix socket too."""
        await super().startup([])
        for listener in sockets or ():
            await self._listen(listener)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """Waits for the stop, and replaces removed sockets. Uvicorn's wakes ten times a second."""
        await self._ready()
        while not self._stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), _LOOK_AFTER_SECONDS)
            if not os.path.exists(lock := self._home.server_lock):
                log.error("%s is gone, so another server could start; stopping", lock)
                return
            # Something that tidies old files may have removed a socket.
            with suppress(Invalid):
                if not os.path.exists(self._home.socket):
                    await self._listen(listen_on_unix(self._home.socket))
                team = self._team_socket
                if team and self._open_to_team and not os.path.exists(team.path):
                    await self._listen(team.listen())

    async def _listen(self, listener: socket.socket) -> None:
        context = None
        if self._tls and listener.family != socket.AF_UNIX:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*self._tls)
        serving = asyncio.get_running_loop().create_server(
            lambda: _Protocol(self.config, self.server_state, self.lifespan.state),
            sock=listener,
            ssl=context,
            backlog=self.config.backlog,
        )
        self.servers.append(await serving)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Cuts off open requests, since log streams and waits never finish. Clients reconnect."""
        for server in self.servers:
            server.close()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_DRAIN_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _identify_peer(connection: Any) -> Peer:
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
