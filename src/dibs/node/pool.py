"""The server's side of the keepers: getting one, and hearing when it is done."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import dibs
from dibs.node.inheritance import make_ordinary
from dibs.node.keeper.hand_over import NO_PERMIT

# shutil would load three compression libraries, which cost each keeper 0.4 MiB and are never used.
_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); sys.modules.update(bz2=None, lzma=None, zlib=None); "
    "import dibs.node.keeper.spawner as s; s.serve()"
)
_IDLE_SECONDS = 10


class KeeperPool:
    """Gets keepers from the spawner, and reuses idle ones: a fork costs more than a short job."""

    def __init__(self, when_out_of_permits: Callable[[], None]) -> None:
        self._when_out_of_permits = when_out_of_permits
        self._loop = asyncio.get_running_loop()
        self._spawner: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[socket.socket] = []
        self._busy: dict[socket.socket, Callable[[], None]] = {}
        self._trimming: asyncio.TimerHandle | None = None
        self._idle.append(self._new_keeper())

    def hand_over(self, record_path: str, when_released: Callable[[], None]) -> None:
        """Gives a record to a keeper. Calls `when_released` when that is idle, or dies."""
        while True:
            reused = bool(self._idle)
            keeper = self._idle.pop() if reused else self._new_keeper()
            try:
                keeper.send(os.fsencode(record_path))
                break
            except OSError:
                self._drop(keeper)
                if not reused:
                    raise
        self._busy[keeper] = when_released

    def _new_keeper(self) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            try:
                socket.send_fds(self._spawner_socket(), [b"+"], [theirs.fileno()])
            except ConnectionError:
                self._drop_spawner()
                socket.send_fds(self._spawner_socket(), [b"+"], [theirs.fileno()])
        ours.setblocking(False)
        self._loop.add_reader(ours.fileno(), self._on_readable, ours)
        return ours

    def _spawner_socket(self) -> socket.socket:
        if self._spawner is None:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            package_root = os.path.dirname(os.path.dirname(dibs.__file__))
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, package_root],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    # Some builds of Python cannot find their own library without it.
                    env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
                    umask=0o077,
                    start_new_session=True,
                )
            make_ordinary(process.pid)  # before any keeper inherits its priority
            # If the spawner's socket is full, a launch must fail and be retried, not block.
            ours.setblocking(False)
            self._spawner = process, ours
        return self._spawner[1]

    def _drop_spawner(self) -> None:
        if self._spawner:
            process, channel = self._spawner
            self._spawner = None
            channel.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)

    def _on_readable(self, keeper: socket.socket) -> None:
        try:
            message = keeper.recv(1)
        except BlockingIOError:
            return
        except OSError:
            message = b""
        if message == NO_PERMIT:
            self._when_out_of_permits()
            return
        when_released = self._busy.pop(keeper, None)
        if message:
            self._idle.append(keeper)
            if self._trimming is None and len(self._idle) > 1:
                self._trimming = self._loop.call_later(_IDLE_SECONDS, self._trim)
        else:
            self._drop(keeper)
        if when_released:
            when_released()

    def _trim(self) -> None:
        self._trimming = None
        for keeper in self._idle[:-1]:
            self._drop(keeper)

    def _drop(self, keeper: socket.socket) -> None:
        if keeper in self._idle:
            self._idle.remove(keeper)
        self._loop.remove_reader(keeper.fileno())
        keeper.close()
