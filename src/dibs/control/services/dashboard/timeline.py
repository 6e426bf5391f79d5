"""Who ran on which GPU, and what was used on each day."""

from itertools import chain

from msgspec import Struct

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.queries import Queries
from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.usage import Grouping, usage_so_far
from dibs.model.accounting import Period, Usage
from dibs.model.errors import Invalid
from dibs.model.people import Level, User
from dibs.model.units import parse_duration
from dibs.store.dashboard.past import PastAttempt, Used, longest_runs, used_by_day
from dibs.store.reader import Reader

_MOST_RUNS = 1000
_MOST_DAYS = 366


class Timeline(Struct, frozen=True):
    since: float
    until: float
    nodes: dict[str, list[int]]  # those that any of the runs were on, with their GPUs
    runs: list[PastAttempt]
    left_out: int


class Spender(Struct):
    """The daily usage of one user, team or queue.

    `jobs` and `waited` are of the jobs that first started on those days.
    """

    name: str | None
    gpu_hours: list[float]  # for each day
    usd: list[float]
    jobs: int = 0
    waited: float = 0.0
    idle_gpu_hours: float = 0.0  # on all of those days


class DailyUsage(Struct):
    """Usage from `since` to `until`, so the first and the last of the days count only in part."""

    by: Grouping
    since: float
    until: float
    only_user: str | None  # whose jobs alone are counted, if not everyone's
    days: list[float]  # when each began
    usage: list[Spender]


class UsageCharts:
    def __init__(self, loop: ControlLoop, queries: Queries) -> None:
        self._loop, self._queries = loop, queries

    async def timeline(self, ago: str) -> Timeline:
        """Returns everyone's runs, so that a busy GPU never looks idle to the caller."""
        now = self._loop.state.clock.wall()
        since = now - parse_duration(ago)
        runs, left_out = await self._queries.read(lambda r: longest_runs(r, since, _MOST_RUNS))
        gpus: dict[str, set[int]] = {}
        for name, indices in chain.from_iterable(run.seats for run in runs):
            gpus.setdefault(name, set()).update(indices)
        for name, node in self._loop.state.scheduler.nodes.items():
            gpus.get(name, set()).update(device.index for device in node.devices)
        return Timeline(since, now, {n: sorted(gpus[n]) for n in sorted(gpus)}, runs, left_out)

    async def usage(self, caller: User, by: Grouping, count: int) -> DailyUsage:
        """Returns the usage on each day, in UTC, of the last `count` times 24 hours.

        A caller below lead gets only their own.
        """
        if not 1 <= count <= _MOST_DAYS:
            raise Invalid(f"days must be from 1 to {_MOST_DAYS}")
        state = self._loop.state
        now, only = state.clock.wall(), None if caller.level.reaches(Level.LEAD) else caller.name
        since, (today, _) = now - count * DAY_SECONDS, Period.DAY.around(now)
        days = [today - ago * DAY_SECONDS for ago in reversed(range(count + 1))]
        so_far = usage_so_far(state.running_jobs(), now, only)

        def add_up(reader: Reader) -> list[Spender]:
            spenders: dict[str | None, Spender] = {}
            ended = used_by_day(reader, by, only, days, DAY_SECONDS, since)
            for used in chain((_as_used(each, by) for each in so_far), ended):
                if used.name not in spenders:
                    spenders[used.name] = Spender(used.name, [0.0] * len(days), [0.0] * len(days))
                _charge(spenders[used.name], used, days, since)
            return sorted(spenders.values(), key=lambda s: (-sum(s.gpu_hours), s.name or ""))

        return DailyUsage(by, since, now, only, days, await self._queries.read(add_up))


def _as_used(usage: Usage, by: Grouping) -> Used:
    return Used(
        getattr(usage, by),
        usage.started_at,
        usage.ended_at,
        usage.gpu_hours * 3600,
        usage.usd,
        int(usage.waited is not None),
        usage.waited,
        usage.idle_gpu_seconds,
    )


def _charge(spender: Spender, used: Used, days: list[float], since: float) -> None:
    """Adds the part of a run after `since` to the spender's days, split at each midnight."""
    first, last = (int((at - days[0]) // DAY_SECONDS) for at in (used.started_at, used.ended_at))
    for day in range(max(0, first), min(last + 1, len(days))):
        seconds = min(used.ended_at, days[day] + DAY_SECONDS) - max(
            used.started_at, days[day], since
        )
        is_cut = first < last or used.started_at < since
        fraction = seconds / (used.ended_at - used.started_at) if is_cut else 1.0
        spender.gpu_hours[day] += used.gpu_seconds / 3600 * fraction
        spender.idle_gpu_hours += used.idle_gpu_seconds / 3600 * fraction
        spender.usd[day] += used.usd * fraction
    if used.started_at >= since:
        spender.jobs += used.first_starts
        spender.waited += used.waited or 0.0
