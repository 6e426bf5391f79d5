"""Work on many jobs as a generator, between whose steps the server can do other things.

Work on up to a slice of jobs takes no step, and so runs whole in one turn.
"""

import asyncio
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

Steps = Generator[None, None, R]

# A turn changes this many jobs in about 20 ms.
SLICE_JOBS = 250
_FREED_AT_A_TIME = 2000


class LongList(list[T]):
    """A list whose items are freed a few at a time, since freeing a sweep's takes 0.2 s."""

    def __del__(self) -> None:
        with suppress(RuntimeError):  # there is no event loop to hold up
            asyncio.get_running_loop().call_soon(_free_some, list(self))


def _free_some(items: list[T]) -> None:
    del items[-_FREED_AT_A_TIME:]
    if items:
        asyncio.get_running_loop().call_soon(_free_some, items)


def is_large(count: int) -> bool:
    """Whether so many jobs are too many for one turn."""
    return count > SLICE_JOBS


def slices_of(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[at : at + SLICE_JOBS] for at in range(0, len(items), SLICE_JOBS))


def map_in_steps(items: Sequence[T], work: Callable[[T], R]) -> Steps[list[R]]:
    """Returns the results of `work` on the items, with a step for each slice."""
    results = [work(item) for item in items[:SLICE_JOBS]]
    if is_large(len(items)):
        results = LongList(results)
    for at in range(SLICE_JOBS, len(items), SLICE_JOBS):
        yield
        results += [work(item) for item in items[at : at + SLICE_JOBS]]
    return results


def pause_if_large(count: int) -> Steps[None]:
    if is_large(count):
        yield


def at_once(steps: Steps[R]) -> R:
    try:
        while True:
            next(steps)
    except StopIteration as done:
        result: R = done.value
        return result


async def between_turns(steps: Steps[R]) -> R:
    """Runs the steps on the event loop, and lets it do whatever else is due after each."""
    try:
        while True:
            next(steps)
            await asyncio.sleep(0)
    except StopIteration as done:
        result: R = done.value
        return result
