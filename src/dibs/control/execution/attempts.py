"""Ends attempts: decides each one's outcome, and whether its job ends or is queued again."""

import logging
import signal

from msgspec.structs import replace

from dibs.control.execution import gangs, gpu_failures, interruptions
from dibs.control.state.effects import ConfirmProgress, LookForStray
from dibs.control.state.live import State
from dibs.control.state.usage import usage_of
from dibs.control.state.view import StateView
from dibs.model.accounting import StrayPrediction
from dibs.model.approvals import ApprovalStatus
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending, Progressed, StraySettled
from dibs.model.cloud import ASSUMED_SECONDS, CloudProgress
from dibs.model.job import SYSTEM, Attempt, JobRecord, Replica
from dibs.model.job_results import parse_result
from dibs.model.node import Place
from dibs.model.states import FAILURES, Outcome, Status
from dibs.model.text import printable
from dibs.model.units import format_duration, format_size
from dibs.node.keeper.command import CANNOT_ENTER

log = logging.getLogger(__name__)

# A stop with one of these outcomes decides the attempt's, unless the job had ended by itself.
_DECISIVE_STOPS = (Outcome.EVICTED, Outcome.REQUEUED, Outcome.LOST, Outcome.STOPPED)


def finish(state: State, job: JobRecord, status: Status, actor: str, cause: str) -> None:
    """Ends the job with that status, and cancels its open request for approval."""
    job.move_to(status)
    if unanswered := state.approvals.get(job.approval_id or 0):
        state.note_approval(replace(unanswered, status=ApprovalStatus.CANCELLED))
    job.held, job.waiting_since = False, None
    job.completed_at = state.clock.wall()
    job.error = None if status is Status.COMPLETED else cause
    state.update(job, status.value, actor, cause)


def end(state: State, report: AttemptEnded) -> tuple[str, ...]:
    """Records the end of one replica, and ends its attempt if it was the last.

    Returns the attempt's nodes, or none if this end was known already.
    """
    if (found := running(state, report.ref)) is None:
        return ()
    job, attempt = found
    replica = attempt.parts[report.ref.rank]
    replica.silent = False
    replica.idle_gpu_seconds = max(replica.idle_gpu_seconds, report.idle_gpu_seconds)
    state.gpu_findings.forget(replica.handle)
    if attempt.parts[0].error:
        _end_after_error(state, job, attempt, report.ref)
        return attempt.nodes
    _record_remains(state, job, attempt, report)
    if report.result is not None or report.result_error:
        _record_result(replica, report)
        report = replace(report, result=None)  # a gang stores its reports
    if len(attempt.parts) == 1:
        _end_attempt(state, job, attempt, report)
    elif decisive := gangs.end_replica(state, job, attempt, report):
        _end_attempt(state, job, attempt, decisive)
    return attempt.nodes


def _record_remains(state: State, job: JobRecord, attempt: Attempt, report: AttemptEnded) -> None:
    """Records what a replica used, and what became of its output and of its other processes."""
    attempt.parts[report.ref.rank].has_log = report.has_log
    attempt.parts[report.ref.rank].used = report.used
    attempt.parts[report.ref.rank].out_of_memory = bool(report.memory_stop or report.oom_killed)
    whose = f"rank {report.ref.rank}" if len(attempt.parts) > 1 else "its command"
    if report.left_running:
        cause = f"{whose} ended, so what it left running was stopped: {report.left_running}"
        state.record(job, "leftovers", SYSTEM, printable(cause))
    if report.oom_killed and report.exit_code == 0 and not report.memory_stop:
        cause = f"the kernel killed a process of {whose} for lack of memory"
        state.record(job, "out_of_memory", SYSTEM, cause)
    if report.lost_output:
        lost = f"{report.lost_output:,} bytes that {whose} wrote are missing from its log"
        state.record(job, "output_lost", SYSTEM, f"{lost}: the disk was full, or failing")
    if report.file_failure:
        rank = f"{whose}: " if len(attempt.parts) > 1 else ""
        state.record(job, "output_lost", SYSTEM, rank + printable(report.file_failure))
    if report.warned and report.ref.rank == 0:
        cause = f"it was sent {job.spec.warn_signal} ahead of its time limit"
        state.record(job, "signalled", SYSTEM, cause)


def _record_result(replica: Replica, report: AttemptEnded) -> None:
    replica.result_error = report.result_error and printable(report.result_error)
    if report.result is not None:
        replica.result, replica.result_error = parse_result(report.result)


def _end_after_error(state: State, job: JobRecord, attempt: Attempt, ref: AttemptRef) -> None:
    """Ends a replica of a job on which dibs itself has raised.

    It does as little as it can, since the report or the usual code may be what raised.
    """
    attempt.parts[ref.rank].end = AttemptEnded(ref=ref, ending=Ending.UNKNOWN)
    if live := [replica for replica in attempt.parts if not replica.end]:
        if any(map(state.is_unreachable, live)):
            gangs.allow_for_silence(attempt)
        state.changes.changed_jobs[job.number] = job
        state.reschedule(job)
        return
    settle_seconds = state.settings.cancel_settle_seconds
    state.cancel_pause.stopped(job.user_id, job.id, state.now(), settle_seconds)
    attempt.ended_at = max(state.clock.wall(), attempt.started_at)
    attempt.remote = attempt.remote and billed_so_far(attempt.remote, attempt.ended_at)
    if attempt.stopping is Outcome.CANCELLED:
        status, attempt.outcome = Status.CANCELLED, Outcome.CANCELLED
    else:
        status, attempt.outcome = Status.FAILED, Outcome.ERROR
        attempt.detail = attempt.parts[0].error
    state.spending.charge(usage_of(job, attempt, attempt.ended_at))
    finish(state, job, status, SYSTEM, attempt.detail or status.value)


def billed_so_far(remote: CloudProgress, now: float) -> CloudProgress:
    """Returns the progress of a cloud attempt whose end was not seen, billed up to `now`."""
    seconds = max(0.0, now - (remote.asked_at or now))
    return replace(remote, billed_seconds=min(seconds, remote.deadline or seconds))


def _end_attempt(state: State, job: JobRecord, attempt: Attempt, report: AttemptEnded) -> None:
    settle_seconds = state.settings.cancel_settle_seconds
    state.cancel_pause.stopped(job.user_id, job.id, state.now(), settle_seconds)
    if report.ending is Ending.UNSTARTED:
        _undo_unstarted(state, job, attempt, report.detail)
        return

    if report.started_at is not None:
        attempt.started_at = report.started_at
    attempt.ended_at = max(report.ended_at or state.clock.wall(), attempt.started_at)
    attempt.exit_code, attempt.signal = report.exit_code, report.signal
    attempt.remote = report.remote or attempt.remote
    attempt.outcome, attempt.detail = _outcome_of(job, attempt, report)
    # A cloud provider says why itself, which is worth more than a guess from the log.
    line = report.error_line
    if attempt.outcome is Outcome.FAILED and line and (line.is_fatal or not report.detail):
        attempt.parts[0].error_line = line.text
    if len(attempt.parts) > 1 and attempt.outcome in (*FAILURES, Outcome.LOST):
        attempt.detail = f"rank {report.ref.rank} on {report.ref.node}: {attempt.detail}"
    state.spending.charge(used := usage_of(job, attempt, attempt.ended_at))
    cloud, remote = job.spec.cloud, attempt.remote
    if report.ending is Ending.UNKNOWN and cloud and remote and not remote.prediction:
        asked_at = remote.asked_at or attempt.started_at
        usage = replace(used, started_at=asked_at, waited=None)
        stray = StrayPrediction(usage, cloud, remote.deadline or ASSUMED_SECONDS)
        state.strays.put(attempt.handle, stray)
        state.effects.append(LookForStray(attempt.handle, asked_at))
    # Neither a lack of memory nor a shell's last exit code says anything of its GPUs.
    if not (report.oom_killed or job.spec.terminal):
        gpu_failures.after_attempt(state, job, attempt, report.ref.rank)
    _finish_or_requeue(state, job, attempt.outcome, attempt.detail)
    if job.ended:
        job.completed_at = attempt.ended_at  # not now, since the server may have been down


def progress(state: State, report: Progressed) -> None:
    """Stores a cloud attempt's progress, and confirms it to the back end after the commit."""
    state.effects.append(ConfirmProgress(report.ref))
    if found := running(state, report.ref):
        job, attempt = found
        attempt.remote = report.remote
        state.changes.changed_jobs[job.number] = job
        if report.event:
            state.record(job, "cloud", SYSTEM, report.event)


def settle_stray(state: State, report: StraySettled) -> None:
    """Charges what a stray cloud prediction was billed, and forgets the stray."""
    if stray := state.strays.get(report.handle):
        state.strays.remove(report.handle)
        if seconds := report.billed_seconds:
            ended_at, usd = stray.usage.started_at + seconds, stray.machine.cost(seconds)
            state.spending.charge(replace(stray.usage, ended_at=ended_at, usd=usd))


def running(state: StateView, ref: AttemptRef) -> tuple[JobRecord, Attempt] | None:
    """Returns the replica's job and attempt, unless the replica is known to have ended."""
    job = state.jobs.get(ref.job_id)
    if job is None or (attempt := job.running_attempt) is None or ref.rank >= len(attempt.parts):
        return None
    replica = attempt.parts[ref.rank]
    return (job, attempt) if replica.handle == ref.handle and not replica.end else None


def _undo_unstarted(state: State, job: JobRecord, attempt: Attempt, cause: str | None) -> None:
    """Removes an attempt whose command never ran, so that it does not count."""
    job.attempts.pop()
    if not job.attempts:
        job.started_at = None
    if attempt.stopping is Outcome.CANCELLED:
        finish(state, job, Status.CANCELLED, SYSTEM, attempt.detail or "cancelled")
    else:
        log.warning("job %s: allocation of GPUs %s failed: %s", job.id, list(attempt.gpus), cause)
        _requeue(state, job, f"attempt {attempt.number} never began: {cause}")


def _remedy(job: JobRecord, report: AttemptEnded) -> str:
    """Returns what to do about a failure to start that comes of being on another machine."""
    lacks_directory = (report.detail or "").startswith(CANNOT_ENTER)
    if lacks_directory and report.ref.place is Place.WORKER and not job.spec.snapshot_of:
        return "; --snapshot sends your files along, and --cwd names a directory on the worker"
    return ""


def _outcome_of(job: JobRecord, attempt: Attempt, report: AttemptEnded) -> tuple[Outcome, str]:
    if attempt.stopping is Outcome.CANCELLED:
        return Outcome.CANCELLED, attempt.detail or "cancelled"
    if attempt.parts[0].asked_to_rerun and attempt.stopping in (Outcome.REQUEUED, Outcome.EVICTED):
        return attempt.stopping, attempt.detail or attempt.stopping.value
    if cause := interruptions.cause_of_timeout(job, attempt, report):
        return Outcome.CANCELLED if job.spec.booking else Outcome.REQUEUED, cause
    if report.timed_out and job.spec.booking:
        return Outcome.COMPLETED, "its time is up"
    if report.timed_out:
        limit = format_duration(job.spec.time_limit or ASSUMED_SECONDS)
        if job.spec.has_budget_limit:
            limit += ", which is what its budget had room for"
        return Outcome.TIMED_OUT, f"reached its time limit of {limit}"
    if (stop := attempt.stopping) and stop in _DECISIVE_STOPS and not report.ended_by_itself:
        return stop, attempt.detail or stop.value
    if report.ending is Ending.LOST:
        return Outcome.LOST, f"lost: {report.detail}"
    if report.ending is Ending.LAUNCH_FAILED:
        return Outcome.LAUNCH_FAILED, f"could not start: {report.detail}{_remedy(job, report)}"
    if report.ending in (Ending.CANCELLED, Ending.UNKNOWN):
        return Outcome(report.ending.value), report.detail or ""
    if report.memory_stop:
        return Outcome.STOPPED, printable(report.memory_stop)
    if report.oom_killed and report.exit_code != 0:
        return Outcome.FAILED, _describe_oom_kill(job, report)
    if report.signal is not None:
        cause = f"killed by {_describe_signal(report.signal)}"
        if report.warned and f"({job.spec.warn_signal})" in cause:
            cause += ", the warning of its time limit, which its main process must trap"
        return Outcome.FAILED, cause
    outcome = Outcome.COMPLETED if report.exit_code == 0 else Outcome.FAILED
    return outcome, report.detail or f"exit code {report.exit_code}"


def _finish_or_requeue(state: State, job: JobRecord, outcome: Outcome, detail: str) -> None:
    outcomes = [attempt.outcome for attempt in job.attempts]
    failures = sum(earlier in FAILURES for earlier in outcomes)
    if job.spec.runs_once and outcome in (Outcome.EVICTED, Outcome.REQUEUED, Outcome.LOST):
        status = Status.FAILED if outcome is Outcome.LOST else Status.CANCELLED
        finish(state, job, status, SYSTEM, f"{detail}; an interactive job is not started again")
    elif outcome is Outcome.EVICTED:
        cause = "it was evicted"
        if job.attempts[-1].signal == signal.SIGKILL:
            cause += f", and killed when its grace of {format_duration(job.spec.grace)} ran out"
        _requeue(state, job, f"{cause}; it is back at its old place")
    elif outcome is Outcome.REQUEUED:
        _requeue(state, job, f"{detail}; it is back at its old place")
    elif outcome is Outcome.LOST:
        lost = outcomes.count(Outcome.LOST)
        cause = f"{detail} ({lost} of max_attempts {job.max_attempts})"
        if lost < job.max_attempts:
            _requeue(state, job, cause)
        else:
            finish(state, job, Status.FAILED, SYSTEM, cause)
    elif outcome in FAILURES and failures <= job.spec.retries:
        _requeue(state, job, f"{detail}; retry {failures} of {job.spec.retries}")
    elif outcome in FAILURES or outcome is Outcome.UNKNOWN:
        finish(state, job, Status.FAILED, SYSTEM, detail)
    else:
        finish(state, job, Status(outcome.value), SYSTEM, detail)


def _requeue(state: State, job: JobRecord, cause: str) -> None:
    job.move_to(Status.PENDING)
    state.update(job, "requeued", SYSTEM, cause)


def _describe_oom_kill(job: JobRecord, report: AttemptEnded) -> str:
    is_whole = report.signal == signal.SIGKILL or report.exit_code == 128 + signal.SIGKILL
    victim = "it" if is_whole else "one of its processes"
    end = _describe_signal(report.signal) if report.signal else f"exit code {report.exit_code}"
    cause, figures = f"it ran out of memory, and the kernel killed {victim}: {end}", []
    if report.used:
        figures.append(f"held {format_size(report.used.peak_memory)} at its peak")
    if asked := job.spec.request.memory:
        figures.append(f"asked for {format_size(asked)}")
    return f"{cause}; it {' and '.join(figures)}" if figures else cause


def _describe_signal(number: int) -> str:
    names = {member.value: f" ({member.name})" for member in signal.Signals}
    return f"signal {number}{names.get(number, '')}"
