"""A user's terminal: a real pseudo-terminal with a command in it, and what its screen shows."""

import fcntl
import os
import struct
import termios
import threading
from contextlib import suppress

import pyte

from tests.support.lab import DIBS, eventually

DETACH = "\x1cd"


class UserTerminal:
    def __init__(self, lab, *args, size=(24, 100), env=None, program=DIBS, **options):
        self.master, self.slave = os.openpty()
        self.screen, self.raw = pyte.Screen(size[1], size[0]), b""
        self._lock, self._stream = threading.Lock(), pyte.ByteStream(self.screen)
        self.is_reading = threading.Event()
        self.is_reading.set()
        self.resize(*size)
        self.modes = termios.tcgetattr(self.slave)
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave) | options
        env = {"TERM": "xterm-256color", "SHELL": "/bin/bash", "HOME": lab.work} | (env or {})
        command = ["setsid", "--ctty", *program, *map(str, args)]
        self.process = lab.spawn(command, env, **ends)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with suppress(OSError):
            while self.is_reading.wait() and (piece := os.read(self.master, 65536)):
                with self._lock:
                    self.raw += piece
                    self._stream.feed(piece[-8192:])  # pyte is slow, and only the end stays in view
        os.close(self.master)

    @property
    def text(self):
        with self._lock:
            return "\n".join(line.rstrip() for line in self.screen.display)

    def shows(self, *texts):
        try:
            eventually(lambda: all(each in self.text for each in texts), f"{texts}")
        except AssertionError:
            raise AssertionError(f"the screen lacks {texts}:\n{self.text}") from None
        return self

    def type(self, keys):
        os.write(self.master, keys.encode())
        return self

    def resize(self, rows, columns):
        with self._lock:
            self.screen.resize(rows, columns)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def ends(self, code=0):
        """Waits for the command's exit, and checks that it has left the terminal as it was."""
        eventually(lambda: self.process.poll() is not None, "the command to exit")
        assert termios.tcgetattr(self.slave) == self.modes
        os.write(self.slave, b"\0\0")
        eventually(lambda: self.raw.endswith(b"\0\0"))
        os.close(self.slave)
        assert b"Traceback" not in self.raw, self.text
        assert self.process.returncode == code, self.text
        return self
