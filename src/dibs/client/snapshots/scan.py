"""Lists a working tree for a snapshot, and makes the folder that marks the submitter's disk."""

import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dibs.client.checkout import find_root, git, head_commit
from dibs.client.snapshots.hashes import HashCache
from dibs.model.errors import Invalid, TooLarge
from dibs.model.text import listing, quote
from dibs.model.units import format_size
from dibs.snapshots.manifest import (
    MOST_BYTES,
    MOST_FILES,
    OWN_FOLDER,
    LeftOut,
    LinkEntry,
    Manifest,
    digest_of,
    is_within,
)

# The name of a file that is being fetched ends in this.
PARTIAL_SUFFIX = ".dibs-partial"
_UNUSED_KEPT_SECONDS = 90 * 86400
_NAME_OF_A_COPY = re.compile(r"-\d{8}-\d{6}-\w{8}\Z")


class TreeCopy(NamedTuple):
    """A snapshot. Its `copy` is empty until a job starts on a machine that finds it."""

    original: str
    copy: str
    manifest: Manifest

    def inside(self, path: str) -> str:
        """Returns where a path of the original is in the copy. Any other path stays as it is."""
        real = os.path.realpath(path) if os.path.isabs(path) else path
        if not is_within(real, self.original):
            return path
        return os.path.normpath(os.path.join(self.copy, os.path.relpath(real, self.original)))

    def discard(self) -> None:
        with suppress(OSError):
            os.rmdir(self.copy)


def take_snapshot(cwd: str) -> TreeCopy:
    """Takes the whole git work tree that holds `cwd` or, outside git, `cwd` itself."""
    cwd, store = os.path.realpath(cwd), _store()
    root = find_root(cwd) or cwd
    name = f"{os.path.basename(root)[:40]}-{time.strftime('%Y%m%d-%H%M%S')}-"
    try:
        if not os.path.isdir(cwd):
            raise Invalid(f"there is no directory {quote(cwd)} here to take a snapshot of")
        manifest = _list(root, store, hashes_of(root))
        for each in manifest.left_out:
            if is_within(cwd, os.path.join(root, each.path)):
                raise Invalid(f"git ignores {quote(cwd)}, so a snapshot would not hold it")
        _remove_unused(store)
        return TreeCopy(root, tempfile.mkdtemp(prefix=name, dir=store), manifest)
    except OSError as error:
        raise Invalid(f"cannot take a snapshot of {root} in {store}: {error}") from None


def hashes_of(root: str) -> HashCache:
    return HashCache(note_path(digest_of(os.fsencode(root))[:32]))


def note_path(name: str) -> str:
    """Returns the path of a file in which this account's clients remember something."""
    os.makedirs(store := _store(), 0o700, exist_ok=True)
    # Several accounts may have one DIBS_SNAPSHOT_ROOT, and notes decide what a fetch replaces.
    os.makedirs(notes := os.path.join(store, f".notes-{os.geteuid()}"), 0o700, exist_ok=True)
    if not stat.S_ISDIR((found := os.lstat(notes)).st_mode) or _is_anothers(found, store):
        raise Invalid(f"{quote(notes)} is not a folder of your own; set DIBS_SNAPSHOT_ROOT")
    return os.path.join(notes, name)


def _is_anothers(found: os.stat_result, store: str) -> bool:
    """Whether a third account owns it. Some mounts give all files one owner, the store's too."""
    return found.st_uid not in (os.geteuid(), os.stat(store).st_uid)


def _store() -> str:
    """Returns the folder for copies. It stays on NFS, unlike a home, so that workers see it."""
    chosen, home = os.environ.get("DIBS_SNAPSHOT_ROOT"), os.environ.get("DIBS_HOME")
    data = os.environ.get("XDG_DATA_HOME", "")
    default = os.path.join(data if os.path.isabs(data) else "~/.local/share", "dibs-trees")
    return os.path.realpath(os.path.expanduser(chosen or (f"{home}/trees" if home else default)))


def _remove_unused(store: str) -> None:
    """Removes old notes, and old copies that no machine has filled, as a laptop's all are."""
    copies = [entry for entry in os.scandir(store) if _NAME_OF_A_COPY.search(entry.name)]
    for entries, remove in ((copies, os.rmdir), (os.scandir(note_path("")), os.unlink)):
        for entry in entries:
            with suppress(OSError):
                if time.time() - entry.stat().st_mtime > _UNUSED_KEPT_SECONDS:
                    remove(entry.path)


def _list(root: str, store: str, hashes: HashCache) -> Manifest:
    commit = head_commit(root) if os.path.exists(os.path.join(root, ".git")) else None
    head = os.fsdecode(git(root, "symbolic-ref", "-q", "HEAD") or b"").strip() if commit else ""
    manifest = Manifest(
        root, commit, head if head.startswith("refs/heads/") else None, [], [], [], []
    )
    regular: dict[str, os.stat_result] = {}
    total = 0
    for path, found, is_ignored in _entries(root, "", store, set()):
        whole = os.path.join(root, path)
        if stat.S_ISLNK(found.st_mode):
            # git may ignore a link, and not the code that it leads to.
            if os.path.isabs(target := _target_of(whole, root)):
                manifest.left_out.append(LeftOut(path, target, is_folder=False))
            else:
                manifest.links.append(LinkEntry(path, target))
        elif is_ignored:
            manifest.left_out.append(LeftOut(path, whole, stat.S_ISDIR(found.st_mode)))
        elif stat.S_ISDIR(found.st_mode):
            manifest.folders.append(path)
        elif stat.S_ISREG(found.st_mode):
            regular[path], total = found, total + found.st_size
        if total > MOST_BYTES or max(len(regular), len(manifest.folders)) > MOST_FILES:
            largest = sorted(regular, key=lambda name: -regular[name].st_size)[:3]
            raise TooLarge(
                f"a snapshot may hold {format_size(MOST_BYTES)} in {MOST_FILES:,} files, and "
                f"{root} has more, such as {listing(largest)}; have git ignore its data"
            )
    for path, found in regular.items():
        with suppress(FileNotFoundError):
            manifest.files.append(hashes.describe(root, path, found))
    hashes.save()
    return manifest


def _entries(
    root: str, below: str, store: str, ignored: set[str]
) -> Iterator[tuple[str, os.stat_result, bool]]:
    """Yields each path under a folder, a parent first, with its status and whether git ignores it.

    `below` is the folder's path from `root`, with a slash at its end unless it is empty.
    """
    folder = os.path.join(root, below)
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    if any(entry.name == ".git" for entry in entries):
        ignored.update(below + path for path in _ignored_in(folder))
    for entry in entries:
        name, path = entry.name, below + entry.name
        is_own = path == OWN_FOLDER or name.endswith(PARTIAL_SUFFIX) or entry.path == store
        if is_own or name == "__pycache__" or name.lower() == ".git":
            continue
        with suppress(FileNotFoundError):
            found = entry.stat(follow_symlinks=False)
            yield path, found, path in ignored
            if stat.S_ISDIR(found.st_mode) and path not in ignored:
                yield from _entries(root, f"{path}/", store, ignored)


def _ignored_in(root: str) -> set[str]:
    which = "--exclude-standard", "--others", "--ignored", "--directory"
    if (names := git(root, "ls-files", "-z", *which)) is None:
        raise Invalid(f"git cannot list the files of {root}; `git status` there should say why")
    return {name.rstrip("/") for name in os.fsdecode(names).split("\0") if name}


def _target_of(link: str, root: str) -> str:
    """Returns where a link's copy leads: by a relative path, if the link ends within the tree."""
    folder = os.path.dirname(link)
    target = os.path.normpath(os.path.join(folder, os.readlink(link)))
    for path in (target, os.path.realpath(link)):
        if is_within(path, root):
            return os.path.relpath(path, folder)
    return target
