"""Reading a file for someone whom a server that is not root does not trust with its own."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def read_if_public(path: str, most_bytes: int) -> bytes | None:
    """Returns the start of a file that every account may read, or None.

    It asks where the file is once it holds it, since a link can be swapped at any time.
    """
    with suppress(OSError, ValueError):
        held = os.open(path, os.O_PATH)
        try:
            handle, mode = f"/proc/self/fd/{held}", os.fstat(held).st_mode
            folders = Path(os.readlink(handle)).parents
            reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)
            if reachable and stat.S_ISREG(mode) and mode & stat.S_IROTH:
                with open(handle, "rb") as file:
                    return file.read(most_bytes)
        finally:
            os.close(held)
    return None
