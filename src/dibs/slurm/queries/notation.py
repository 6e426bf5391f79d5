"""Durations, times, sizes and lists of indices, as Slurm's commands print them."""

import os
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from dibs.slurm.hostlist import compress_hosts, sorted_hosts

_STANDARD = "%Y-%m-%dT%H:%M:%S"


def short_duration(seconds: float) -> str:
    """Returns `0:07`, `1:00:00` or `1-02:00:00`, as `squeue` and `sinfo` do."""
    if seconds >= 86400:
        return long_duration(seconds)
    hours, rest = divmod(int(seconds), 3600)
    return f"{hours}:{rest // 60:02}:{rest % 60:02}" if hours else f"{rest // 60}:{rest % 60:02}"


def long_duration(seconds: float) -> str:
    """Returns `00:00:07` or `1-02:00:00`, as `sacct` and `scontrol` do."""
    days, rest = divmod(int(seconds), 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def cpu_time(seconds: float) -> str:
    """Returns `00:01.250` for less than an hour, and else a long duration."""
    if not 0 < seconds < 3600:
        return long_duration(seconds)
    return f"{int(seconds) // 60:02}:{int(seconds) % 60:02}.{int(seconds % 1 * 1000):03}"


def timestamp(seconds: float | None, unknown: str = "Unknown") -> str:
    """Returns a local time, in the form that `SLURM_TIME_FORMAT` asks for."""
    return unknown if seconds is None else _timestamp(int(seconds))


@lru_cache(maxsize=64)
def _timestamp(seconds: int) -> str:
    form, then = os.environ.get("SLURM_TIME_FORMAT", ""), time.localtime(seconds)
    if form == "relative":
        today = time.localtime()
        days = round((_noon(then) - _noon(today)) / 86400)
        near = {-1: "Ystday %H:%M", 0: "%H:%M:%S", 1: "Tomorr %H:%M"}
        far = "%-d %b %Y" if abs(days) > 365 else "%a %H:%M" if 1 < days < 7 else "%-d %b %H:%M"
        form = near.get(days, far)
    return time.strftime(form if "%" in form else _STANDARD, then)


def _noon(day: time.struct_time) -> float:
    return time.mktime((*day[:3], 12, 0, 0, 0, 0, -1))


def size(number: float, unit: str = "M", to: str | None = None) -> str:
    """Returns a size in the unit `to`, or else in the largest that divides it by halves."""
    units = "KMGTP"
    place = units.index(unit)
    if to:
        number, place = number * 1024.0 ** (place - units.index(to)), units.index(to)
    while not to and number >= 1024 and number % 512 == 0 and place < len(units) - 1:
        number, place = number / 1024, place + 1
    if not number:
        return "0"
    return f"{number:.{0 if number == int(number) else 2}f}{units[place]}"


def index_list(indices: Sequence[int]) -> str:
    """Returns sorted indices as `1-3,7`, or as `0-20:2` if there are many at one distance."""
    steps = {b - a for a, b in pairwise(indices)}
    if len(steps) == 1 and (step := min(steps)) > 1 and len(indices) > 5:
        return f"{indices[0]}-{indices[-1]}:{step}"
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def host_list(hosts: Sequence[str]) -> str:
    return hosts[0] if len(hosts) == 1 else _compressed(frozenset(hosts))


@lru_cache(maxsize=16)  # most partitions have the same nodes
def _compressed(hosts: frozenset[str]) -> str:
    return compress_hosts(sorted_hosts(hosts))
