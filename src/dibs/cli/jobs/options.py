"""The flags of job options, made from `model.options`, and the request that they make."""

import os
from collections.abc import Callable
from typing import Any

import click

from dibs.cli.common import JOB, QUANTITY, SENT_DURATION, SIZE, TEXT, F, or_none, stacked
from dibs.cli.output import say
from dibs.client.scripts import read_script
from dibs.client.streams.standard_streams import with_terminal
from dibs.client.surroundings import in_image, local_zone
from dibs.model.errors import Invalid
from dibs.model.options import OPTIONS, TARGETS, Option
from dibs.model.text import os_to_wire

_TYPES: dict[str, Any] = {
    "text": TEXT,
    "path": click.STRING,  # `stated_options` converts it, once it knows where the job runs
    "file": click.STRING,  # `stated_options` reads it
    "size": SIZE,
    "quantity": QUANTITY,
    "duration": SENT_DURATION,
    "job": JOB,
    "target": click.Choice(TARGETS),
}


def _flag(option: Option) -> click.Option:
    """Returns an option's flag, whose value is None unless it is given."""
    kind = option.kind

    def checked(_context: click.Context, _parameter: click.Parameter, given: Any) -> Any:
        if given is None or given == ():
            return None
        try:
            if not kind.repeats:
                return kind.check_word(given)
            if kind.none_lifts and len(given) == 1 and or_none(given[0]) is None:
                return []
            return [kind.check_word(word) for word in given if (kind.word, word) != ("job", "none")]
        except Invalid as error:
            raise click.BadParameter(str(error)) from None

    how: dict[str, Any]
    if kind.wire is bool:
        how = {"is_flag": True, "default": None}
    elif kind.bounds:
        how = {"type": click.IntRange(*kind.bounds)}
    else:
        how = {"type": _TYPES[kind.word], "multiple": kind.repeats, "callback": checked}
    names = (*option.spellings, option.name)
    return click.Option(names, metavar=option.metavar, help=option.help, **how)


def flags_of(wanted: Callable[[Option], bool]) -> Callable[[F], F]:
    """Returns a decorator that gives a command the flags of the wanted options."""
    # Commands share the flags, since making them for each would delay every submission.
    flags = [_flag(option) for option in OPTIONS.values() if option.help and wanted(option)]

    def decorate(command: F) -> F:
        vars(command).setdefault("__click_params__", []).extend(reversed(flags))
        return command

    return decorate


job_options = flags_of(lambda option: option.offered != "groups")
group_options = flags_of(lambda option: option.offered == "groups")
snapshot_option = click.option(
    "--snapshot", is_flag=True, help="Send the working tree as it is now, to run on any machine."
)


def stated_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the API for the flags that were given."""
    stated = {name: value for name, value in options.items() if value is not None}
    if "cwd" in stated and in_image(stated):
        stated["cwd"] = os_to_wire(stated["cwd"])
    elif "cwd" in stated:
        stated["cwd"] = os_to_wire(os.path.abspath(os.path.expanduser(stated["cwd"])))
    if "script" in stated:
        stated["script"] = read_script(stated["script"])
    if stated.get("interactive"):
        stated = with_terminal(stated)
    for name in {"at", "window"} & stated.keys():
        if not stated[name]:
            raise click.UsageError(f"--{name} is empty")
        stated[name] = or_none(stated[name]) or ""
    if stated.get("at") or stated.get("window"):
        stated["timezone"] = _zone()
    return stated


def _zone() -> str:
    if (zone := local_zone())[0] in "+-":
        say(f"your time zone has no name, so times count at {zone}; set TZ, as in TZ=Europe/Paris")
    return zone


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise Invalid(
            "the current directory no longer exists; cd somewhere, or use --cwd"
        ) from None


def _axes(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, list[str]] | None:
    if not given:
        return None
    from dibs.model.sweep_text import read_axes  # late, so that a single job starts sooner

    try:
        return read_axes(given)
    except Invalid as error:
        raise click.BadParameter(str(error)) from None


sweep_options = stacked(
    click.option(
        "--sweep",
        metavar="NAME=A,B,...",
        type=TEXT,
        multiple=True,
        callback=_axes,
        help="A job for each combination, with {NAME} filled in. 1..5 is a range.",
    ),
    click.option("--array", metavar="0-99", type=TEXT, help="A job for each {index}."),
    group_options,
)
