"""Reasons that lie in what other jobs, or the job's owner, are doing."""

import math

from dibs.model.reasons import Reason, ReasonCode
from dibs.model.settings import Settings
from dibs.model.text import listing
from dibs.model.units import format_duration
from dibs.scheduler.explain.phrases import blockers, naming
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.reservations import Reservation
from dibs.scheduler.state import SchedulerState


def making_room(state: SchedulerState, job: SchedJob) -> Reason:
    nodes = {slot.node for slot in state.promises[job.id]}
    evicted = blockers(job_id for job_id, for_job in state.leaving.items() if for_job == job.id)
    there = blockers(a.job.id for a in state.leavers() if not nodes.isdisjoint(a.by_node))
    jobs = evicted or there or blockers(state.leaving)
    verb = "was" if len(jobs) == 1 else "were"
    verb += " evicted for it" if evicted else " told to stop"
    message = f"{naming(jobs)} {verb}, and it starts when that room is empty"
    return Reason(ReasonCode.MAKING_ROOM, message, {"stopping": len(jobs)}, jobs)


def reserved(state: SchedulerState, job: SchedJob) -> Reason:
    allocations, reservations = state.allocations, state.reservations
    machines = allocations.cluster.best_first(job.request, allocations.machines_for(job))
    with_room = (machine.name for machine in machines if machine.slots(job.request, 1))
    in_the_way = (r for name in with_room for r in reservations.against(job, True, name))
    reservation = max(in_the_way, key=reservations.window)
    window, holder = max(0, int(reservations.window(reservation))), reservation.job
    why = "has waited too long" if reservation.starving else "has a higher priority"
    nodes = listing(sorted(reservation.nodes))
    message = f"the room on {nodes} is reserved for job {holder.id}, which {why}"
    limit = format_duration(window - window % 60)
    remedy = f"a --time-limit of at most {limit} would let it backfill" if window >= 60 else None
    return Reason(ReasonCode.RESERVED, message, {"backfill_seconds": window}, (holder.id,), remedy)


def quota_reserved(reservation: Reservation) -> Reason:
    holder = reservation.job.id
    message = f"what quotas leave is reserved for job {holder}, which has waited too long"
    return Reason(ReasonCode.RESERVED, message, blockers=(holder,))


def kept_for(follower: SchedJob, seconds: float) -> Reason:
    return Reason(
        ReasonCode.NEXT_STEP,
        f"the free room is kept, for at most {math.ceil(seconds)}s, for job {follower.id} of queue "
        f"{follower.queue}, which is about to be ready and would take it back",
        {"seconds": round(seconds, 3)},
        (follower.id,),
    )


def cancel_pause(settings: Settings) -> Reason:
    seconds = settings.cancel_settle_seconds
    if seconds is None:
        return Reason(
            ReasonCode.CANCEL_SETTLE,
            "its owner cancelled a running job, and cancel_settle_seconds is none",
            remedy="submit a job, or: dibs limits set cancel_settle_seconds=2",
        )
    return Reason(
        ReasonCode.CANCEL_SETTLE,
        f"its owner just cancelled a job, and their others wait {seconds:g}s in case more follow",
        {"cancel_settle_seconds": seconds},
    )
