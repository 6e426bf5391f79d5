"""What ran where, and how much was used on each day."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import json
from sqlalchemy import case, func, literal_column, select

from dibs.model.job import JobSpec, Replica
from dibs.model.states import Outcome
from dibs.model.units import UNIT, as_number
from dibs.store.reader import Reader
from dibs.store.rows import spec_from
from dibs.store.schema import attempts, jobs, usage


class PastAttempt(NamedTuple):
    job_id: str
    attempt: int
    user_id: int
    user: str
    team: str | None
    spec: JobSpec
    started_at: float
    ended_at: float | None
    evicted: bool
    seats: list[tuple[str, tuple[int, ...]]]  # each node, with its GPUs
    gpu_fraction: float  # of each of those


class Used(NamedTuple):
    """The usage of one attempt, or of several that began and ended on the same day."""

    name: str | None
    started_at: float
    ended_at: float
    gpu_seconds: float
    usd: float
    first_starts: int
    waited: float | None
    idle_gpu_seconds: float


def longest_runs(reader: Reader, since: float, most: int) -> tuple[list[PastAttempt], int]:
    """Returns the longest recent attempts on GPUs, and how many were left out.

    Running and evicted attempts come first.
    """
    a = attempts.c
    # SQLite uses the index only if each side of the OR repeats its condition, word for word.
    on_gpus = a.gpus != literal_column("'[]'")
    recent = (on_gpus & a.ended_at.is_(None)) | (on_gpus & (a.ended_at >= since))
    evicted = func.coalesce(a.outcome, "") == Outcome.EVICTED.value

    whose = jobs.c.id, a.number, jobs.c.user_id, jobs.c.user_name, jobs.c.team, jobs.c.spec
    joined = attempts.join(jobs, a.job_number == jobs.c.number)
    columns = select(*whose, a.started_at, a.ended_at, evicted, a.parts)
    order = a.ended_at.is_(None).desc(), evicted.desc(), (a.ended_at - a.started_at).desc()
    # Choosing among the attempts alone is much quicker.
    keys = select(a.job_number)
    chosen = reader.narrowed(keys.where(recent).order_by(*order).limit(most)).scalars()
    query = columns.select_from(joined).where(a.job_number.in_(set(chosen)))
    rows = reader.narrowed(query.where(recent).order_by(*order).limit(most))
    runs = [
        PastAttempt._make([*owner, spec_from(spec), start, end, bool(out), *_seats(parts)])
        for *owner, spec, start, end, out, parts in rows
    ]
    if len(runs) < most:
        return runs, 0
    count = keys.with_only_columns(func.count()).where(recent)
    return runs, reader.narrowed(count).scalar_one() - most


def _seats(parts: str) -> tuple[list[tuple[str, tuple[int, ...]]], float]:
    """Returns each node with its GPUs, and the least that the attempt had of any of them."""
    replicas = [replica for replica in json.decode(parts, type=list[Replica]) if replica.gpus]
    least = min((replica.gpu_amount for replica in replicas), default=UNIT)
    return [(replica.node, replica.gpus) for replica in replicas], as_number(least)


def used_by_day(
    reader: Reader, by: str, user: str | None, days: list[float], day_seconds: float, since: float
) -> Iterator[Used]:
    """Yields the usage of the attempts that ended after `since`, by the day of their end."""
    u = usage.c
    name, gpu_seconds = u["user_name" if by == "user" else by], u.gpus * (u.ended_at - u.started_at)
    whose = [u.user_name == user] if user else []
    totals = func.sum(gpu_seconds), func.sum(u.usd), func.count(u.waited), func.sum(u.waited)
    idle = func.sum(u.idle_gpu_seconds)
    added_up = select(name, func.min(u.started_at), func.max(u.ended_at), *totals, idle)
    for day in days:
        start = max(day, since)
        ended = added_up.where(u.ended_at >= start, u.ended_at < day + day_seconds, *whose)
        alone = case((u.started_at < start, u.number))  # ungrouped, to be split between its days
        yield from map(Used._make, reader.narrowed(ended.group_by(name, alone)))
