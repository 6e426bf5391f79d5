"""One user's snapshots on one machine: their manifests, and each file's bytes under its hash.

No two users share a store, so naming a hash tells nobody anything of another's files.
"""

import fcntl
import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from dibs.home import sync_folder
from dibs.model.errors import Invalid, NotFound, TooLarge
from dibs.model.size_limits import ENVIRONMENT_KEPT_DAYS
from dibs.model.units import format_size
from dibs.snapshots.folders import opened_folder, sync_below
from dibs.snapshots.manifest import FileEntry, Manifest, read_manifest, shown
from dibs.snapshots.pipe import hash_of

_DAY_SECONDS = 86400
# A job can be retried for that long after its end, and its snapshot is renewed once an hour.
_KEPT_SECONDS = (ENVIRONMENT_KEPT_DAYS + 1) * _DAY_SECONDS
# A snapshot that is newer than this is not removed to make room: its job may be on its way.
_NEW_SECONDS = 600
_BLOCK_BYTES = 4096
_SPARE_BYTES = 256 * 2**20
_UNFINISHED = ".unfinished"


class ContentStore:
    def __init__(self, root: str, user_id: int) -> None:
        self._root, self._path = root, os.path.join(root, str(user_id))
        self._files, self._manifests, self._partial = (
            os.path.join(self._path, name) for name in ("files", "manifests", "partial")
        )
        self._resumed: dict[str, IO[bytes]] = {}  # the partial files that it has locked, by hash
        self._unsynced: list[str] = []

    def renew(self, digest: str) -> bool:
        """Marks a snapshot as just used. Returns whether the store has all of it."""
        try:
            os.utime(os.path.join(self._manifests, digest))
        except FileNotFoundError:
            return False
        return True

    def encoded_manifest(self, digest: str) -> bytes:
        try:
            with open(os.path.join(self._manifests, digest), "rb") as file:
                return file.read()
        except FileNotFoundError:
            raise _gone() from None

    def open(self, file: FileEntry) -> IO[bytes]:
        try:
            return open(self._place_of(file.digest), "rb", buffering=0)
        except FileNotFoundError:
            raise self.drop(file) from None

    def drop(self, file: FileEntry) -> NotFound:
        """Removes a file that is damaged, so that it is sent anew. Returns the error to raise."""
        with self._locked():
            with suppress(FileNotFoundError):
                os.unlink(self._place_of(file.digest))
            for name, _, sizes in self._snapshots():
                if file.digest in sizes:
                    os.unlink(os.path.join(self._manifests, name))
        return _gone()

    def begin(
        self, digest: str, encoded: bytes, limit: int, in_use: Collection[str]
    ) -> list[tuple[FileEntry, int]]:
        """Takes a manifest. Returns the files that are lacking, with how much of each has come."""
        manifest = read_manifest(encoded)
        with self._locked():
            lacking = self._lacking(manifest)
            needed = _room_for([len(encoded), *(file.size for file in lacking)])
            if self.used() + needed > limit:
                self._make_room(manifest, len(encoded), limit, in_use)
            require_room(self._path, needed)
            # From here on a sweep spares the files that it names.
            with open(os.path.join(self._manifests, digest + _UNFINISHED), "wb") as file:
                file.write(encoded)
                file.flush()
                os.fsync(file.fileno())
            self._lock_partial_files({file.digest for file in lacking})
        return [(file, min(self._begun(file.digest), file.size)) for file in lacking]

    def add(self, file: FileEntry, offset: int, pieces: Iterable[bytes]) -> None:
        """Stores the rest of a file. It gets its name only if the whole has the right hash."""
        partial = self._resumed.pop(file.digest, None) or self._new_partial_file(file.digest)
        with partial:
            partial.truncate(offset)
            hashed = hash_of(partial, offset)
            for piece in pieces:
                hashed.update(piece)
                partial.write(piece)
            if hashed.hexdigest() != file.digest:
                os.unlink(partial.name)
                raise Invalid(f"{shown(file.path)} arrived with another hash than the one stated")
            partial.flush()
            os.rename(partial.name, self._place_of(file.digest))
        self._unsynced.append(file.digest)

    def finish(self, digest: str) -> None:
        """Marks a snapshot as whole, once its new files would survive a power cut."""
        with opened_folder(self._files) as folder:
            sync_below(folder, self._unsynced)
        path = os.path.join(self._manifests, digest)
        with self._locked(), suppress(FileNotFoundError):  # an equal upload has finished first
            os.rename(path + _UNFINISHED, path)
            os.utime(path)
        sync_folder(self._manifests)

    def sweep(self, in_use: Collection[str]) -> None:
        """Removes abandoned uploads, snapshots that are long unused, and files that none names."""
        now, named = time.time(), set[str]()
        with self._locked():
            for digest in in_use:
                self.renew(digest)
            for name, used_at, sizes in self._snapshots():
                if now - used_at > (_DAY_SECONDS if name.endswith(_UNFINISHED) else _KEPT_SECONDS):
                    os.unlink(os.path.join(self._manifests, name))
                else:
                    named.update(sizes)
            self._remove_all_but(named)

    def used(self) -> int:
        """Returns the bytes that the store takes."""
        sizes = []
        for folder in (self._files, self._manifests, self._partial):
            with suppress(FileNotFoundError), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        sizes.append(entry.stat().st_size)
        return _room_for(sizes)

    def _place_of(self, digest: str) -> str:
        return f"{self._files}/{digest}"

    def _lacking(self, manifest: Manifest) -> list[FileEntry]:
        def has(file: FileEntry) -> bool:
            try:
                return os.path.getsize(self._place_of(file.digest)) == file.size
            except FileNotFoundError:
                return False

        return [file for file in {f.digest: f for f in manifest.files}.values() if not has(file)]

    def _make_room(self, new: Manifest, own_size: int, limit: int, in_use: Collection[str]) -> None:
        """Removes unused snapshots, oldest first, until the new one fits within the limit."""
        sizes = {file.digest: file.size for file in new.files}
        uses, spare, total = Counter(sizes.keys()), [], _room_for([own_size])
        for name, used_at, its_sizes in self._snapshots():
            sizes |= its_sizes
            uses.update(its_sizes.keys())
            room = _room_for([os.path.getsize(os.path.join(self._manifests, name))])
            total += room
            if name not in in_use and time.time() - used_at > _NEW_SECONDS:
                spare.append((used_at, name, room))
        total += _room_for(sizes.values())
        removed = []
        for _, name, room in sorted(spare):
            if total <= limit:
                break
            digests = self._sizes_in(name).keys()
            uses.subtract(digests)
            total -= room + _room_for(sizes[each] for each in digests if not uses[each])
            removed.append(name)
        if total > limit:
            raise TooLarge(
                f"with those of your unfinished and newest jobs, this snapshot would take "
                f"{format_size(total)}, and max_snapshot_storage is {format_size(limit)}; have git "
                "ignore large files, or wait for jobs to end"
            )
        for name in removed:
            os.unlink(os.path.join(self._manifests, name))
        self._remove_all_but(+uses)

    def _snapshots(self) -> Iterator[tuple[str, float, dict[str, int]]]:
        """Yields each manifest's name, its last use, and the sizes of its files by hash."""
        for name in os.listdir(self._manifests):
            yield name, os.path.getmtime(os.path.join(self._manifests, name)), self._sizes_in(name)

    def _sizes_in(self, name: str) -> dict[str, int]:
        try:
            return {f.digest: f.size for f in read_manifest(self.encoded_manifest(name)).files}
        except Invalid:  # a crash or a full disk cut it short
            return {}

    def _remove_all_but(self, digests: Collection[str]) -> None:
        for folder in (self._files, self._partial):
            for name in os.listdir(folder):
                if name.partition(".")[0] not in digests:
                    with suppress(FileNotFoundError):
                        os.unlink(os.path.join(folder, name))

    def _lock_partial_files(self, digests: Collection[str]) -> None:
        """Takes over what earlier uploads began, unless they are still at it."""
        for name in os.listdir(self._partial):
            if (digest := name.partition(".")[0]) in digests and digest not in self._resumed:
                with suppress(BlockingIOError, FileNotFoundError), ExitStack() as unless_locked:
                    path = os.path.join(self._partial, name)
                    file = unless_locked.enter_context(open(path, "r+b"))
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.stat(path)  # its upload may have ended between the opening and the lock
                    self._resumed[digest] = file
                    unless_locked.pop_all()

    def _begun(self, digest: str) -> int:
        return os.fstat(self._resumed[digest].fileno()).st_size if digest in self._resumed else 0

    def _new_partial_file(self, digest: str) -> IO[bytes]:
        path = os.path.join(self._partial, f"{digest}.{secrets.token_hex(4)}")
        with self._locked():
            file = open(path, "x+b")  # noqa: SIM115 - the caller closes it
            fcntl.flock(file, fcntl.LOCK_EX)
        return file

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not os.path.isdir(self._partial):
            for folder in (
                os.path.dirname(self._root),
                self._root,
                self._path,
                self._files,
                self._manifests,
                self._partial,
            ):
                os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.path.join(self._path, "lock"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def require_room(folder: str, size: int) -> None:
    """Refuses to take a disk's last room, which the queue and its logs need."""
    if size + _SPARE_BYTES > (free := shutil.disk_usage(folder).free):
        raise TooLarge(
            f"the snapshot needs {format_size(size)}, and {os.uname().nodename} has only "
            f"{format_size(free)} free, of which it keeps {format_size(_SPARE_BYTES)}"
        )


def _room_for(sizes: Iterable[int]) -> int:
    return sum(max(size, _BLOCK_BYTES) for size in sizes)


def _gone() -> NotFound:
    return NotFound("its snapshot is no longer stored; `dibs retry JOB --snapshot` takes a new one")
