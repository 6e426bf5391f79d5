"""The options of a submission, and the request that they make."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from signal import Signals
from typing import Any, Literal, TypedDict

from dibs.client.sdk.handle import Handle
from dibs.client.sdk.sending import tell
from dibs.client.surroundings import in_image, surroundings
from dibs.client.zone import local_zone
from dibs.model.errors import Invalid
from dibs.model.text import did_you_mean, os_to_wire, quote

Word = str | os.PathLike[str]


class SubmitOptions(TypedDict, total=False):
    """The options of `dibs submit`. None leaves one unstated."""

    # Each is sent as the field of the same name, so a line here is all that a new one needs.
    gpus: int | str | None
    gpu_memory: int | str | None
    devices: Sequence[int] | None
    cpus: float | str | None
    memory: int | str | None
    resources: Mapping[str, float | str] | None
    queue: str | None
    name: str | None
    priority: int | None
    env: Mapping[str, Word] | None
    cwd: Word | None
    target: Literal["auto", "local", "worker", "kubernetes"] | None
    image: str | None
    worker_labels: Mapping[str, str] | None
    nodes: int | None
    pass_env: Sequence[str] | None
    fence: bool | None
    time_limit: float | str | timedelta | None
    retries: int | None
    grace: float | str | timedelta | None
    stop_signal: str | Signals | None
    no_preempt: bool | None
    no_wait: bool | None
    requires_approval: bool | None
    notify: str | Sequence[str] | None
    after: Handle | str | Sequence[Handle | str] | None
    after_any: Handle | str | Sequence[Handle | str] | None
    at: str | datetime | timedelta | None
    window: str | None
    timezone: str | None


def submission(command: Sequence[Word], shell: bool, options: SubmitOptions) -> dict[str, Any]:
    """With what the command would inherit if it were run from this process."""
    if isinstance(command, str) != shell:
        raise Invalid(
            "give the command as a list of words, like ['python', 'train.py'], "
            "or as one string with shell=True"
        )
    here = options if options.get("cwd") or in_image(dict(options)) else options | {"cwd": "."}
    words = _plain("command", [command] if shell else command)
    return stated(here) | surroundings() | {"command": words, "shell": shell}


def stated(options: SubmitOptions) -> dict[str, Any]:
    known, given = SubmitOptions.__annotations__, dict(options)
    for name in given.keys() - known.keys():
        raise Invalid(f"there is no option {quote(name)}{did_you_mean(name, known)}")
    if isinstance(cwd := options.get("cwd"), str | os.PathLike) and not in_image(given):
        try:
            given["cwd"] = os.path.abspath(os.path.expanduser(cwd))
        except FileNotFoundError:
            raise Invalid("the current directory no longer exists; give an absolute cwd") from None
    for name in ("after", "after_any"):
        if isinstance(given.get(name), Handle | str):
            given[name] = [] if given[name] == "none" else [given[name]]
    given |= _hours(options)
    given |= {name: "" for name in ("at", "window") if given.get(name) == "none"}
    return {name: _plain(name, value) for name, value in given.items() if value is not None}


def axes(
    values: Mapping[str, Iterable[object]] | None, array: Sequence[int] | str | None
) -> dict[str, Any]:
    """The fields that make a submission a sweep."""
    if not isinstance(values, Mapping | None) or not (values or array is not None):
        raise Invalid("a sweep needs values, like {'lr': [0.1, 0.01]}, or an array")
    sweep = {}
    for name, each in (values or {}).items():
        if isinstance(each, str | bytes) or not isinstance(each, Iterable):
            raise Invalid(f"the values of {quote(name)} must be a list, not {quote(each)}")
        sweep[name] = [str(value) for value in each]
    if isinstance(array, range) and array and array.step > 0:
        array = f"{array[0]}-{array[-1]}:{array.step}"
    elif not isinstance(array, str | None):
        if not (isinstance(array, Sequence) and array):
            raise Invalid(f"array must hold indices, like range(100), not {quote(array)}")
        array = ",".join(map(str, array))
    given = {"sweep": sweep or None, "array": array}
    return {name: _plain(name, value) for name, value in given.items() if value is not None}


def width(max_parallel: int | None) -> dict[str, Any]:
    return {} if max_parallel is None else {"max_parallel": _plain("max_parallel", max_parallel)}


def _hours(options: SubmitOptions) -> dict[str, str | None]:
    at, zone = options.get("at"), options.get("timezone")
    if isinstance(at, timedelta):
        at = f"+{max(0.0, at.total_seconds()):f}s"
    elif isinstance(at, datetime):
        at = at.isoformat()
    if (at or options.get("window")) and not zone and (zone := local_zone())[0] in "+-":
        tell(f"your time zone has no name, so times count at {zone}; pass timezone='Europe/Paris'")
    return {"at": at, "timezone": zone}


def _plain(option: str, value: object) -> Any:
    """As JSON can carry it. Whether it suits the option is for the server to say."""
    match value:
        case Handle():
            return value.id
        case Signals():
            return value.name  # the numbers on this machine may not be the server's
        case timedelta():
            return f"{value.total_seconds():f}s"
        case str() | bytes() | os.PathLike():
            with suppress(UnicodeError):
                return os_to_wire(value)
            raise Invalid(f"{option} holds text that cannot be encoded")
        case int():
            return value
        case float() if abs(value) < float("inf"):
            return value
        case float():
            raise Invalid(f"{option} must be a finite number, not {value}")
        case Mapping():
            return {_plain(option, str(key)): _plain(option, item) for key, item in value.items()}
        case Sequence():
            return [_plain(option, item) for item in value]
    raise Invalid(f"{option} cannot take a value of type {type(value).__name__}")
