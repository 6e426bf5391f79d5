"""What the commands share: the connection, a few options, and argument types."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import Any, TypeVar

import click

from dibs.cli.output import say
from dibs.client.connection import Connection, percent_encode
from dibs.client.endpoint import find_endpoints
from dibs.model.errors import DibsError, Invalid
from dibs.model.states import Status
from dibs.model.text import os_to_wire, printable, quote

F = TypeVar("F", bound=Callable[..., Any])

STATUS_WORDS = [*(status.value for status in Status), "queued"]
ROLE = click.Choice(["viewer", "researcher", "lead", "admin"])


def connect(may_start: bool = True) -> Connection:
    """Returns a command's connection. One that may not start a server waits for none either."""
    return Connection(
        find_endpoints(), say, may_start, patient=may_start, remarks_on_silence=may_start
    )


def read_input(path: str) -> tuple[str, str]:
    """Returns the text of a file or, for `-`, of standard input; and its name in errors."""
    from dibs.configs import STANDARD_INPUT, read_text
    from dibs.model.size_limits import MAX_BATCH_BYTES

    path = STANDARD_INPUT if path == "-" else path
    return read_text(path, MAX_BATCH_BYTES), os_to_wire(path)


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Returns one decorator that stands for these, as if each were written above the next."""

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def examples(*lines: str) -> Callable[[F], F]:
    """Returns a decorator that ends a command's help with these examples."""
    heading = "Examples:" if len(lines) > 1 else "Example:"

    def add(command: F) -> F:
        # click does not rewrap a paragraph that begins with \b.
        paragraph = ["\b", heading, *(f"  {line}" for line in lines)]
        # It gets the docstring's margin, which click removes when it prints the help.
        text = (command.__doc__ or "").rstrip()
        body = [line for line in text.splitlines()[1:] if line]
        margin = " " * min((len(line) - len(line.lstrip()) for line in body), default=0)
        command.__doc__ = f"\n{margin}".join([f"{text}\n", *paragraph])
        return command

    return add


def format_option(*short: str) -> Callable[[F], F]:
    return click.option(
        "--format",
        *short,
        "as_json",
        type=click.Choice(["table", "json"]),
        default="table",
        callback=lambda _context, _option, value: value == "json",
        help="How to print the result.",
    )


def log_format_option(envvar: str | None = None) -> Callable[[F], F]:
    return click.option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        envvar=envvar,
        help="Of its own log.  [default: text]",
    )


force_option = click.option("-f", "--force", is_flag=True, help="Do not ask first.")


def named_path(prefix: str, name: str) -> str:
    if not re.fullmatch(r"[^/]*[^/.][^/]*", name):
        raise Invalid(f"{quote(name)} is not a name")
    return f"{prefix}/{percent_encode(name)}"


def or_none(word: str) -> str | None:
    return None if word.lower() in ("none", "") else word


def read_id(given: str, hint: str) -> int:
    """Parses a numeric id. click's own check would print a secret that was given by mistake."""
    if not (given.isascii() and given.isdigit() and len(given) < 19):
        raise click.UsageError(hint)
    return int(given)


def has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def confirm(question: str, force: bool) -> None:
    """Raises unless the user agrees. Without a terminal, or with `force`, it does not ask."""
    if not force and has_terminal() and not click.confirm(question, err=True):
        raise DibsError("nothing was changed")


class Checked(click.ParamType[str]):
    """A duration, size or quantity: checked by the server's own parser, and sent as written."""

    def __init__(self, name: str) -> None:
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        from dibs.model import units

        readers: dict[str, Callable[[str], object]] = {
            "duration": units.parse_duration,
            "size": units.parse_size,
            "quantity": units.parse_quantity,
        }
        try:
            readers[self.name](value)
        except Invalid as error:
            self.fail(str(error), param, ctx)
        return str(value)


class _Duration(Checked):
    """A duration that the client reads itself, so it warns here that a bare number is seconds."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        from dibs.model.units import unit_warnings

        text = super().convert(value, param, ctx)
        say(*unit_warnings(param.opts[-1] if param else "it", text))
        return text


DURATION, SIZE, QUANTITY = _Duration("duration"), Checked("size"), Checked("quantity")
# A duration that is sent to the server, whose reply has the warning about a bare number.
SENT_DURATION = Checked("duration")


class _Text(click.ParamType[str]):
    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return os_to_wire(value)


class _JobReference(_Text):
    name = "job"

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Any:
        from click.shell_completion import CompletionItem

        try:
            jobs = connect(may_start=False).get("/api/v1/jobs", limit=100)["jobs"]
        except DibsError:
            return []
        return [
            CompletionItem(
                job["job_id"], help=printable(f"{job['status']} {job['metadata']['run_name']}")
            )
            for job in jobs
            if job["job_id"].startswith(incomplete)
        ]


TEXT, JOB = _Text(), _JobReference()
name_argument = click.argument("name", type=TEXT)


def in_own_zone(_context: click.Context, _option: click.Parameter, given: str | None) -> str | None:
    """Returns a past date or time of day with the caller's offset. An age is left to the server."""
    if given is None:
        return None
    now, words = datetime.now().astimezone().replace(tzinfo=None), given.strip().lower()
    if not words:
        raise click.BadParameter("it is empty")
    with suppress(ValueError, OverflowError):
        if not (said := re.fullmatch(r"(today|yesterday)? *(?:(\d\d?):(\d\d))?", words)):
            return datetime.fromisoformat(given).astimezone().isoformat()
        moment = datetime.combine(now, time(int(said[2] or 0), int(said[3] or 0)))
        if said[1] == "yesterday" or (said[1] is None and moment > now):
            moment -= timedelta(days=1)
        return moment.astimezone().isoformat()
    return given


since_option = click.option(
    "--since",
    type=TEXT,
    metavar="DATE",
    callback=in_own_zone,
    help="Like 2026-01-31, yesterday, 18:00, or 30d for that long ago.",
)
