"""Finds the keys that detach among those that are typed."""

import re

DETACH_KEYS = "Ctrl-\\ and then d"

# Editors and shells may have the terminal report Ctrl-\ in xterm's longer form, or in kitty's.
_PREFIX = re.compile(rb"\x1c|\x1b\[27;5;92~|\x1b\[92;(?:5|69|133|197)(?::1)?u")
_DETACH = re.compile(rb"d|\x1b\[100(?:;[0-9:;]*)?u")
_RELEASE = re.compile(rb"\x1b\[[0-9:]+;[0-9]+:3u")


class DetachKeys:
    """Holds Ctrl-\\ back until the next key. Typed twice, it reaches the job once."""

    def __init__(self) -> None:
        self.were_typed = False
        self._held = b""

    def filter(self, typed: bytes) -> bytes:
        """Returns the bytes for the job. Those after the keys that detach are dropped."""
        passed, at = bytearray(), 0
        while at < len(typed) and not self.were_typed:
            if not self._held:
                prefix = _PREFIX.search(typed, at)
                passed += typed[at : prefix.start() if prefix else None]
                self._held, at = (prefix[0], prefix.end()) if prefix else (b"", len(typed))
            elif release := _RELEASE.match(typed, at):
                at = release.end()
            elif _DETACH.match(typed, at):
                self.were_typed = True
            else:
                again = _PREFIX.match(typed, at)
                passed += self._held
                self._held, at = b"", again.end() if again else at
        return bytes(passed)
