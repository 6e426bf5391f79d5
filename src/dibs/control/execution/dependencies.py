"""Jobs that wait for others: what they still await, and what an end means for them.

A job that has been deleted counts as it ended, since its tombstone still says so.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.execution.attempts import finish
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.model.errors import Rejected
from dibs.model.job import GROUP_PREFIX, SYSTEM, Dependency, JobRecord
from dibs.model.states import ENDED, Status
from dibs.model.summary import JobSummary, summary_of
from dibs.model.text import plural
from dibs.store import history

_ENDS = {
    Status.COMPLETED: "completed",
    Status.FAILED: "failed",
    Status.CANCELLED: "was cancelled",
}


class Outlook(Struct, frozen=True):
    awaits: tuple[Dependency, ...] = ()
    doom: str | None = None  # why it can never start


def outlook(
    state: State, after: Sequence[Dependency], unmet: Sequence[Dependency] | None = None
) -> Outlook:
    """For a new job. Where one that it names was retried, the retry counts.

    A retry needs what its job left `unmet`, and waits for the rest only while that runs again.
    """
    if unmet is None:
        return _outlook(state, after)
    needed, again = _outlook(state, unmet), list[Dependency]()
    for dependency in (each for each in after if each not in unmet):
        with suppress(Rejected):  # it left no tombstone
            found = _outlook(state, [dependency])
            again += () if found.doom else found.awaits
    return Outlook(tuple(dict.fromkeys([*needed.awaits, *again])), needed.doom)


def _outlook(state: State, dependencies: Sequence[Dependency]) -> Outlook:
    awaits, doom = list[Dependency](), None
    for dependency in dependencies:
        if dependency.on.startswith(GROUP_PREFIX):
            unfinished, miss = _group_outlook(state, dependency)
        else:
            job = _latest_try(state, dependency.on)
            dependency = replace(dependency, on=job.id)
            unfinished = not job.ended
            miss = _miss(job) if job.ended and job.status is not Status.COMPLETED else None
        miss = None if dependency.any_end else miss
        if unfinished or miss:
            awaits.append(dependency)
        doom = doom or miss
    return Outlook(tuple(dict.fromkeys(awaits)), doom)


def refuse_circle(state: State, jobs: Sequence[JobRecord], awaits: Sequence[Dependency]) -> None:
    """An edit can make one, and so can a retry, which takes on the followers of its group."""
    own, seen = {name for job in jobs for name in (job.id, job.group_id)}, set[str]()
    for first in awaits:
        ahead = [first.on]
        while ahead:
            if (awaited := ahead.pop()) in own:
                raise Rejected(f"it cannot follow {first.on}: each would wait for the other")
            if awaited not in seen:
                seen.add(awaited)
                ahead += state.prerequisites.groups.unfinished(awaited)
                ahead += [d.on for d in state.jobs[awaited].awaits] if awaited in state.jobs else []


def give_up(state: State, job: JobRecord, doom: str) -> None:
    finish(state, job, Status.CANCELLED, SYSTEM, f"cancelled, since {doom}")


def follow_ends(state: State) -> None:
    """Failures first, since a group whose jobs have all ended is not yet one that completed."""
    prerequisites, ended = state.prerequisites, list[JobRecord]()
    while prerequisites.newly_ended:
        ended.append(job := prerequisites.newly_ended.pop())
        if job.status is not Status.COMPLETED:
            for awaited in filter(None, (job.id, job.group_id)):
                for dependent in _awaiting(state, Dependency(awaited)):
                    with blaming(dependent.id):
                        give_up(state, dependent, _miss(job))
    for job in ended:
        _strike_off(state, job.id, f"{job.id} {_ENDS[job.status]}")
        if job.group_id and not prerequisites.groups.unfinished(job.group_id):
            _strike_off(state, job.group_id, f"every job of {job.group_id} has ended")


def _awaiting(state: State, dependency: Dependency) -> Iterator[JobRecord]:
    dependents = state.prerequisites.dependents.get(dependency.on, {})
    for job_id in list(dependents):
        if (job := state.jobs.get(job_id)) is None:
            del dependents[job_id]
        elif dependency in job.awaits:
            yield job


def _strike_off(state: State, awaited: str, cause: str) -> None:
    for job_id in state.prerequisites.dependents.pop(awaited, ()):
        job = state.jobs.get(job_id)
        if job and (rest := tuple(d for d in job.awaits if d.on != awaited)) != job.awaits:
            job.awaits = rest
            with blaming(job.id):
                state.update(job, "dependency_met", SYSTEM, cause)


def _miss(job: JobRecord | JobSummary) -> str:
    return f"it was to follow {job.id}, which {_ENDS[job.status]}"


def _latest_try(state: State, job_id: str) -> JobSummary:
    """Returns the job or, if it did not complete, the last of its retries."""
    if unfinished := state.jobs.get(job_id):
        return summary_of(unfinished)
    with state.store.read() as reader:
        stored = history.job(reader, job_id)
        while retry := history.newest_retry(reader, job_id):
            job_id, stored = retry.id, retry
    # The store does not have yet what this turn has done.
    if found := state.jobs.get(job_id) or state.changes.job_with_id(job_id):
        return summary_of(found)
    if stored is None:
        raise _forgotten(f"job {job_id} was")
    return stored


def _group_outlook(state: State, dependency: Dependency) -> tuple[bool, str | None]:
    group_id = dependency.on
    counts = Counter(state.members_of(group_id).values())
    unfinished = any(status not in ENDED for status in counts)
    for status in (Status.FAILED, Status.CANCELLED):
        if counts[status]:
            how_many = plural(counts[status], f"{status} job")
            return unfinished, f"it was to follow {group_id}, which has {how_many}"
    if not (counts or dependency.any_end):
        raise _forgotten(f"jobs of {group_id} were")
    return unfinished, None


def _forgotten(subject: str) -> Rejected:
    """Returns the refusal for jobs that were deleted before the schema had tombstones."""
    return Rejected(
        f"{subject} cleaned up, so dibs cannot tell whether what this job is to follow "
        "completed; --after none runs it all the same"
    )
