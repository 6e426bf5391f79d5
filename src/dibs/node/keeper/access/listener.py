"""A keeper's socket, on which it takes requests to attach to its job or to run a command."""

import glob
import json
import math
import os
import select
import signal
import socket
import time
from contextlib import chdir, suppress

from dibs.node.keeper import processes
from dibs.node.keeper.access import side_command
from dibs.node.keeper.access.console import Console
from dibs.node.keeper.access.side_command import JobSetting
from dibs.node.keeper.access.wire import Caller, socket_path
from dibs.node.keeper.processes import Process

_MOST_COMMANDS = 64
# After the job's end, a command's client has this long to take its last output.
_LAST_OUTPUT_SECONDS = 1.0


class Listener:
    def __init__(self, record_path: str, job: JobSetting, console: Console | None) -> None:
        self._path, self._job, self._console = socket_path(record_path, os.getpid()), job, console
        self._socket: socket.socket | None = None
        self._newcomers: list[Caller] = []  # that have yet to say what they want
        self._commands: set[int] = set()  # the forks that run them
        self._kill_at = math.inf

    @property
    def has_commands(self) -> bool:
        return bool(self._commands)

    def listen(self) -> None:
        """Makes the socket, or makes it again if it has been cleared away."""
        if self._socket and os.path.exists(self._path):
            return
        self._close_socket()
        folder, name = os.path.split(self._path)
        remove_abandoned_sockets(folder)
        # A socket's address has room for only a short path. The server asks again after a failure.
        with suppress(OSError), chdir(folder):
            with suppress(FileNotFoundError):
                os.unlink(name)
            made = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            made.bind(name)
            made.listen(_MOST_COMMANDS)
            self._socket = made

    def events(self) -> dict[int, int]:
        wanted = dict.fromkeys((caller.fd for caller in self._newcomers), select.POLLIN)
        return wanted | {self._socket.fileno(): select.POLLIN} if self._socket else wanted

    def seconds_to_next_step(self) -> float:
        return math.inf

    def serve(self, ready: dict[int, int]) -> None:
        for caller in [caller for caller in self._newcomers if caller.fd in ready]:
            caller.serve(ready[caller.fd])
            if caller.is_gone:
                self._newcomers.remove(caller)
                caller.close()
            elif frame := next(caller.frames(), None):
                self._newcomers.remove(caller)
                self._answer(caller, frame[1])
        if self._socket and self._socket.fileno() in ready:
            try:
                self._newcomers.append(Caller(self._socket.accept()[0]))
            except BlockingIOError:
                pass
            except OSError:  # no descriptor is left, and the socket would stay readable
                self._close_socket()

    def note_reaped(self, pid: int) -> None:
        self._commands.discard(pid)

    def end_commands(self) -> None:
        """Has the commands ended, and starts no more."""
        self._kill_at = time.monotonic() + side_command.GRACE_SECONDS + _LAST_OUTPUT_SECONDS
        for pid in self._commands:
            os.kill(pid, signal.SIGTERM)

    def without_commands(self, tree: list[Process], must_kill: bool) -> list[Process]:
        """Returns the job's own processes. Those of the commands are killed if that is due."""
        theirs = {process for process in tree if process.pid in self._commands}
        theirs.update(processes.descendants(self._commands, tree))
        if must_kill or time.monotonic() >= self._kill_at:
            processes.signal_each(theirs, signal.SIGKILL)
        return [process for process in tree if process not in theirs]

    def close(self) -> None:
        self._close_socket()
        for caller in self._newcomers:
            caller.close()

    def _answer(self, caller: Caller, text: bytes) -> None:
        try:
            request = json.loads(text)
            if request["handle"] != self._job.order["handle"]:
                caller.close()  # the job that it wants has ended
            elif "command" in request:
                self._start_command(caller, request)
            elif self._console:
                self._console.attach(caller, request)
            else:
                caller.refuse("it has no terminal and takes no input")
        except (ValueError, LookupError, TypeError):  # a later release may ask for something else
            caller.refuse("its keeper does not understand the request")

    def _start_command(self, caller: Caller, request: dict[str, object]) -> None:
        if self._kill_at < math.inf:
            return caller.refuse("it is being stopped")
        if len(self._commands) >= _MOST_COMMANDS:
            return caller.refuse(f"{_MOST_COMMANDS} commands run beside it already")
        try:
            self._commands.add(side_command.fork_for(caller, request, self._job))
        except OSError as error:
            return caller.refuse(f"its keeper cannot start a process: {error.strerror}")
        return caller.close()

    def _close_socket(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
            with suppress(OSError):
                os.unlink(self._path)


def remove_abandoned_sockets(folder: str) -> None:
    """Removes the sockets of keepers that were killed."""
    for name in glob.glob("keeper-*.sock", root_dir=folder):
        if not os.path.exists(f"/proc/{name.removeprefix('keeper-').removesuffix('.sock')}"):
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))
