"""The list of a snapshot's files. The hash of that list names the snapshot."""

import hashlib
import json
import os
import re
from typing import Any, NamedTuple

from dibs.model.errors import Invalid, TooLarge
from dibs.model.text import os_to_wire, quote
from dibs.model.units import format_size

MOST_BYTES, MOST_FILES = 2**30, 100_000
LARGEST_MANIFEST = 64 * 2**20
# At the top of a job's tree, this folder holds the manifest and the import hook.
OWN_FOLDER = ".dibs-snapshot"
DIGEST = re.compile("[0-9a-f]{64}")

_LONGEST_PATH = 3072  # leaves room for the tree's own path, of the 4096 bytes that Linux takes
_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class FileEntry(NamedTuple):
    path: str
    digest: str
    size: int
    mode: int
    mtime_ns: int


class LinkEntry(NamedTuple):
    path: str
    target: str


class LeftOut(NamedTuple):
    """What is not sent: a path that git ignores, or a link out of the tree."""

    path: str
    target: str  # of the link that stands for it on the submitter's disk
    is_folder: bool


class Manifest(NamedTuple):
    """A snapshot's entries, by their paths below its top."""

    original: str
    commit: str | None
    branch: str | None
    folders: list[str]  # each after its parent
    files: list[FileEntry]
    links: list[LinkEntry]
    left_out: list[LeftOut]

    def encode(self) -> bytes:
        return json.dumps(self._asdict(), separators=(",", ":")).encode()


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_manifest(encoded: bytes) -> Manifest:
    """Decodes a manifest, and refuses one that would put anything outside its tree."""
    try:
        raw = json.loads(encoded)
        manifest = Manifest(
            _typed(raw["original"], str),
            raw["commit"] and _typed(raw["commit"], str),
            raw["branch"] and _typed(raw["branch"], str),
            [_typed(path, str) for path in _typed(raw["folders"], list)],
            [FileEntry(*row) for row in _rows(raw["files"], str, str, int, int, int)],
            [LinkEntry(*row) for row in _rows(raw["links"], str, str)],
            [LeftOut(*row) for row in _rows(raw["left_out"], str, str, bool)],
        )
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Invalid("the snapshot's list of files cannot be read") from None
    _check_values(manifest)
    _check_paths(manifest)
    return manifest


def check_path(path: str) -> str:
    """Refuses a path that is not plainly below the top of a tree, or that is git's own."""
    parts = path.split("/")
    if not _is_name(path) or "" in parts or "." in parts or ".." in parts:
        raise Invalid(f"the path {shown(path)} leaves the snapshot, or is not a plain one")
    # A file that is put in a repository, such as a hook, would run at its owner's next commit.
    if ".git" in path.lower().split("/"):
        raise Invalid(f"the path {shown(path)} is in a repository's own folder")
    return path


def stays_inside(link: str, target: str) -> bool:
    """Whether a link, which lies in a real folder, leads to a place in its own tree.

    A target such as `a/../b` does not count, since `a` may itself be a link.
    """
    if not _is_name(target) or os.path.isabs(target) or os.path.normpath(target) != target:
        return False
    return target.split("/").count("..") <= link.count("/")


def is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def shown(path: str) -> str:
    """Returns a path in quotes, for a message."""
    return quote(os_to_wire(path) if _is_name(path) else ascii(path)[1:-1])


def _is_name(text: str) -> bool:
    """Whether the text is the one spelling of bytes that the system takes for a path."""
    if not text or "\0" in text:
        return False
    try:
        raw = os.fsencode(text)
    except UnicodeError:
        return False
    return len(raw) <= _LONGEST_PATH and (text.isascii() or os.fsdecode(raw) == text)


def _typed(value: object, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(kind)
    return value


def _rows(rows: object, *kinds: type) -> list[list[Any]]:
    if any(tuple(map(type, _typed(row, list))) != kinds for row in _typed(rows, list)):
        raise TypeError(kinds)
    return list(_typed(rows, list))


def _check_values(manifest: Manifest) -> None:
    original, commit, branch, folders, files, links, left_out = manifest
    counts = len(files) + len(links), len(folders), len(left_out)
    if max(counts) > MOST_FILES or sum(file.size for file in files) > MOST_BYTES:
        raise TooLarge(f"a snapshot may hold {format_size(MOST_BYTES)} in {MOST_FILES:,} files")
    is_sound = (
        _is_name(original)
        and os.path.isabs(original)
        and (not commit or _COMMIT.fullmatch(commit))
        and (not branch or (_is_name(branch) and branch.startswith("refs/heads/")))
        and all(_is_name(each.target) for each in left_out)
    )
    if not is_sound:
        raise Invalid("the snapshot names a directory, commit, branch or link that cannot be")
    sizes: dict[str, int] = {}
    for path, digest, size, mode, mtime_ns in files:
        in_range = size >= 0 and 0 <= mode <= 0o777 and abs(mtime_ns) < 2**63
        if not (in_range and DIGEST.fullmatch(digest) and sizes.setdefault(digest, size) == size):
            raise Invalid(f"the snapshot gives {shown(path)} a wrong hash, size, mode or time")


def _check_paths(manifest: Manifest) -> None:
    folders, taken = {""}, {OWN_FOLDER}

    def place(path: str) -> None:
        if check_path(path) in taken:
            raise Invalid(f"the snapshot has {shown(path)} twice")
        if path.rpartition("/")[0] not in folders:
            raise Invalid(f"the path {shown(path)} leaves the snapshot's folders, as by a link")
        taken.add(path)

    for folder in manifest.folders:
        place(folder)
        folders.add(folder)
    for entries in (manifest.files, manifest.links, manifest.left_out):
        for entry in entries:
            place(entry.path)
    for path, target in manifest.links:
        if not stays_inside(path, target):
            raise Invalid(f"the link {shown(path)} leaves the snapshot")
