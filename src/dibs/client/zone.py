"""The time zone of this machine, as the server needs it for `at` and `window`."""

import time
import warnings
from contextlib import suppress
from datetime import datetime

_HALF_A_YEAR_SECONDS = 183 * 86400


def local_zone() -> str:
    """Returns the zone's name or, failing that, its present offset, which ignores summer time."""
    from zoneinfo import ZoneInfo

    import tzlocal

    now = time.time()
    with suppress(LookupError, ValueError, OSError), warnings.catch_warnings(action="ignore"):
        name = tzlocal.get_localzone_name() or "UTC"
        # Where TZ holds a rule rather than a name, tzlocal gives the system's zone.
        if all(
            datetime.fromtimestamp(at, ZoneInfo(name)).strftime("%z")
            == time.strftime("%z", time.localtime(at))
            for at in (now, now + _HALF_A_YEAR_SECONDS)
        ):
            return name
    offset = time.strftime("%z")
    return f"{offset[:3]}:{offset[3:5]}"
