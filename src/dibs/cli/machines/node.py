"""`dibs node`: listing nodes, and managing workers."""

from collections import Counter
from typing import Any

import click

from dibs.cli import gpu_words
from dibs.cli.common import TEXT, connect, examples, format_option, name_argument, named_path
from dibs.cli.machines.drain import describe_booked, describe_drain, drain, resume
from dibs.cli.output import line, local_time, print_json, print_result, print_table, say
from dibs.model.text import listing

_WORKERS = "/api/v1/workers"

_FILES = {True: "shared files", False: "takes only jobs that are sent to it"}


@click.group()
@examples("dibs node add gpu-box-2")
def node() -> None:
    """List, drain and resume machines; add and remove workers."""


@node.command("list")
@format_option()
@examples("dibs node list")
def list_nodes(as_json: bool) -> None:
    """List every node, with its state and its free GPUs."""
    nodes = connect().get("/api/v1/nodes")["nodes"]
    if as_json:
        return print_json(nodes)
    return print_nodes(nodes) if nodes else line("No nodes yet. Try: dibs node add NAME")


@node.command()
@name_argument
@click.option(
    "--label", metavar="KEY=VALUE", type=TEXT, multiple=True, help="For jobs to choose it by."
)
@click.option("--ephemeral", is_flag=True, help="It runs one job, and is then removed.")
@format_option()
@examples("dibs node add gpu-box-2 --label room=b12")
def add(name: str, label: tuple[str, ...], ephemeral: bool, as_json: bool) -> None:
    """Add a worker, and print the line to run on it. Its token is shown this once."""
    if any("=" not in entry for entry in label):
        raise click.UsageError("write each --label as KEY=VALUE")
    body = {
        "name": name,
        "worker_type": "ephemeral" if ephemeral else "persistent",
        "labels": dict(entry.split("=", 1) for entry in label),
    }
    _print_command(connect().call("POST", _WORKERS, body), as_json)


@node.command("rotate-token")
@name_argument
@format_option()
@examples("dibs node rotate-token gpu-box-2")
def rotate_token(name: str, as_json: bool) -> None:
    """Replace a worker's token. Its jobs are kept if it is back within the timeout."""
    _print_command(connect().call("POST", named_path(_WORKERS, name) + "/token"), as_json)


node.add_command(drain)
node.add_command(resume)


@node.command()
@name_argument
@click.option("-f", "--force", is_flag=True, help="Stop its jobs, and queue them again.")
@format_option()
@examples("dibs node remove gpu-box-2")
def remove(name: str, force: bool, as_json: bool) -> None:
    """Remove a worker, and end its token."""
    done = connect().call("DELETE", named_path(_WORKERS, name), query={"force": force})
    print_result(done, as_json, f"{done['name']} is {done['status']}.")


def print_nodes(nodes: list[dict[str, Any]]) -> None:
    headings = ("NODE", "KIND", "STATE", "FREE GPUS", "JOBS", "NOTE")
    print_table(headings, [_row(each) for each in nodes], elastic=("NODE",), wrapped="NOTE")


def describe_faults(devices: list[dict[str, Any]]) -> list[str]:
    """Returns a line for each distinct fault, with the GPUs that have it."""
    indices: dict[str, list[int]] = {}
    for device in devices:
        if device["fault"]:
            indices.setdefault(device["fault"], []).append(device["index"])
    return [f"GPU {listing(some)}: {fault}" for fault, some in indices.items()]


def _row(each: dict[str, Any]) -> list[object]:
    devices = each["devices"]
    models = ", ".join(f"{n} x {name}" for name, n in Counter(d["name"] for d in devices).items())
    labels = " ".join(f"{key}={value}" for key, value in each["labels"].items())
    closed, drained = each["closed"], each["drain_reason"] and f"draining: {each['drain_reason']}"
    heard = closed == "offline" and each["last_heartbeat"]
    is_listed = any(d["in_force"] and d["gpu"] is None for d in each["drains"])
    is_listed = is_listed and closed and closed.startswith(("draining", "maintenance"))
    notes = [
        each["status"] == "draining" and not each["running_jobs"] and "no job is left on it",
        not is_listed and closed not in (each["status"], "offline", drained) and closed,
        heard and f"last heard at {local_time(heard)}",
        drained,
        *map(describe_drain, each["drains"]),
        *map(describe_booked, each["booked"]),
        each["place"] == "worker" and not each["resources"] and "it has not joined yet",
        *describe_faults(devices),
        *gpu_words.describe_trespasses(devices),
        models,
        each["place"] == "kubernetes" and each["gpu_note"],
        each["place"] == "worker" and each["resources"] and _FILES[each["shared_fs"]],
        each["place"] != "kubernetes" and labels,
    ]
    free = f"{gpu_words.free_of(devices)} of {len(devices)}" if devices else None
    remarks = "; ".join(str(note) for note in notes if note)
    return [each["name"], each["place"], each["status"], free, each["running_jobs"], remarks]


def _print_command(made: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(made)
    else:
        say(
            f"run this on {made['name']}, with --shared-fs if it sees the same files",
            "without that, it takes only jobs with --snapshot, --target worker or --label; and "
            "if it is not root, only those of users whom it is told to --trust",
        )
        print(made["connection_command"])
    say(*made["warnings"])
