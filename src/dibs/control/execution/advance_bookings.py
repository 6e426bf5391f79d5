"""Sets cards aside for bookings with a start time, keeps that promise, and starts them."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from dibs.control.execution import attempts, interruptions, interventions
from dibs.control.execution.booking_trial import (
    LATE_SECONDS,
    NEAR_SECONDS,
    Booked,
    BookingTrial,
    slot_of,
)
from dibs.control.policy import start_checks
from dibs.control.policy.redaction import Redactor
from dibs.control.state.closures import REVIEW_SECONDS
from dibs.control.state.job_errors import blaming
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import Invalid, Rejected
from dibs.model.job import SYSTEM, JobRecord
from dibs.model.maintenance import SetAside
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.start_times import Moment
from dibs.model.states import Outcome, Status
from dibs.model.text import listing
from dibs.model.units import format_duration
from dibs.scheduler import messages

# Cards that are set aside keep out every job that cannot be stopped and has no time limit.
FURTHEST_SECONDS = 30 * 86400


def plan(state: StateView, jobs: Sequence[JobRecord]) -> dict[str, SetAside]:
    """Returns cards for those of the jobs that are bookings for later, or refuses them all."""
    planned: list[Booked] = []
    for job in jobs:
        if not (job.spec.booking and (span := _span(job))) or span[0] <= state.clock.wall():
            continue
        if span[0] > state.clock.wall() + FURTHEST_SECONDS:
            raise Invalid(
                f"at: GPUs can be booked at most {format_duration(FURTHEST_SECONDS)} ahead"
            )
        trial = BookingTrial(state, job, [*_others(state, job), *planned])
        if isinstance(found := trial.find(*span), Reason):
            why = Redactor(state, state.directory.user(job.user_id)).text(found.message)
            raise Rejected(_refusal(trial, job, why))
        planned.append((job, found))
    return {job.id: booked for job, booked in planned}


def keep(state: State, job: JobRecord, booked: SetAside | None) -> list[str]:
    """Gives a new or edited booking the cards that `plan` found for it. Returns warnings."""
    if job.id in state.closures.set_aside:
        state.closures.set_aside.remove(job.id)
    if booked and not _may_have_cards(state, job):
        return ["its GPUs are set aside only once it is approved and not held, if they are free"]
    if booked:
        _store(state, job, booked)
    state.closures.publish(state.scheduler)
    stops = ((each, interruptions.of(state, each)) for each in state.running_jobs() if booked)
    stopped = [each.id for each, stop in stops if stop and stop.blackout.for_job == job.id]
    if not stopped:
        return []
    jobs = Redactor(state, state.directory.user(job.user_id)).text(f"job {listing(stopped)}")
    return [f"{jobs} will be stopped for it, and queued again"]


def describe(state: StateView, job: JobRecord, waiting: Reason) -> Reason:
    """Adds to the reason of a booking that waits for its time which cards it will get."""
    if not (job.spec.booking and waiting.code is ReasonCode.NOT_BEFORE):
        return waiting
    if (booked := state.closures.set_aside.get(job.id)) is None:
        return replace(waiting, message=f"{waiting.message}, and no GPUs are set aside for it")
    message = f"{waiting.message}; {_cards(state, booked)} set aside for it"
    return replace(
        waiting, message=f"{message}, but {booked.trouble}" if booked.trouble else message
    )


def review(state: State) -> None:
    """Releases, finds and replaces cards, and puts due bookings first. Call before deciding."""
    closures, now = state.closures, state.now()
    closures.publish(state.scheduler)
    is_any_due = any(each.starts <= state.clock.wall() for each in closures.set_aside.values())
    if closures.next_booking_review > now and not is_any_due:
        return
    for job_id in [each for each in closures.set_aside if each not in closures.advance_bookings]:
        closures.set_aside.remove(job_id)
    move_all(state)
    for booked in list(closures.set_aside.values()):
        if booked.starts <= state.clock.wall():
            with blaming(booked.job_id, "start"):
                _start(state, state.jobs[booked.job_id], booked)
    closures.publish(state.scheduler)
    closures.next_booking_review = now + REVIEW_SECONDS if closures.advance_bookings else math.inf
    for booked in closures.set_aside.values():
        due = closures.steady(booked.starts)
        times = (at for at in (due - NEAR_SECONDS + 1, due) if at > now)
        closures.next_booking_review = min(closures.next_booking_review, *times, math.inf)


def move_all(state: State) -> list[str]:
    """Finds cards for each booking that lacks good ones. Returns a line for each that had some."""
    news = []
    for job_id in list(state.closures.advance_bookings):
        with blaming(job_id, "set aside GPUs for"):
            if told := _move(state, job := state.jobs[job_id]):
                news.append(f"booking {job.id} of {job.user}: {told}")
    state.closures.publish(state.scheduler)
    return news


def begin(state: State, job: JobRecord) -> None:
    """Releases the cards of a booking that is starting. If it is late, it still ends on time."""
    if (booked := state.closures.set_aside.get(job.id)) is None:
        return
    state.closures.set_aside.remove(job.id)
    if (wall := state.clock.wall()) > booked.starts + LATE_SECONDS:
        job.spec = replace(job.spec, time_limit=max(1.0, float(math.floor(booked.ends - wall))))
        state.changes.edited_jobs.setdefault(job.number, job.payload_digest)


def _move(state: State, job: JobRecord) -> str | None:
    closures, booked, span = state.closures, state.closures.set_aside.get(job.id), _span(job)
    if not (span and _may_have_cards(state, job)):
        if booked:
            closures.set_aside.remove(job.id)
            state.record(job, "set_aside", SYSTEM, "its GPUs are no longer set aside")
        closures.advance_bookings[job.id] = -math.inf
        return None
    trouble = _trouble(state, booked) if booked else None
    if booked and not trouble:
        if booked.trouble:
            _store(state, job, replace(booked, trouble=None))
        return None
    starts, next_try = max(span[0], state.clock.wall()), closures.advance_bookings[job.id]
    is_news = trouble != booked.trouble if booked else next_try == -math.inf
    # One that has no cards by its time waits like any job.
    is_too_late = state.clock.wall() >= span[bool(booked)]
    if is_too_late or not (is_news or next_try <= state.now()):
        return None
    closures.advance_bookings[job.id] = state.now() + REVIEW_SECONDS
    found = BookingTrial(state, job, _others(state, job)).find(starts, span[1])
    if isinstance(found, SetAside):
        _store(state, job, replace(found, starts=span[0]), trouble)
        return f"{_cards(state, found)} set aside instead" if booked else None
    if not is_news:
        return None
    if booked:
        closures.set_aside.put(job.id, replace(booked, trouble=trouble))
    cause = f"{trouble}, and no other GPUs" if trouble else "no GPUs"
    interventions.warn(state, job, told := f"{cause} can be set aside for it: {found.message}")
    return told if booked else None


def _start(state: State, job: JobRecord, booked: SetAside) -> None:
    """Has a booking that is due placed before any other job, and evicts what uses its quota."""
    if state.clock.wall() >= booked.ends:
        state.closures.set_aside.remove(job.id)
        cause = ": ".join(filter(None, ["its time passed before it could start", booked.trouble]))
        attempts.finish(state, job, Status.FAILED, SYSTEM, cause)
        return
    if booked.trouble:
        return
    blocker = start_checks.start_blocker(state, job)
    victims = None if blocker else BookingTrial(state, job, []).victims(booked)
    if victims is None:
        state.closures.set_aside.remove(job.id)
        why = blocker.message if blocker else "jobs that it may not stop hold its quota or its room"
        interventions.warn(state, job, f"it cannot start on time, and waits like any job: {why}")
        return
    for victim in map(state.jobs.__getitem__, victims):
        victim.attempts[-1].evicted_for = job.id
        what = state.closures.blackout_of_booking(booked).what
        interventions.stop(state, victim, Outcome.EVICTED, f"evicted for {what}")
    state.scheduler.apply(messages.Claim(job.id, (slot_of(state, booked),), is_first=True))


def _trouble(state: StateView, booked: SetAside) -> str | None:
    """Returns why the cards that were set aside will not do, if they will not."""
    slot, own = slot_of(state, booked), state.closures.blackout_of_booking(booked)
    if (node := state.scheduler.nodes.get(slot.node)) is None:
        return "its node is gone"
    for each in state.closures.blackouts:
        is_here = each.is_on(node.name) and (
            not each.gpus or not {*each.gpus}.isdisjoint(slot.gpus)
        )
        if is_here and not each.for_job and each.overlaps(own):
            return f"its GPUs are closed at its time ({each.what})"
    is_near = own.starts - state.now() < NEAR_SECONDS
    worker, devices = state.fleet.worker_named(node.name), {d.uuid: d for d in node.devices}
    if worker and worker.fully_drained:
        return f"{node.name} is drained"
    if worker and is_near and not state.backends.workers.presence(worker.id).ready:
        return f"{node.name} is not connected"
    for card in booked.cards:
        if (device := devices.get(card.uuid)) is None:
            return f"GPU {card.index} of {node.name} is gone"
        if cause := device.fault or (
            is_near and device.outsider and "a program outside dibs uses it"
        ):
            return f"GPU {card.index} of {node.name} is out of use ({cause})"
    return None


def _refusal(trial: BookingTrial, job: JobRecord, why: str) -> str:
    at, seconds = job.spec.not_before, job.spec.time_limit
    assert at is not None
    assert seconds is not None
    if earliest := trial.earliest(at.at, seconds):
        way_out = f"the earliest time that can be promised is {Moment(earliest, at.zone)}"
    else:
        way_out = "no later time is known to be free either; without --at, it waits its turn"
    return f"its GPUs cannot be promised for {at}: at that time {why}; {way_out}"


def _store(state: State, job: JobRecord, booked: SetAside, trouble: str | None = None) -> None:
    state.closures.set_aside.put(job.id, booked)
    cause = f"{_cards(state, booked)} set aside from {Moment(booked.starts, booked.zone)}"
    state.record(job, "set_aside", SYSTEM, f"{cause}, since {trouble}" if trouble else cause)


def _cards(state: StateView, booked: SetAside) -> str:
    gpus = ",".join(str(card.index) for card in booked.cards)
    verb = "is" if len(booked.cards) == 1 else "are"
    return f"GPU {gpus} of {state.closures.name_of(booked.node)} {verb}"


def _span(job: JobRecord) -> tuple[float, float] | None:
    """Returns a booking's time, unless it has none or also awaits something else."""
    spec = job.spec
    if not (spec.not_before and spec.time_limit) or spec.window or job.awaits:
        return None
    return spec.not_before.at, spec.not_before.at + spec.time_limit


def _may_have_cards(state: StateView, job: JobRecord) -> bool:
    is_ready = job.status is Status.PENDING and not job.held
    return is_ready and not start_checks.lasting_blocker(state, job)


def _others(state: StateView, job: JobRecord) -> list[Booked]:
    waiting = state.closures.advance_bookings
    booked = state.closures.set_aside.items()
    return [(state.jobs[i], each) for i, each in booked if i != job.id and i in waiting]
