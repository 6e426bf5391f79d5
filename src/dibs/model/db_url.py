"""PostgreSQL URLs, which may hold a password that must never be shown."""

import re
from urllib.parse import unquote

from dibs.model.errors import Invalid

_SCHEMES = ("postgresql://", "postgres://")
_SHAPE = r"(\w+://)(?:([^:@/]*)(?::[^@/]*)?@)?([^@?]*)(?:\?([^@]*))?"

MALFORMED = (
    "the URL must look like postgresql://USER:PASSWORD@HOST:PORT/NAME?OPTION=VALUE, with libpq's "
    "options; percent-encode any of @ / ? & = % and spaces in a password"
)


def is_postgres(location: str) -> bool:
    return location.startswith(_SCHEMES)


def without_password(location: str) -> str:
    """A path stays as it is. A URL in which the password's end is not plain is refused."""
    if not is_postgres(location):
        return location
    if not (match := re.fullmatch(_SHAPE, location)):
        raise Invalid(MALFORMED)
    scheme, user, place, query = match.groups("")
    options = [pair for pair in query.split("&") if pair and not _is_secret(pair)]
    return scheme + f"{user}@" * bool(user) + place + "?" * bool(options) + "&".join(options)


def _is_secret(pair: str) -> bool:
    return unquote(pair.partition("=")[0]).strip().endswith(("password", "_secret", "_key"))
