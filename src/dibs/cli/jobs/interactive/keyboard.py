"""Passes the user's keys on in raw mode, and restores the terminal however that ends."""

import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from threading import Thread
from typing import Any, TypeVar

from dibs.cli.jobs.interactive.keys import DetachKeys
from dibs.client.streams.outgoing import OutgoingInput
from dibs.client.streams.standard_streams import STDIN, terminal_size

T = TypeVar("T")

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CTRL_C = b"\x03"
_FLUSH_SECONDS = 0.5
_SECOND_KEY_SECONDS = 5.0


class Detached(Exception):
    """The user has typed the keys that detach."""


def type_during(work: Callable[[], T], outgoing: OutgoingInput) -> T:
    """Runs `work` in a thread, and gives it the keyboard until it returns or raises.

    This thread never waits for the network, so the keys that detach work while the server is away.
    """
    result: Future[T] = Future()
    woken, wake = os.pipe()
    os.set_blocking(wake, False)

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)
        os.write(wake, b"\0")

    termios.tcdrain(STDIN)  # in the background, this waits for `fg`
    modes, keys = termios.tcgetattr(STDIN), DetachKeys()
    with ExitStack() as stack:
        # Python writes each signal's number to the pipe, so none interrupts the restoring.
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake))
        for number in (*_ENDING, signal.SIGWINCH, signal.SIGTSTP):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        stack.callback(_restore, modes)
        tty.setraw(STDIN, termios.TCSANOW)
        outgoing.resize(terminal_size())
        Thread(target=run, daemon=True).start()
        while not result.done():
            if woken in select.select([woken, STDIN], [], [])[0]:
                for caught in os.read(woken, 256):
                    _obey(caught, modes, outgoing)
                continue
            typed = keys.filter(_read_keys())
            if _CTRL_C in typed and not outgoing.has_begun:  # its image or files are on their way
                raise KeyboardInterrupt
            outgoing.add(typed, wait=False)
            if keys.were_typed:
                outgoing.flush(_FLUSH_SECONDS)
                raise Detached
    return result.result()


@contextmanager
def watching_for_detach() -> Iterator[None]:
    """Raises `Detached` if those keys are typed while the terminal is not raw.

    The first of them then comes as SIGQUIT. What else is typed stays unread, for the job.
    """

    def read_second_key(*_: object) -> None:
        modes = termios.tcgetattr(STDIN)
        try:
            tty.setcbreak(STDIN, termios.TCSANOW)
            if select.select([STDIN], [], [], _SECOND_KEY_SECONDS)[0] and _read_keys()[:1] == b"d":
                raise Detached
        finally:
            _restore(modes)

    before = signal.signal(signal.SIGQUIT, read_second_key)
    try:
        yield
    finally:
        signal.signal(signal.SIGQUIT, before)


def _read_keys() -> bytes:
    try:
        if typed := os.read(STDIN, 65536):
            return typed
    except BlockingIOError:
        return b""
    except OSError:
        pass
    sys.exit(128 + signal.SIGHUP)  # the terminal is gone


def _obey(number: int, modes: list[Any], outgoing: OutgoingInput) -> None:
    if number in _ENDING:
        sys.exit(128 + number)
    if number == signal.SIGTSTP:
        _restore(modes)
        os.kill(os.getpid(), signal.SIGSTOP)
        tty.setraw(STDIN, termios.TCSANOW)
    outgoing.resize(terminal_size())


def _restore(modes: list[Any]) -> None:
    """Restores the terminal, and drops unread keys, which were meant for the job."""
    with suppress(termios.error):
        termios.tcsetattr(STDIN, termios.TCSANOW, modes)
        termios.tcflush(STDIN, termios.TCIFLUSH)
