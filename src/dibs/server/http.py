"""Uvicorn, told who each caller is, and asleep while nothing happens."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from litestar.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dibs.api.door import PEER
from dibs.home import Home
from dibs.model.errors import Invalid
from dibs.server.peers import identify_peer
from dibs.server.sockets import listen_on_unix

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.3
_LOOK_AFTER_SECONDS = 3


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peer = identify_peer(transport.get_extra_info("socket"))
        self.app_state = {**self.app_state, PEER: peer}


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, home: Home, stop: asyncio.Event, ready: Callable[[], None]
    ) -> None:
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
        self._home, self._stop, self._ready = home, stop, ready

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second."""
        self._ready()
        while not self._stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), _LOOK_AFTER_SECONDS)
            if not os.path.exists(self._home.server_lock):
                log.error(
                    "%s is gone, so another server could start; stopping", self._home.server_lock
                )
                return
            if not os.path.exists(self._home.socket):
                await self._listen_again()

    async def _listen_again(self) -> None:
        """Something that tidies old files has removed the socket."""
        with suppress(Invalid):
            others = self.servers
            await self.startup([listen_on_unix(self._home.socket)])
            self.servers += others

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Followers and waiters would never finish, so they are cut off. Clients reconnect."""
        for server in self.servers:
            server.close()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_DRAIN_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
