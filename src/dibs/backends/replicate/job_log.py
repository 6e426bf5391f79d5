"""A cloud attempt's log: what dibs did to start it, and then the prediction's own output."""

import os
from collections.abc import Iterable
from contextlib import suppress

from dibs.node.keeper.logs.disk_room import SERVER_DISK_FULL, LogTail, require_room


class JobLog:
    """The log's file. Its size says where to go on from, so output can wait for room on disk."""

    def __init__(self, path: str, secrets: Iterable[str | None]) -> None:
        self._path = path
        self._secrets = [secret.encode(errors="replace") for secret in secrets if secret]
        self.lost_bytes = 0
        self._is_cut = False

    @property
    def size(self) -> int:
        with suppress(OSError):
            return os.path.getsize(self._path)
        return 0

    def say(self, message: str) -> None:
        self._append(f"dibs: {message}\n".encode(errors="replace"))

    def catch_up(self, output: object, start: int, whole: bool) -> None:
        """Appends what is new in `output`, which is all so far and belongs at offset `start`.

        Secrets are masked. `whole` says that the prediction has ended.
        """
        raw = output.encode(errors="replace") if isinstance(output, str) else b""
        for secret in self._secrets:
            raw = raw.replace(secret, b"*" * len(secret))
            # Hold back the start of a secret, whose rest may come with the next poll.
            begun = (n for n in range(len(secret), 0, -1) if not whole and raw.endswith(secret[:n]))
            raw = raw[: len(raw) - next(begun, 0)]
        if self._is_cut or not (news := raw[max(0, self.size - start) :]):
            return
        try:
            require_room(os.path.dirname(self._path), self.size, len(news))
        except OSError:
            if whole:
                self._write_only_the_end(news)
        else:
            self._append(news)

    def _write_only_the_end(self, rest: bytes) -> None:
        tail = LogTail()
        tail.add(rest)
        written = self._append(tail.as_ending(SERVER_DISK_FULL))
        self._is_cut, self.lost_bytes = True, tail.dropped if written else len(rest)

    def _append(self, raw: bytes) -> bool:
        with suppress(OSError):
            with open(self._path, "ab") as file:
                file.write(raw)
            return True
        return False
