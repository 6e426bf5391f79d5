"""A directory's git commit. It is read from the files, since git would slow each submission."""

import os
import re
from contextlib import suppress

_HASH = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"


def find_root(folder: str) -> str | None:
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return folder


def head_commit(root: str) -> str | None:
    """Returns the hash of HEAD, or None before the first commit."""
    own = os.path.join(root, ".git")
    if pointer := _read(own):  # a worktree or a submodule
        own = os.path.join(root, pointer.removeprefix("gitdir:").strip())
    common = os.path.join(own, _read(os.path.join(own, "commondir")))
    head = _read(os.path.join(own, "HEAD"))
    if head.startswith("ref:"):
        ref = head.removeprefix("ref:").strip()
        head = _read(os.path.join(common, ref)) or _packed(common, ref)
    if not head and os.path.isdir(os.path.join(common, "reftable")):
        head = os.fsdecode(git(root, "rev-parse", "--verify", "HEAD") or b"").strip()
    return head if re.fullmatch(_HASH, head) else None


def git(folder: str, *arguments: str) -> bytes | None:
    """Runs git in a folder, and returns its output, or None if it fails."""
    import subprocess

    # These variables, which a git hook has, would point git at another repository.
    misleading = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in misleading}
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            ["git", "-C", folder, *arguments], stderr=subprocess.DEVNULL, env=env
        )
    return None


def _packed(common: str, ref: str) -> str:
    lines = _read(os.path.join(common, "packed-refs")).splitlines()
    return next((line.partition(" ")[0] for line in lines if line.endswith(f" {ref}")), "")


def _read(path: str) -> str:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return os.fsdecode(file.read()).strip()
    return ""
