"""Phrases that several reasons use."""

from collections.abc import Iterable, Sequence
from itertools import islice

from dibs.model.text import listing

_MOST_BLOCKERS = 20


def blockers(job_ids: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(islice(job_ids, _MOST_BLOCKERS * 16)))[:_MOST_BLOCKERS]


def naming(job_ids: Sequence[str]) -> str:
    return f"{'job' if len(job_ids) == 1 else 'jobs'} {listing(job_ids)}"


def in_brackets(job_ids: Sequence[str]) -> str:
    return f" ({naming(job_ids)})" if job_ids else ""


def is_or_are(count: int) -> str:
    return "is" if count == 1 else "are"
