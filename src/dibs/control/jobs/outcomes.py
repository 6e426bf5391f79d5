"""The results of jobs and groups, for `dibs wait`, whether or not they have been deleted."""

from collections.abc import Awaitable, Callable
from itertools import chain
from typing import Protocol, TypeVar

from msgspec import Struct

from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.job import GROUP_PREFIX, JobFilter, JobRecord
from dibs.model.people import User
from dibs.model.states import Outcome, Status
from dibs.model.summary import JobSummary, cancelled_by
from dibs.store import history
from dibs.store.reader import Reader

T = TypeVar("T")


class Read(Protocol):
    """Asks the store a question away from the event loop, as `Queries.read` does."""

    def __call__(self, question: Callable[[Reader], T], /) -> Awaitable[T]: ...


class JobResult(Struct, frozen=True):
    job: JobSummary
    retry: JobSummary | None


class GroupResult(Struct, frozen=True):
    id: str
    counts: dict[Status, int]
    deleted: int


class Unreported(Struct, frozen=True):
    """The jobs that `wait --all` answers for: unfinished ones, and failures not yet reported."""

    job_ids: list[str]  # oldest first
    cancelling: list[str]  # those of them that their owner has cancelled, and that have yet to stop
    through: int  # the number of the newest job that was considered
    held: list[str]


class JobEnd(Struct, frozen=True):
    job_id: str
    status: Status
    deleted: bool
    retried_as: str | None


class Ends(Struct, frozen=True):
    """How some of one's own jobs have ended."""

    completed: list[str]  # with nothing more to tell
    others: list[JobEnd]


async def result_of(read: Read, its_id: str) -> JobResult | GroupResult:
    """Returns the result of the job or the group with this id, which must have existed."""

    def ask(reader: Reader) -> JobResult | GroupResult:
        if its_id.startswith(GROUP_PREFIX):
            return group_result(reader, its_id)
        job = history.job(reader, its_id)
        assert job is not None
        return JobResult(job, history.newest_retry(reader, its_id))

    return await read(ask)


def ends_of(reader: Reader, job_ids: list[str], user_id: int) -> Ends:
    """Returns how these jobs have ended, deleted ones too. It leaves out other people's."""
    completed = reader.plainly_completed(job_ids, user_id)
    rest = list(set(job_ids).difference(completed))
    others = history.ends_among(reader, rest, user_id) if rest else []
    retries = history.newest_retries(reader, rest) if others else {}
    retry_ids = {job_id: retry.id for job_id, retry in retries.items()}
    return Ends(completed, [JobEnd(*end, retry_ids.get(end[0])) for end in others])


def group_result(reader: Reader, group_id: str) -> GroupResult:
    """Counts a group's jobs by status, with the deleted ones. A retry stands in for its job."""
    kept = reader.count_by_status(JobFilter(group_id=group_id, latest=True))
    erased = reader.count_erased(group_id)
    counts = {status: count + erased.get(status, 0) for status, count in kept.items()}
    return GroupResult(group_id, counts, sum(erased.values()))


async def unreported(state: StateView, caller: User, read: Read) -> Unreported:
    """Returns the caller's unfinished jobs, and the failures of their current stretch of work.

    The stretch begins a day ago, or earlier with any job that was unfinished within that day.
    """
    # Memory is read before the store, so a job that ends in between is in both, not in neither.
    kinds = [each for each in state.census.kinds.items() if each[0].user_id == caller.id]
    unfinished = list(chain.from_iterable(jobs.values() for _, jobs in kinds))
    held = list(chain.from_iterable(jobs for kind, jobs in kinds if kind.held))
    own_running = (job for job in state.running_jobs() if job.user_id == caller.id)
    cancelling = [job.id for job in own_running if _is_owner_cancelling(job)]
    through, reported = state.last_number, state.reported.get(str(caller.id), 0)
    a_day_ago = state.clock.wall() - DAY_SECONDS

    def ask(reader: Reader) -> list[str]:
        began = history.first_submission(reader, caller.id, reported, a_day_ago) or a_day_ago
        since = min(a_day_ago, began, *(job.queued_at for job in unfinished))
        ids = history.failures(reader, caller.id, reported, since)
        ids.update((job.number, job.id) for job in unfinished)
        return [ids[number] for number in sorted(ids)]

    return Unreported(await read(ask), cancelling, through, held)


def note_reported(state: State, caller: User, through: int) -> int:
    """Marks the ends of the caller's jobs up to a number as reported, and returns the mark.

    The mark never goes back, and never passes a job that has yet to end.
    """
    unfinished = (job.number - 1 for job in state.jobs.values() if job.user_id == caller.id)
    to_come = state.bulk.first_number_to_come(caller.id)
    reached = min(through, to_come - 1 if to_come else state.last_number, *unfinished)
    return state.reported.put(caller.id, max(reached, state.reported.get(str(caller.id), 0)))


def _is_owner_cancelling(job: JobRecord) -> bool:
    attempt, by_owner = job.running_attempt, (Outcome.CANCELLED, cancelled_by(job.user))
    return attempt is not None and (attempt.stopping, attempt.detail) == by_owner
