"""Adds to a submission where its code came from: a commit, and perhaps a snapshot."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dibs.client.checkout import find_root, head_commit
from dibs.model.errors import DibsError, Invalid, Unavailable
from dibs.model.text import bytes_to_wire, quote, wire_to_bytes

Body = dict[str, Any]


def commit_of(body: Body) -> Body:
    root = _runs_in_cwd(body) and find_root(_native(body["cwd"]))
    commit = root and head_commit(root)
    return {"git_root": _wire(root), "git_commit": commit} if root and commit else {}


@contextmanager
def in_snapshot(
    body: Body, warn: Callable[[str], None]
) -> Iterator[tuple[Body, Callable[[], None] | None]]:
    """The submission, pointed at a new copy, and what discards that. So does a raised refusal."""
    from dibs.client.snapshot import take_snapshot

    if not _runs_in_cwd(body):
        raise Invalid("a snapshot is of a directory here, and this job does not run in one")
    if body.get("dry_run"):
        yield body, None
        return
    snapshot = take_snapshot(cwd := _native(body["cwd"]))
    moved = {"cwd": _wire(snapshot.inside(cwd)), "snapshot_of": body["cwd"]}
    if search_path := (env := body.get("inherited_env", {})).get("PYTHONPATH"):
        entries = map(snapshot.inside, _native(search_path).split(":"))
        moved["inherited_env"] = env | {"PYTHONPATH": _wire(":".join(entries))}
    for word in body.get("command", ()):
        if snapshot.has_copy_of(_native(word)):
            warn(f"{quote(word)} is the original; a relative path would name the snapshot's copy")
    try:
        yield body | moved, snapshot.discard
    except Unavailable:  # the job may be in all the same
        raise
    except DibsError:
        snapshot.discard()
        raise


def _runs_in_cwd(body: Body) -> bool:
    away = body.get("image") or body.get("target") in ("kubernetes", "kubeflow", "cloud")
    return "cwd" in body and not away


def _native(text: str) -> str:
    return os.fsdecode(wire_to_bytes(text))


def _wire(path: str) -> str:
    return bytes_to_wire(os.fsencode(path))
