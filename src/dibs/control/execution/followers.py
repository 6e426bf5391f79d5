"""Keeps the GPUs that a chain has just used for its next GPU job, while short CPU jobs run."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from dibs.control.state.live import State
from dibs.model.job import JobRecord
from dibs.model.states import Status
from dibs.scheduler.messages import Expect

# Long enough for a script to start and move some files, and negligible beside a run on a GPU.
KEEP_SECONDS = 5.0
# Each search looks at no more jobs than this, so that an end costs the same in any backlog.
_MOST_JOBS = 256


def expect_next_steps(state: State) -> None:
    """Tells the scheduler of the GPU jobs that now wait only for jobs without GPUs.

    Call it before `dependencies.follow_ends`, which forgets who awaited the jobs that ended.
    """
    ended = (job for job in state.prerequisites.newly_ended if _uses_gpus(job) and job.attempts)
    awaited = {name: None for job in ended for name in _ended_ids(state, job)}
    for name in awaited:
        is_next: dict[object, bool] = {}
        in_group: Counter[str | None] = Counter()
        for job in filter(_uses_gpus, islice(_followers(state, name), _MOST_JOBS)):
            if job.awaits not in is_next:
                is_next[job.awaits] = _awaits_only_cpu_steps(state, job)
            in_group[job.group_id] += 1
            most = job.spec.point and job.spec.point.max_parallel
            within_max_parallel = not most or in_group[job.group_id] <= most
            if is_next[job.awaits] and within_max_parallel and _awaits_only_jobs(state, job):
                state.scheduler.apply(Expect(job.id, state.now() + KEEP_SECONDS))


def _uses_gpus(job: JobRecord) -> bool:
    return bool(job.spec.gpus) and not job.spec.cloud


def _ended_ids(state: State, ended: JobRecord) -> list[str]:
    """Returns the id of an ended job, and that of its group if it was the group's last."""
    if ended.group_id and not state.prerequisites.groups.unfinished(ended.group_id):
        return [ended.id, ended.group_id]
    return [ended.id]


def _followers(state: State, awaited: str) -> Iterator[JobRecord]:
    """Yields the jobs that follow a job or a group, directly or through jobs without GPUs."""
    ahead, seen = [awaited], {awaited}
    while ahead:
        for job_id in islice(state.prerequisites.dependents.get(ahead.pop(), ()), _MOST_JOBS):
            if job_id not in seen and (job := state.jobs.get(job_id)):
                seen.add(job_id)
                yield job
                if not _uses_gpus(job):
                    ahead.append(job_id)
                    if job.group_id and job.group_id not in seen:
                        seen.add(job.group_id)
                        ahead.append(job.group_id)


def _awaits_only_cpu_steps(state: State, follower: JobRecord) -> bool:
    ahead, seen = [follower], set[str]()
    while ahead:
        for dependency in ahead.pop().awaits:
            for job_id in state.prerequisites.groups.unfinished(dependency.on) or [dependency.on]:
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
