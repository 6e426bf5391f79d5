"""A job's `output` and `error` files, whose writers a keeper feeds without ever waiting."""

import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from dibs.node.keeper.command import CannotStart, JobAccount
from dibs.node.keeper.logs.file_writer import fork_writer
from dibs.node.keeper.logs.log import Log
from dibs.node.keeper.record import Order
from dibs.node.keeper.signals import Signals

# So much output waits for a slow file. Beyond it the job waits, as if it wrote the file itself.
_MOST_PENDING_BYTES = 8 * 2**20
# An ended job keeps its GPUs for at most this long while its files are completed.
_FINISHING_SECONDS = 30.0
_ANSWER_BYTES = 16 * 1024


class OutputFile:
    """One file, as an `EventSource`. No method raises: a failure is said in the log, once."""

    def __init__(
        self, order: Order, option: str, append: bool, account: JobAccount | None, log: Log
    ) -> None:
        self._option, self._log = option, log
        self._channel, theirs = socket.socketpair()
        with theirs:
            self.pid = fork_writer(order, order["options"][option], append, account, theirs)
        self._channel.setblocking(False)
        self._pending, self._heard = bytearray(), b""
        self._is_gone = self._is_ending = False
        self.is_open = self.is_reaped = self.has_output = False
        self.failure: str | None = None  # why it could not be opened, or lacks some output

    @property
    def is_behind(self) -> bool:
        return len(self._pending) >= _MOST_PENDING_BYTES

    @property
    def is_settled(self) -> bool:
        """Whether its writer has said how opening went."""
        return self.is_open or self._is_gone

    def write(self, output: bytes | memoryview) -> None:
        if not self._is_gone:
            self._pending += output
            self.has_output = True
            self._send()

    def events(self) -> dict[int, int]:
        wanted = select.POLLIN | (select.POLLOUT if self._pending else 0)
        return {} if self._is_gone else {self._channel.fileno(): wanted}

    def seconds_to_next_step(self) -> float:
        return math.inf

    def serve(self, ready: dict[int, int]) -> None:
        if self._channel.fileno() in ready:
            self._send()
            self._listen()

    def end(self) -> bool:
        """Has the writer end once it has all of the output. Returns whether it has ended."""
        if not (self._pending or self._is_ending or self._is_gone):
            self._is_ending = True
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_WR)
        return self._is_gone

    def close(self) -> None:
        """Closes the channel, and reaps the writer unless the keeper has."""
        if self.has_output and not self._is_gone:
            self._fail("it took too long to write")
        if not self.is_reaped:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self._channel.close()

    def _send(self) -> None:
        with suppress(OSError):  # either it is full, or `_listen` will find the writer gone
            del self._pending[: self._channel.send(self._pending)]

    def _listen(self) -> None:
        try:
            news = self._channel.recv(_ANSWER_BYTES)
        except BlockingIOError:
            return
        except OSError:
            news = b""
        *answers, self._heard = (self._heard + news).split(b"\0")
        for answer in answers:
            if answer:
                self._fail(os.fsdecode(answer))
            else:
                self.is_open = True
        if not news:
            self._is_gone, self._pending = True, bytearray()
            if not (self._is_ending and self.is_open):
                self._fail("the process that writes it was killed")

    def _fail(self, cause: str) -> None:
        if self.failure is None and self.is_open:
            self.failure = f"its --{self._option} file lacks some output: {cause}"
            self._log.say(self.failure)
        self.failure = self.failure or cause


class OutputFiles:
    """The files of one attempt. Without one of its own, standard error goes to that of the rest."""

    def __init__(
        self, order: Order, append: bool, account: JobAccount | None, log: Log, signals: Signals
    ) -> None:
        self._signals, self._files = signals, dict[str, OutputFile]()
        try:
            for option in filter(order["options"].get, ("output", "error")):
                self._files[option] = OutputFile(order, option, append, account, log)
                signals.sources.append(self._files[option])
        except OSError as error:
            self.close()
            raise CannotStart(f"dibs cannot start writing its output: {error.strerror}") from None
        self.output, self.error = self._files.get("output"), self._files.get("error")

    @staticmethod
    def are_wanted(order: Order) -> bool:
        return bool(order["options"].get("output") or order["options"].get("error"))

    @property
    def pids(self) -> list[int]:
        """The writers that have yet to be reaped: the keeper's children, and not the job's."""
        return [file.pid for file in self._files.values() if not file.is_reaped]

    def note_reaped(self, pid: int) -> bool:
        """Takes note of a child that the keeper has reaped. Returns whether it was a writer."""
        was_writer = pid in self.pids
        for file in self._files.values():
            file.is_reaped |= file.pid == pid
        return was_writer

    @property
    def failure(self) -> str | None:
        return next(filter(None, (file.failure for file in self._files.values())), None)

    def await_opening(self, must_stop: Callable[[], bool]) -> bool:
        """Waits until the files are open, or raises `CannotStart`. Returns False if stopped."""
        while not all(file.is_settled for file in self._files.values()):
            if must_stop():
                return False
            self._signals.sleep(math.inf)
        if self.failure:
            raise CannotStart(self.failure)
        return True

    def say(self, message: str) -> None:
        """Adds a line of dibs's own where the job's standard error goes."""
        if file := self.error or self.output:
            file.write(os.fsencode(f"dibs: {message}\n"))

    def close(self) -> None:
        """Completes the files, so that whoever learns of the job's end finds them whole."""
        files, until = list(self._files.values()), time.monotonic() + _FINISHING_SECONDS
        while [file for file in files if not file.end() and (file.is_open or file.has_output)]:
            if time.monotonic() >= until:
                break
            self._signals.sleep(until - time.monotonic())
        for file in files:
            self._signals.sources.remove(file)
            file.close()
