"""`dibs top`: its options, and the choice between a live screen and one printout."""

import os
import sys

import click

from dibs.cli.common import DURATION, connect, examples, format_option
from dibs.cli.output import print_json
from dibs.cli.top.data import fetch_data
from dibs.cli.top.layout import whole
from dibs.model.units import parse_duration

_SHORTEST_INTERVAL = 0.1


@click.command()
@click.option("--interval", type=DURATION, default="2s", show_default=True, help="Between looks.")
@click.option(
    "--idle-after",
    type=DURATION,
    default="1m",
    show_default=True,
    help="Flag a GPU that its holder has left at 0% for this long.",
)
@click.option("--once", is_flag=True, help="Print everything once, as in a pipe.")
@format_option()
@examples("dibs top --idle-after 10m")
def top(interval: str, idle_after: str, once: bool, as_json: bool) -> None:
    """Show the queue and the GPUs, live.

    Tab gives one part the whole screen, the arrows scroll it, and q quits.
    """
    if (seconds := parse_duration(interval)) < _SHORTEST_INTERVAL:
        raise click.UsageError(f"--interval must be at least {_SHORTEST_INTERVAL}s")
    connection = connect()
    first = fetch_data(connection.get, parse_duration(idle_after))
    if as_json:
        print_json(first.as_json())
    elif once or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        print("\n".join(whole(first)))
    else:
        from dibs.cli.top.live import watch

        watch(connection, first, seconds)
