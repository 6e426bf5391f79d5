"""Uvicorn, told who each caller is, and asleep while nothing happens."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from litestar.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dibs.api.door import PEER
from dibs.server.peers import identify_peer

_DRAIN_SECONDS = 0.3


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peer = identify_peer(transport.get_extra_info("socket"))
        self.app_state = {**self.app_state, PEER: peer}


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, stop: asyncio.Event, ready: Callable[[], None]) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=_Protocol,
                ws="none",
                lifespan="off",
                interface="asgi3",
                proxy_headers=False,
                access_log=False,
                log_config=None,
                log_level="warning",
            )
        )
        self._stop, self._ready = stop, ready

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second."""
        self._ready()
        await self._stop.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Followers and waiters would never finish, so they are cut off. Clients reconnect."""
        for server in self.servers:
            server.close()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_DRAIN_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
