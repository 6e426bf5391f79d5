"""Adds up GPU hours and dollars, for reports and for fair share."""

import math
from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from dibs.model.accounting import Usage
from dibs.model.cloud import LOCAL
from dibs.model.job import Attempt, JobRecord
from dibs.scheduler.fair_share import decayed_gpu_hours
from dibs.scheduler.messages import SetUsage

# Fair share ignores use that is older than this, when an hour counts for under a thousandth.
HALF_LIVES_REMEMBERED = 10


class Grouping(StrEnum):
    USER = "user"
    TEAM = "team"
    QUEUE = "queue"


class Total(Struct, kw_only=True):
    """The usage of one user, team or queue.

    `jobs` and the waits are of the jobs that first started in the time asked about.
    """

    name: str | None
    jobs: int = 0
    gpu_hours: float = 0.0
    idle_gpu_hours: float = 0.0  # of those
    mean_wait_seconds: float | None = None
    max_wait_seconds: float | None = None
    usd: float = 0.0


def usage_of(job: JobRecord, attempt: Attempt, until: float) -> Usage:
    """Returns what an attempt has used up to `until`.

    A cloud attempt counts for the time that it was billed, which is known only at its end.
    """
    counted = attempt.parts[0].counted_until
    started, profile, billed = counted or attempt.started_at, job.spec.cloud, 0.0
    if attempt.remote:
        billed = attempt.remote.billed_seconds or 0.0
        started = until - billed
    is_first_start = attempt.number == 1 and not counted
    return Usage(
        job_id=job.id,
        user_id=job.user_id,
        user=job.user,
        team=job.team,
        queue=job.spec.queue,
        provider=job.spec.provider,
        gpus=job.gpus_in(attempt),
        started_at=started,
        ended_at=max(until, started),
        usd=profile.cost(billed) if profile else 0.0,
        waited=max(0.0, attempt.started_at - job.queued_at) if is_first_start else None,
        idle_gpu_seconds=sum(each.idle_gpu_seconds - each.idle_counted for each in attempt.parts),
    )


def usage_so_far(jobs: Iterable[JobRecord], now: float, user: str | None = None) -> list[Usage]:
    chosen = (job for job in jobs if user in (None, job.user))
    return [usage_of(job, attempt, now) for job in chosen if (attempt := job.running_attempt)]


def add_up(usage: Iterable[Usage], by: Grouping, since: float, until: float) -> list[Total]:
    """Returns the total of each user, team or queue between two times, the heaviest first."""
    totals: dict[str | None, Total] = {}
    waits: defaultdict[str | None, float] = defaultdict(float)
    for used in usage:
        if not (fraction := used.part_within(since, until)):
            continue
        name = getattr(used, by)
        total = totals.get(name) or totals.setdefault(name, Total(name=name))
        total.gpu_hours += used.gpu_hours * fraction
        total.idle_gpu_hours += used.idle_gpu_seconds / 3600 * fraction
        total.usd += used.usd * fraction
        if used.waited is not None and used.started_at >= since:
            total.jobs, waits[name] = total.jobs + 1, waits[name] + used.waited
            total.mean_wait_seconds = round(waits[name] / total.jobs, 3)
            total.max_wait_seconds = round(max(total.max_wait_seconds or 0.0, used.waited), 3)
    for total in totals.values():
        total.gpu_hours, total.usd = round(total.gpu_hours, 6), round(total.usd, 6)
        total.idle_gpu_hours = min(total.gpu_hours, round(total.idle_gpu_hours, 6))
    return sorted(totals.values(), key=lambda t: (-t.gpu_hours, -t.usd, t.name or ""))


def recent_use(usage: Iterable[Usage], wall: float, steady: float, half_life: float) -> SetUsage:
    """Returns each user's decayed GPU hours and latest start, for the scheduler's fair share.

    Cloud hours do not count, so paying for the cloud costs nobody their share of the lab's GPUs.
    """
    hours: defaultdict[int, float] = defaultdict(float)
    last_starts: dict[int, float] = {}
    for used in usage:
        started = steady - max(0.0, wall - used.started_at)
        last_starts[used.user_id] = max(started, last_starts.get(used.user_id, -math.inf))
        if used.provider == LOCAL and used.gpus:
            seconds, ago = used.ended_at - used.started_at, max(0.0, wall - used.ended_at)
            hours[used.user_id] += decayed_gpu_hours(used.gpus, seconds, ago, half_life)
    return SetUsage(steady, dict(hours), last_starts)
