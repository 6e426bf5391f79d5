"""`dibs node drain` and `dibs node resume`, and how drains are written."""

from typing import Any

import click

from dibs.cli.common import SENT_DURATION, TEXT, connect, examples, format_option
from dibs.cli.output import line, local_time, print_json, say
from dibs.client.surroundings import local_zone
from dibs.model.errors import WrongState

_name = click.argument("name", type=TEXT, required=False)
_all = click.option("--all", "every", is_flag=True, help="Every node.")


def _one_index(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> int | None:
    if len(given) > 1 or not all(word.isdecimal() for word in given):
        raise click.BadParameter("it takes one index, such as 3; for several GPUs, a command each")
    return int(given[0]) if given else None


_gpu = click.option(
    "--gpu", metavar="INDEX", multiple=True, callback=_one_index, help="Only this GPU."
)


@click.command()
@_name
@_all
@_gpu
@click.option(
    "--at",
    metavar="TIME",
    type=TEXT,
    help="Have it empty at 22:00, 'fri 18:00', a date and time, +2h, or now.",
)
@click.option("--for", "duration", type=SENT_DURATION, help="Resume by itself after this long.")
@click.option("--reason", type=TEXT, help="Shown to those who wait for it.")
@format_option()
@examples(
    "dibs node drain gpu-box-2 --reason 'new driver'",
    "dibs node drain --all --at 18:00 --for 2h",
    "dibs node drain gpu-box-2 --gpu 3",
)
def drain(name: str | None, every: bool, as_json: bool, **options: Any) -> None:
    """Keep jobs off a node or a GPU, from now or in a maintenance window.

    Without --at, running jobs finish. With it, nothing runs from that time: jobs whose time limits
    run into it wait, and those that still run are stopped with their grace and queued again.
    """
    if (name is None) != every:
        raise click.UsageError("give a node's NAME, or --all")
    body = {"node": name, "all": every, "timezone": local_zone(), **options}
    done = connect().call("POST", "/api/v1/nodes/drain", body)
    say(*done["warnings"])
    if as_json:
        return print_json(done)
    made, what = done["drain"], _subject(done["name"], options["gpu"])
    if made and made["starts_at"]:
        undo = f"`dibs node resume --id {made['id']}` calls it off"
        return line(f"{what} is closed for maintenance {_times(made)}. {undo}.")
    until = f" until {local_time(made['ends_at'])}" if made and made["ends_at"] else ""
    return line(f"{what} is draining{until}.")


@click.command()
@_name
@_all
@_gpu
@click.option("--id", "number", metavar="ID", type=int, help="Only this drain or window.")
@format_option()
@examples("dibs node resume gpu-box-2", "dibs node resume --id 3")
def resume(
    name: str | None, every: bool, gpu: int | None, number: int | None, as_json: bool
) -> None:
    """Let a drained node, or a GPU that was taken out, take jobs again.

    If nothing is in force, this calls off its next window. With --gpu, it also ends the card's rest
    and dismisses its Xid.
    """
    if (name and every) or not (name or every or number is not None):
        raise click.UsageError("give a node's NAME, --all or --id")
    body = {"node": name, "all": every, "gpu": gpu, "id": number}
    done = connect().call("POST", "/api/v1/nodes/resume", body)
    name = done["name"]
    if done["fault"]:
        raise WrongState(f"GPU {gpu} of {name} stays out until this is mended: {done['fault']}")
    if as_json:
        return print_json(done | {"node": name, "index": gpu})
    for each in done["ended"]:
        verb = "Ended" if each["in_force"] else "Called off"
        only = f" for {name} alone" if name and not each["node"] else ""
        line(f"{verb}{only}: {describe_drain(each, True)}")
    for each in done["left"]:
        line(f"Still {'in force' if each['in_force'] else 'planned'}: {describe_drain(each, True)}")
    if gpu is not None and not any(e["in_force"] and e["gpu"] in (None, gpu) for e in done["left"]):
        line(f"GPU {gpu} of {name} takes jobs.")
    elif done["status"]:
        line(f"{name} is {done['status']}.")
    elif not done["ended"]:
        line("No node is drained." if not done["left"] else "Workers are resumed.")
    return None


def describe_drain(drain: dict[str, Any], with_node: bool = False) -> str:
    """Returns a drain in one phrase, with the id that calls it off."""
    kind = "maintenance" if drain["starts_at"] else "drain"
    places = [None if drain["gpu"] is None else f"GPU {drain['gpu']}"]
    places.append(drain["node"] or "every node" if with_node else None)
    why = ": ".join(filter(None, [f"by {drain['by']}", drain["reason"]]))
    return f"{' of '.join(filter(None, [kind, *places]))} {_times(drain)} (id {drain['id']}, {why})"


def describe_booked(booked: dict[str, Any]) -> str:
    part = f"{booked['fraction']:g} of " if booked["fraction"] < 1 else ""
    whose = f" ({booked['job_id']})" if booked["job_id"] else ""
    return f"{part}GPU {','.join(map(str, booked['gpus']))} booked {_times(booked)}{whose}"


def _times(span: dict[str, Any]) -> str:
    until = f"until {local_time(span['ends_at']) if span['ends_at'] else 'resumed'}"
    return f"from {local_time(span['starts_at'])} {until}" if span["starts_at"] else until


def _subject(node: str | None, gpu: int | None) -> str:
    return node or "Every node" if gpu is None else f"GPU {gpu} of {node}"
