"""Reads lists of job ids and of users, and fetches the jobs that they mean."""

import os
import pwd
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from dibs.client.connection import Connection
from dibs.model.job_numbers import Numbered
from dibs.model.text import os_to_wire
from dibs.slurm import values
from dibs.slurm.queries.jobs import Brief, SlurmJob

# Slurm's `MinJobAge`: for how long `squeue` and `scontrol` know a job that has ended.
RECENT_SECONDS = 300

_ID = re.compile(r"([0-9]{1,15})(?:_(?:([0-9]{1,15})|\*|(\[[^]]*\])))?(?:\.([a-z0-9]+))?")
_BETWEEN_COMMAS = re.compile(r"(?:\[[^]]*\]?|[^,\s[])+")
_NUMBERS_AT_A_TIME = 400


class JobId(NamedTuple):
    """`123`, `123_4` or `123_[1-5]`, perhaps with a step as in `123.batch`."""

    text: str
    number: int
    indices: frozenset[int] | None = None
    step: str | None = None

    @property
    def asked(self) -> str:
        """What to ask the server for: the one job, or else all of the array."""
        index = min(self.indices) if self.indices and len(self.indices) == 1 else None
        return str(Numbered(self.number, index))


class BadJobId(ValueError):
    """Its argument is the word that is no id."""


def words_of(lists: Iterable[str]) -> list[str]:
    """Returns what stands between the commas and blanks that are outside brackets."""
    return [word for text in lists for word in _BETWEEN_COMMAS.findall(text)]


def read_id(word: str) -> JobId:
    found = _ID.fullmatch(word)
    if not found or not int(found[1]):
        raise BadJobId(word)
    indices = [int(found[2])] if found[2] else None
    if found[3]:
        try:
            indices = list(values.job_array(found[3][1:-1]).indices)
        except ValueError:
            raise BadJobId(word) from None
    return JobId(word, int(found[1]), frozenset(indices) if indices else None, found[4])


def read_ids(lists: Iterable[str]) -> list[JobId]:
    return list(map(read_id, words_of(lists)))


class FetchedJobs(NamedTuple):
    jobs: list[SlurmJob]  # in the order of their numbers
    unknown_users: list[str]

    def by_id(self, ids: Iterable[JobId]) -> dict[JobId, list[SlurmJob]]:
        """Returns the jobs that each id means, in a time that grows with the jobs plus the ids."""
        by_number: dict[tuple[object, object], list[SlurmJob]] = {}
        for job in self.jobs:
            group, index = job.brief.get("group_number"), job.brief.get("array_index")
            for key in {(job.brief["number"], None), (group, None), (group, index)}:
                by_number.setdefault(key, []).append(job)
        meant = {}
        for each in ids:
            indices = [None] if each.indices is None else sorted(each.indices)
            meant[each] = [job for n in indices for job in by_number.get((each.number, n), ())]
        return meant


def fetch(
    connection: Connection,
    ids: Sequence[JobId] = (),
    users: Sequence[str] = (),
    mine: bool = False,
    names: Sequence[str] = (),
    ended_since: float | None = None,
    details: bool = False,
    whole: bool = False,
) -> FetchedJobs:
    """Returns the unfinished jobs, and those ended since a time. A retry stands in for its job.

    The account that runs this stands for its dibs user, so that `-u $USER` works under any name.
    `whole` waits for an array that is still being added, so that a change misses none of its jobs.
    """
    logins = [_login_of(user) for user in users]
    own = _login_of(str(os.getuid()))
    query: dict[str, object] = {"user": [each for each in logins if each != own], "name": names}
    query |= {"mine": mine or own in logins, "ended_since": ended_since, "details": details}
    query["whole"] = whole
    numbers = list(dict.fromkeys(each.asked for each in ids))
    briefs: dict[int, Brief] = {}
    unknown: list[str] = []
    for start in range(0, len(numbers) or 1, _NUMBERS_AT_A_TIME):
        query["number"], after = numbers[start : start + _NUMBERS_AT_A_TIME], 0
        while after is not None:
            page = connection.get("/api/v1/briefs", **query, after=after)
            briefs.update((brief["number"], brief) for brief in page["jobs"])
            after, unknown = page["next_after"], page["unknown_users"]
    jobs = [SlurmJob(briefs[number]) for number in sorted(briefs)]
    if ids:
        meant = {job for each in FetchedJobs(jobs, []).by_id(ids).values() for job in each}
        jobs = [job for job in jobs if job in meant]
    latest = {job.label: job for job in jobs}
    return FetchedJobs(list(latest.values()), [name for name in unknown if not _is_account(name)])


def _login_of(user: str) -> str:
    """Returns the name of the account with this uid, or else the name as it is."""
    if user.isascii() and user.isdigit():
        with suppress(KeyError, OverflowError):
            return os_to_wire(pwd.getpwuid(int(user)).pw_name)
    return user


def _is_account(name: str) -> bool:
    with suppress(KeyError, ValueError):
        return bool(pwd.getpwnam(name))
    return False
