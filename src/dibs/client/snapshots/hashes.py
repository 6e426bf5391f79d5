"""The hashes of a work tree's files, remembered so that only files which change are read again."""

import json
import os
import time
from contextlib import suppress

from dibs.model.errors import WrongState
from dibs.snapshots.folders import open_regular, signature
from dibs.snapshots.manifest import FileEntry, shown
from dibs.snapshots.pipe import hash_of

# A file that is younger than this may be written again with no change to its times, which some
# file systems keep in steps of two seconds.
_SETTLED_NS = 3 * 10**9
_TRIES = 3


class HashCache:
    def __init__(self, path: str) -> None:
        self._path = path
        self._known: dict[str, list[int | str]] = {}  # by path: a signature, and then the hash
        self._seen: dict[str, list[int | str]] = {}
        with suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
            self._known = dict(json.load(file))

    def describe(self, root: str, path: str, found: os.stat_result) -> FileEntry:
        """Returns the entry of a regular file, given its path below `root` and its status."""
        known = self._known.get(path)
        if known and known[:-1] == signature(found):
            self._seen[path], digest = known, str(known[-1])
        else:
            began = time.time_ns()
            found, digest = _read(os.path.join(root, path))
            if began - found.st_ctime_ns > _SETTLED_NS:
                self._seen[path] = [*signature(found), digest]
        return FileEntry(path, digest, found.st_size, found.st_mode & 0o777, found.st_mtime_ns)

    def save(self) -> None:
        if self._seen != self._known:
            with suppress(OSError):
                with open(partial := f"{self._path}.{os.getpid()}", "w") as file:
                    file.write(json.dumps(self._seen))
                os.replace(partial, self._path)

    def clear(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)


def _read(path: str) -> tuple[os.stat_result, str]:
    """Returns a file's status and hash. Of a file that only grows, it takes what was there."""
    for _ in range(_TRIES):
        with open_regular(path) as file:
            found = os.fstat(file.fileno())
            digest = hash_of(file, found.st_size).hexdigest()
            if signature(now := os.fstat(file.fileno())) == signature(found):
                return found, digest
            file.seek(0)
            if now.st_size >= found.st_size and hash_of(file, found.st_size).hexdigest() == digest:
                return found, digest
    raise WrongState(f"{shown(path)} keeps changing; let it be finished, or have git ignore it")
