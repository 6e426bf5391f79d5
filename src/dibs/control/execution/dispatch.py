"""Carries out the scheduler's plan: begins attempts, and evicts."""

import os

from msgspec.structs import replace

from dibs.control.drafting import kubernetes
from dibs.control.drafting.cloud import cloud_launch_for
from dibs.control.execution import (
    advance_bookings,
    containment,
    dependencies,
    eviction_notices,
    gangs,
    interruptions,
    source_check,
)
from dibs.control.execution.launches import LaunchSite, launch_for
from dibs.control.execution.variables import runners
from dibs.control.permissions import may_see
from dibs.control.policy import budget_time_limits, share_bounds, start_checks
from dibs.control.state.effects import StartReplica
from dibs.control.state.job_errors import blaming, is_outage, log_cause
from dibs.control.state.live import State
from dibs.control.state.ports import give_job_ports
from dibs.control.state.view import StateView
from dibs.model.backend_messages import CloudLaunch, Launch
from dibs.model.cloud import ASSUMED_SECONDS, CloudProgress
from dibs.model.job import SYSTEM, Attempt, JobRecord, Replica, ref_to
from dibs.model.node import Place
from dibs.model.states import Outcome, Status
from dibs.model.text import listing
from dibs.model.units import UNIT, as_number
from dibs.node.runner import new_handle
from dibs.scheduler.messages import Placement, Slot


def dispatch(state: State) -> list[str]:
    """Starts whatever can start, and returns the ids."""
    containment.fail_blamed(state)
    state.sync_pauses()
    state.fleet.drop_empty_nodes()
    state.fleet.end_rests()
    _review_prerequisites(state)
    start_checks.review(state)
    advance_bookings.review(state)
    now, again = state.now(), True
    started: list[str] = []
    while again:  # room that a job was deferred from, or could not use, goes to another
        plan, again = state.scheduler.decide(now), False
        for start in plan.starts:
            job = state.jobs[start.job_id]
            with blaming(job.id, "start"):
                share_bounds.raise_to_cover(state, job, start.placement)
                if start_checks.defer(state, job):
                    again = True
                    state.reschedule(job)  # of very many like it, it may be left to a later slice
                elif _begin(state, job, start.placement, now):
                    started.append(job.id)
                else:
                    again = True
        for eviction in plan.evictions:
            victim, claimant = state.jobs[eviction.job_id], state.jobs.get(eviction.for_job)
            with blaming(eviction.for_job, "start"):
                if claimant and claimant.status is Status.PENDING:
                    claimant = None if start_checks.defer(state, claimant) else claimant
            with blaming(victim.id, "evict"):
                if claimant:
                    _evict(state, victim, claimant, eviction.cause)
                else:
                    again = True
                    state.reschedule(victim)
        if again:
            _review_prerequisites(state)  # a job may have failed
    budget_time_limits.review(state)
    interruptions.review(state)
    eviction_notices.review(state)
    # Followers are dealt with in the commit that ends their job, since no restart would do it.
    return started + dispatch(state) if state.prerequisites.newly_ended else started


def cloud_launch(state: StateView, job: JobRecord, attempt: Attempt) -> CloudLaunch:
    """Returns the order that takes a cloud attempt on from as far as it has got."""
    payload = state.payload(job)
    return cloud_launch_for(job, ref_to(job, attempt), payload, attempt.remote or CloudProgress())


def launch_ahead(state: State, job: JobRecord, placement: Placement) -> Launch:
    """Returns the launch of a job of one replica that is yet to start, and changes nothing."""
    attempt, sites = _next_attempt(state, job, placement, state.now())
    return _launches(state, job, attempt, sites)[0]


def record_start(state: State, job: JobRecord, attempt: Attempt, where: str) -> None:
    """Makes the attempt the job's running one. The scheduler is not told."""
    job.move_to(Status.RUNNING)
    state.stop_waiting(job)
    job.attempts.append(attempt)
    job.started_at = job.started_at or attempt.started_at
    state.spending.track(job)
    if job.spec.one_at_a_time:
        state.prerequisites.namesakes.track(job)
    source_check.order_check(state, job)
    state.record(job, "started", SYSTEM, f"attempt {attempt.number} on {where}")


def _review_prerequisites(state: State) -> None:
    def is_waiting(job_id: str) -> bool:
        return state.jobs[job_id].status is Status.PENDING

    dependencies.follow_ends(state)
    due = [*state.prerequisites.calendar.take_due(), *state.prerequisites.namesakes.take_due()]
    _reschedule_waiting(state, due)
    _reschedule_waiting(state, state.prerequisites.groups.take_due(is_waiting))


def _reschedule_waiting(state: State, job_ids: list[str]) -> None:
    if job_ids:
        jobs = map(state.jobs.__getitem__, job_ids)
        state.reschedule_all([job for job in jobs if job.status is Status.PENDING])


def _begin(state: State, job: JobRecord, placement: Placement, now: float) -> bool:
    """Begins the job's next attempt. If no launch can be made of the job, fails it instead."""
    # This part changes only the job, so a whole sweep can fail here without a reload for each job.
    try:
        budget_time_limits.begin(state, job)
        if job.spec.booking:
            advance_bookings.begin(state, job)
        attempt, sites = _next_attempt(state, job, placement, now)
        attempt.parts[0].grace = interruptions.shortened_grace(state, job, now)
        accounts = [site.account for site in sites]
        trees = state.trees.plan(job, attempt, accounts) if job.spec.snapshot else []
        for rank, tree in enumerate(trees):
            sites[rank] = replace(sites[rank], tree=tree.order)
        launches = (
            _launches(state, job, attempt, sites) if sites else [cloud_launch(state, job, attempt)]
        )
    except Exception as error:
        if is_outage(error):
            raise
        containment.fail(state, job, log_cause(job.id, "launch", error))
        return False
    state.effects += [StartReplica(launch.ref, launch) for launch in launches]
    for tree in trees:
        state.trees.put(tree)
    for replica in attempt.parts:
        worker = state.fleet.worker_named(replica.node) if replica.place is Place.WORKER else None
        if worker and not worker.persistent:
            state.fleet.store(replace(worker, spent=True))
    record_start(state, job, attempt, _describe_place(job, attempt, sites))
    if attempt.parts[0].grace:
        state.reschedule(job)
    return True


def _next_attempt(
    state: StateView, job: JobRecord, placement: Placement, now: float
) -> tuple[Attempt, list[LaunchSite]]:
    """Returns the attempt, and the site of each replica. A cloud attempt has no site."""
    if job.spec.snapshot:  # each rank returns to the node that has its files
        ranks = {state.trees.node_of(tree): tree.rank for tree in state.trees.awaited_by(job)}
        placement = tuple(sorted(placement, key=lambda slot: ranks.get(slot.node, len(ranks))))
    sites = [_site(state, job, slot, placement[:rank]) for rank, slot in enumerate(placement)]
    if not (parts := [replica for replica, _ in sites]):
        handle = state.backends.local.new_handle()
        parts = [Replica(handle=handle, node=job.spec.provider, place=Place.CLOUD)]
    attempt = Attempt(
        number=len(job.attempts) + 1,
        handle=parts[0].handle,
        nodes=tuple(replica.node for replica in parts),
        gpus=tuple(index for replica in parts for index in replica.gpus),
        gpu_uuids=tuple(uuid for replica in parts for uuid in replica.gpu_uuids),
        started_at=state.clock.wall(),
        started_steady=now,
        remote=None if sites else CloudProgress(deadline=job.spec.time_limit or ASSUMED_SECONDS),
        parts=parts,
    )
    return attempt, [site for _, site in sites]


def _site(
    state: StateView, job: JobRecord, slot: Slot, before: Placement
) -> tuple[Replica, LaunchSite]:
    node, settings, local = state.scheduler.nodes[slot.node], state.settings, state.backends.local
    by_uuid = {device.uuid: device for device in node.devices}
    devices = tuple(by_uuid[uuid] for uuid in slot.gpus)
    owner, number = state.directory.user(job.user_id), len(job.attempts) + 1
    worker = state.fleet.worker_named(node.name) if node.place is Place.WORKER else None
    if worker and (facts := worker.facts):
        handle = f"{new_handle(facts.boot)}-{job.id}"
        on_root = state.directory.account_on_root_worker(owner, settings)
        account = on_root if facts.runs_as_root else None
        folder = os.path.join(facts.shared_snapshots if account else facts.snapshots, f"{handle}.1")
        # An ephemeral worker that vanishes is seldom heard of again.
        by_default = settings.fence or not worker.persistent
        fenced = job.spec.fence or (by_default and not job.spec.unfenced)
        site = LaunchSite(node, devices, folder, account, facts.pass_env, fenced)
    elif node.place is Place.KUBERNETES:
        handle, seen = local.new_handle(), kubernetes.as_the_container_sees(devices)
        site = LaunchSite(node, seen, kubernetes.SNAPSHOT_FOLDER)
    else:
        handle, account = local.new_handle(), state.directory.account_of(owner, settings)
        nth = sum(earlier.node == slot.node for earlier in before)
        folder = state.backends.files.snapshot_folder(job.id, number, bool(account), nth)
        site = LaunchSite(node, devices, folder, account)
    replica = Replica(
        handle=handle,
        node=node.name,
        place=node.place,
        gpus=tuple(device.index for device in devices),
        gpu_uuids=slot.gpus,
        gpu_amount=slot.amount,
        account=site.account,
        lease=settings.worker_timeout_seconds if site.fenced else None,
    )
    return replica, site


def _launches(
    state: State, job: JobRecord, attempt: Attempt, sites: list[LaunchSite]
) -> list[Launch]:
    payload, launches = state.payload(job), []
    if job.spec.wants_port:
        give_job_ports(state, attempt)
    gang = gangs.rendezvous(state, job, attempt)
    for rank, (site, variables) in enumerate(zip(sites, gang, strict=True)):
        site = replace(site, port=attempt.parts[rank].job_port) if job.spec.wants_port else site
        if job.spec.runner:
            variables = runners.without_launcher_variables(variables)
        launch = launch_for(job, ref_to(job, attempt, rank), payload, site, variables)
        if launch.memory and state.settings.enforce_memory:
            launch = replace(launch, enforce_memory=True)
        if grace := attempt.parts[0].grace:
            launch = replace(launch, options=replace(launch.options, grace=grace))
        if launch.options.interactive:
            launch = replace(launch, idle_timeout=state.settings.detached_idle_timeout)
        if job.spec.image:
            leader = ref_to(job, attempt) if len(sites) > 1 else None
            launch = kubernetes.in_container(launch, job.spec, payload, leader)
        launches.append(launch)
    return runners.for_runners(job, attempt, launches, gang[0]) if job.spec.runner else launches


def _describe_place(job: JobRecord, attempt: Attempt, sites: list[LaunchSite]) -> str:
    if job.spec.cloud:
        return f"{job.spec.provider}, {job.spec.cloud.profile}"
    places = "; ".join(map(_describe_replica, attempt.parts))
    return f"{places} (simulated)" if any(d.simulated for d in sites[0].devices) else places


def _describe_replica(replica: Replica) -> str:
    if not replica.gpus:
        return replica.node
    part = f"{as_number(replica.gpu_amount)} of " if replica.gpu_amount < UNIT else ""
    return f"{replica.node}, {part}GPU {listing(replica.gpus, most=16)}"


def _evict(state: State, job: JobRecord, claimant: JobRecord, cause: str) -> None:
    attempt = job.attempts[-1]
    attempt.stopping, attempt.evicted_for = Outcome.EVICTED, claimant.id
    named = may_see(state.directory.user(job.user_id), claimant, state.settings)
    whose = f" of {claimant.user}" if named else ""
    attempt.detail = f"evicted for job {claimant.id}{whose}: {cause}"
    eviction_notices.stop_after_notice(state, job)
    state.record(job, "evicted", claimant.user if named else SYSTEM, attempt.detail)
