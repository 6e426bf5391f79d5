"""The spawner: the process that forks keepers, and forks a replacement for one that dies.

The server sends it one end of a new socket for each keeper that it wants. Each keeper sends it the
path of its record, and the job's pipes or terminal to hold. So a keeper's death breaks no pipe and
ends no input, and its job is stopped at once, even while no server or agent runs.
"""

import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from dibs.node.keeper import cgroup, main, processes
from dibs.node.keeper.memory.tree import ProcessTree

_MOST_PIPES = 3  # a job's output, its errors and its input


class _KeeperLink:
    """The socket to one keeper, with the record and the pipe of the last attempt that it named."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self.record_path: str | None = None
        self._pipes: list[int] = []

    def receive(self) -> bool:
        """Takes the keeper's next record and pipe. Returns False if the keeper has exited."""
        message, pipes, _, _ = socket.recv_fds(self.channel, main.LONGEST_PATH, _MOST_PIPES)
        if message:
            self._close_pipes()
            self.record_path, self._pipes = os.fsdecode(message), pipes
        return bool(message)

    def close(self) -> None:
        self._close_pipes()
        self.channel.close()

    def _close_pipes(self) -> None:
        for pipe in self._pipes:
            os.close(pipe)


class _Spawner:
    def __init__(self, server: socket.socket) -> None:
        self._server: socket.socket | None = server
        self._keepers: dict[int, _KeeperLink] = {}
        self._poll = select.poll()
        self._poll.register(server, select.POLLIN)
        self._cgroup = cgroup.find_own()
        if self._cgroup:
            cgroup.remove_abandoned(self._cgroup)
        self._tree = ProcessTree()  # made here, so that no job's start waits for it
        # The spawner needs two descriptors for each job. Keepers get the old limit back.
        self._file_limit = _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def run(self) -> None:
        while self._server or self._keepers:
            for ready, _ in self._poll.poll():
                if ready in self._keepers:
                    self._on_keeper(self._keepers[ready])
                elif self._server:
                    self._on_server(self._server)

    def _on_server(self, server: socket.socket) -> None:
        if not (fds := socket.recv_fds(server, 1, 1)[1]):
            self._poll.unregister(server)
            server.close()
            self._server = None
            _close_servers_stderr()
            return
        with suppress(OSError), socket.socket(fileno=fds[0]) as channel:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._keepers[ours.fileno()] = _KeeperLink(ours)
            self._poll.register(ours, select.POLLIN)
            with theirs:
                self._fork(lambda: main.run_keeper(channel, theirs, self._cgroup, self._tree))

    def _on_keeper(self, keeper: _KeeperLink) -> None:
        if keeper.receive():
            return
        self._poll.unregister(keeper.channel)
        del self._keepers[keeper.channel.fileno()]
        if path := keeper.record_path:
            with suppress(OSError):
                self._fork(lambda: main.replace_keeper(path))
        keeper.close()

    def _fork(self, work: Callable[[], None]) -> None:
        if os.fork():
            return
        try:
            if self._server:
                self._server.close()
            for keeper in self._keepers.values():
                keeper.close()
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            os.setsid()
            _close_servers_stderr()
            work()
        finally:
            os._exit(0)


def serve() -> None:
    """Runs the spawner until the server, on standard input, and every keeper have gone."""
    server = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    _reset_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps keepers
    processes.set_name("dibs-spawner")
    _Spawner(server).run()


def _reset_signals() -> None:
    """Unblocks and stops ignoring signals, which jobs would inherit from `nohup` or a `&`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def _close_servers_stderr() -> None:
    """Drops the server's standard error, whose reader must see it end when the server does."""
    os.dup2(0, sys.stderr.fileno())
