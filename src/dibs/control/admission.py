"""Lets drafts into the queue."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control import approvals, budgets, dependencies, gate, queue_sync, rules
from dibs.control.approvals import Need
from dibs.control.dispatch import dispatch
from dibs.control.permissions import require_submitter
from dibs.control.queues import closed_by
from dibs.control.specs import Draft
from dibs.control.state import State, ticket_for
from dibs.model.errors import Invalid, NotFound, Rejected, WrongState
from dibs.model.job import GROUP_PREFIX, SYSTEM, Job, JobFilter, JobSpec
from dibs.model.people import PRIORITY_OF, Level, User
from dibs.model.queue import Queue, lineage
from dibs.model.queue_rules import require_queue
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import Target
from dibs.model.settings import Settings
from dibs.model.text import listing, quote
from dibs.model.units import format_duration
from dibs.scheduler.changes import Enqueue, SetNode, SetPaused, SetQueues, SetSettings, Ticket
from dibs.scheduler.core import Scheduler

# Trying a job out copies the scheduler, with this much of its backlog.
_TRIAL_BACKLOG = 5000


class Idempotency(Struct, frozen=True):
    """A key that the client chose, and a digest of the request that it came with."""

    key: str
    digest: str


class Preview(Struct, frozen=True):
    """What would become of a job that was submitted now."""

    gpus: tuple[int, ...]
    position: int | None
    reason: Reason | None
    estimated_cost: float = 0.0
    warnings: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    count: int = 1


class Admitted(Struct, frozen=True):
    jobs: list[Job]
    warnings: list[str] = []


def admit(
    state: State,
    caller: User,
    drafts: Sequence[Draft],
    once: Idempotency | None,
    owner_id: int | None = None,
) -> Admitted:
    """All of them, or none. They are the caller's, unless an admin retries someone else's."""
    owner = state.directory.user(owner_id or caller.id)
    if once and (earlier := find_repeated(state, owner, once)):
        return Admitted(earlier)
    jobs, needs, warnings = _screen(state, owner, drafts)
    dooms = _set_awaits(state, jobs)
    if drafts[0].no_wait:
        preview(state, owner, drafts)
    if _lifts_settling(state, owner):
        state.settling.lift(owner.id)
    if once:
        jobs[0].idempotency_key, jobs[0].request_digest = once.key, f"{once.digest} {len(jobs)}"
    for job, draft, need, doom in zip(jobs, drafts, needs, dooms, strict=True):
        state.changes.payloads[draft.payload_digest] = draft.payload
        if need:
            approvals.open_request(state, job, need)
        cause = f"as a retry of {job.retry_of}" if job.retry_of else f"to queue {job.spec.queue}"
        state.add(job, caller.name, cause)
        if need:
            state.record(job, "blocked", SYSTEM, need.reason)
        else:
            state.vet(job)
        if doom:
            dependencies.give_up(state, job, doom)
    state.changes.submissions.append((owner.id, state.clock.wall(), len(jobs)))
    if owner.id != caller.id:
        state.audit(
            caller, "job.retry", f"job {jobs[0].retry_of}", f"as {jobs[0].id}, of {owner.name}"
        )
    if drafts[0].no_wait:
        dispatch(state)  # before a later submission in this turn can pass it
    return Admitted(jobs, warnings)


def preview(state: State, owner: User, drafts: Sequence[Draft]) -> Preview:
    """Tries the first on a copy of the scheduler. Refuses where a submission would be refused."""
    draft = drafts[0]
    jobs, needs, warnings = _screen(state, owner, drafts)
    job, need = jobs[0], needs[0]
    if doom := _set_awaits(state, [job])[0]:
        raise Rejected(f"it would be cancelled, since {doom}")
    if need:
        found = Preview((), None, approvals.why_blocked(need.reason, need.approver_level, None))
    elif lack := state.prerequisites.lack(job):
        found = Preview((), None, lack)
    else:
        found = _try_out(state, owner, ticket_for(job))
    if draft.no_wait and found.reason:
        raise Rejected(f"it cannot start now: {_with_remedy(found.reason)}")
    cost = sum(job.spec.estimated_cost for job in jobs)
    return replace(found, estimated_cost=cost, warnings=tuple(warnings), count=len(jobs))


def _set_awaits(state: State, jobs: Sequence[Job]) -> list[str | None]:
    """Returns for each why it can never start, if that is so."""
    outlooks = {after: dependencies.outlook(state, after) for after in {j.spec.after for j in jobs}}
    for job in jobs:
        job.awaits = outlooks[job.spec.after].awaits
    return [outlooks[job.spec.after].doom for job in jobs]


def _try_out(state: State, owner: User, ticket: Ticket) -> Preview:
    paused = owner.id in state.settling.until and not _lifts_settling(state, owner)
    history = state.scheduler.history(_TRIAL_BACKLOG)
    trial = Scheduler.rebuilt_from([*history, SetPaused(owner.id, paused), Enqueue(ticket)])
    plan = trial.decide(state.now())
    for start in plan.starts:
        if start.job_id == ticket.id:
            slots = [(trial.machines[slot.node], slot.gpus) for slot in start.placement]
            gpus = tuple(machine.devices[uuid].index for machine, uuids in slots for uuid in uuids)
            return Preview(gpus, None, None, nodes=tuple(slot.node for slot in start.placement))
    reason = trial.explain(ticket.id)
    if victims := [eviction.job_id for eviction in plan.evictions if eviction.for_job == ticket.id]:
        message = f"{listing(victims)} would have to be evicted first, and be given time to stop"
        reason = replace(reason, message=message)
    return Preview((), trial.backlog.position(ticket.id), reason)


def _screen(
    state: State, owner: User, drafts: Sequence[Draft]
) -> tuple[list[Job], list[Need | None], list[str]]:
    """The jobs that the drafts would be, the approval that each needs, and warnings."""
    require_submitter(owner, state.settings)
    _refuse_second_retry(state, drafts)
    samples = {(d.spec.queue, d.spec.request, d.spec.replicas, d.spec.cloud): d for d in drafts}
    for draft in samples.values():
        _refuse_if_hopeless(state, owner, _new_job(state, owner, draft, 1))
    jobs = [_new_job(state, owner, draft, nth) for nth, draft in enumerate(drafts, 1)]
    for job in jobs:
        job.spec = _with_time_limit(state, job.spec)
        _check_grace(state, owner, job.spec)
    over_budget, warnings = budgets.screen(state, jobs)
    matches = rules.matches(state, owner, jobs)
    warnings += budgets.give_deadlines(state, jobs)
    needs: list[Need | None] = []
    for draft, match, shortfall in zip(drafts, matches, over_budget, strict=True):
        rule, how = match or (None, None)
        reason = "; ".join(filter(None, [how, shortfall]))
        asked = (
            "a job that it retries was not approved" if draft.retry_of else "its submitter asked"
        )
        needs.append(Need(reason or asked, rule) if reason or draft.wants_approval else None)
    return jobs, needs, warnings


def _refuse_second_retry(state: State, drafts: Sequence[Draft]) -> None:
    """In a group a retry takes its job's place, and there is only one."""
    if group_id := drafts[0].group_id:
        with state.store.read() as reader:
            retries = {old: new for new, (_, old) in reader.members(group_id).items()}
        retries |= {job.retry_of: job.id for job in state.changes.new_jobs.values()}
        if old := next((draft.retry_of for draft in drafts if draft.retry_of in retries), None):
            raise WrongState(f"job {old} has been retried already, as {retries[old]}")


def find_repeated(state: State, caller: User, once: Idempotency) -> list[Job]:
    """The jobs that the same request made before. The first carries the key and their count."""
    uncommitted = (
        job
        for job in state.changes.new_jobs.values()
        if job.idempotency_key == once.key and job.user_id == caller.id
    )
    first = next(uncommitted, None)
    if first is None:
        with state.store.read() as reader:
            first_id = reader.submitted_with(caller.id, once.key)
        first = state.find(first_id) if first_id else None
    if first is None:
        return []
    digest, _, count = (first.request_digest or "").partition(" ")
    if digest != once.digest:
        raise Invalid(f"this Idempotency-Key was used for a different request, job {first.id}")
    numbers = range(first.number, first.number + int(count or 1))
    with state.store.read() as reader:
        stored = reader.jobs(JobFilter(number_below=numbers.stop), len(numbers))
    found = {job.number: job for job in stored} | state.changes.new_jobs
    return [found[number] for number in numbers if number in found]


def _lifts_settling(state: State, caller: User) -> bool:
    """The wait after a cancel is there to protect jobs that were queued before it."""
    if caller.id not in state.settling.until or state.settings.cancel_settle_seconds is None:
        return True
    return not state.scheduler.backlog.has_jobs_of(caller.id)


def _refuse_if_hopeless(state: State, owner: User, job: Job) -> None:
    name = job.spec.queue
    if job.spec.cloud and state.backends.cloud is None:
        raise Rejected(gate.NO_PROVIDER)
    if lack := gate.lack_of_account(state, job):
        raise Rejected(f"{lack.message}; {lack.remedy}")
    try:
        queue_sync.refuse_if_left_out(state, name)
        require_queue(state.queues, name)
    except NotFound as error:
        raise Rejected(str(error)) from None
    for queue in lineage(state.queues, name) if owner.level is not Level.ADMIN else ():
        if queue.teams and owner.team not in queue.teams:
            own = f"is in {owner.team}" if owner.team else "is in none"
            raise Rejected(
                f"queue {quote(queue.name)} is only for the teams {listing(queue.teams)}, and "
                f"{owner.name} {own}"
            )
    # A cloud job uses no quota, so its queue is only what it is counted under.
    if (children := state.scheduler.children_of(name)) and not job.spec.cloud:
        raise Rejected(
            f"only leaves hold jobs, and queue {quote(name)} is the parent of {listing(children)}"
        )
    if away := queue_sync.why_unknown(state):
        raise Rejected(f"queue {quote(name)} is Unknown, since its cluster is away: {away}")
    if closed := closed_by(state.queues, name):
        remedy = f"; `dibs queue open {closed.name}` opens it" * (not state.queue_sync.source)
        raise Rejected(f"queue {quote(closed.name)} is closed{remedy}")
    reason = state.scheduler.why_never(ticket_for(job))
    if reason and job.spec.image:
        reason = _why_never_in_cluster(state, job)
    # A worker may yet join.
    target, has_nodes = job.spec.request.target, bool(state.scheduler.machines)
    may_change = target is Target.WORKER or (target is Target.AUTO and not has_nodes)
    if reason and (
        reason.code in (ReasonCode.CAPABILITY, ReasonCode.USER_GPU_LIMIT) or not may_change
    ):
        raise Rejected(f"it can never run here: {_with_remedy(reason)}")


def _check_grace(state: State, owner: User, spec: JobSpec) -> None:
    """A job holds its GPUs through its grace, past any time limit, eviction or cancel."""
    most = state.settings.max_grace
    if spec.grace > most and owner.level is not Level.ADMIN:
        raise Rejected(
            f"a grace of {format_duration(spec.grace)} is above max_grace, {format_duration(most)}"
        )


def _why_never_in_cluster(state: State, job: Job) -> Reason | None:
    """The Pods of others come and go, and so may the first node."""
    nodes = state.backends.cluster.empty_nodes() if state.backends.cluster else []
    empty = Scheduler.rebuilt_from(
        [SetSettings(state.settings), SetQueues(state.queues), *map(SetNode, nodes)]
    )
    return empty.why_never(ticket_for(job)) if nodes else None


def _with_time_limit(state: State, spec: JobSpec) -> JobSpec:
    """The nearest queue that states a limit decides, and else the settings."""
    sources: list[Queue | Settings] = [*lineage(state.queues, spec.queue), state.settings]
    default = next(filter(None, (source.default_time_limit for source in sources)), None)
    most = next(filter(None, (source.max_time_limit for source in sources)), None)
    if spec.time_limit and most and spec.time_limit > most:
        raise Rejected(
            f"the time limit of {format_duration(spec.time_limit)} is above the max_time_limit of "
            f"queue {quote(spec.queue)}, {format_duration(most)}"
        )
    if spec.time_limit or not (default or most):
        return spec
    return replace(spec, time_limit=min(filter(None, (default, most))))


def _with_remedy(reason: Reason) -> str:
    return f"{reason.message}; to start it: {reason.remedy}" if reason.remedy else reason.message


def _new_job(state: State, owner: User, draft: Draft, nth: int) -> Job:
    number = state.last_number + nth
    group_id = draft.group_id
    if draft.spec.point and group_id is None:
        group_id = GROUP_PREFIX + state.job_id_for(state.last_number + 1)
    return Job(
        number=number,
        id=state.job_id_for(number),
        user_id=owner.id,
        user=owner.name,
        team=owner.team,
        spec=draft.spec,
        payload_digest=draft.payload_digest,
        queued_at=state.clock.wall(),
        priority=PRIORITY_OF[owner.level],
        priority_override=draft.priority_override,
        max_attempts=state.settings.max_attempts,
        waiting_since=state.now(),
        retry_of=draft.retry_of,
        group_id=group_id,
    )
