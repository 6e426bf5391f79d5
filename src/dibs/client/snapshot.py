"""A copy of the working tree, made by its owner, for jobs to run in."""

import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dibs.client.checkout import find_root, git
from dibs.model.errors import Invalid, TooLarge
from dibs.model.text import listing, quote
from dibs.model.units import format_size

MOST_BYTES, MOST_FILES = 2**30, 100_000


class TreeCopy(NamedTuple):
    original: str
    copy: str

    def inside(self, path: str) -> str:
        """Returns where a path of the original is in the copy. Any other path stays as it is."""
        real = os.path.realpath(path) if os.path.isabs(path) else path
        if not is_within(real, self.original):
            return path
        return os.path.normpath(os.path.join(self.copy, os.path.relpath(real, self.original)))

    def add_import_hook(self) -> str | None:
        """Writes the import hook, and returns its folder; None if the tree has no Python."""
        if not any(name.endswith(".py") for _, _, files in os.walk(self.copy) for name in files):
            return None
        folder = Path(tempfile.mkdtemp(prefix=".dibs-", dir=self.copy))
        shutil.copy(Path(__file__).with_name("import_hook.py"), folder / "sitecustomize.py")
        (folder / "original").write_bytes(os.fsencode(self.original))
        (folder / ".gitignore").write_text("*\n")
        return str(folder)

    def discard(self) -> None:
        shutil.rmtree(self.copy, ignore_errors=True)


def take_snapshot(cwd: str) -> TreeCopy:
    """Copies the whole git work tree that holds `cwd` or, outside git, `cwd` itself."""
    cwd, store = os.path.realpath(cwd), _store()
    root = find_root(cwd) or cwd
    name = f"{os.path.basename(root)[:40]}-{time.strftime('%Y%m%d-%H%M%S')}-"
    try:
        if not os.path.isdir(cwd):
            raise Invalid(f"there is no directory {quote(cwd)} here to take a snapshot of")
        copied, linked = _plan(root, cwd, store)
        os.makedirs(store, 0o700, exist_ok=True)
        snapshot = TreeCopy(root, tempfile.mkdtemp(prefix=name, dir=store))
        try:
            _fill(snapshot, copied, linked)
            for folder in (*_folders(root, {*linked, store}), cwd):
                os.makedirs(snapshot.inside(folder), exist_ok=True)
        except BaseException:
            snapshot.discard()
            raise
    except OSError as error:
        raise Invalid(f"cannot take a snapshot of {root} in {store}: {error}") from None
    return snapshot


def _store() -> str:
    """Returns the folder for snapshots. It stays on NFS, unlike a home, so that workers see it."""
    chosen, home = os.environ.get("DIBS_SNAPSHOT_ROOT"), os.environ.get("DIBS_HOME")
    data = os.environ.get("XDG_DATA_HOME", "")
    default = os.path.join(data if os.path.isabs(data) else "~/.local/share", "dibs-trees")
    return os.path.realpath(os.path.expanduser(chosen or (f"{home}/trees" if home else default)))


def _plan(root: str, cwd: str, store: str) -> tuple[list[str], list[str]]:
    """Returns the paths to copy, and those to link."""
    copied: dict[str, int] = {}
    linked, total = [], 0
    for path, ignored in _entries(root, store):
        if ignored and is_within(cwd, path):
            raise Invalid(f"git ignores {quote(cwd)}, so a snapshot would not hold it")
        if ignored:
            linked.append(path)
        elif os.path.lexists(path):  # a tracked file may have been deleted
            found = os.lstat(path)
            if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                copied[path], total = found.st_size, total + found.st_size
        if total > MOST_BYTES or len(copied) > MOST_FILES:
            largest = sorted(copied, key=copied.__getitem__, reverse=True)[:3]
            raise TooLarge(
                f"a snapshot may copy {format_size(MOST_BYTES)} in {MOST_FILES:,} files, and "
                f"{root} has more, such as {listing([os.path.relpath(p, root) for p in largest])}; "
                "have git ignore its data, which is then linked"
            )
    return list(copied), linked


def _entries(root: str, store: str) -> Iterator[tuple[str, bool]]:
    """Yields each path of the tree, and whether git ignores it."""
    if not os.path.exists(os.path.join(root, ".git")):
        for entry in os.scandir(root):
            if not entry.is_dir(follow_symlinks=False):
                yield entry.path, False
            elif entry.name != "__pycache__" and entry.path != store:
                yield from _entries(entry.path, store)
        return
    is_real = cache(lambda folder: os.path.realpath(folder) == folder)
    for path in _listed(root, "--cached", "--others"):
        # A tracked folder may have been moved away, and a link left in its place.
        if is_within(path, store) or not is_real(os.path.dirname(path)):
            continue
        if os.path.islink(path) or not os.path.isdir(path):
            yield path, False
        elif os.path.exists(os.path.join(path, ".git")):
            yield from _entries(path, store)
    last = None
    for path in _listed(root, "--others", "--ignored", "--directory"):
        # git lists a folder that holds only ignored files, and then those files as well.
        if "__pycache__" not in path.split("/") and not (last and is_within(path, last)):
            yield (last := path), True


def _folders(root: str, left_out: set[str]) -> Iterator[str]:
    """Yields every folder, since git lists no empty one, though a job may expect to write there."""
    for folder, names, _ in os.walk(root):
        yield folder
        names[:] = [
            name
            for name in names
            if name not in (".git", "__pycache__") and os.path.join(folder, name) not in left_out
        ]


def _listed(root: str, *which: str) -> list[str]:
    if (names := git(root, "ls-files", "-z", "--exclude-standard", *which)) is None:
        raise Invalid(f"git cannot list the files of {root}; `git status` there should say why")
    paths = {
        os.path.join(root, os.fsdecode(name).rstrip("/")) for name in names.split(b"\0") if name
    }
    return sorted(paths, key=lambda path: path.split("/"))


def _fill(snapshot: TreeCopy, copied: list[str], linked: list[str]) -> None:
    original, copy = snapshot
    # A repository of its own, sharing the objects, lets a job ask git about the code that it runs.
    if git(copy, "clone", "--quiet", "--shared", "--no-checkout", original, ".") is not None:
        git(copy, "read-tree", "HEAD")

    def room_for(path: str) -> str:
        there = os.path.join(copy, os.path.relpath(path, original))
        os.makedirs(os.path.dirname(there), exist_ok=True)
        return there

    for path in copied:
        if os.path.islink(path):
            os.symlink(_target_of(path, original), room_for(path))
        else:
            shutil.copy2(path, room_for(path))
    for path in linked:
        # git may ignore a link, and not the code that it leads to.
        os.symlink(_target_of(path, original) if os.path.islink(path) else path, room_for(path))


def _target_of(link: str, root: str) -> str:
    """Returns where a link's copy leads: within the copy, if the link ends within the tree."""
    folder = os.path.dirname(link)
    target = os.path.normpath(os.path.join(folder, os.readlink(link)))
    for path in (target, os.path.realpath(link)):
        if is_within(path, root):
            return os.path.relpath(path, folder)
    return target


def is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")
