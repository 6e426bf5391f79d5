"""Keeps a second server off the same home or database, and tells it who has them."""

import fcntl
import json
import os
from contextlib import suppress
from typing import Any

from dibs.home import read_server_lock
from dibs.model.errors import Invalid
from dibs.node.keeper.gpu_locks import lock_within

# A client that only looks takes the lock for an instant, and a killed server takes one to die.
_PATIENCE_SECONDS = 1.0


class ServerLock:
    def __init__(
        self, path: str, guards: str, holder: str = "server", inherited: int | None = None
    ) -> None:
        try:
            self._fd = inherited or os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            os.set_inheritable(self._fd, False)
        except OSError as error:
            raise Invalid(f"cannot use {guards}: {error.strerror}") from None
        if not lock_within(self._fd, _PATIENCE_SECONDS):
            _, first = read_server_lock(path)
            os.close(self._fd)
            who = f" (pid {first.get('pid')}, at {first.get('url')})" if first else ""
            raise Invalid(f"another dibs {holder}{who} is using {guards}; stop it first")
        # systemd-tmpfiles clears nothing out of a folder that is locked.
        with suppress(OSError):
            fcntl.flock(os.open(os.path.dirname(path), os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)

    def write(self, note: dict[str, Any]) -> None:
        # It overwrites the old note, so that a full disk does not keep the server from starting.
        text = json.dumps(note).encode()
        os.pwrite(self._fd, text, 0)
        os.ftruncate(self._fd, len(text))

    def clear(self) -> None:
        """Blanks the note, as the sign of an orderly stop. The lock goes with the process."""
        os.pwrite(self._fd, b"{}".ljust(os.fstat(self._fd).st_size), 0)

    def keep_through_exec(self) -> int:
        """Returns a descriptor that keeps the lock through an exec, to pass as `inherited`."""
        os.set_inheritable(self._fd, True)
        return self._fd
