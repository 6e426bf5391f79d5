"""Goes through many things on the event loop, and lets other requests and turns in between."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

_SLICE_SECONDS = 0.002
_AT_A_TIME = 2000

T = TypeVar("T")
R = TypeVar("R")


async def map_paced(make: Callable[[T], R], things: Iterable[T]) -> list[R]:
    """Returns what `make` makes of each thing. `things` must be one that no turn changes."""
    made, pause_at = [], time.monotonic() + _SLICE_SECONDS
    for thing in things:
        made.append(make(thing))
        if time.monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + _SLICE_SECONDS
    return made


async def filter_paced(
    takes: Callable[[T], object], things: list[T], most: int | None = None
) -> list[T]:
    """Returns the first things that pass a quick test."""
    taken: list[T] = []
    for start in range(0, len(things), _AT_A_TIME):
        if start:
            await asyncio.sleep(0)
        taken += filter(takes, things[start : start + _AT_A_TIME])
        if most is not None and len(taken) >= most:
            break
    return taken[:most]
