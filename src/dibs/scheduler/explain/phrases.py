"""Phrases that several reasons use."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from dibs.model.text import listing
from dibs.scheduler.allocations import Allocations
from dibs.scheduler.quota.queue_usage import QueueUsage

_MOST_BLOCKERS = 20


def blockers(job_ids: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(islice(job_ids, _MOST_BLOCKERS * 16)))[:_MOST_BLOCKERS]


def naming(job_ids: Sequence[str]) -> str:
    return f"{'job' if len(job_ids) == 1 else 'jobs'} {listing(job_ids)}"


def in_brackets(job_ids: Sequence[str]) -> str:
    return f" ({naming(job_ids)})" if job_ids else ""


def is_or_are(count: int) -> str:
    return "is" if count == 1 else "are"


def subtree(usage: QueueUsage) -> Iterator[QueueUsage]:
    yield usage
    for child in usage.children:
        yield from subtree(child)


def users_of(allocations: Allocations, usage: QueueUsage, resource: str) -> tuple[str, ...]:
    """Returns the jobs of a queue and its descendants that use a resource, oldest first."""
    keys = (key for below in subtree(usage) for key in reversed(below.running))
    running = (allocations.by_job[key.job_id] for key in keys)
    return blockers(allocation.job.id for allocation in running if resource in allocation.charge)
