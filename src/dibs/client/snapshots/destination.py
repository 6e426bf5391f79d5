"""The local folder that a fetch writes to. No link in it is followed, and no write is partial."""

import fcntl
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from dibs.client.snapshots.scan import PARTIAL_SUFFIX, note_path
from dibs.model.errors import WrongState
from dibs.snapshots.folders import open_regular, parent_of, signature
from dibs.snapshots.manifest import digest_of, shown
from dibs.snapshots.pipe import hash_of


class Local(NamedTuple):
    """What a path holds here."""

    content: str | None  # a file's hash or a link's target; None for anything else
    size: int
    signature: list[int]


class Incoming(NamedTuple):
    """A file as its node announces it."""

    size: int
    start: int
    mode: int
    mtime_ns: int


class FetchFolder:
    def __init__(self, folder: str, tree: str) -> None:
        """`tree` names the source. What was fetched from it before may be replaced unasked."""
        self.folder, self._top = folder, os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._tree = digest_of(os.fsencode(f"{tree}\0{os.path.realpath(folder)}"))[:32]
        self._journal = note_path(f"{self._tree}.fetched")
        self.fetched_before: dict[str, str] = {}
        with suppress(OSError), open(self._journal, "rb") as lines:
            for line in lines:
                with suppress(ValueError):  # a crash cut it short
                    self.fetched_before.update([json.loads(line)])

    def close(self) -> None:
        os.close(self._top)

    def look_at(self, path: str) -> Local | None:
        """Returns what is at a path, if anything. A link on the way raises NotADirectoryError."""
        with suppress(FileNotFoundError), parent_of(self._top, path) as (folder, name):
            found, content = os.lstat(name, dir_fd=folder), None
            if stat.S_ISLNK(found.st_mode):
                content = os.readlink(name, dir_fd=folder)
            elif stat.S_ISREG(found.st_mode):
                with open_regular(name, folder) as file:
                    content = hash_of(file, found.st_size).hexdigest()
            return Local(content, found.st_size, signature(found))
        return None

    def begun(self, path: str) -> int:
        """Returns how many bytes of a file an earlier fetch has brought."""
        with suppress(OSError), parent_of(self._top, path) as (folder, _):
            return os.lstat(self._partial_name(path), dir_fd=folder).st_size
        return 0

    @contextmanager
    def receiving(self, path: str, file: Incoming) -> Iterator["Arrival"]:
        """Yields a file's partial copy, which stays for the next fetch if this one is cut."""
        name, flags = self._partial_name(path), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        with (
            parent_of(self._top, path, create=True) as (folder, _),
            open(os.open(name, flags, 0o666, dir_fd=folder), "r+b") as partial,
        ):
            try:
                fcntl.flock(partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise WrongState(f"another fetch is writing {shown(path)}") from None
            yield Arrival(partial, file)

    def keep(self, path: str, content: str, was: Local | None) -> bool:
        """Gives a partial copy its name, unless what has that name has changed since `was`."""
        with parent_of(self._top, path) as (folder, name):
            try:
                now = signature(os.lstat(name, dir_fd=folder))
            except FileNotFoundError:
                now = None
            if now is not None and now != (was and was.signature):
                self.drop(path)
                return False
            os.rename(self._partial_name(path), name, src_dir_fd=folder, dst_dir_fd=folder)
            os.fsync(folder)
        self.note(path, content)
        return True

    def drop(self, path: str) -> None:
        with suppress(FileNotFoundError), parent_of(self._top, path) as (folder, _):
            os.unlink(self._partial_name(path), dir_fd=folder)

    def link(self, path: str, target: str, was: Local | None) -> bool:
        self.drop(path)
        with parent_of(self._top, path, create=True) as (folder, _):
            os.symlink(target, self._partial_name(path), dir_fd=folder)
        return self.keep(path, target, was)

    def note(self, path: str, content: str) -> None:
        """Remembers that a path holds what the job wrote."""
        if self.fetched_before.get(path) != content:
            self.fetched_before[path] = content
            with open(self._journal, "a") as journal:
                journal.write(json.dumps([path, content]) + "\n")

    def _partial_name(self, path: str) -> str:
        return f".{digest_of(os.fsencode(self._tree + path))[:16]}{PARTIAL_SUFFIX}"


class Arrival:
    """A file on its way into its partial copy."""

    def __init__(self, partial: IO[bytes], file: Incoming) -> None:
        self._partial, self._file = partial, file

    def write(self, pieces: Iterable[bytes]) -> str:
        """Adds the rest of the file, syncs it, and returns the hash of the whole."""
        partial, file = self._partial, self._file
        partial.truncate(file.start)
        hashed = hash_of(partial, file.start)
        for piece in pieces:
            hashed.update(piece)
            partial.write(piece)
        partial.flush()
        # It has what the umask allows, and may be run by those who may read it if the job's could.
        allowed = os.fstat(partial.fileno()).st_mode & 0o666
        mode = (allowed | allowed >> 2 & 0o111) & (file.mode | 0o600)
        os.fchmod(partial.fileno(), mode)
        os.utime(partial.fileno(), ns=(file.mtime_ns, file.mtime_ns))
        os.fsync(partial.fileno())
        return hashed.hexdigest()
