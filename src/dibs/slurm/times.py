"""Reads a moment as Slurm writes it: `16:00`, `now+2hours`, `tomorrow` or `2027-01-31T08:00`."""

import re
import time
from datetime import datetime, timedelta

_SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_FURTHEST_SECONDS = 100 * 365 * 86400  # far more than the server takes, and less than overflows
_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_RELATIVE = r"now *(?:([+-]) *([0-9]{1,9}) *([a-z]*))?"
_DAY = (
    r"(?P<word>today|tomorrow)"
    r"|(?P<iso>[0-9]{4}-[0-9]{2}-[0-9]{2})"
    r"|(?P<month>[0-9]{2})[/.]?(?P<day>[0-9]{2})(?:[/.]?(?P<year>[0-9]{2}))?"
)
_CLOCK = (
    rf"(?P<named>{'|'.join(_HOURS)})"
    r"|(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}))? *(?P<half>[ap]m)?"
)


def read_moment(text: str, ahead: bool = True) -> datetime:
    """Returns the moment, or raises `ValueError`.

    One without its day or year is the next such or, unless `ahead`, is today's or this year's.
    """
    text, now = text.strip().lower(), datetime.fromtimestamp(int(time.time()))  # noqa: DTZ006
    if found := re.fullmatch(_RELATIVE, text):
        sign, number, unit = found.groups("")
        sizes = [n for name, n in _SECONDS_IN.items() if name.startswith(unit.removesuffix("s"))]
        if sizes:
            seconds = min(int(number or 0) * sizes[0], _FURTHEST_SECONDS)
            return now.astimezone() + timedelta(seconds=-seconds if sign == "-" else seconds)
    elif text and (found := re.fullmatch(rf"(?:{_DAY})?[-t ]*(?:{_CLOCK})?", text)):
        earliest = now if ahead else now.replace(month=1, day=1, hour=0, minute=0, second=0)
        return _on_its_day(found, _at_its_time(found, now), earliest).astimezone()
    raise ValueError("write it like 16:00, now+2hours, tomorrow or 2027-01-31T08:00")


def _at_its_time(found: re.Match[str], now: datetime) -> datetime:
    hour = _HOURS[found["named"]] if found["named"] else int(found["hour"] or 0)
    if found["half"] and hour <= 12:
        hour = hour % 12 + (12 if found["half"] == "pm" else 0)
    minute, second = int(found["minute"] or 0), int(found["second"] or 0)
    return now.replace(hour=hour, minute=minute, second=second, microsecond=0)


def _on_its_day(found: re.Match[str], today: datetime, now: datetime) -> datetime:
    if found["iso"]:
        return datetime.combine(datetime.fromisoformat(found["iso"]), today.time())
    if found["month"]:
        year = 2000 + int(found["year"]) if found["year"] else now.year
        then = today.replace(year=year, month=int(found["month"]), day=int(found["day"]))
        return then if found["year"] or then >= now else then.replace(year=year + 1)
    is_tomorrow = found["word"] == "tomorrow" or (not found["word"] and today < now)
    return today + timedelta(days=1) if is_tomorrow else today
