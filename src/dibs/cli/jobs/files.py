"""`dibs files` and `dibs discard`: what jobs with a snapshot have left on nodes."""

import time
from contextlib import suppress
from typing import Any

import click

from dibs.cli.common import JOB, confirm, connect, examples, force_option, format_option
from dibs.cli.output import line, print_json, print_table, say
from dibs.client import groups
from dibs.client.connection import Connection
from dibs.model.errors import DibsError
from dibs.model.text import plural
from dibs.model.units import describe_size

# A node looks at a tree just after its job has ended.
_SURVEY_SECONDS, _PAUSE_SECONDS = 2.0, 0.1
_STATES = {"in_use": "in use", "unknown": "not looked at", "unfetched": "not fetched"}


@click.command()
@click.option("--all-users", is_flag=True, help="Everyone's. For admins.")
@format_option()
@examples("dibs files")
def files(all_users: bool, as_json: bool) -> None:
    """List what your jobs with a snapshot have left on nodes, and the space that it takes."""
    reply = connect().get("/api/v1/files", all_users=all_users)
    if as_json:
        return print_json(reply)
    rows = [
        [
            tree["job_id"],
            tree["user"],
            _node(tree),
            _STATES.get(tree["state"], tree["state"]),
            _written(tree),
            "" if tree["bytes"] is None else describe_size(tree["bytes"]),
        ]
        for tree in reply["trees"]
    ]
    if rows:
        print_table(["JOB", "USER", "NODE", "STATE", "WROTE", "TAKES"], rows)
    else:
        line("No job has files on a node's own disk.")
    limit = describe_size(reply["max_snapshot_storage"])
    taken = describe_size(reply["snapshot_bytes"])
    return line(f"Snapshots take {taken} on the server; each user's may take {limit}.")


@click.command()
@click.argument("jobs", nargs=-1, required=True, type=JOB, metavar="JOB...")
@force_option
@format_option()
@examples("dibs discard a3f9")
def discard(jobs: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Give up what jobs with a snapshot wrote on nodes, fetched or not.

    A job that waits for the node which has its files then starts afresh, anywhere.
    """
    connection = connect()
    ids = [groups.id_of(groups.find(connection, reference, to_destroy=True)) for reference in jobs]
    confirm(f"Remove what {', '.join(ids)} wrote, even if it has not been fetched?", force)
    replies = (connection.call("POST", "/api/v1/files/release", {"discard": each}) for each in ids)
    trees = [tree for reply in replies for tree in reply["discarded"]]
    if as_json:
        return print_json(trees)
    for tree in trees:
        when = " when that is back" if tree["is_away"] else ""
        line(f"The files of {tree['job_id']} go from {tree['node']}{when}.")
    return None if trees else line("There are no such files on a node's own disk.")


def remark_on_results(connection: Connection, job_id: str) -> None:
    """Says how to fetch, if a job that has ended has left something on a node's own disk."""
    deadline = time.monotonic() + _SURVEY_SECONDS
    with suppress(DibsError):  # it may have been deleted
        while True:
            job = connection.get(f"/api/v1/jobs/{job_id}")
            states = {tree["state"] for tree in job["trees"]}
            has_run = any(each["outcome"] != "launch_failed" for each in job["attempts"])
            if "unfetched" in states:
                return say(f"`dibs fetch {job_id}` brings back the files that it wrote")
            if not (has_run and "unknown" in states):
                return None
            if time.monotonic() > deadline:
                return say(f"`dibs fetch {job_id}` brings back any files that it wrote")
            time.sleep(_PAUSE_SECONDS)
    return None


def describe_tree(tree: dict[str, Any]) -> str:
    """Returns a line for `dibs show` about where a job's files are."""
    place = f"{tree['path']} on {_node(tree)}" if tree["path"] else f"on {_node(tree)}"
    facts = [_written(tree), _STATES.get(tree["state"], tree["state"])]
    return f"{place}: {', '.join(filter(None, facts))}"


def _node(tree: dict[str, Any]) -> str:
    return f"{tree['node']} (away)" if tree["is_away"] else str(tree["node"])


def _written(tree: dict[str, Any]) -> str:
    if not tree["written_files"]:
        return ""
    return f"{plural(tree['written_files'], 'file')}, {describe_size(tree['written_bytes'])}"
