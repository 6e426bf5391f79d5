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
    """Returns a URL without its secrets, and a path as it is.

    A URL in which it is unclear where the password ends is refused.
    """
    if not is_postgres(location):
        return location
    if not (match := re.fullmatch(_SHAPE, location)):
        raise Invalid(MALFORMED)
    scheme, user, place, query = match.groups("")
    options = "&".join(pair for pair in query.split("&") if pair and not _is_secret(pair))
    url = f"{scheme}{user}@{place}" if user else scheme + place
    return f"{url}?{options}" if options else url


def _is_secret(pair: str) -> bool:
    return unquote(pair.partition("=")[0]).strip().endswith(("password", "_secret", "_key"))
