"""The SDK's keywords for job options, and the request that they make."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from signal import Signals
from typing import TYPE_CHECKING, Any, Literal, TypedDict  # noqa: F401 (_KEYWORDS has a Literal)

from dibs.client.scripts import default_name, read_script
from dibs.client.sdk.handle import Handle
from dibs.client.sdk.sending import tell
from dibs.client.surroundings import in_image, local_zone, surroundings
from dibs.model.errors import Invalid
from dibs.model.options import DEPENDENCY_OPTIONS, OPTIONS
from dibs.model.text import did_you_mean, os_to_wire, quote, wire_to_bytes

Word = str | os.PathLike[str]


if TYPE_CHECKING:
    from dibs.option_types import SubmitOptions as SubmitOptions
else:
    _KEYWORDS = {name: option.kind.sdk_source for name, option in OPTIONS.items() if option.sdk}
    SubmitOptions = TypedDict("SubmitOptions", _KEYWORDS, total=False)
    SubmitOptions.__doc__ = "The options of `dibs submit`. None leaves one unstated."


def submission(command: Sequence[Word], shell: bool, options: SubmitOptions) -> dict[str, Any]:
    """Returns a submission's body, with what the command would inherit from this process."""
    words = words_of(command, shell)
    here = options if options.get("cwd") or in_image(dict(options)) else options | {"cwd": "."}
    if isinstance(script := options.get("script"), os.PathLike) and not options.get("name"):
        here = here | {"name": default_name(script, words)}
    return stated(here) | surroundings() | {"command": words, "shell": shell}


def words_of(command: Sequence[Word], shell: bool) -> list[str]:
    """Returns a command's words for the API, or its one line of shell."""
    if isinstance(command, str) != shell:
        raise Invalid(
            "give the command as a list of words, like ['python', 'train.py'], "
            "or as one string with shell=True"
        )
    words: list[str] = _plain("command", [command] if shell else command)
    return words


def stated(options: SubmitOptions) -> dict[str, Any]:
    """Returns the fields of the API for the keywords that are not None."""
    known, given = SubmitOptions.__annotations__, dict(options)
    for name in given.keys() - known.keys():
        raise Invalid(f"there is no option {quote(name)}{did_you_mean(name, known)}")
    if isinstance(cwd := options.get("cwd"), str | os.PathLike) and not in_image(given):
        try:
            given["cwd"] = os.path.abspath(os.path.expanduser(cwd))
        except FileNotFoundError:
            raise Invalid("the current directory no longer exists; give an absolute cwd") from None
    for name in (*DEPENDENCY_OPTIONS, "node", "exclude_node"):
        if isinstance(given.get(name), Handle | str):
            given[name] = [] if given[name] == "none" else [given[name]]
    if isinstance(script := given.get("script"), os.PathLike):
        given["script"] = wire_to_bytes(read_script(script))
    given |= _hours(options)
    given |= {name: "" for name in ("at", "window") if given.get(name) == "none"}
    return {name: _plain(name, value) for name, value in given.items() if value is not None}


def axes(
    values: Mapping[str, Iterable[object]] | None, array: Sequence[int] | str | None
) -> dict[str, Any]:
    """Returns the fields that make a submission a sweep."""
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
    """Returns a value as JSON can carry it. The server says whether it suits the option."""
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
