"""Finds the jobs of a selection that a caller may see, and what a brief of each needs."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter

from dibs.control.permissions import may_see, visibility_scope
from dibs.control.policy.redaction import Redactor, find_even_deleted
from dibs.control.services.pacing import filter_paced
from dibs.control.services.queries import Queries
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.job import GROUP_PREFIX, JobRecord
from dibs.model.job_numbers import Numbered
from dibs.model.people import User
from dibs.model.selection import JobSelection
from dibs.store.selection import ended_jobs, ids_by_number

_BY_NUMBER = attrgetter("number")


def ids_of_users(
    state: StateView, caller: User, names: Iterable[str]
) -> tuple[frozenset[int], list[str]]:
    """Returns the users' ids, and the names that are nobody's if the caller may know that."""
    ids = {user.name: user.id for user in state.directory.everyone()}
    is_restricted = visibility_scope(caller, state.settings) is not None
    unknown = [] if is_restricted else [name for name in names if name not in ids]
    return frozenset(ids.get(name, 0) for name in names), unknown


def require_all_added(state: State, _: User, selection: JobSelection) -> None:
    """Has the command wait while a submission is adding jobs that the selection may take."""
    groups = {each.number for each in selection.numbers}
    state.bulk.require_admitted(
        lambda admission: (
            (not groups or admission.group_number in groups)
            and (not selection.user_ids or admission.user_id in selection.user_ids)
        )
    )


async def unfinished_in(
    state: StateView, caller: User, queries: Queries, selection: JobSelection, most: int
) -> tuple[list[JobRecord], tuple[int, str | None] | None]:
    """Returns the first unfinished jobs of a selection, and whose jobs the caller may see."""
    settings, within = state.settings, visibility_scope(caller, state.settings)

    def takes(job: JobRecord) -> bool:
        is_selected = selection.takes(job) and not job.ended
        return is_selected and (within is None or may_see(caller, job, settings))

    candidates: Iterable[JobRecord] = state.jobs.values()
    if selection.numbers:  # tools ask for their own few jobs again and again
        ids = await queries.read(lambda reader: ids_by_number(reader, selection))
        candidates = filter(None, map(state.jobs.get, ids))
    jobs = sorted(candidates, key=_BY_NUMBER)  # they are in order already, or nearly
    del jobs[: bisect_right(jobs, selection.after, key=_BY_NUMBER)]
    return await filter_paced(takes, jobs, most), within


async def with_ended(
    queries: Queries,
    unfinished: list[JobRecord],
    selection: JobSelection,
    within: tuple[int, str | None] | None,
    most: int,
) -> list[JobRecord]:
    """Adds the ended jobs. They are read last, so a job that ends meanwhile is not missed."""
    if selection.ended_since is None:
        return unfinished
    ended = await queries.read(lambda reader: ended_jobs(reader, selection, within, most))
    merged = {job.number: job for job in heapq.merge(unfinished, ended, key=_BY_NUMBER)}
    return list(merged.values())[:most]


def number_of(state: StateView, caller: User, its_id: str) -> str | None:
    """Returns the number of the job or the group with this id, unless that is hidden."""
    job = find_even_deleted(state, its_id.removeprefix(GROUP_PREFIX))
    if job is None or Redactor(state, caller).hides(its_id):
        return None
    if its_id.startswith(GROUP_PREFIX):
        return str(job.group_number or its_id)
    if job.group_number and job.array_index is not None:
        return str(Numbered(job.group_number, job.array_index))
    return str(job.number)
