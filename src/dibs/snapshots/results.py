"""What a job wrote in its tree: finding it, and sending it to whoever fetches."""

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from dibs.model.errors import DibsError, Invalid
from dibs.snapshots.folders import open_below, open_regular, opened_folder, parent_of, signature
from dibs.snapshots.manifest import (
    LARGEST_MANIFEST,
    OWN_FOLDER,
    FileEntry,
    Manifest,
    check_path,
    is_within,
    read_manifest,
    stays_inside,
)
from dibs.snapshots.pipe import PIECE_BYTES, Pipe, hash_of, pieces_of

MANIFEST_FILE = f"{OWN_FOLDER}/manifest"
_FETCH_NICENESS = 10
_AMPLE_CORES = 4  # a fetch keeps up to four processes busy
_REST_SECONDS_PER_PIECE = 0.002
_NOTHING = Manifest("/", None, None, [], [], [], [])


class Written(NamedTuple):
    """A file or a link that is new in a tree, or differs from the snapshot's."""

    path: str
    size: int = 0
    before: str | None = None  # the hash of the snapshot's file, or the target of its link
    target: str | None = None  # if it is a link
    trouble: str | None = None  # why it cannot be fetched


def lower_priority() -> None:
    """Keeps this end of a fetch, which hashes gigabytes, from slowing a job or a hand-over."""
    os.nice(_FETCH_NICENESS)
    if sys.platform == "linux":
        # It then takes no core from another process as it wakes. SCHED_IDLE could starve it.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def written_in(top: int, root: str, is_shared: bool) -> Iterator[Written]:
    """Yields what differs from the snapshot. `top` is the open folder whose path is `root`."""
    manifest = _NOTHING  # if the job has removed its manifest, every file counts
    with suppress(OSError, DibsError), open_below(top, MANIFEST_FILE) as file:
        manifest = read_manifest(b"".join(pieces_of(file, LARGEST_MANIFEST)))
    files, links = {file.path: file for file in manifest.files}, dict(manifest.links)
    links |= {each.path: each.target for each in manifest.left_out}
    ahead = [""]
    while ahead:
        below = ahead.pop()
        try:
            with parent_of(top, f"{below}.") as (folder, _):
                for name in sorted(os.listdir(folder)):
                    path = below + name
                    # On a shared disk, the repository at the top is the one that dibs made.
                    if (
                        name == "__pycache__"
                        or path == OWN_FOLDER
                        or (is_shared and path == ".git")
                    ):
                        continue
                    with suppress(FileNotFoundError):
                        found = os.lstat(name, dir_fd=folder)
                        if name.lower() == ".git":
                            yield Written(path, trouble="a repository's own folder is not fetched")
                        elif stat.S_ISDIR(found.st_mode):
                            ahead.append(f"{path}/")
                        elif stat.S_ISLNK(found.st_mode):
                            if (target := os.readlink(name, dir_fd=folder)) != links.get(path):
                                yield _link(root, path, target, links.get(path))
                        elif stat.S_ISREG(found.st_mode):
                            yield from _if_changed(folder, path, found.st_size, files.get(path))
        except FileNotFoundError:
            continue
        except OSError as error:
            yield Written(below.rstrip("/") or ".", trouble=error.strerror)


def _link(root: str, path: str, target: str, before: str | None) -> Written:
    if os.path.isabs(target) and is_within(os.path.normpath(target), root):
        target = os.path.relpath(target, os.path.dirname(os.path.join(root, path)))
    elif ".." not in target.split("/"):
        target = os.path.normpath(target)
    return Written(path, before=before, target=target)


def _if_changed(folder: int, path: str, size: int, was: FileEntry | None) -> Iterator[Written]:
    # A file's time proves nothing, since a job can set it.
    if was and was.size == size:
        with suppress(OSError), open_regular(os.path.basename(path), folder) as file:
            if hash_of(file, size).hexdigest() == was.digest:
                return
    yield Written(path, size, was.digest if was else None)


def read_written(row: Any) -> Written:
    """Reads an entry of a node's listing, and refuses one whose path leaves the tree."""
    match row:
        case [str(path), int(size), str() | None, str() | None, str() | None as trouble]:
            if trouble is None:
                check_path(path)
            if size >= 0:
                return Written(*row)
    raise Invalid("the list of what the job wrote cannot be read")


def leaves_tree(entry: Written) -> bool:
    return entry.target is not None and not stays_inside(entry.path, entry.target)


def serve_results(pipe: Pipe, root: str, is_shared: bool) -> None:
    """Lists what was written, and then answers lists of requests until an empty one."""
    with opened_folder(root) as top:
        for entry in written_in(top, root, is_shared):
            pipe.send(entry)
        pipe.send(None)
        while requests := pipe.receive():
            for request in requests if isinstance(requests, list) else [None]:
                match request:
                    case [str(path), int(offset)] if offset >= 0:
                        _send_file(pipe, top, check_path(path), offset)
                    case [str(path), None]:
                        _send_file(pipe, top, check_path(path), None)
                    case _:
                        raise Invalid("a request for a file is its path and an offset")


def _rest_after(size: int) -> None:
    """Keeps a fetch from filling a small machine's cores, and with them the queues on its way."""
    if len(os.sched_getaffinity(0)) < _AMPLE_CORES:
        time.sleep(_REST_SECONDS_PER_PIECE * size / PIECE_BYTES)


def _send_file(pipe: Pipe, top: int, path: str, offset: int | None) -> None:
    """Sends a file from an offset, and then its whole hash. Without an offset, only the hash."""
    try:
        file = open_below(top, path)
    except OSError as error:
        return pipe.send({"trouble": error.strerror})
    with file:
        found = os.fstat(file.fileno())
        size = found.st_size
        start = size if offset is None else offset if offset <= size else 0
        pipe.send({"size": size, "start": start, "mode": found.st_mode, "at": found.st_mtime_ns})
        hashed, left = hash_of(file, start), size - start
        for piece in pieces_of(file, left):
            hashed.update(piece)
            pipe.send_bytes(piece)
            left -= len(piece)
            _rest_after(len(piece))
        is_steady = not left and signature(os.fstat(file.fileno())) == signature(found)
        if not (is_steady or left):  # a log that only grows is good as far as it was read
            file.seek(0)
            is_steady = hash_of(file, size).digest() == hashed.digest()
    with open("/dev/zero", "rb") as zeros:  # a file that has shrunk still owes its bytes
        for piece in pieces_of(zeros, left):
            pipe.send_bytes(piece)
    return pipe.send(hashed.hexdigest() if is_steady else None)
