"""The database and the log folder that a home last used, so that its next server finds them."""

import json
import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from dibs.home import Home, replace_file
from dibs.model.db_url import is_postgres, without_password
from dibs.model.errors import Invalid


class Locations(Struct):
    """The content of `locations.json`. Paths in the home are relative, so the home can be moved."""

    last: dict[str, str] = {}  # by option
    configured: dict[str, str] = {}  # what config.toml said of them at the time
    databases: list[str] = []  # every database that the home has used, without passwords
    log_dirs: list[str] = []  # every log folder that it has used


def remembered(home: Home, configured: Mapping[str, Any]) -> dict[str, str]:
    """Returns the locations last used, except those that have since changed in config.toml."""
    known = _read(home)
    return {
        key: _absolute(home, key, value)
        for key, value in known.last.items()
        if key not in configured
        or _relative(home, key, configured[key]) == known.configured.get(key)
    }


def remember(home: Home, used: Mapping[str, str], configured: Mapping[str, Any]) -> list[str]:
    """Stores the locations in use. Returns a notice of the way back from a new database."""
    before = _read(home)
    last = before.last | {key: _relative(home, key, value) for key, value in used.items()}
    stated = {key: _relative(home, key, configured[key]) for key in used if key in configured}
    known = Locations(
        last,
        {key: value for key, value in before.configured.items() if key not in used} | stated,
        sorted({*before.databases, without_password(last["db"])}),
        sorted({*before.log_dirs, last.get("log_dir", "logs")}),
    )
    if known != before:
        _write(home, known)
    old = without_password(before.last.get("db", "dibs.db"))
    path = _absolute(home, "db", old)
    if old == without_password(last["db"]) or not (is_postgres(old) or os.path.exists(path)):
        return []
    return [
        f"this home uses {without_password(used['db'])} from now on; "
        f"`dibs server restart --db {path}` goes back to the database that it had"
    ]


def log_dirs_used(home: Home) -> list[str]:
    return [_absolute(home, "log_dir", folder) for folder in _read(home).log_dirs]


def was_used(home: Home, database: str) -> bool:
    return without_password(_relative(home, "db", database)) in _read(home).databases


def refuse_missing_file(home: Home, database: str) -> None:
    """Raises Invalid if a database file that this home has used is gone.

    An empty database in its place would hide the loss, or a disk that is not mounted.
    """
    if is_postgres(database) or has_content(database) or not was_used(home, database):
        return
    if not ((mirror := home.mirror_of(database)) and has_content(mirror)):
        raise gone_missing(database)


def gone_missing(database: str) -> Invalid:
    return Invalid(
        f"the database {without_password(database)}, which this home has used, is missing or "
        "empty; put it or a backup back, or name where it is now with `dibs server start --db`, "
        "which makes an empty one if the name is new"
    )


def has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _base(home: Home, key: str) -> str:
    return home.path if key == "db" else home.lasting


def _relative(home: Home, key: str, location: str) -> str:
    if is_postgres(location):
        return location
    real, usual = os.path.realpath(location), home.database if key == "db" else home.logs
    if real == os.path.realpath(usual):  # which may be a link
        return os.path.basename(usual)
    inside = real.removeprefix(os.path.realpath(_base(home, key)) + "/")
    return location if inside == real else inside


def _absolute(home: Home, key: str, location: str) -> str:
    return location if is_postgres(location) else os.path.join(_base(home, key), location)


def _read(home: Home) -> Locations:
    path = home.locations_file
    try:
        with open(path, "rb") as file:
            return msgspec.convert(json.load(file), Locations)
    except (FileNotFoundError, NotADirectoryError):
        return Locations()
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise Invalid(
            f"{path} is damaged; remove it, and start the server with its --db and --log-dir"
        ) from None


def _write(home: Home, known: Locations) -> None:
    # The standard library's encoder takes paths that are not UTF-8.
    text = json.dumps(msgspec.structs.asdict(known), indent=1)
    try:
        replace_file(home.locations_file, text.encode())
    except OSError as error:
        raise Invalid(f"cannot write {home.locations_file}: {error.strerror}") from None
