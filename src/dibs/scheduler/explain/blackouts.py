"""Reasons that lie in a maintenance window, or in cards that are booked ahead."""

import math

from msgspec.structs import replace

from dibs.model.reasons import Reason, ReasonCode
from dibs.model.units import format_duration
from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocations
from dibs.scheduler.blackouts import with_off_limits
from dibs.scheduler.explain.capacity import no_room
from dibs.scheduler.messages import Blackout, SchedJob
from dibs.scheduler.placement.machine import Machine
from dibs.scheduler.state import SchedulerState


def unmarked(job: SchedJob) -> SchedJob:
    """Returns the job as it would be if no blackout lay ahead."""
    return with_off_limits(job, frozenset())


def runs_into_one(state: SchedulerState, job: SchedJob, now: float) -> Reason | None:
    """Returns a reason if blackouts bar the job from all free room, or from all that would do."""
    allocations, plain = state.allocations, unmarked(job)
    if plain is job or fitting.room_for(allocations, job):
        return None
    machines = allocations.machines_for(plain)
    if room := fitting.room_for(allocations, plain):
        machines = {slot.node: machines[slot.node] for slot in room}
    elif _could_hold(allocations, job):
        return None
    elif not _could_hold(allocations, plain):  # too many cards are out of use in any case
        return no_room(allocations, plain)
    in_the_way = state.blackouts.in_the_way(job)
    here = (b for b in in_the_way if any(_takes_from(b, m, plain) for m in machines.values()))
    blackout = next(here, None)
    return _before(blackout, job, now, has_room=bool(room)) if blackout else None


def during_a_window(state: SchedulerState, reason: Reason, now: float) -> Reason:
    """Returns a reason of closed nodes or cards as one of maintenance, if it names a window."""
    if reason.code in (ReasonCode.NODES_CLOSED, ReasonCode.GPUS_UNAVAILABLE):
        for each in state.blackouts.all:
            if not each.is_drain and each.what in reason.message:
                numbers = reason.numbers | _numbers(each, now)
                return replace(reason, code=ReasonCode.MAINTENANCE, numbers=numbers)
    return reason


def _could_hold(allocations: Allocations, job: SchedJob) -> bool:
    """Whether the open nodes and working cards would hold the job, if other jobs ended."""
    room = 0
    for machine in allocations.machines_for(job).values():
        here = 0
        while room < job.replicas and machine.readiness(job.request.times(here + 1)):
            room, here = room + 1, here + 1
    return room >= job.replicas


def _takes_from(blackout: Blackout, machine: Machine, job: SchedJob) -> bool:
    cards = (machine.devices[uuid] for uuid in blackout.gpus if uuid in machine.devices)
    if blackout.gpus:
        return bool(job.gpus) and any(card.suits(job.request) for card in cards)
    return blackout.is_on(machine.name)


def _before(blackout: Blackout, job: SchedJob, now: float, has_room: bool) -> Reason:
    if job.time_limit:
        grace = " with its grace" if now + job.time_limit <= blackout.starts else ""
        cause = f"its time limit of {format_duration(job.time_limit)}{grace} runs into"
    elif job.preemptible:
        cause = "its grace would not end before"
    else:
        cause = "it has no time limit and may not be stopped (--no-preempt), so it would run into"
    longest, remedy = max(0, math.floor(blackout.starts - now - job.least_grace)), None
    # Rounded down, so that the limit still fits by the time that it has been typed.
    step = 3600 if longest > 86400 else 60 if longest > 120 else 5
    if (limit := (longest - 1) // step * step) > 0:
        verb = "start now" if has_room else "go first"
        remedy = f"a --time-limit of at most {format_duration(limit)} would let it {verb}"
    return Reason(
        ReasonCode.BOOKED if blackout.for_job else ReasonCode.MAINTENANCE,
        f"{cause} {blackout.what}",
        _numbers(blackout, now) | {"longest_time_limit": longest},
        (blackout.for_job,) if blackout.for_job else (),
        remedy,
    )


def _numbers(blackout: Blackout, now: float) -> dict[str, float]:
    times = {"starts_in": blackout.starts - now, "ends_in": blackout.ends - now}
    return {name: round(max(0.0, at), 1) for name, at in times.items() if at < math.inf}
