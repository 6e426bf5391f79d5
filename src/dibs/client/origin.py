"""Adds to a submission where its code came from: a commit, and perhaps a snapshot."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dibs.client import groups
from dibs.client.checkout import find_root, head_commit
from dibs.client.connection import Connection
from dibs.client.surroundings import check_cwd, in_image, surroundings
from dibs.model.errors import DibsError, Invalid, Unavailable
from dibs.model.text import listing, os_to_wire, quote, wire_to_os

if TYPE_CHECKING:
    from dibs.client.snapshots.scan import TreeCopy

Body = dict[str, Any]


def commit_of(body: Body) -> Body:
    root = _runs_in_cwd(body) and find_root(wire_to_os(body["cwd"]))
    commit = root and head_commit(root)
    return {"git_root": os_to_wire(root), "git_commit": commit} if root and commit else {}


@contextmanager
def in_snapshot(
    connection: Connection,
    body: Body,
    warn: Callable[[str], None],
    commands: Sequence[Sequence[str]] = (),
) -> Iterator[tuple[Body, Callable[[], None]]]:
    """Uploads a snapshot, and yields the submission pointed at it and a function that discards it.

    A refusal that is raised discards it too. `commands` are those of the jobs that a retry or an
    edit starts from.
    """
    from dibs.client.snapshots.transfers import upload_snapshot

    if not _runs_in_cwd(body):
        raise Invalid(
            "a snapshot is of a directory here, and this job does not run in one; it goes "
            "neither to a Pod nor to the cloud"
        )
    env = body.get("env")
    texts = [*body.get("command", ()), *(env.values() if isinstance(env, dict) else ())]
    if not all(isinstance(text, str) for text in texts):
        raise Invalid("the words of a command and the values of variables must be text")
    cwd, dry_run = wire_to_os(body["cwd"]), bool(body.get("dry_run"))
    snapshot, digest = upload_snapshot(connection, cwd, warn, dry_run)
    try:
        moved = _pointed_at(snapshot, body, cwd, commands or _commands_in(body), warn)
        yield body | moved | {"snapshot_sent": _describe(snapshot, digest)}, snapshot.discard
        if dry_run:
            snapshot.discard()
    except Unavailable:  # the job may be in all the same
        raise
    except DibsError:
        snapshot.discard()
        raise


@contextmanager
def anew(
    connection: Connection, body: Body, found: Body, snapshot: bool, warn: Callable[[str], None]
) -> Iterator[Body]:
    """Yields the body of a retry or an edit, with today's commit and perhaps a new snapshot."""
    check_cwd(connection, body, job := groups.described(connection, found))
    was = {"cwd": job["snapshot_of"] or job["cwd"], "image": job["image"], "target": job["target"]}
    if job["snapshot_of"] and not snapshot and "cwd" not in body:
        yield body
    elif not snapshot:
        yield body | commit_of(was | body)
    elif job["booking"]:
        raise Invalid("a booking runs nothing, so it takes no snapshot")
    else:
        is_group = groups.is_group(found)
        jobs = groups.members(connection, found["group_id"], None) if is_group else [job]
        with in_snapshot(connection, was | body, warn, [j["command"] for j in jobs]) as (moved, _):
            kept = {k: v for k, v in moved.items() if k in body or k not in ("image", "target")}
            yield kept | commit_of(was | body)


def with_environment(connection: Connection, body: Body, found: Body) -> Body:
    """Returns the body of a retry, with this process's environment if the job's own is erased."""
    job = found
    if groups.is_group(found):  # its oldest job stands for all, as the likeliest to have lost it
        to_retry = groups.members(connection, found["group_id"], 1, status=["failed", "cancelled"])
        if not to_retry:
            return body
        job = to_retry[0]
    detail = groups.described(connection, job)
    if detail["has_environment"] or detail["user_id"] != connection.get("/api/v1/me")["id"]:
        return body
    return surroundings() | body


def _commands_in(body: Body) -> list[list[str]]:
    """Returns a submission's command, or that of the config which it carries."""
    from dibs.configs import CONFIG_FILE, TrainingConfig

    if "command" in body:
        return [["sh", "-c", *body["command"]] if body.get("shell") else body["command"]]
    config = body.get("config_files", {}).get(CONFIG_FILE, "{}")
    return [TrainingConfig(config, "the config").command or []]


def _pointed_at(
    snapshot: "TreeCopy",
    body: Body,
    cwd: str,
    commands: Sequence[Sequence[str]],
    warn: Callable[[str], None],
) -> Body:
    """Returns the fields that make a job run the copy."""
    from dibs.client.snapshots.paths import Redirection
    from dibs.snapshots.manifest import OWN_FOLDER

    # Any index will do to find the files of an array, as in conf/{index}.yaml.
    sweep = {"index": ["*"]} if body.get("array") else {}
    paths = Redirection(snapshot, cwd, sweep | body.get("sweep", {}))
    words: dict[str, str] = {}
    for command in commands:
        changed = map(os_to_wire, paths.command([wire_to_os(word) for word in command]))
        words |= {old: new for old, new in zip(command, changed, strict=True) if new != old}
    moved: Body = {"cwd": os_to_wire(snapshot.inside(cwd)), "snapshot_of": body["cwd"]}
    for field in body.keys() & {"inherited_env", "env"}:
        env = body[field]
        pairs = env.items() if isinstance(env, dict) else (each.split("=", 1) for each in env)
        moved[field] = {k: os_to_wire(paths.variable(k, wire_to_os(v))) for k, v in pairs}
    # A file that the job is meant to write looks like an input once an earlier run has left it.
    if named := list(dict.fromkeys(paths.moved)):
        shown = listing([quote(os_to_wire(path)) for path in named], most=3)
        warn(f"the job gets the snapshot's copy of {shown}")
    has_python = any(file.path.endswith(".py") for file in snapshot.manifest.files)
    hook = os_to_wire(f"{snapshot.copy}/{OWN_FOLDER}") if has_python else None
    return moved | {"snapshot_words": words, "import_hook": hook}


def _describe(snapshot: "TreeCopy", digest: str) -> dict[str, str]:
    """Returns the field `snapshot_sent`."""
    # Data is missed sooner than a tool's cache is, so hidden names come last.
    entries = sorted(snapshot.manifest.left_out, key=lambda each: "/." in f"/{each.path}")
    names = [os_to_wire(each.path) + ("/" if each.is_folder else "") for each in entries]
    return {
        "digest": digest,
        "original": os_to_wire(snapshot.original),
        "copy": os_to_wire(snapshot.copy),
        "left_out": listing(names, most=8),
    }


def _runs_in_cwd(body: Body) -> bool:
    return "cwd" in body and not in_image(body) and body.get("target") != "cloud"
