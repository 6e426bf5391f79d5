"""A cloud attempt's log: what dibs did to start it, and then the prediction's own output."""

import os
from collections.abc import Iterable
from contextlib import suppress


class JobLog:
    """A full disk loses nothing, since the file's size says where to go on from."""

    def __init__(self, path: str, secrets: Iterable[str | None]) -> None:
        self._path = path
        self._secrets = [secret.encode(errors="replace") for secret in secrets if secret]

    @property
    def size(self) -> int:
        with suppress(OSError):
            return os.path.getsize(self._path)
        return 0

    def say(self, message: str) -> None:
        self._append(f"dibs: {message}\n".encode(errors="replace"))

    def catch_up(self, output: object, start: int, whole: bool) -> None:
        """`output` is all that the prediction has written so far, and belongs at `start`."""
        raw = output.encode(errors="replace") if isinstance(output, str) else b""
        for secret in self._secrets:
            raw = raw.replace(secret, b"*" * len(secret))
            # The rest of it may come with the next look.
            begun = (n for n in range(len(secret), 0, -1) if not whole and raw.endswith(secret[:n]))
            raw = raw[: len(raw) - next(begun, 0)]
        if news := raw[max(0, self.size - start) :]:
            self._append(news)

    def _append(self, raw: bytes) -> None:
        with suppress(OSError), open(self._path, "ab") as file:
            file.write(raw)
