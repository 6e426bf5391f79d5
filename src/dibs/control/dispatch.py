"""Carries out the scheduler's plan: begins attempts, and evicts."""

from msgspec import json

from dibs.accounts import NOBODY
from dibs.control import budgets, gate
from dibs.control.attempts import stop_waiting
from dibs.control.cloud_jobs import cloud_launch_for
from dibs.control.launches import launch_for
from dibs.control.permissions import Sight, sight
from dibs.control.state import State, ref_to
from dibs.model.cloud import ASSUMED_SECONDS, Remote
from dibs.model.job import SYSTEM, Attempt, Job, Payload
from dibs.model.launch import (
    CloudLaunch,
)
from dibs.model.states import Outcome, Status
from dibs.model.text import listing
from dibs.scheduler.changes import Placement, Slot


def dispatch(state: State) -> list[str]:
    """Starts whatever can start, and returns the ids."""
    state.sync_pauses()
    gate.review(state)
    now, again = state.now(), True
    started: list[str] = []
    while again:  # room that a job was put off from goes to another
        plan, again = state.scheduler.decide(now), False
        for start in plan.starts:
            job = state.jobs[start.job_id]
            if gate.put_off(state, job):
                again = True
            else:
                _begin(state, job, start.placement, now)
                started.append(job.id)
        for eviction in plan.evictions:
            victim, claimant = state.jobs[eviction.job_id], state.jobs[eviction.for_job]
            if claimant.status is Status.PENDING and gate.put_off(state, claimant):
                again = True
                state.reschedule(victim)
            else:
                _evict(state, victim, claimant, eviction.cause)
    return started


def cloud_launch(state: State, job: Job) -> CloudLaunch:
    """For its running attempt, as far as that has got."""
    attempt = job.attempts[-1]
    owner = state.directory.user(job.user_id)
    account = state.directory.account_of(owner, state.settings)
    if state.directory.needs_account(owner):
        account = account or NOBODY.name  # if it was unlinked since the attempt began
    payload = _payload(state, job)
    return cloud_launch_for(job, ref_to(job, attempt), payload, account, attempt.remote or Remote())


def _begin(state: State, job: Job, placement: Placement, now: float) -> None:
    attempt = Attempt(
        number=len(job.attempts) + 1,
        handle=state.backends.new_handle(in_cloud=not placement),
        nodes=tuple(slot.node for slot in placement) or (job.spec.provider,),
        gpus=(),
        gpu_uuids=(),
        started_at=state.clock.wall(),
        started_steady=now,
    )
    job.move_to(Status.RUNNING)
    stop_waiting(state, job)
    job.attempts.append(attempt)
    job.started_at = job.started_at or attempt.started_at
    where = _launch_here(state, job, placement[0]) if placement else _launch_in_cloud(state, job)
    state.spending.track(job)
    state.record(job, "started", SYSTEM, f"attempt {attempt.number} on {where}")


def _launch_here(state: State, job: Job, slot: Slot) -> str:
    attempt, by_uuid = job.attempts[-1], {device.uuid: device for device in state.node.devices}
    devices = tuple(by_uuid[uuid] for uuid in slot.gpus)
    attempt.gpus, attempt.gpu_uuids = tuple(device.index for device in devices), slot.gpus
    account = state.directory.account_of(state.directory.user(job.user_id), state.settings)
    folder = state.backends.local.files.snapshot_folder(job.id, attempt.number, bool(account))
    ref, payload = ref_to(job, attempt), _payload(state, job)
    state.effects.launches.append(
        launch_for(job, ref, payload, devices, folder, state.node, account)
    )
    if not devices:
        return slot.node
    return (
        f"{slot.node}, GPU {listing(attempt.gpus, most=16)}{' (simulated)' * devices[0].simulated}"
    )


def _launch_in_cloud(state: State, job: Job) -> str:
    assert job.spec.cloud is not None
    # A budget has kept room for its estimate, and for no more.
    deadline = job.spec.time_limit or (ASSUMED_SECONDS if budgets.blocking(state, job) else None)
    job.attempts[-1].remote = Remote(deadline=deadline)
    state.effects.cloud_launches.append(cloud_launch(state, job))
    return f"{job.spec.provider}, {job.spec.cloud.profile}"


def _evict(state: State, job: Job, claimant: Job, cause: str) -> None:
    attempt = job.attempts[-1]
    attempt.stopping, attempt.evicted_for = Outcome.EVICTED, claimant.id
    named = sight(state.directory.user(job.user_id), claimant, state.settings) is not Sight.NOTHING
    attempt.detail = f"evicted for job {claimant.id}{f' of {claimant.user}' * named}: {cause}"
    state.effects.stops.append(ref_to(job, attempt))
    state.record(job, "evicted", claimant.user if named else SYSTEM, attempt.detail)


def _payload(state: State, job: Job) -> Payload:
    """Payloads are large, so they stay in the store until a launch needs one."""
    if uncommitted := state.changes.payloads.get(job.payload_digest):
        return json.decode(uncommitted, type=Payload)
    with state.store.read() as reader:
        return reader.payload(job.payload_digest)
