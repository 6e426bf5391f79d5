"""`dibs queue`: creating, showing, opening, closing and deleting queues."""

import json
import sys
from collections.abc import Callable
from typing import Any

import click

from dibs.cli.common import (
    SENT_DURATION,
    TEXT,
    F,
    connect,
    examples,
    format_option,
    name_argument,
    read_input,
)
from dibs.cli.jobs.logs_wait import copy_out
from dibs.cli.output import line, print_fields, print_json, print_result, print_table, say
from dibs.cli.queues.plan import print_plan
from dibs.cli.queues.table import print_queue_numbers, print_tree
from dibs.client.connection import percent_encode
from dibs.model.text import plural, quote


@click.group()
@examples("dibs queue create vision --deserved nvidia.com/gpu=2")
def queue() -> None:
    """Manage the queues that share the GPUs out."""


@queue.command()
@click.option(
    "-f", "--file", "path", required=True, metavar="FILE", help="YAML or JSON; - is stdin."
)
@click.option("--dry-run", is_flag=True, help="Only show what would change, start and be evicted.")
@format_option()
@examples("dibs queue apply -f teams.yaml --dry-run")
def apply(path: str, dry_run: bool, as_json: bool) -> None:
    """Create or change queues from Volcano manifests: all of them, or none."""
    text, source = read_input(path)
    _apply({"manifest": text, "source": source, "dry_run": dry_run}, as_json)


def _amounts(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> Any:
    pairs = [pair.strip().partition("=") for entry in given for pair in entry.split(",")]
    for name, _, amount in pairs:
        if not (name and amount):
            raise click.BadParameter(f"{quote(name)} is not NAME=QUANTITY, like nvidia.com/gpu=2")
    return {name: amount for name, _, amount in pairs} or None


def _quota_option(flag: str, meaning: str) -> Callable[[F], F]:
    return click.option(
        flag, metavar="NAME=QTY", type=TEXT, multiple=True, callback=_amounts, help=meaning
    )


@queue.command()
@name_argument
@_quota_option("--guarantee", "Kept for it even while idle.")
@_quota_option("--deserved", "What it can always get, by reclaiming if need be.")
@_quota_option("--capability", "The most that it may use.")
@click.option("--weight", type=int, help="Its part of what is divided by weight.  [default: 1]")
@click.option("--priority", type=int, help="Higher is served first.  [default: 0]")
@click.option("--parent", type=TEXT, help="[default: root]")
@click.option("--reclaimable/--no-reclaimable", default=True, help="Whether it gives back.")
@click.option("--default-time-limit", type=SENT_DURATION, help="For a job that states none.")
@click.option("--max-time-limit", type=SENT_DURATION, help="The most that a job may state.")
@click.option("--idle-timeout", type=SENT_DURATION, help="Stop a job this idle, if others wait.")
@click.option("--team", "teams", type=TEXT, multiple=True, help="Only for this team. Repeatable.")
@click.option("--dry-run", is_flag=True, help="Only show what would change, start and be evicted.")
@format_option()
@examples("dibs queue create vision --deserved nvidia.com/gpu=2 --capability nvidia.com/gpu=4")
def create(name: str, dry_run: bool, as_json: bool, **spec: Any) -> None:
    """Create a queue without writing a manifest."""
    limits = {f"dibs/{w}-time-limit": spec.pop(f"{w}_time_limit") for w in ("default", "max")}
    limits["dibs/idle-timeout"] = spec.pop("idle_timeout")
    if teams := spec.pop("teams"):
        limits["dibs/teams"] = ",".join(teams)
    spec["guarantee"] = {"resource": spec["guarantee"]}
    manifest = {"kind": "Queue", "metadata": {"name": name, "annotations": limits}, "spec": spec}
    text = json.dumps(manifest, ensure_ascii=False)
    _apply({"manifest": text, "source": "", "dry_run": dry_run, "only_new": True}, as_json)


@queue.command("list")
@click.option("--resource", metavar="NAME", help="Show this one, and not the GPUs.")
@format_option()
@examples("dibs queue list")
def list_queues(resource: str | None, as_json: bool) -> None:
    """Draw the tree, with use against guarantee, deserved and capability."""
    queues = connect().get("/api/v1/queues")["queues"]
    return print_json(queues) if as_json else print_tree(queues, resource)


@queue.command()
@name_argument
@click.option(
    "--format",
    "-o",
    "form",
    type=click.Choice(["table", "json", "yaml"]),
    default="table",
    help="yaml is a manifest that dibs and Volcano accept.",
)
@examples("dibs queue get vision --format yaml > vision.yaml")
def get(name: str, form: str) -> None:
    """Show one queue."""
    connection = connect()
    if form == "yaml":
        with connection.stream(_path(name) + "/manifest", {}) as (_, chunks):
            return copy_out(chunks, sys.stdout)
    found = connection.get(_path(name))
    if form == "json":
        return print_json(found)
    spec = found["spec"]
    print_fields(
        [
            ("Queue", found["name"]),
            ("Parent", found["parent"]),
            ("State", found["state"]),
            ("Sync", found["sync_note"]),
            ("Jobs", f"{found['running_jobs']} running, {found['pending_jobs']} pending"),
            ("Teams", found["annotations"].get("dibs/teams")),
            ("Weight", spec["weight"]),
            ("Priority", spec["priority"]),
            ("Reclaimable", "yes" if spec["reclaimable"] else "no"),
            ("Share", f"{found['share']:.2f}"),
            ("Affinity", json.dumps(spec["affinity"]) if "affinity" in spec else None),
            *found["annotations"].items(),
        ]
    )
    line()
    return print_queue_numbers(found)


@queue.command("open")
@name_argument
@format_option()
@examples("dibs queue open vision")
def open_queue(name: str, as_json: bool) -> None:
    """Let a closed queue take jobs again."""
    _report_state(connect().call("POST", _path(name) + "/open"), as_json)


@queue.command()
@name_argument
@format_option()
@examples("dibs queue close vision")
def close(name: str, as_json: bool) -> None:
    """Stop a queue and its subtree taking jobs. Those that it has still run."""
    _report_state(connect().call("POST", _path(name) + "/close"), as_json)


@queue.command()
@name_argument
@format_option()
@examples("dibs queue delete vision")
def delete(name: str, as_json: bool) -> None:
    """Delete a queue that has no children and no unfinished jobs."""
    reply = connect().call("DELETE", _path(name))
    print_result(reply, as_json, f"Queue {name} is deleted.")


def _path(name: str) -> str:
    if not name.strip(".") or "/" in name:
        raise click.UsageError(f"{quote(name)} cannot be a queue's name")
    return f"/api/v1/queues/{percent_encode(name)}"


def _apply(body: dict[str, Any], as_json: bool) -> None:
    reply = connect().call("POST", "/api/v1/queues", body)
    for warning in reply["warnings"]:
        say(f"warning: {warning}")
    if as_json:
        return print_json(reply)
    heading = "WOULD BE" if body["dry_run"] else "RESULT"
    print_table(("QUEUE", heading), [(each["name"], each["result"]) for each in reply["queues"]])
    if reply["plan"]:
        line()
        print_plan(reply["plan"], reply["effect"])
    return None


def _report_state(found: dict[str, Any], as_json: bool) -> None:
    left = plural(found["running_jobs"] + found["pending_jobs"], "job")
    draining = f", with {left} left" if found["state"] == "Closing" else ""
    print_result(found, as_json, f"Queue {found['name']} is {found['state']}{draining}.")
