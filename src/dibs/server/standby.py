"""Stands by while another server is active, and restarts a server that has been replaced."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from dibs.api.auth_middleware import refuse, send_json
from dibs.api.monitoring import HEALTH_PATH, HealthView
from dibs.home import Home
from dibs.model.errors import Standby, Unavailable
from dibs.server.http import HttpServer
from dibs.server.locks import ServerLock
from dibs.server.options import ServerOptions
from dibs.server.process import on_stop_signal
from dibs.store.database import Database

log = logging.getLogger(__name__)

NOTICE = "this server is a standby, and takes over when no other is active on its database"

_TRY_SECONDS = 0.5
_HANDED_ON = "_DIBS_PORT_AND_LOCK"


class Restart:
    """Restarts this server by exec, since nothing else is sure to end all that it was doing."""

    def __init__(self, in_background: bool) -> None:
        """Saves the working folder and the file limit, before the server changes them."""
        self._in_background, self._folder = in_background, "/"
        with suppress(OSError):
            self._folder = os.getcwd()
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Both are None unless this process came of a restart.
        port, _, lock = os.environ.pop(_HANDED_ON, "").partition(" ")
        self.port, self.lock = int(port) if port else None, int(lock) if lock else None

    def as_standby(self, port: int, lock: ServerLock) -> NoReturn:
        """Restarts as a standby. It keeps the home's lock, lest a command start another server."""
        log.warning("this server is no longer the active one; it starts again as a standby")
        self._exec({_HANDED_ON: f"{port} {lock.keep_through_exec()}"})

    def afresh(self) -> NoReturn:
        """Restarts with nothing handed on, for when the server's locks have been removed."""
        self._exec({})

    def _exec(self, variables: dict[str, str]) -> NoReturn:
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)
        with suppress(OSError):
            os.chdir(self._folder)
        if self._in_background:  # nobody awaits its report this time
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.execve(sys.executable, sys.orig_argv, os.environ | variables)


async def stand_by(
    database: Database,
    home: Home,
    options: ServerOptions,
    listeners: list[socket.socket],
    announce: Callable[[], None],
) -> bool:
    """Answers 503 until it has taken the database. Returns False if it is told to stop first."""
    stop = asyncio.Event()
    on_stop_signal(stop.set)

    async def answer(scope: Any, receive: Any, send: Any) -> None:
        async def send_to_worker(message: Any) -> None:
            await send(message | {"type": f"websocket.{message['type']}"})

        if is_worker := scope["type"] == "websocket":
            await receive()
        elif scope["path"] == HEALTH_PATH:
            return await send_json(200, HealthView(), send)
        return await refuse(Standby(NOTICE), send_to_worker if is_worker else send)

    async def ready() -> None:
        announce()

    # It listens on copies of the sockets, so that a caller during the takeover waits and is served.
    done = asyncio.Event()
    server = HttpServer(answer, home, options, done, ready)
    serving = asyncio.create_task(server.serve([listener.dup() for listener in listeners]))
    taking, stopping = asyncio.create_task(_take(database)), asyncio.create_task(stop.wait())
    await asyncio.wait([serving, taking, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    done.set()
    await serving
    if stop.is_set() or not taking.done():
        return False
    taking.result()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().remove_signal_handler(number)
    return True


async def _take(database: Database) -> None:
    trouble = None
    while True:
        await asyncio.sleep(_TRY_SECONDS)
        # The spawner from when this server was active is still its child, and must be reaped.
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        try:
            if await asyncio.to_thread(database.take):
                return
            trouble = None
        except Unavailable as error:
            if trouble != (trouble := str(error)):
                log.error("%s; trying again", error)
