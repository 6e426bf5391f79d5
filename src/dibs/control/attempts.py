"""Starting attempts, and what becomes of a job when one ends."""

import logging
import signal

from msgspec import json

from dibs.control.launches import launch_for
from dibs.control.state import State, ref_to
from dibs.model.job import SYSTEM, Attempt, Job, Payload
from dibs.model.launch import AttemptEnded, Ending
from dibs.model.states import FAILURES, Outcome, Status
from dibs.model.text import listing
from dibs.model.units import format_duration
from dibs.scheduler.changes import Slot

log = logging.getLogger(__name__)


def dispatch(state: State) -> list[str]:
    """Starts whatever can start, and returns the ids."""
    state.sync_pauses()
    now = state.now()
    plan = state.scheduler.decide(now)
    for start in plan.starts:
        _begin(state, state.jobs[start.job_id], start.placement[0], now)
    for eviction in plan.evictions:
        _evict(state, state.jobs[eviction.job_id], state.jobs[eviction.for_job], eviction.cause)
    return [start.job_id for start in plan.starts]


def stop_waiting(state: State, job: Job) -> None:
    if job.waiting_since is not None:
        job.waited += max(0.0, state.now() - job.waiting_since)
    job.waiting_since = None


def finish(state: State, job: Job, status: Status, actor: str, cause: str) -> None:
    job.move_to(status)
    job.held, job.waiting_since = False, None
    job.completed_at = state.clock.wall()
    job.error = None if status is Status.COMPLETED else cause
    state.update(job, status.value, actor, cause)


def end(state: State, report: AttemptEnded) -> None:
    state.effects.releases.append(report.ref)
    job = state.jobs.get(report.ref.job_id)
    attempt = job.running_attempt if job else None
    if job is None or attempt is None or attempt.handle != report.ref.handle:
        return
    settle_seconds = state.settings.cancel_settle_seconds
    state.settling.stopped(job.user_id, job.id, state.now(), settle_seconds)
    if report.ending is Ending.UNSTARTED:
        _take_back(state, job, attempt, report.detail)
        return

    if report.started_at is not None:
        attempt.started_at = report.started_at
    attempt.ended_at = max(report.ended_at or state.clock.wall(), attempt.started_at)
    attempt.exit_code, attempt.signal = report.exit_code, report.signal
    attempt.outcome, attempt.detail = _judge(job, attempt, report)
    _follow_outcome(state, job, attempt.outcome, attempt.detail)
    if job.ended:
        job.completed_at = attempt.ended_at  # which is long ago, if the server was down


def _begin(state: State, job: Job, slot: Slot, now: float) -> None:
    by_uuid = {device.uuid: device for device in state.node.devices}
    devices = tuple(by_uuid[uuid] for uuid in slot.gpus)
    attempt = Attempt(
        number=len(job.attempts) + 1,
        handle=state.backend.new_handle(),
        nodes=(slot.node,),
        gpus=tuple(device.index for device in devices),
        gpu_uuids=slot.gpus,
        started_at=state.clock.wall(),
        started_steady=now,
    )
    job.move_to(Status.RUNNING)
    stop_waiting(state, job)
    job.attempts.append(attempt)
    job.started_at = job.started_at or attempt.started_at
    cause = f"attempt {attempt.number} on {slot.node}"
    if devices:
        cause += f", GPU {listing(attempt.gpus, most=16)}"
        cause += " (simulated)" if devices[0].simulated else ""
    state.record(job, "started", SYSTEM, cause)
    folder = state.backend.files.snapshot_folder(job.id, attempt.number)
    launch = launch_for(
        job, ref_to(job, attempt), _payload(state, job), devices, folder, state.node
    )
    state.effects.launches.append(launch)


def _evict(state: State, job: Job, claimant: Job, cause: str) -> None:
    attempt = job.attempts[-1]
    attempt.stopping, attempt.evicted_for = Outcome.EVICTED, claimant.id
    attempt.detail = f"evicted for job {claimant.id} of {claimant.user}: {cause}"
    state.effects.stops.append(ref_to(job, attempt))
    state.record(job, "evicted", claimant.user, attempt.detail)


def _payload(state: State, job: Job) -> Payload:
    """Payloads are large, so they stay in the store until a launch needs one."""
    if uncommitted := state.changes.payloads.get(job.payload_digest):
        return json.decode(uncommitted, type=Payload)
    with state.store.read() as reader:
        return reader.payload(job.payload_digest)


def _take_back(state: State, job: Job, attempt: Attempt, cause: str | None) -> None:
    """The command never ran, so this was no attempt."""
    job.attempts.pop()
    if not job.attempts:
        job.started_at = None
    if attempt.stopping is Outcome.CANCELLED:
        finish(state, job, Status.CANCELLED, SYSTEM, attempt.detail or "cancelled")
    else:
        log.warning("job %s: allocation of GPUs %s failed: %s", job.id, list(attempt.gpus), cause)
        _requeue(state, job, f"attempt {attempt.number} never began: {cause}")


def _judge(job: Job, attempt: Attempt, report: AttemptEnded) -> tuple[Outcome, str]:
    if attempt.stopping is Outcome.CANCELLED:
        return Outcome.CANCELLED, attempt.detail or "cancelled"
    if report.timed_out:
        limit = format_duration(job.spec.time_limit or 0)
        return Outcome.TIMED_OUT, f"reached its time limit of {limit}"
    if attempt.stopping is Outcome.EVICTED and not report.ended_by_itself:
        return Outcome.EVICTED, attempt.detail or "evicted"
    if report.ending is Ending.LOST:
        return Outcome.LOST, f"lost: {report.detail}"
    if report.ending is Ending.LAUNCH_FAILED:
        return Outcome.LAUNCH_FAILED, f"could not start: {report.detail}"
    if report.signal is not None:
        return Outcome.FAILED, f"killed by {_describe_signal(report.signal)}"
    outcome = Outcome.COMPLETED if report.exit_code == 0 else Outcome.FAILED
    return outcome, f"exit code {report.exit_code}"


def _follow_outcome(state: State, job: Job, outcome: Outcome, detail: str) -> None:
    outcomes = [attempt.outcome for attempt in job.attempts]
    if outcome is Outcome.EVICTED:
        killed = job.attempts[-1].signal == signal.SIGKILL
        how = f", and killed when its grace of {format_duration(job.spec.grace)} ran out" * killed
        _requeue(state, job, f"it was evicted{how}; it is back at its old place")
    elif outcome is Outcome.LOST:
        lost = outcomes.count(Outcome.LOST)
        tally = f"{detail} ({lost} of max_attempts {job.max_attempts})"
        if lost < job.max_attempts:
            _requeue(state, job, tally)
        else:
            finish(state, job, Status.FAILED, SYSTEM, tally)
    elif outcome in FAILURES:
        failures = sum(earlier in FAILURES for earlier in outcomes)
        if failures <= job.spec.retries:
            _requeue(state, job, f"{detail}; retry {failures} of {job.spec.retries}")
        else:
            finish(state, job, Status.FAILED, SYSTEM, detail)
    else:
        finish(state, job, Status(outcome.value), SYSTEM, detail)


def _requeue(state: State, job: Job, cause: str) -> None:
    job.move_to(Status.PENDING)
    job.waiting_since = state.now()
    state.update(job, "requeued", SYSTEM, cause)


def _describe_signal(number: int) -> str:
    if number == signal.SIGKILL:
        return "signal 9 (SIGKILL), which often means that the machine ran out of memory"
    names = {member.value: f" ({member.name})" for member in signal.Signals}
    return f"signal {number}{names.get(number, '')}"
