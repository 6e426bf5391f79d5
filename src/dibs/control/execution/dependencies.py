"""Dependencies: what a job still awaits, and what the end of a job means for its dependents.

A deleted job counts with the status that it ended in, which its tombstone keeps.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, filterfalse, islice
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.execution.attempts import finish
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.bulk_changes import CancelEach, FreeEach
from dibs.model.errors import Rejected
from dibs.model.job import GROUP_PREFIX, SYSTEM, Dependency, JobRecord
from dibs.model.states import Status
from dibs.model.summary import JobSummary, summary_of
from dibs.model.text import plural
from dibs.scheduler.messages import Expect
from dibs.store import history

_ENDS = {Status.COMPLETED: "completed", Status.FAILED: "failed", Status.CANCELLED: "was cancelled"}
# Long enough for a script to start and move some files, and negligible beside a run on a GPU.
KEEP_SECONDS = 5.0
# Each search looks at no more jobs than this, so that an end costs the same in any backlog.
_MOST_JOBS = 256


class Awaited(Struct, frozen=True):
    """What a job's dependencies come to at present."""

    awaits: tuple[Dependency, ...] = ()
    why_never: str | None = None  # why the job can never start


def evaluate(
    state: StateView, after: Sequence[Dependency], unmet: Sequence[Dependency] | None = None
) -> Awaited:
    """Returns what a new job with these dependencies awaits.

    If a job that it names was retried, the retry counts. A job that is itself a retry needs what
    its original left `unmet`, and waits for the other dependencies only while they run again.
    """
    if unmet is None:
        return _evaluate(state, after)
    needed, again = _evaluate(state, unmet), list[Dependency]()
    still_needed = set(unmet)
    for dependency in (each for each in after if each not in still_needed):
        with suppress(Rejected):  # it was deleted, and left no tombstone
            found = _evaluate(state, [dependency])
            if not found.why_never:
                again += found.awaits
    return Awaited(tuple(dict.fromkeys([*needed.awaits, *again])), needed.why_never)


def _evaluate(state: StateView, dependencies: Sequence[Dependency]) -> Awaited:
    awaits, why_never = list[Dependency](), None
    for dependency in dependencies:
        if dependency.on.startswith(GROUP_PREFIX):
            unfinished, unmeetable = _evaluate_group(state, dependency)
        else:
            job = _latest_retry(state, dependency.on)
            dependency = replace(dependency, on=job.id)
            unfinished = not job.ended
            is_wrong_end = job.ended and (job.status is Status.COMPLETED) == dependency.failure
            unmeetable = _why_unmeetable(job) if is_wrong_end else None
        unmeetable = None if dependency.any_end else unmeetable
        if unfinished or unmeetable:
            awaits.append(dependency)
        why_never = why_never or unmeetable
    return Awaited(tuple(dict.fromkeys(awaits)), why_never)


def share_awaits(state: State, jobs: Sequence[JobRecord]) -> None:
    """Gives a group's jobs that hold the very same `awaits` one stored list of them."""
    alike: dict[int, list[JobRecord]] = {}
    for job in jobs:
        job.awaits_list = None
        if job.group_id and job.awaits:
            alike.setdefault(id(job.awaits), []).append(job)
    for first, *others in alike.values():
        if others:
            name = store_list(state, str(first.group_id), first.awaits)
            for job in (first, *others):
                job.awaits_list = name


def store_list(state: State, group_id: str, awaits: tuple[Dependency, ...]) -> str:
    """Stores what some jobs of a group await, and returns its name."""
    name = f"awaits-{state.next_id('awaits_list')}"
    state.changes.awaits_lists[group_id, name] = awaits
    return name


def give_up(state: State, job: JobRecord, why_never: str) -> None:
    """Cancels a job whose dependencies can never be met."""
    finish(state, job, Status.CANCELLED, SYSTEM, _cause(why_never))


def note_met(state: State, job: JobRecord, cause: str) -> None:
    state.update(job, "dependency_met", SYSTEM, cause)


def follow_ends(state: State) -> None:
    """Cancels or frees the dependents of the jobs that have just ended.

    Those that can never start go first, since not every end meets a dependency.
    """
    _expect_next_steps(state)  # while it is still known who awaited those jobs
    prerequisites, ended, ended_groups = state.prerequisites, list[JobRecord](), set[str]()
    failed = set[str]()
    while prerequisites.newly_ended:
        ended.append(job := prerequisites.newly_ended.pop())
        if job.status is not Status.COMPLETED:
            for awaited in filter(None, (job.id, job.group_id)):
                if awaited not in failed:
                    failed.add(awaited)
                    _give_up_all(state, Dependency(awaited), _why_unmeetable(job))
        else:
            _give_up_all(state, Dependency(job.id, failure=True), _why_unmeetable(job))
        if (group := job.group_id) and group not in ended_groups and state.has_ended(group):
            ended_groups.add(group)
            failure = Dependency(group, failure=True)
            if _dependents(state, failure) and (why := _evaluate_group(state, failure)[1]):
                _give_up_all(state, failure, why)
    for job in ended:
        _mark_met(state, job.id, f"{job.id} {_ENDS[job.status]}")
        if job.group_id and state.has_ended(job.group_id):
            _mark_met(state, job.group_id, f"every job of {job.group_id} has ended")


def _give_up_all(state: State, dependency: Dependency, why_never: str) -> None:
    doomed = _dependents(state, dependency)
    for edited in state.bulk.restating_dependencies().values():
        doomed = [job for job in doomed if job.id not in edited]
    for dependent in state.bulk.defer_if_large(CancelEach(SYSTEM, _cause(why_never)), doomed):
        with blaming(dependent.id):
            give_up(state, dependent, why_never)


def _cause(why_never: str) -> str:
    return f"cancelled, since {why_never}"


def _dependents(state: State, dependency: Dependency) -> list[JobRecord]:
    state.prerequisites.dependents.prune(dependency.on)
    sets = state.prerequisites.dependents.of(dependency.on)
    awaiting = (alike for alike in sets if dependency in next(iter(alike)).awaits)
    return [job for alike in awaiting if not state.bulk.are_given_up(alike) for job in alike]


def _mark_met(state: State, awaited: str, cause: str) -> None:
    # A job that is given up keeps what it awaited, since a retry of it needs that.
    for alike in filterfalse(state.bulk.are_given_up, state.prerequisites.dependents.take(awaited)):
        first = next(iter(alike))
        if len(rest := tuple(d for d in first.awaits if d.on != awaited)) == len(first.awaits):
            continue
        for job in alike:
            job.awaits = rest
        if first.awaits_list:
            state.changes.awaits_lists[str(first.group_id), first.awaits_list] = rest
            if rest:  # a line in each story for each end would make a product of the two
                continue
        for job in state.bulk.defer_if_large(
            FreeEach(cause), sorted(alike, key=attrgetter("number"))
        ):
            with blaming(job.id):
                note_met(state, job, cause)


def _why_unmeetable(job: JobRecord | JobSummary) -> str:
    if job.status is Status.COMPLETED:
        return f"it was to follow a failure of {job.id}, which completed"
    return f"it was to follow {job.id}, which {_ENDS[job.status]}"


def _latest_retry(state: StateView, job_id: str) -> JobSummary:
    """Returns the last of the job's retries, or the job itself if it has none."""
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
        raise _no_tombstone(f"job {job_id} was")
    return stored


def _evaluate_group(state: StateView, dependency: Dependency) -> tuple[bool, str | None]:
    """Returns whether the group has unfinished jobs, and why it can never meet the dependency."""
    group_id = dependency.on
    counts = state.count_members(group_id)
    unfinished = not state.has_ended(group_id)
    for status in (Status.FAILED, Status.CANCELLED):
        if counts[status] and dependency.failure:
            return unfinished, None
        if counts[status]:
            how_many = plural(counts[status], f"{status} job")
            return unfinished, f"it was to follow {group_id}, which has {how_many}"
    if not (counts or dependency.any_end):
        raise _no_tombstone(f"jobs of {group_id} were")
    if dependency.failure and not unfinished:
        return False, f"it was to follow a failure in {group_id}, whose jobs all completed"
    return unfinished, None


def _no_tombstone(subject: str) -> Rejected:
    """Returns the refusal for jobs that were deleted before the schema had tombstones."""
    return Rejected(
        f"{subject} cleaned up, so dibs cannot tell whether what this job is to follow "
        "completed; --after none runs it all the same"
    )


def _expect_next_steps(state: State) -> None:
    """Has the GPUs that a chain has just used kept for its next GPU job, while CPU jobs run."""
    ended = (job for job in state.prerequisites.newly_ended if _uses_gpus(job) and job.attempts)
    awaited = {name: None for job in ended for name in _ended_ids(state, job)}
    for name in awaited:
        is_next: dict[object, bool] = {}
        in_group: Counter[str | None] = Counter()
        for job in filter(_uses_gpus, islice(_followers(state, name), _MOST_JOBS)):
            if (awaits := job.awaits_list or job.awaits) not in is_next:
                is_next[awaits] = _awaits_only_cpu_steps(state, job)
            in_group[job.group_id] += 1
            most = job.spec.point and job.spec.point.max_parallel
            within_max_parallel = not most or in_group[job.group_id] <= most
            if is_next[awaits] and within_max_parallel and _awaits_only_jobs(state, job):
                state.scheduler.apply(Expect(job.id, state.now() + KEEP_SECONDS))


def _uses_gpus(job: JobRecord) -> bool:
    return bool(job.spec.gpus) and not job.spec.cloud


def _ended_ids(state: StateView, ended: JobRecord) -> list[str]:
    """Returns the id of an ended job, and that of its group if it was the group's last."""
    if ended.group_id and state.has_ended(ended.group_id):
        return [ended.id, ended.group_id]
    return [ended.id]


def _followers(state: State, awaited: str) -> Iterator[JobRecord]:
    """Yields the jobs that follow a job or a group, directly or through jobs without GPUs."""
    ahead, seen = [awaited], {awaited}
    while ahead:
        dependents = chain.from_iterable(state.prerequisites.dependents.of(ahead.pop()))
        for job in islice(dependents, _MOST_JOBS):
            if job.id not in seen:
                seen.add(job.id)
                yield job
                if not _uses_gpus(job):
                    ahead.append(job.id)
                    if job.group_id and job.group_id not in seen:
                        seen.add(job.group_id)
                        ahead.append(job.group_id)


def _awaits_only_cpu_steps(state: State, follower: JobRecord) -> bool:
    ahead, seen = [follower], set[str]()
    while ahead:
        for dependency in ahead.pop().awaits:
            for job_id in state.unfinished_ids(dependency.on) or [dependency.on]:
                if job_id in seen or (step := state.jobs.get(job_id)) is None:
                    continue
                seen.add(job_id)
                is_long = step.spec.gpus or step.spec.cloud or len(seen) > _MOST_JOBS
                if is_long or not (step.status is Status.RUNNING or _awaits_only_jobs(state, step)):
                    return False
                ahead.append(step)
    return True


def _awaits_only_jobs(state: State, job: JobRecord) -> bool:
    """Whether only other jobs keep this job waiting: no hold, approval or start time."""
    on_time = state.prerequisites.calendar.blocker(job) is None
    return job.status is Status.PENDING and not job.held and on_time
