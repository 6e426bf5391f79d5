"""The latest output of a job's terminal, kept for those who attach to it or fall behind."""

from dibs.terminal_modes import TerminalModes

_KEPT_BYTES = 2**20
# Someone who attaches is shown this much, or more if a full-screen program began before that.
_SCREEN_BYTES = 32 * 1024
_LONGEST_LINE = 4096
_ENTERS_FULL_SCREEN = (b"\x1b[?1049h", b"\x1b[?1047h", b"\x1b[?47h")


class Scrollback:
    """Offsets are those of the job's log, from which a client can thus take what it missed."""

    def __init__(self, offset: int) -> None:
        self.start = offset
        self._kept = bytearray()
        self._modes = TerminalModes()  # as they were at `start`

    @property
    def end(self) -> int:
        return self.start + len(self._kept)

    def add(self, output: bytes) -> None:
        self._kept += output
        if len(self._kept) > 2 * _KEPT_BYTES:
            self._modes.follow(bytes(self._kept[:_KEPT_BYTES]))
            del self._kept[:_KEPT_BYTES]
            self.start += _KEPT_BYTES

    def read(self, offset: int, most: int) -> bytes:
        return bytes(self._kept[offset - self.start : offset - self.start + most])

    def modes_at(self, offset: int) -> TerminalModes:
        modes = self._modes.copy()
        modes.follow(self.read(self.start, offset - self.start))
        return modes

    def start_of_screen(self) -> int:
        """Returns the offset from which the output draws the recent screen."""
        if (at := len(self._kept) - _SCREEN_BYTES) <= 0:
            return self.start
        if self.modes_at(self.end).is_full_screen:
            entered = max(map(self._kept.rfind, _ENTERS_FULL_SCREEN))
            if 0 <= entered <= at:
                return self.start + entered
        # A cut in the middle of an escape sequence would show its rest as text.
        line = self._kept.find(b"\n", at, at + _LONGEST_LINE) + 1
        return self.start + (line or max(at, self._kept.find(b"\x1b", at, at + _LONGEST_LINE)))
