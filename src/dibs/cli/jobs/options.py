"""The options that `submit`, `run` and `retry` share, and the request that they make."""

import os
import re
import signal
from collections.abc import Callable
from typing import Any, NoReturn

import click

from dibs.cli.common import JOB, QUANTITY, SENT_DURATION, SIZE, TEXT, F, or_none
from dibs.cli.output import say
from dibs.client.surroundings import in_image
from dibs.model.errors import Invalid
from dibs.model.text import os_to_wire, quote

# False is a value of these, and for any other flag it means that the flag was not given.
_SWITCHES = ("fence", "no_preempt")


def _matching(pattern: str, wanted: str) -> Any:
    def check(_context: click.Context, _option: click.Parameter, given: Any) -> Any:
        for value in given if isinstance(given, tuple) else [given]:
            if value is not None and not re.fullmatch(pattern, value, re.DOTALL):
                raise click.BadParameter(f"{quote(value)} is not {wanted}")
        return list(given) or None if isinstance(given, tuple) else given

    return check


def _or_empty(read: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a repeatable option take `none`, which lifts what a job had."""

    def check(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
        if len(given) == 1 and or_none(given[0]) is None:
            return []
        return read(context, option, given)

    return check


def _time_limit(context: click.Context, option: click.Parameter, given: str | None) -> str | None:
    if given is None or given.lower() == "none":
        return given
    return SENT_DURATION.convert(given, option, context)


def _variables(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> Any:
    for entry in given:
        if entry.startswith("=") or "=" not in entry:
            raise click.BadParameter("write it as NAME=VALUE")
    return list(given) or None


def _jobs(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> Any:
    if "" in given:  # most likely a shell's variable, after a submission that failed
        raise click.BadParameter("it is empty; name a job or a group")
    return [job for job in given if job != "none"] if given else None


def _signal(_context: click.Context, _option: click.Parameter, given: str | None) -> str | None:
    """By name, since the numbers on this machine may not be the server's."""
    if given is None:
        return None
    word = given.upper().removeprefix("SIG")
    for member in signal.Signals:
        if word in (member.name.removeprefix("SIG"), str(member.value)):
            return member.name
    raise click.BadParameter(f"{quote(given)} is not a signal; write it like TERM, INT or USR1")


_OPTIONS = [
    click.option(
        "-g",
        "--gpus",
        metavar="[MODEL:]N",
        type=TEXT,
        callback=_matching(r"([^:]+:)?[0-9]+", "a count like 2, or a model and count like a100:2"),
        help="GPUs, optionally of one model. A command gets none unless it asks.",
    ),
    click.option("--gpu-memory", type=SIZE, help="The least memory on each GPU, such as 40GB."),
    click.option(
        "--devices",
        metavar="0,1",
        callback=_matching(r" *[0-9]+( *, *[0-9]+)* *", "a list of GPU indices like 0,1"),
        help="Exactly these GPU indices.",
    ),
    click.option("--any-gpu", is_flag=True, help="Ignore the indices that a config names."),
    click.option("--cpus", type=QUANTITY, help="Cores to set aside, such as 4 or 500m."),
    click.option("--memory", type=SIZE, help="Memory to set aside, such as 16Gi."),
    click.option(
        "--resource",
        metavar="NAME=QTY",
        type=TEXT,
        multiple=True,
        callback=_or_empty(_matching(r"[^=]+=.+", "NAME=QUANTITY")),
        help="Any other resource that the server offers.",
    ),
    click.option("-q", "--queue", type=TEXT, help="The queue to join."),
    click.option("-n", "--name", type=TEXT, help="A name, which can stand for the id."),
    click.option(
        "--priority", type=click.IntRange(0, 50), help="Higher goes first. For leads and admins."
    ),
    click.option(
        "--env",
        metavar="NAME=VALUE",
        type=TEXT,
        multiple=True,
        callback=_variables,
        help="A variable, on top of your present environment.",
    ),
    click.option("--cwd", metavar="DIR", help="Where it runs, if not here."),
    click.option("--no-wait", is_flag=True, help="Reject it if it cannot start now."),
    click.option("--dry-run", is_flag=True, help="Only say what would happen."),
    click.option(
        "-t",
        "--target",
        type=click.Choice(["auto", "local", "worker", "kubernetes", "kubeflow", "cloud"]),
        metavar="TARGET",
        help="Where it may run: auto, local, worker, kubernetes or cloud.",
    ),
    click.option("--image", type=TEXT, help="Run it in this container image, on Kubernetes."),
    click.option(
        "--label",
        metavar="KEY=GLOB",
        type=TEXT,
        multiple=True,
        callback=_or_empty(_matching(r"[^=]+=.+", "KEY=GLOB")),
        help="A label that a worker must match.",
    ),
    click.option(
        "--nodes",
        type=click.IntRange(1, 4096),
        metavar="N",
        help="Run so many replicas together, as for torchrun.",
    ),
    click.option(
        "--pass-env",
        metavar="NAME,...",
        type=TEXT,
        multiple=True,
        callback=_or_empty(lambda _context, _option, given: list(given) or None),
        help="Your variables that it gets even on a machine without your files.",
    ),
    click.option(
        "--fence/--no-fence",
        default=None,
        help="If its worker is cut off, stop it and queue it again.",
    ),
    click.option(
        "--after", type=JOB, multiple=True, callback=_jobs, help="Start once this has completed."
    ),
    click.option(
        "--after-any", type=JOB, multiple=True, callback=_jobs, help="Once it has ended in any way."
    ),
    click.option(
        "--at", metavar="TIME", type=TEXT, help="Not before 22:00, a date and time, or +2h."
    ),
    click.option("--window", metavar="22:00-07:00", type=TEXT, help="Only start in these hours."),
    click.option(
        "--time-limit",
        metavar="DURATION",
        callback=_time_limit,
        help="Stop an attempt after this long, or `none`.",
    ),
    click.option("--retries", type=click.IntRange(0, 1000), help="More runs if it fails."),
    click.option(
        "--grace", type=SENT_DURATION, help="From the stop signal to SIGKILL.  [default: 30s]"
    ),
    click.option(
        "--stop-signal", metavar="SIGNAL", callback=_signal, help="To stop it.  [default: TERM]"
    ),
    click.option(
        "--no-preempt/--preemptible",
        "no_preempt",
        default=None,
        help="Never evict it; or allow that again.",
    ),
    click.option(
        "--notify",
        metavar="URL",
        type=TEXT,
        multiple=True,
        callback=lambda _context, _option, given: list(given) or None,
        help="Send a message there when it ends; `none` for no message at all.",
    ),
    click.option(
        "--hardware-profile",
        type=TEXT,
        metavar="PROFILE",
        help="In the cloud: h100 or l40s, alone or with -x2, -x4, -x8.",
    ),
    click.option(
        "--for-approval", "requires_approval", is_flag=True, help="Wait for a lead's yes."
    ),
]


snapshot_option = click.option(
    "--snapshot", is_flag=True, help="Run a copy of the working tree as it is now."
)
max_parallel_option = click.option(
    "--max-parallel", type=click.IntRange(1), metavar="N", help="Of a sweep: so many at once."
)


def job_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def keeping_options(wanted: Callable[[str], bool]) -> Callable[[click.Command], click.Command]:
    """For a command that takes only some of the `job_options`."""

    def narrow(command: click.Command) -> click.Command:
        command.params = [param for param in command.params if wanted(param.name or "")]
        return command

    return narrow


def stated_options(options: dict[str, Any]) -> dict[str, Any]:
    stated = {
        name: value
        for name, value in options.items()
        if value is not None and (value is not False or name in _SWITCHES)
    }
    if "cwd" in stated and in_image(stated):
        stated["cwd"] = os_to_wire(stated["cwd"])
    elif "cwd" in stated:
        stated["cwd"] = os_to_wire(os.path.abspath(os.path.expanduser(stated["cwd"])))
    for name in {"at", "window"} & stated.keys():
        if not stated[name]:
            raise click.UsageError(f"--{name} is empty")
        stated[name] = or_none(stated[name]) or ""
    if stated.get("at") or stated.get("window"):
        stated["timezone"] = _zone()
    return stated


def _zone() -> str:
    from dibs.client.zone import local_zone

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


_CLOSERS = {"[": "]", "{": "}", "(": ")"}
# A quote that follows a letter or a digit is an apostrophe, or an inch.
_QUOTED = r"""(?<!\w)(?:"(?:\\.|[^"\\])*"|'(?:\\.|(?<=\w)'(?=\w)|[^'\\])*')"""
_TOKEN = rf"""{_QUOTED}|(?P<mark>[][(){{}},]|(?<!\w)['"])|."""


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
        try:
            axes[name] = _split(name, listed, escapable=",")
        except click.BadParameter:
            # Where all brackets pair up, their backslashes are the value's own, as in a regex.
            axes[name] = _split(name, listed, escapable=",()[]{}'\"")
    return axes or None


def _split(name: str, listed: str, escapable: str) -> list[str]:
    """Splits at the commas outside brackets and quotes, which stay in the values."""
    values: list[list[str]] = [[]]
    opened: list[str] = []
    tokens = re.compile(rf"\\(?P<escaped>[{re.escape(escapable)}])|{_TOKEN}", re.DOTALL)
    for token in tokens.finditer(listed):
        mark = token["mark"]
        if mark == "," and not opened:
            values.append([])
            continue
        if mark in ("'", '"'):
            _refuse(name, f"its {mark} is never closed", mark)
        if mark in _CLOSERS:
            opened.append(mark)
        elif mark in _CLOSERS.values() and not (opened and _CLOSERS[opened.pop()] == mark):
            _refuse(name, f"its {mark} closes no bracket of its kind", mark)
        values[-1].append(token["escaped"] or token[0].replace("\\,", ","))
    if opened:
        _refuse(name, f"its {opened[-1]} is never closed", opened[-1])
    return ["".join(value) for value in values]


def _refuse(name: str, cause: str, mark: str) -> NoReturn:
    raise click.BadParameter(
        f"{quote(name)} cannot be split into values: {cause}; write \\{mark} for a plain one"
    )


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
