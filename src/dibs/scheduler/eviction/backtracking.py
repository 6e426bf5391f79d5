"""Tries other sets and orders of victims, for when taking them one by one by rank has failed.

A queue gives up jobs only while it borrows. So a victim that frees too little can use up what its
queue borrows, and put out of reach another that would have made the room.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from dibs.scheduler.allocations import Allocation, Allocations


class Goal(NamedTuple):
    is_met: Callable[[], bool]
    may_take: Callable[[Allocation], bool]  # asked before each removal
    equivalence_key: Callable[[Allocation], Hashable]  # of equal victims, only one is tried


def victims_for(
    allocations: Allocations, goal: Goal, candidates: list[Allocation], most_tries: int
) -> list[Allocation]:
    """Returns victims that meet the goal, or none, and leaves the allocations unchanged.

    It prefers earlier candidates, and may take some that turn out not to be needed.
    """
    tried: set[frozenset[str]] = set()

    def extend(staying: list[Allocation], taken: list[Allocation]) -> list[Allocation]:
        if goal.is_met():
            return taken
        takeable = list(filter(goal.may_take, staying))
        choices: dict[Hashable, Allocation] = {}
        for victim in takeable:
            choices.setdefault(goal.equivalence_key(victim), victim)
        for victim in choices.values():
            ids = frozenset(each.job.id for each in (*taken, victim))
            if ids in tried or len(tried) >= most_tries:
                continue
            tried.add(ids)
            allocations.remove(victim)
            found = extend([each for each in takeable if each is not victim], [*taken, victim])
            allocations.add(victim)
            if found:
                return found
        return []

    allocations.swap(candidates, ())
    all_would_do = goal.is_met()
    allocations.swap((), candidates)
    return extend(candidates, []) if all_would_do else []
