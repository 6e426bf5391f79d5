"""Stops a job whose GPUs have all idled for its queue's `idle_timeout`, if others wait for them."""

from collections.abc import Iterator

from dibs.control.execution import interventions
from dibs.control.policy import start_checks
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.job import JobRecord
from dibs.model.queue import lineage
from dibs.model.states import Outcome
from dibs.model.units import format_duration
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Occupy, Remove

# A node repeats a finding that lasts about once a minute at the least, so an older one is void.
_FRESH_SECONDS = 100.0
# A review copies the scheduler, so it is made only so often, and with only so many waiting jobs.
_BETWEEN_REVIEWS_SECONDS = 2.0
_MOST_WAITING = 1000


def timeout_of(state: StateView, job: JobRecord) -> float | None:
    """Returns the nearest queue's `idle_timeout`. A booking has none: its end frees nothing."""
    timeouts = (queue.idle_timeout for queue in lineage(state.queues, job.spec.queue))
    return None if job.spec.booking else next(filter(None, timeouts), None)


def review(state: State) -> None:
    """Stops as many of the jobs that are past their timeouts as waiting jobs have a use for."""
    findings, now = state.gpu_findings, state.now()
    if now < findings.idle_reviewed_at + _BETWEEN_REVIEWS_SECONDS or not state.scheduler.waiting:
        return
    overdue = {}
    for job_id in {finding.ref.job_id for finding, _ in findings.idle.values()}:
        job = state.jobs.get(job_id)
        timeout = job and timeout_of(state, job)
        if job and timeout and (seconds := _idle_seconds(state, job)) >= timeout:
            overdue[job_id] = seconds, timeout
    if not overdue:
        return
    findings.idle_reviewed_at = now
    longest_first = sorted(overdue, key=lambda job_id: (overdue[job_id], job_id), reverse=True)
    for job in list(_in_the_way(state, [state.jobs[job_id] for job_id in longest_first])):
        lasted, limit = (format_duration(round(each, 1)) for each in overdue[job.id])
        cause = (
            f"it left its GPUs idle for {lasted} while another job waited for them, and the "
            f"idle_timeout of queue {job.spec.queue} is {limit}"
        )
        # At its old place, a retry would take the GPUs again before those who wait.
        job.moved_to, job.waited = state.last_number + 1, 0.0
        interventions.stop(state, job, Outcome.STOPPED, cause)


def _idle_seconds(state: State, job: JobRecord) -> float:
    """Returns for how long the job is known to have done nothing on any GPU."""
    if (attempt := job.running_attempt) is None or attempt.stopping:
        return 0.0
    seconds = []
    for replica in attempt.parts:
        if replica.end:
            continue
        finding, at = state.gpu_findings.idle.get(replica.handle, (None, 0.0))
        if finding is None or finding.trespassed or state.now() - at > _FRESH_SECONDS:
            return 0.0
        if replica.silent or not state.backends.at(replica.place).is_in_reach(finding.ref):
            return 0.0
        seconds += [finding.idle.get(uuid, 0.0) for uuid in replica.gpu_uuids]
    return min(seconds, default=0.0)


def _in_the_way(state: State, jobs: list[JobRecord]) -> Iterator[JobRecord]:
    """Yields those of the jobs whose end lets a waiting job start, going by a trial of that."""
    history, now = state.scheduler.short_history(_MOST_WAITING), state.now()
    trial = Scheduler.rebuilt_from(history)
    running = {each.job.id: each for each in history if isinstance(each, Occupy)}
    for job in state.running_jobs():
        if job.attempts[-1].stopping:
            trial.apply(Remove(job.id))
    trial.decide(now)  # whoever can start without their GPUs does not wait for them
    removed: list[JobRecord] = []
    for job in jobs:
        trial.apply(Remove(job.id))
        removed.append(job)
        starts = trial.decide(now).starts
        if any(start_checks.defer(state, state.jobs[start.job_id]) for start in starts):
            return  # its budget or its owner keeps it back, which the next review will know
        if any(slot.gpus for start in starts for slot in start.placement):
            # The last one's end let them start, if only by what it left of a quota.
            spared = _fitting_again(trial, [running[each.id] for each in removed[:-1]])
            yield from (each for each in removed if each.id not in spared)
            removed = [each for each in removed if each.id in spared]


def _fitting_again(trial: Scheduler, removed: list[Occupy]) -> set[str]:
    """Returns the ids of the removed jobs whose GPUs are still free together, the last first."""
    found = set()
    for each in reversed(removed):
        if trial.has_gpus_free(each.placement):
            trial.apply(each)
            found.add(each.job.id)
    for job_id in found:
        trial.apply(Remove(job_id))
    return found
