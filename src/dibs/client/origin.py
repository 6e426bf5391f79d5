"""Adds to a submission where its code came from: a commit, and perhaps a snapshot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dibs.client.checkout import find_root, head_commit
from dibs.model.errors import DibsError, Invalid, Unavailable
from dibs.model.text import os_to_wire, quote, wire_to_os

Body = dict[str, Any]


def commit_of(body: Body) -> Body:
    root = _runs_in_cwd(body) and find_root(wire_to_os(body["cwd"]))
    commit = root and head_commit(root)
    return {"git_root": os_to_wire(root), "git_commit": commit} if root and commit else {}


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
    snapshot = take_snapshot(cwd := wire_to_os(body["cwd"]))
    moved: Body = {"cwd": os_to_wire(snapshot.inside(cwd)), "snapshot_of": body["cwd"]}

    def inside(name: str, value: str) -> str:
        if name != "PYTHONPATH":
            return value
        return os_to_wire(":".join(map(snapshot.inside, wire_to_os(value).split(":"))))

    for field in body.keys() & {"inherited_env", "env"}:
        env = body[field]
        pairs = env.items() if isinstance(env, dict) else (each.split("=", 1) for each in env)
        moved[field] = {name: inside(name, value) for name, value in pairs}
    for word in body.get("command", ()):
        if any(map(snapshot.has_copy_of, map(wire_to_os, (word, word.partition("=")[2])))):
            warn(f"{quote(word)} is the original; a relative path would name the snapshot's copy")
    try:
        yield body | moved, snapshot.discard
    except Unavailable:  # the job may be in all the same
        raise
    except DibsError:
        snapshot.discard()
        raise


@contextmanager
def anew(body: Body, job: Body, snapshot: bool, warn: Callable[[str], None]) -> Iterator[Body]:
    """A retry or an edit, with the commit that is there now, and perhaps a new snapshot."""
    was = {"cwd": job["snapshot_of"] or job["cwd"], "image": job["image"], "target": job["target"]}
    if job["snapshot_of"] and not snapshot and "cwd" not in body:
        yield body
    elif not snapshot:
        yield body | commit_of(was | body)
    elif job["booking"]:
        raise Invalid("a booking runs nothing, so it takes no snapshot")
    else:
        with in_snapshot(was | body, warn) as (moved, _):
            kept = {name: moved[name] for name in moved.keys() & {*body, "cwd", "snapshot_of"}}
            yield kept | commit_of(was | body)


def _runs_in_cwd(body: Body) -> bool:
    away = body.get("image") or body.get("target") in ("kubernetes", "kubeflow", "cloud")
    return "cwd" in body and not away
