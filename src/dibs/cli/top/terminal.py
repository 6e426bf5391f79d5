"""Takes over the terminal, and gives it back however the command ends."""

import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

# The alternate screen, with no cursor; and no wrapping, lest one wide character shift the rest.
_TAKE, _GIVE_BACK = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_KEY = re.compile(r"\x1b[\[O]([0-9;]*[~A-Za-z])|(.)", re.DOTALL)


class Terminal:
    def __init__(self) -> None:
        self._keyboard = sys.stdin.fileno() if sys.stdin and sys.stdin.isatty() else None
        self._modes: Any = None
        self._wakened, self._waker = os.pipe()
        os.set_blocking(self._waker, False)

    def __enter__(self) -> Self:
        # Python writes each signal's number to the pipe, and `wait` acts on it between two frames.
        signal.set_wakeup_fd(self._waker)
        for number in (*_ENDING, signal.SIGWINCH, signal.SIGTSTP):
            signal.signal(number, lambda *_: None)
        self._take()
        return self

    def __exit__(self, *_: object) -> None:
        self._give_back()

    @property
    def size(self) -> tuple[int, int]:
        """The terminal's columns and lines, or 80 by 24 if it claims none, as a serial line may."""
        columns, lines = os.get_terminal_size(sys.stdout.fileno())
        return columns or 80, lines or 24

    def draw(self, lines: Sequence[str]) -> None:
        sys.stdout.write("".join(f"\x1b[{n};1H\x1b[2K{text}" for n, text in enumerate(lines, 1)))
        sys.stdout.flush()

    def wake(self) -> None:
        """Makes `wait` return. Any thread may call it."""
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def wait(self) -> list[str]:
        """Waits for a key, a signal or `wake`, and returns the keys; an arrow is like `[A`."""
        sources = [self._wakened] if self._keyboard is None else [self._wakened, self._keyboard]
        if self._wakened in select.select(sources, [], [])[0]:
            for number in os.read(self._wakened, 256):
                self._obey(number)
            return []
        if not (typed := os.read(sources[1], 256).decode(errors="replace")):
            return ["q"]  # the terminal is gone
        return [f"[{sequence}" if sequence else key for sequence, key in _KEY.findall(typed)]

    def _obey(self, number: int) -> None:
        if number in _ENDING:
            sys.exit(128 + number)
        if number == signal.SIGTSTP:
            self._give_back()
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
            self._take()

    def _take(self) -> None:
        if self._keyboard is not None:
            termios.tcdrain(self._keyboard)  # in the background, this waits for `fg`
            self._modes = termios.tcgetattr(self._keyboard)
            tty.setcbreak(self._keyboard, termios.TCSANOW)
        print(_TAKE, end="", flush=True)

    def _give_back(self) -> None:
        with suppress(OSError, termios.error):
            print(_GIVE_BACK, end="", flush=True)
            if self._keyboard is not None:
                termios.tcsetattr(self._keyboard, termios.TCSAFLUSH, self._modes)
