"""Stops a running job and gives it back its place, or gives up one that cannot be reached."""

from dibs.control.execution import attempts
from dibs.control.execution.silence import way_out
from dibs.control.jobs.actions import require
from dibs.control.nodes import lost_workers
from dibs.control.nodes.node_status import why_unreachable
from dibs.control.permissions import changeable
from dibs.control.state.live import State
from dibs.control.state.spending import estimate, fits
from dibs.control.state.view import StateView
from dibs.model.accounting import BudgetAction
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.errors import WrongState
from dibs.model.job import JobRecord, ref_to
from dibs.model.people import Level, User
from dibs.model.states import Outcome
from dibs.model.text import listing

# A job that is being stopped with one of these outcomes keeps it, even if it is then requeued.
_FINAL_STOPS = (Outcome.CANCELLED, Outcome.ERROR)


def requeue(
    state: State, caller: User, job_id: str, force: bool, number: int | None, by_job: bool = False
) -> JobRecord:
    """Stops the job's attempt, which counts as neither a failure nor a loss.

    With `force`, the replicas that no stop can reach are given up at once. `number` names the
    attempt that the caller means, so that a late or repeated request stops no later one.

    A job that ends before the stop reaches it keeps that end, unless the request is `by_job`: a job
    that asks for itself has more to do, however it then exits.
    """
    job = changeable(caller, require(state, job_id))
    if (attempt := job.running_attempt) is None:
        raise WrongState(f"job {job.id} is {job.status}, and only a running job can be requeued")
    if number not in (None, attempt.number):
        raise WrongState(f"job {job.id} is in attempt {attempt.number}, not {number}")
    if by_job and attempt.stopping is Outcome.EVICTED and not job.spec.runs_once:
        attempt.parts[0].asked_to_rerun = True
        state.touch(job)
        return job
    away = ranks_to_give_up(state, job)
    nodes = listing(list(dict.fromkeys(attempt.parts[rank].node for rank in away)))
    if away and not force:
        raise WrongState(f"job {job.id} cannot be stopped while {nodes} is away; {way_out(job)}")
    if refusal := _booking_refusal(job) if away else _refusal(state, caller, job):
        raise WrongState(refusal)

    verb = f"given up on {nodes}" if away else "requeued"
    cause = "requeued at its own request" if by_job and not away else f"{verb} by {caller.name}"
    attempt.parts[0].asked_to_rerun |= by_job
    state.audit(caller, "job.requeue", f"job {job.id}", f"of {job.user}, {verb}")
    if attempt.stopping not in _FINAL_STOPS:
        attempt.stopping, attempt.detail = Outcome.REQUEUED, cause
    # Replicas that are given up get a stop too, since a cluster or a cloud keeps retrying it.
    state.stop_replicas(job)
    if away:
        state.update(job, "given_up", caller.name, f"{cause}; it is stopped if dibs finds it again")
    else:
        state.update(job, "stopping", caller.name, f"{cause}; sent {job.spec.stop_signal}")
    for rank in away:
        remote = attempt.remote and attempts.billed_so_far(attempt.remote, state.clock.wall())
        ref = ref_to(job, attempt, rank)
        lost = AttemptEnded(ref=ref, ending=Ending.LOST, detail=cause, remote=remote)
        for name in attempts.end(state, lost):
            lost_workers.retire_if_done(state, name)
    return job


def may_requeue(state: StateView, caller: User, job: JobRecord) -> bool:
    """Whether a requeue without force would stop the job."""
    attempt = job.running_attempt
    if attempt is None or attempt.stopping:
        return False
    return not (ranks_to_give_up(state, job) or _refusal(state, caller, job))


def ranks_to_give_up(state: StateView, job: JobRecord) -> list[int]:
    """Returns the ranks that no stop can reach, less the fenced ones, which end by themselves."""
    if (attempt := job.running_attempt) is None:
        return []
    if attempt.remote:
        return [0] if attempt.remote.trouble or state.backends.cloud is None else []
    return [
        rank
        for rank, replica in enumerate(attempt.parts)
        if not (replica.end or replica.lease) and why_unreachable(state, replica)
    ]


def _refusal(state: StateView, caller: User, job: JobRecord) -> str | None:
    """Returns why the caller may not requeue a job that can be reached, if they may not."""
    attempt = job.attempts[-1]
    if attempt.stopping not in (None, Outcome.REQUEUED):
        return f"job {job.id} is being stopped already: {attempt.detail}"
    if job.spec.runs_once and not job.spec.booking:
        return f"job {job.id} is interactive, and would not start again; cancel and retry it"
    if job.spec.cloud:
        return f"job {job.id} runs in the cloud, where each run is paid for; cancel and retry it"
    # Each attempt gets the whole time limit, so one approval would cover any number of runs.
    if job.approval_id and caller.level is not Level.ADMIN:
        return f"job {job.id} was approved for one run; ask an admin, or cancel and retry it"
    for budget in state.spending.covering(job):
        asks = budget.action is BudgetAction.APPROVE and caller.level is not Level.ADMIN
        if asks and not fits(estimate(job, budget), state.spending.left(budget)):
            return (
                f"another run would pass {budget.describe()}; ask an admin, or cancel and retry it"
            )
    return _booking_refusal(job)


def _booking_refusal(job: JobRecord) -> str | None:
    if job.spec.booking and job.attempts[-1].stopping not in _FINAL_STOPS:
        return f"{job.id} is a booking, which nobody would find on other GPUs; cancel it first"
    return None
