"""Makes, measures and removes one tree. All that a job can reach is done with its own rights."""

import errno
import hashlib
import os
import pwd
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, Any

from dibs.accounts import Account, output_of
from dibs.model.errors import Invalid, NotFound
from dibs.model.text import os_to_wire, printable
from dibs.node.keeper.command import JobAccount
from dibs.snapshots import import_hook
from dibs.snapshots.content import ContentStore, require_room
from dibs.snapshots.folders import open_below, opened_folder, parent_of, sync_below
from dibs.snapshots.manifest import OWN_FOLDER, FileEntry, Manifest, read_manifest
from dibs.snapshots.pipe import Pipe, pieces_of
from dibs.snapshots.results import MANIFEST_FILE, Written, leaves_tree, serve_results, written_in

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_TREE, _MAKING = "tree", ".dibs-making-"


class Tree:
    """A job's tree: the copy on its submitter's disk if this machine has that, or else its own."""

    def __init__(self, trees: str, folder: str, copy: str, account: str | None) -> None:
        self._trees, self._copy, self._account_name = trees, copy, account
        self._account = None if account is None else JobAccount(account)
        # The job's account owns this folder, but cannot replace it.
        self._holder = os.path.join(trees, folder)
        self._own = os.path.join(self._holder, _TREE)

    def build(
        self, store: ContentStore, digest: str, earlier: "Tree | None", resumes: bool = False
    ) -> dict[str, Any]:
        """Makes the tree, unless an earlier attempt has. Returns where it is, and what it is of."""
        is_shared = self._is_shared()
        path = self._copy if is_shared else self._own
        if not is_shared:
            if resumes:
                self._require_files(earlier)
            self._make_holder()
        with self._as_account():
            is_made = os.path.lexists(path) and not self._is_empty(path)
        if not is_made:
            self._make(path, is_shared, store, digest, earlier)
        original = None
        with self._as_account(), suppress(OSError), opened_folder(path) as top:
            with open_below(top, f"{OWN_FOLDER}/original") as file:
                original = os.fsdecode(file.read(4096))
            if os.path.isdir(original):
                original = None
        return {"path": path, "is_shared": is_shared, "absent_original": original}

    def locate(self) -> dict[str, Any]:
        """Returns the fields of a `TreeSurvey` that are known even before the tree is made."""
        is_shared = self._is_shared()
        return {"path": self._copy if is_shared else self._own, "is_shared": is_shared}

    def survey(self) -> dict[str, Any]:
        """Returns the fields of a `TreeSurvey`."""
        if self._is_shared():
            return self.locate()
        with self._as_account():
            written = [(each.size, bool(each.trouble)) for each in self._beside()]
            # Any other error must not pass for an empty tree, which would be removed.
            with suppress(FileNotFoundError, NotADirectoryError), opened_folder(self._own) as top:
                found = written_in(top, self._own, is_shared=False)
                written += [(each.size, bool(each.trouble)) for each in found]
            if not (written or os.path.isdir(self._own)):
                return {}
            size = _size_of(self._holder)
        return {
            "path": self._own,
            "files": len(written),
            "unfetchable": sum(has_trouble for _, has_trouble in written),
            "written": sum(length for length, _ in written),
            "size": size,
        }

    def serve(self, pipe: Pipe) -> None:
        is_shared = self._is_shared()
        with self._as_account():
            pipe.send({"is_shared": is_shared})
            for entry in [] if is_shared else self._beside():
                pipe.send(entry)
            if is_shared or os.path.lexists(self._own):
                serve_results(pipe, self._copy if is_shared else self._own, is_shared)
            else:  # it has yet to be made, or was removed with nothing unfetched in it
                pipe.send(None)

    def remove(self) -> None:
        """Removes the machine's own tree. A copy on the submitter's disk is never removed."""
        if os.path.lexists(self._holder):
            with self._as_account():
                _empty(self._holder)
            os.rmdir(self._holder)

    def _require_files(self, earlier: "Tree | None") -> None:
        with self._as_account():
            if not any(tree and os.path.lexists(tree._own) for tree in (self, earlier)):
                raise NotFound(
                    f"the files that it is to go on from are no longer on {os.uname().nodename}; "
                    "after `dibs discard` of the job that wrote them, a retry starts afresh"
                )

    def _beside(self) -> list[Written]:
        """Returns what a job has written next to its tree, by way of `..`."""
        try:
            names = sorted(os.listdir(self._holder))
        except FileNotFoundError:
            return []
        strays = []
        for name in (name for name in names if name != _TREE and not name.startswith(_MAKING)):
            path = os.path.join(self._holder, name)
            trouble = f"it is outside the snapshot, at {printable(os_to_wire(path))} on its node"
            strays.append(Written(f"../{name}", _size_of(path), trouble=trouble))
        return strays

    def _is_shared(self) -> bool:
        if os.path.lexists(self._holder):
            return False
        with self._as_account(), suppress(OSError):
            found = os.lstat(self._copy)
            return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
        return False

    def _is_empty(self, path: str) -> bool:
        try:
            with opened_folder(path) as folder:
                return not os.listdir(folder)
        except NotADirectoryError:
            raise Invalid(f"its tree {path} has been replaced by a link or a file") from None

    def _make_holder(self) -> None:
        for folder in (os.path.dirname(self._trees), self._trees):
            os.makedirs(folder, 0o700, exist_ok=True)
            if self._account:
                with opened_folder(folder) as opened:
                    if os.fstat(opened).st_uid != 0:
                        raise PermissionError(errno.EPERM, "it belongs to another account", folder)
                    os.fchmod(opened, 0o711)
        os.makedirs(self._holder, 0o700, exist_ok=True)
        if self._account:
            os.chown(self._holder, self._account.uid, self._account.gid)

    def _make(
        self, path: str, is_shared: bool, store: ContentStore, digest: str, earlier: "Tree | None"
    ) -> None:
        """Fills a new folder and gives it the tree's name, so that no job sees half a tree."""
        manifest = read_manifest(encoded := store.encoded_manifest(digest))
        with open(import_hook.__file__, "rb") as file:
            own_files = {
                MANIFEST_FILE: encoded,
                f"{OWN_FOLDER}/sitecustomize.py": file.read(),
                f"{OWN_FOLDER}/original": os.fsencode(manifest.original),
                f"{OWN_FOLDER}/.gitignore": b"*\n",
            }
        with self._as_account():
            require_room(os.path.dirname(path), sum(file.size for file in manifest.files))
            new = tempfile.mkdtemp(prefix=_MAKING, dir=os.path.dirname(path))
        try:
            if is_shared:
                self._borrow_repository(new, manifest)
            with self._as_account(), opened_folder(new) as top:
                self._fill(top, manifest, store, own_files, is_shared)
                paths = [*own_files, *(file.path for file in manifest.files)]
                if earlier and not is_shared and os.path.isdir(earlier._own):
                    paths += _copy_results(earlier._own, top)
                sync_below(top, paths)  # an attempt after a reboot takes the tree as it finds it
                try:
                    os.rename(new, path)
                except OSError as error:  # another job of the sweep, or rank of the gang, was first
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
        finally:
            with self._as_account():
                shutil.rmtree(new, ignore_errors=True)

    def _fill(
        self,
        top: int,
        manifest: Manifest,
        store: ContentStore,
        own_files: dict[str, bytes],
        is_shared: bool,
    ) -> None:
        for folder in (OWN_FOLDER, *manifest.folders):
            os.mkdir(folder, dir_fd=top)
        for name, content in own_files.items():
            with open(os.open(name, _NEW_FILE, 0o644, dir_fd=top), "wb") as file:
                file.write(content)
        for entry in manifest.files:
            with self._as_dibs():
                source = store.open(entry)
            with source:
                is_sound = _copy(source, entry, top) == entry.digest
            if not is_sound:
                with self._as_dibs():
                    raise store.drop(entry)
        for path, target in manifest.links:
            os.symlink(target, path, dir_fd=top)
        for path, target, is_folder in manifest.left_out:
            if is_shared:
                os.symlink(target, path, dir_fd=top)
            elif is_folder:  # a job may expect to write there
                os.mkdir(path, dir_fd=top)

    def _borrow_repository(self, folder: str, manifest: Manifest) -> None:
        """Gives the copy a repository that shares the original's objects, for a job to ask."""
        account = None
        if self._account_name:
            entry = pwd.getpwnam(self._account_name)
            account = Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir)

        def git(*words: str) -> bool:
            return output_of(["git", "-C", folder, *words], account) is not None

        if git("clone", "--quiet", "--shared", "--no-checkout", "--", manifest.original, "."):
            if manifest.branch:
                git("symbolic-ref", "HEAD", manifest.branch)
            if manifest.commit:  # the original may have moved on while the job waited
                git(
                    "update-ref",
                    *([] if manifest.branch else ["--no-deref"]),
                    "HEAD",
                    manifest.commit,
                )
                git("read-tree", "HEAD")

    def _as_account(self) -> AbstractContextManager[None]:
        return self._account.assumed() if self._account else nullcontext()

    @contextmanager
    def _as_dibs(self) -> Iterator[None]:
        """Takes root's rights back within `_as_account`, to reach the store, which no job can."""
        if self._account:
            os.seteuid(0)
        try:
            yield
        finally:
            if self._account:
                os.seteuid(self._account.uid)


def _copy(source: IO[bytes], entry: FileEntry, folder: int) -> str:
    """Writes a new file, and returns its hash. It is a copy, since a job may write to it."""
    hashed = hashlib.sha256()
    with open(os.open(entry.path, _NEW_FILE, 0o600, dir_fd=folder), "wb") as file:
        for piece in pieces_of(source, entry.size):
            hashed.update(piece)
            file.write(piece)
        file.flush()
        os.fchmod(file.fileno(), entry.mode)
        os.utime(file.fileno(), ns=(entry.mtime_ns, entry.mtime_ns))
    return hashed.hexdigest()


def _copy_results(earlier: str, top: int) -> list[str]:
    """Lays what was written in an earlier step's tree over a new one. Returns the files' paths."""
    with opened_folder(earlier) as old:
        results = [e for e in written_in(old, earlier, False) if not (e.trouble or leaves_tree(e))]
        require_room(earlier, sum(entry.size for entry in results))
        for entry in results:
            with parent_of(top, entry.path, create=True) as (folder, name):
                with suppress(FileNotFoundError):
                    try:
                        os.unlink(name, dir_fd=folder)
                    except IsADirectoryError:
                        shutil.rmtree(name, dir_fd=folder)
                if entry.target:
                    os.symlink(entry.target, name, dir_fd=folder)
                    continue
                with open_below(old, entry.path) as source:
                    found = os.fstat(source.fileno())
                    mode = found.st_mode & 0o777
                    _copy(
                        source, FileEntry(name, "", found.st_size, mode, found.st_mtime_ns), folder
                    )
    return [entry.path for entry in results if not entry.target]


def _size_of(path: str) -> int:
    if not stat.S_ISDIR((found := os.lstat(path)).st_mode):
        return found.st_size
    size = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(folder, name)).st_size
    return size


def _empty(holder: str) -> None:
    """Removes all that a folder holds, even what a job has made read-only."""
    os.chmod(holder, 0o700)
    for folder, names, _ in os.walk(holder):
        for path in (os.path.join(folder, name) for name in names):
            if not os.path.islink(path):
                os.chmod(path, 0o700)
    for entry in os.scandir(holder):
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry.path)
        else:
            os.unlink(entry.path)
