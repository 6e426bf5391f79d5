"""The checks that a job must pass when it is submitted, and when it is edited."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting.cloud import time_limit_warnings
from dibs.control.jobs.approvals import with_grounds
from dibs.control.jobs.staging import Overtaken
from dibs.control.policy import approval_rules, budgets, share_bounds, start_checks
from dibs.control.policy.budget_time_limits import without_budget_limit
from dibs.control.queues import cluster_sync
from dibs.control.queues.apply import closed_by
from dibs.control.state.bulk.steps import Steps, map_in_steps
from dibs.control.state.sched_jobs import sched_job_of
from dibs.control.state.view import StateView
from dibs.model.approvals import ApprovalNeed, ApprovalReason
from dibs.model.cloud import ASSUMED_SECONDS, LONGEST_DEADLINE_SECONDS
from dibs.model.errors import NotFound, Rejected
from dibs.model.job import JobRecord, JobSpec
from dibs.model.options import OPTIONS
from dibs.model.people import Level, User
from dibs.model.queue import Queue, lineage
from dibs.model.queue_rules import require_queue
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import VGPU_RESOURCES, Request, Target
from dibs.model.settings import Settings
from dibs.model.submission import JobOptions
from dibs.model.text import did_you_mean, listing, quote
from dibs.model.units import Amount, format_duration
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import SetNode, SetQueues, SetSettings


class Screening(Struct):
    needs: list[ApprovalNeed | None]  # the approval that each job needs
    warnings: list[str] = []
    samples: list[JobRecord] = []  # a job of each size and queue
    added: dict[int, float] = {}  # by those that need no approval, to each budget
    # If a rule goes by its size: the jobs' sweep, and how often that had been resized before.
    resizes: dict[str, int] = {}


def screen(
    state: StateView,
    owner: User,
    jobs: Sequence[JobRecord],
    grounds: Sequence[Sequence[ApprovalReason]],
    replaced: Sequence[JobRecord] = (),
) -> Steps[Screening]:
    """Refuses jobs that may not be queued, and gives the others their final time limits.

    An edit gives the jobs as they are now as `replaced`, since their estimates are about to go.
    """
    samples: dict[object, JobRecord] = {}
    bounds: dict[Request, Amount | None] = {}
    of_limits: dict[str, None] = {}
    resizes: dict[str, int] = {}
    if (group_id := jobs[0].group_id) and approval_rules.go_by_size(state, owner):
        resizes[group_id] = state.bulk.resizes[group_id]

    def complete(job: JobRecord) -> None:
        spec = job.spec
        if (kind := (spec.queue, spec.request, spec.replicas, spec.cloud)) not in samples:
            _refuse_if_unrunnable(state, owner, samples.setdefault(kind, job))
            bounds[spec.request] = share_bounds.bound_for(state, spec.request)
        job.spec = with_time_limit(state, share_bounds.with_bound(spec, bounds[spec.request]))
        _check_grace(state, owner, job.spec)
        of_limits.update(dict.fromkeys(time_limit_warnings(job.spec)))

    yield from map_in_steps(jobs, complete)
    by_budgets = yield from budgets.screen(state, jobs, replaced)
    matches = yield from approval_rules.matches(state, owner, jobs)

    def need_of(nth: int) -> ApprovalNeed | None:
        rule, how = matches[nth] or (None, None)
        reason = "; ".join(filter(None, [how, by_budgets.needs[nth]]))
        return with_grounds(state, ApprovalNeed(reason, rule) if reason else None, grounds[nth])

    needs = yield from map_in_steps(range(len(jobs)), need_of)
    warnings = [*by_budgets.warnings, *of_limits, *_signal_warnings(jobs[0].spec)]
    # The reply describes only the first job, so the others' need of approval takes a warning.
    if needs[0] is None and (needy := [need for need in needs if need]):
        warnings.append(
            f"{len(needy):,} of the {len(jobs):,} jobs cannot start without approval, which "
            f"must come within 24 hours; of the first: {needy[0].reason}"
        )
    added = yield from budgets.added_by(by_budgets, needs)
    return Screening(needs, warnings, list(samples.values()), added, resizes)


def confirm(state: StateView, owner_id: int, screening: Screening) -> None:
    """Refuses what was screened over several turns, if that no longer holds."""
    for job in screening.samples:
        _refuse_if_unrunnable(state, state.directory.user(owner_id), job)
    if budgets.lacks_room(state, screening.added):
        raise Overtaken("what is left of a budget")
    for group_id, before in screening.resizes.items():
        if state.bulk.resizes[group_id] != before:
            raise Overtaken(f"the size of {group_id}")


def refuse_unknown_nodes(state: StateView, options: JobOptions) -> None:
    """Refuses a name that no node has. A worker that has been added counts before it joins."""
    for option, stated in (("node", options.node), ("exclude_node", options.exclude_node)):
        for name in OPTIONS[option].read(stated) if stated else ():
            if not (state.fleet.is_taken(name) or name == state.fleet.local.name):
                workers = (worker.name for worker in state.workers.values() if not worker.removed)
                known = sorted({*state.scheduler.nodes, *workers})
                hint = did_you_mean(name, known) or f"; there are {listing(known) or 'none'}"
                raise Rejected(f"{option}: there is no node {quote(name)}{hint}")


def _signal_warnings(spec: JobSpec) -> Iterator[str]:
    if spec.warn_signal and not spec.time_limit:
        yield f"it has no time limit, so it gets {spec.warn_signal} only if it is given one"
    elif spec.warn_signal and spec.time_limit and spec.warn_before >= spec.time_limit:
        yield (
            f"its time limit is no longer than warn_before, {format_duration(spec.warn_before)}, "
            f"so it gets {spec.warn_signal} halfway, after {format_duration(spec.time_limit / 2)}"
        )


def _refuse_if_unrunnable(state: StateView, owner: User, job: JobRecord) -> None:
    name = job.spec.queue
    if job.spec.cloud and state.backends.cloud is None:
        raise Rejected(start_checks.NO_PROVIDER)
    if blocker := start_checks.account_blocker(state, job):
        raise Rejected(f"{blocker.message}; {blocker.remedy}")
    _refuse_unknown_queue(state, name)
    for queue in lineage(state.queues, name):
        if queue.teams and owner.team not in queue.teams and owner.level is not Level.ADMIN:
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
    if away := cluster_sync.why_unknown(state):
        raise Rejected(f"queue {quote(name)} is Unknown, since its cluster is away: {away}")
    if closed := closed_by(state.queues, name):
        remedy = "" if state.queue_sync.source else f"; `dibs queue open {closed.name}` opens it"
        raise Rejected(f"queue {quote(closed.name)} is closed{remedy}")
    reason = state.scheduler.why_never(sched_job_of(job))
    if reason and job.spec.image:
        reason = _why_never_in_cluster(state, job)
    elif reason and any(name in VGPU_RESOURCES for name, _ in job.spec.request.resources):
        reason = replace(reason, remedy="ask for a part with --gpus 0.25 or --gpu-share 5GB")
    # A job that no present node fits may still wait for a worker that has yet to join.
    target, has_nodes = job.spec.request.target, bool(state.scheduler.nodes)
    may_change = target is Target.WORKER or (target is Target.AUTO and not has_nodes)
    unjoined = (each for each in job.spec.request.nodes if each not in state.scheduler.nodes)
    may_change = may_change or any(map(state.fleet.worker_named, unjoined))
    over_limit = reason and reason.code in (ReasonCode.CAPABILITY, ReasonCode.USER_GPU_LIMIT)
    if reason and (over_limit or not may_change):
        raise Rejected(f"it can never run here: {with_remedy(reason)}")


def _refuse_unknown_queue(state: StateView, name: str) -> None:
    try:
        cluster_sync.refuse_if_left_out(state, name)
        require_queue(state.queues, name)
    except NotFound as error:
        raise Rejected(str(error)) from None


def _check_grace(state: StateView, owner: User, spec: JobSpec) -> None:
    """Refuses a grace above `max_grace`, since a job keeps its GPUs throughout its grace."""
    most = state.settings.max_grace
    if spec.grace > most and owner.level is not Level.ADMIN:
        raise Rejected(
            f"a grace of {format_duration(spec.grace)} is above max_grace, {format_duration(most)}"
        )


def _why_never_in_cluster(state: StateView, job: JobRecord) -> Reason | None:
    """Returns why a Pod would not fit even an empty cluster.

    Other people's Pods come and go, so they do not count. A cluster with no node may yet get one.
    """
    nodes = state.backends.cluster.empty_nodes() if state.backends.cluster else []
    setup = SetSettings(state.settings), SetQueues(state.queues)
    empty = Scheduler.rebuilt_from([*setup, *map(SetNode, nodes)])
    return empty.why_never(sched_job_of(job)) if nodes else None


def with_time_limit(state: StateView, spec: JobSpec) -> JobSpec:
    """Returns the spec with its default time limit filled in, or refuses one above the maximum.

    The nearest queue that states a limit decides, and else the settings. A cloud job gets a limit
    even if neither states one, since nothing else bounds its bill.
    """
    if spec.queue not in state.queues:  # it can be deleted between two steps of a screening
        _refuse_unknown_queue(state, spec.queue)
    spec = without_budget_limit(spec)
    sources: list[Queue | Settings] = [*lineage(state.queues, spec.queue), state.settings]
    default = next(filter(None, (source.default_time_limit for source in sources)), None)
    most = next(filter(None, (source.max_time_limit for source in sources)), None)
    if spec.time_limit and most and spec.time_limit > most:
        raise Rejected(
            f"the time limit of {format_duration(spec.time_limit)} is above the max_time_limit of "
            f"queue {quote(spec.queue)}, {format_duration(most)}"
        )
    if spec.unlimited and most:
        raise Rejected(
            f"it must have a time limit, since queue {quote(spec.queue)} has a max_time_limit of "
            f"{format_duration(most)}"
        )
    if spec.cloud:
        default = min(default or ASSUMED_SECONDS, LONGEST_DEADLINE_SECONDS)
    if spec.time_limit or spec.unlimited or not (default or most):
        return spec
    return replace(spec, time_limit=min(filter(None, (default, most))), limit_is_default=True)


def with_remedy(reason: Reason) -> str:
    return f"{reason.message}; to start it: {reason.remedy}" if reason.remedy else reason.message
