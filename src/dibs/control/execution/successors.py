"""Lines up successors while short jobs end one after another, and takes in those that have started.

A successor is a waiting job that a keeper may start by itself, in the place of one that completes.
It stands for a decision that is made ahead, so any turn that could decide otherwise recalls it
first. A quiet turn only takes in hand-overs and adds successors, and recalls none.
"""

import math
from collections.abc import Callable, Iterable
from itertools import islice, takewhile

from dibs.backends.protocol import SuccessorBackend
from dibs.control.execution import dispatch
from dibs.control.policy import start_checks
from dibs.control.state.effects import ExtendLineup, OfferSuccessors
from dibs.control.state.job_errors import blaming, is_outage
from dibs.control.state.live import State
from dibs.control.state.sched_jobs import sched_job_of
from dibs.model.backend_messages import Launch
from dibs.model.job import Attempt, JobRecord, Replica
from dibs.model.node import Place
from dibs.model.restores import SUCCESSORS
from dibs.model.states import Status
from dibs.scheduler.messages import Slot

# While successors are out, their starts are taken in this often.
TAKE_IN_SECONDS = 0.02
# A hand-over saves a few milliseconds, which is nothing beside a job that runs longer than this.
_SHORT_SECONDS = 0.25
# As many are lined up as there have been short jobs lately, within these bounds.
_FEWEST, _MOST = 2, 64
# The scheduler is asked this often in any case. Keepers go on for twice as long without an answer.
_REVIEW_SECONDS = 0.5

# The predecessors, their successors, and the time until which that holds.
_Succession = tuple[list[JobRecord], list[JobRecord], float]
_NO_SUCCESSION: _Succession = [], [], math.inf


def may_stay_out(state: State, lineup: SuccessorBackend) -> bool:
    """Whether a turn that has nothing else to deal with can be a quiet one."""
    successors = state.successors
    if state.blamed or not successors.offered or state.now() >= successors.review_at:
        return False
    return all(h in lineup.started or lineup.is_waiting(h) for h in successors.offered.values())


def take_in(state: State, lineup: SuccessorBackend) -> None:
    """Begins the attempts of the successors that have started. Call it before any other change."""
    successors, waiting = state.successors, {}
    for job_id, handle in successors.offered.items():
        if (at := lineup.started.get(handle)) is None:
            waiting[job_id] = handle
        elif job_id in state.blamed:
            _begin_after_error(state, state.jobs[job_id], handle, at)
        else:
            with blaming(job_id, "start"):
                _begin(state, state.jobs[job_id], handle, at)
    successors.offered = waiting


def renew(state: State, lineup: SuccessorBackend, seconds_to_timer: Callable[[], float]) -> None:
    """Offers the successors that follow from this turn's decision, and withdraws all others."""
    successors = state.successors
    _count_short_jobs(state)
    may_offer, successors.is_settled = successors.is_settled and successors.may_offer, True
    pays = successors.streak >= _FEWEST
    predecessors, jobs, until = _succession(state, lineup) if may_offer and pays else _NO_SUCCESSION
    if not (jobs or successors.offered) and lineup.is_idle:
        return
    kept = _unchanged(state, lineup, jobs)
    if len(kept) < len(successors.offered) // 2:  # they were made in vain, so fewer are next time
        successors.streak //= 2
    successors.offered = {}
    launches = _line_up(state, lineup, jobs, kept)
    _store(state)
    seconds = min(seconds_to_timer(), until - state.now())
    successors.review_at = state.now() + min(seconds, _REVIEW_SECONDS)
    deadline = state.clock.monotonic() + min(seconds, 2 * _REVIEW_SECONDS)
    order, handles = [*successors.offered.values()], [j.attempts[-1].handle for j in predecessors]
    state.effects.append(OfferSuccessors(order, launches, handles, deadline))


def extend(state: State, lineup: SuccessorBackend) -> None:
    """Adds successors behind those that are out, in a quiet turn."""
    successors, launches = state.successors, []
    _count_short_jobs(state)
    if state.changes.changed_jobs:
        out, (_, jobs, _) = len(successors.offered), _succession(state, lineup)
        if [job.id for job in jobs[:out]] == list(successors.offered):
            launches = _line_up(state, lineup, jobs[out:], {})
        else:
            successors.review_at = -math.inf
        _store(state)
    state.effects.append(ExtendLineup(launches))


def stop(state: State) -> None:
    """Ends the offers, so that a server which stops leaves no job that may or may not have run."""
    state.successors.may_offer = False


def _begin(state: State, job: JobRecord, handle: str, at: float) -> None:
    attempt = _attempt(state, job, handle, at)
    dispatch.record_start(state, job, attempt, attempt.nodes[0])
    job.waited = max(0.0, job.waited - (state.now() - attempt.started_steady))
    state.reschedule(job)


def _begin_after_error(state: State, job: JobRecord, handle: str, at: float) -> None:
    """Gives a job on which dibs has raised the attempt that runs, so that it can be stopped."""
    job.attempts.append(_attempt(state, job, handle, at))
    job.status, job.started_at, job.waiting_since = Status.RUNNING, at, None


def _attempt(state: State, job: JobRecord, handle: str, at: float) -> Attempt:
    account = state.directory.account_of(state.directory.user(job.user_id), state.settings)
    replica = Replica(handle=handle, node=state.fleet.local.name, account=account)
    return Attempt(
        number=1,
        handle=handle,
        nodes=(replica.node,),
        gpus=(),
        gpu_uuids=(),
        started_at=at,
        started_steady=state.now() - max(0.0, state.clock.wall() - at),
        parts=[replica],
    )


def _count_short_jobs(state: State) -> None:
    """Counts the short jobs that have completed here lately, and remembers the last."""
    successors, now, last = state.successors, state.now(), None
    if now > successors.last_short_at + 2 * _REVIEW_SECONDS:
        successors.streak = 0
    for number, event in state.changes.events:
        if event.kind == "completed" and _was_short(job := state.changes.job_numbered(number)):
            successors.streak, last = min(successors.streak + 1, _MOST), job
    if last:
        successors.last_short, successors.last_short_at = last, now


def _was_short(job: JobRecord) -> bool:
    attempt = job.attempts[-1]
    if attempt.gpu_uuids or attempt.parts[0].place is not Place.LOCAL:
        return False
    return (attempt.ended_at or math.inf) - attempt.started_at < _SHORT_SECONDS


def _succession(state: State, lineup: SuccessorBackend) -> _Succession:
    """Returns the scheduler's succession, cut short where control could decide otherwise."""
    successors, groups = state.successors, state.prerequisites.groups
    if (last := successors.last_short) is None or state.bulk.underway:
        return _NO_SUCCESSION
    # The end of a job whose group has `max_parallel` makes room for that group's next job alone.
    kept_back = groups.kept_back(last.group_id)
    limited = last.group_id if kept_back else None
    if limited and not groups.is_at_limit(limited, state.scheduler.running):
        return _NO_SUCCESSION
    found = state.scheduler.succession(state.fleet.local.name, sched_job_of(last), kept_back)
    if not found:
        return _NO_SUCCESSION

    def is_eligible(job: JobRecord) -> bool:
        fits_limit = job.group_id == limited if limited else not groups.kept_back(job.group_id)
        return fits_limit and _is_plain(state, job)

    running = (state.jobs[job_id] for job_id in found.predecessors)
    predecessors = [job for job in running if is_eligible(job) and _runs_on_here(job)]
    most = max(successors.streak, len(successors.offered))
    waiting = (state.jobs[job_id] for job_id in islice(found.successors, most))
    jobs = list(takewhile(lambda job: not job.attempts and is_eligible(job), waiting))
    # The jobs of a line have one owner, and without GPUs they count against no budget.
    if not (predecessors and jobs and lineup.room()) or start_checks.start_blocker(state, jobs[0]):
        return _NO_SUCCESSION
    return predecessors, jobs, found.until


def _runs_on_here(job: JobRecord) -> bool:
    attempt = job.attempts[-1]
    return not attempt.stopping and attempt.parts[0].place is Place.LOCAL


def _is_plain(state: State, job: JobRecord) -> bool:
    """Whether the job's start and its completion need nothing of the server but to be stored."""
    spec = job.spec
    if spec.snapshot or spec.wants_port or spec.runner or spec.interactive:
        return False
    return not (spec.image or spec.window or state.prerequisites.is_awaited(job, state.jobs))


def _unchanged(state: State, lineup: SuccessorBackend, jobs: list[JobRecord]) -> dict[str, str]:
    """Returns the handles of those recalled successors whose launches are still right, by id."""
    successors, basis = state.successors, (state.settings, state.fleet.local)
    # A user's record says which account their jobs run as.
    if successors.basis != basis or any(kind == "user" for kind, _ in state.changes.records):
        successors.basis = basis
        return {}
    untouched = (job.id for job in jobs if job.number not in state.changes.changed_jobs)
    handles = ((job_id, successors.offered.get(job_id, "")) for job_id in untouched)
    return {job_id: handle for job_id, handle in handles if lineup.is_waiting(handle)}


def _line_up(
    state: State, lineup: SuccessorBackend, jobs: Iterable[JobRecord], kept: dict[str, str]
) -> list[Launch]:
    """Adds the jobs to the successors, and returns the launches of those that are not `kept`."""
    offered, launches = state.successors.offered, list[Launch]()
    placement = (Slot(state.fleet.local.name),)
    # Only a commit that changes a job tells this database from a copy made before it.
    may_add = state.changes.changed_jobs or state.changes.new_jobs
    for job in jobs:
        if job.id in kept:
            offered[job.id] = kept[job.id]
            continue
        if not may_add or len(launches) == lineup.room():
            break
        try:
            launches.append(dispatch.launch_ahead(state, job, placement))
        except Exception as error:
            if is_outage(error):
                raise
            break  # the usual start will meet the error again, and fail the job for it
        offered[job.id] = launches[-1].ref.handle
    return launches


def _store(state: State) -> None:
    state.remember(SUCCESSORS, dict(state.successors.offered) or None)
