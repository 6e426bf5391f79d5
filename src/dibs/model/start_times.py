"""When a job may start, by the clock on its submitter's wall."""

import math
import re
from datetime import datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache

from msgspec import Struct

from dibs.model.errors import Invalid
from dibs.model.text import quote
from dibs.model.units import parse_duration

_DAY_MINUTES = 24 * 60
# Clocks change on a quarter of an hour, UTC.
_QUARTER_MINUTES = 15
_CLOCK = r"([01]?[0-9]|2[0-4])(?::([0-5][0-9]))?"
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY = "|".join(["today", "tomorrow", *_WEEKDAYS, *(name[:3] for name in _WEEKDAYS)])
_DAY_AND_TIME = rf"(?:({_DAY}) +)?([0-9:]+) ?([ap]m)?"
_FURTHEST_SECONDS = 10 * 366 * 86400


class Window(Struct, frozen=True):
    """A daily window, from `opens` up to `closes`, in minutes after midnight in `zone`."""

    opens: int
    closes: int
    zone: str

    def __str__(self) -> str:
        return "-".join(f"{at // 60:02}:{at % 60:02}" for at in (self.opens, self.closes))

    def is_open(self, at: float) -> bool:
        length = (self.closes - self.opens) % _DAY_MINUTES
        return (self._minute_of_day(at) - self.opens) % _DAY_MINUTES < length

    def next_change(self, at: float) -> float:
        is_open, minute = self.is_open(at), math.floor(at / 60)
        edge = self.closes if is_open else self.opens
        while self.is_open(minute * 60) == is_open:
            to_edge = (edge - self._minute_of_day(minute * 60)) % _DAY_MINUTES
            minute += min(to_edge, _QUARTER_MINUTES - minute % _QUARTER_MINUTES)
        return minute * 60.0

    def _minute_of_day(self, at: float) -> int:
        local = datetime.fromtimestamp(at, read_zone(self.zone))
        return local.hour * 60 + local.minute


class Moment(Struct, frozen=True):
    at: float
    zone: str

    def __str__(self) -> str:
        local = datetime.fromtimestamp(self.at, read_zone(self.zone))
        return local.strftime("%a %Y-%m-%d %H:%M:%S %Z" if local.second else "%a %Y-%m-%d %H:%M %Z")


@lru_cache(maxsize=256)
def read_zone(name: str) -> tzinfo:
    from zoneinfo import ZoneInfo

    if offset := re.fullmatch(r"([+-])([01][0-9]):([0-5][0-9])", name):
        distance = timedelta(hours=int(offset[2]), minutes=int(offset[3]))
        return timezone(-distance if offset[1] == "-" else distance)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError, ImportError, TypeError, RecursionError):
        raise Invalid(
            f"there is no time zone {quote(name)}; write it like Europe/Paris or +01:00"
        ) from None


def read_window(text: str, zone: str | None) -> Window:
    edges = [_minutes(part.strip()) for part in text.split("-")]
    if len(edges) != 2 or edges[0] is None or edges[1] is None:
        raise Invalid(f"{quote(text)} is not a daily window like 22:00-07:00")
    if edges[0] == edges[1]:
        raise Invalid(f"{quote(text)} opens and closes at the same time of day")
    return Window(edges[0], edges[1], _check_zone(zone))


def read_moment(text: str, zone: str | None, now: float) -> Moment:
    """Reads a start time. A time of day means the next time that the clock shows it."""
    text = text.strip()
    if text.lower() == "now":
        at = now
    elif text.startswith("+"):
        at = float(math.ceil(now + parse_duration(text[1:])))
    elif spoken := _day_and_minutes(text):
        at = _next_time(*spoken, read_zone(_check_zone(zone)), now)
    else:
        try:
            stated = datetime.fromisoformat(text)
            if stated.tzinfo:
                at = stated.timestamp()
            else:
                at = _timestamps_of(stated, read_zone(_check_zone(zone)))[0]
        except (ValueError, OverflowError):
            raise Invalid(
                f"{quote(text)} is not a time; write it like 22:00, 'fri 18:00', "
                "'2027-01-31 08:00' or +2h"
            ) from None
    if abs(at - now) > _FURTHEST_SECONDS:
        when = "from now" if at > now else "in the past"
        raise Invalid(f"{quote(text)} is more than ten years {when}")
    return Moment(at, _check_zone(zone or "UTC"))


def read_future_moment(text: str, zone: str | None, now: float) -> Moment:
    """Reads a time that has not passed. The minute that is running has not."""
    moment = read_moment(text, zone, now)
    if moment.at < now and (moment.at % 60 or moment.at + 60 <= now):
        raise Invalid(f"{moment} is in the past; it is now {Moment(now // 1, moment.zone)}")
    return moment


def _day_and_minutes(text: str) -> tuple[str | None, int] | None:
    """Returns the day's word and the time of day in `18:00`, `6pm` or `friday 18:00`."""
    if not (match := re.fullmatch(_DAY_AND_TIME, text.lower())):
        return None
    day, clock, half = match.groups()
    if (minutes := _minutes(clock)) is None or not (half or ":" in clock):
        return None
    if half and not 60 <= minutes < 13 * 60:
        return None
    return day, minutes % (12 * 60) + (12 * 60 if half == "pm" else 0) if half else minutes


def _next_time(day: str | None, minutes: int, zone: tzinfo, now: float) -> float:
    """Returns when the clock next shows that time on such a day. Today's may have passed."""
    today = datetime.combine(datetime.fromtimestamp(now, zone), time())
    if day in ("today", "tomorrow"):
        ahead = [int(day == "tomorrow")]
    elif day:
        weekday = [name[:3] for name in _WEEKDAYS].index(day[:3])
        ahead = [days for days in range(8) if (today.weekday() + days) % 7 == weekday]
    else:
        ahead = [0, 1]
    times = (today + timedelta(days=days, minutes=minutes) for days in ahead)
    moments = [at for each in times for at in _timestamps_of(each, zone)]
    # The minute that is running counts as today's.
    return min((at for at in moments if at + 60 > now), default=moments[-1])


def _timestamps_of(local_time: datetime, zone: tzinfo) -> list[float]:
    """Returns the moments at which a zone's clocks show that time.

    They differ on the night when clocks go back. A time that is skipped counts at the jump.
    """
    first, second = (local_time.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if first <= second:
        return [first, second]
    while datetime.fromtimestamp(second, zone).replace(tzinfo=None) < local_time:
        second += 60
    return [second]


def _minutes(text: str) -> int | None:
    clock = re.fullmatch(_CLOCK, text)
    minutes = int(clock[1]) * 60 + int(clock[2] or 0) if clock else None
    return None if minutes is None or minutes > _DAY_MINUTES else minutes % _DAY_MINUTES


def _check_zone(zone: str | None) -> str:
    if zone is None:
        raise Invalid("a time by the clock needs a timezone, such as Europe/Paris")
    read_zone(zone)
    return zone
