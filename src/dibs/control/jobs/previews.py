"""Says what would become of a job that was submitted now."""

from collections.abc import Sequence
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting import bookings
from dibs.control.drafting.spec import JobDraft
from dibs.control.execution import advance_bookings
from dibs.control.jobs import admission_checks, approvals, circles
from dibs.control.jobs.new_jobs import (
    admission_of,
    lifts_cancel_pause,
    new_job,
    screen_drafts,
    set_awaits,
    unused_number,
)
from dibs.control.policy.redaction import Redactor
from dibs.control.state.bulk.steps import (
    Steps,
    at_once,
    map_in_steps,
)
from dibs.control.state.sched_jobs import sched_job_of
from dibs.control.state.view import StateView
from dibs.model.approvals import Demand, describe_demands
from dibs.model.errors import Rejected
from dibs.model.people import User
from dibs.model.reasons import Reason
from dibs.model.text import listing
from dibs.model.units import as_number
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Enqueue, SchedJob, SetPaused

# A preview copies the scheduler, with at most this many of its waiting jobs.
_TRIAL_BACKLOG = 5000


class Preview(Struct, frozen=True):
    """What would become of a job that was submitted now."""

    gpus: tuple[int, ...]
    position: int | None
    reason: Reason | None
    estimated_cost: float = 0.0
    warnings: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    count: int = 1
    gpu_fraction: float | None = None


def preview(state: StateView, owner: User, drafts: Sequence[JobDraft]) -> Steps[Preview]:
    """Tries the first draft on a copy of the scheduler. Refuses what `admit` would refuse."""
    draft = drafts[0]
    jobs, screening = yield from screen_drafts(state, owner, drafts, unused_number(len(drafts)))
    needy = list(compress(jobs, screening.needs))
    demands = yield from map_in_steps(needy, lambda job: Demand.of(job.spec))
    action = admission_of(state, owner, owner, draft, state.last_number + 1)
    job, need = new_job(state, action, 0, replace(draft, spec=jobs[0].spec)), screening.needs[0]
    if why_never := at_once(set_awaits(state, [job], [draft]))[0]:
        raise Rejected(f"it would be cancelled, since {why_never}")
    if draft.group_id and not draft.no_wait:  # which refuses a job that waits for anything
        yield from circles.check(state, [job])
    advance_bookings.plan(state, [job])
    if need:
        asked = describe_demands(demands)
        found = Preview(
            (), None, approvals.why_blocked(need.reason, need.approver_level, asked, None)
        )
    elif blocker := state.prerequisites.blocker(job):
        found = Preview((), None, blocker)
    else:
        found = _trial_decision(state, owner, state.fleet.restrict(job, sched_job_of(job)))
    reason = bookings.reworded(job.spec, found.reason)
    found = replace(found, reason=Redactor(state, owner).reason(reason))
    if draft.no_wait and found.reason:
        raise Rejected(f"it cannot start now: {admission_checks.with_remedy(found.reason)}")
    cost = sum(job.spec.estimated_cost for job in jobs)
    return replace(found, estimated_cost=cost, warnings=tuple(screening.warnings), count=len(jobs))


def _trial_decision(state: StateView, owner: User, sched_job: SchedJob) -> Preview:
    paused = state.is_paused(owner.id) and not lifts_cancel_pause(state, owner)
    history = state.scheduler.short_history(_TRIAL_BACKLOG)
    trial = Scheduler.rebuilt_from([*history, SetPaused(owner.id, paused), Enqueue(sched_job)])
    plan = trial.decide(state.now())
    for start in plan.starts:
        if start.job_id == sched_job.id:
            index = {d.uuid: d.index for s in start.placement for d in trial.nodes[s.node].devices}
            gpus = tuple(index[uuid] for slot in start.placement for uuid in slot.gpus)
            nodes = tuple(slot.node for slot in start.placement)
            fraction = as_number(start.placement[0].amount) if gpus else None
            return Preview(gpus, None, None, nodes=nodes, gpu_fraction=fraction)
    reason = trial.explain(sched_job.id)
    if victims := [each.job_id for each in plan.evictions if each.for_job == sched_job.id]:
        message = f"{listing(victims)} would have to be evicted first, and be given time to stop"
        reason = replace(reason, message=message)
    return Preview((), state.scheduler.position_for(sched_job), reason)
