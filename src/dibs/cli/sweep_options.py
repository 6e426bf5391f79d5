"""The options that make one submission a sweep or an array."""

import re

import click

from dibs.cli.common import TEXT, F
from dibs.cli.job_options import max_parallel_option
from dibs.model.text import quote


def _axes(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, list[str]] | None:
    axes: dict[str, list[str]] = {}
    for entry in given:
        name, _, listed = entry.partition("=")
        if not name or not listed:
            raise click.BadParameter(f"{quote(entry)} is not like lr=1e-3,3e-4")
        if name in axes:
            raise click.BadParameter(f"{quote(name)} is given twice; put its values in one list")
        if listed.endswith(",") and not listed.endswith("\\,"):
            raise click.BadParameter(
                f"{quote(entry)} ends in a comma; put no space after one, and an empty value first"
            )
        axes[name] = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listed)]
    return axes or None


def sweep_options(command: F) -> F:
    for option in (
        max_parallel_option,
        click.option("--array", metavar="0-99", type=TEXT, help="A job for each {index}."),
        click.option(
            "--sweep",
            metavar="NAME=A,B,...",
            type=TEXT,
            multiple=True,
            callback=_axes,
            help="A job for each combination, with {NAME} filled in.",
        ),
    ):
        command = option(command)
    return command
