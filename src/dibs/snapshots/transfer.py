"""Brings a snapshot to a store that may have most of it: a client's to the server, and on."""

from collections.abc import Callable, Collection
from typing import IO

from dibs.model.errors import Invalid, WrongState
from dibs.snapshots.content import ContentStore
from dibs.snapshots.manifest import FileEntry, digest_of, shown
from dibs.snapshots.pipe import Pipe, hash_of, pieces_of


class FileChanged(WrongState):
    """A file no longer has the bytes that its manifest states."""

    def __init__(self, file: FileEntry) -> None:
        super().__init__(f"{shown(file.path)} changed while it was read")
        self.file = file


def send_snapshot(
    pipe: Pipe,
    encoded: bytes,
    files: Callable[[], list[FileEntry]],
    open_file: Callable[[FileEntry], IO[bytes]],
    announce: Callable[[int, int], None] = lambda count, size: None,
) -> None:
    """Sends what the other end lacks. `announce` is first told how many files and bytes that is."""
    if pipe.receive() is True:
        return
    pipe.send_bytes(encoded)
    by_digest = {file.digest: file for file in files()}
    try:
        wanted = [(by_digest[digest], offset) for digest, offset in pipe.receive()]
    except (KeyError, TypeError, ValueError):
        raise Invalid("the other end asked for a file that the snapshot lacks") from None
    if not all(isinstance(offset, int) and 0 <= offset <= file.size for file, offset in wanted):
        raise Invalid("the other end asked for a part of a file that the file lacks")
    announce(len(wanted), sum(file.size - offset for file, offset in wanted))
    for file, offset in wanted:
        with open_file(file) as source:
            hashed, held_back = hash_of(source, offset), None
            for piece in pieces_of(source, file.size - offset):
                if held_back:
                    pipe.send_bytes(held_back)
                hashed.update(held_back := piece)
        # The last piece goes only after this check, so the other end refuses nothing unexplained.
        if hashed.hexdigest() != file.digest:
            raise FileChanged(file)
        if held_back:
            pipe.send_bytes(held_back)
    pipe.receive()


def receive_snapshot(
    pipe: Pipe, store: ContentStore, digest: str, limit: int, in_use: Collection[str]
) -> None:
    """Stores a snapshot. What arrives before a cut is kept, and is not asked for again."""
    pipe.send(is_whole := store.renew(digest))
    if is_whole:
        return
    if digest_of(encoded := pipe.receive_bytes()) != digest:
        raise Invalid("the snapshot's list of files arrived with another hash than the one stated")
    wanted = store.begin(digest, encoded, limit, in_use)
    pipe.send([(file.digest, offset) for file, offset in wanted])
    for file, offset in wanted:
        store.add(file, offset, pipe.receive_pieces(file.size - offset))
    store.finish(digest)
    pipe.send(True)
