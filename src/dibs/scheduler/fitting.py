"""Where one more job would fit, given the allocations: on machines, and within quotas."""

from collections.abc import Callable, Collection
from itertools import takewhile

from msgspec.structs import replace

from dibs.model.resources import Request
from dibs.scheduler.allocations import Allocation, Allocations
from dibs.scheduler.messages import Placement, SchedJob, Slot
from dibs.scheduler.placement.cluster import kinds_on
from dibs.scheduler.placement.gpu_choice import GpuQuota
from dibs.scheduler.placement.machine import Machine
from dibs.scheduler.quota.queue_usage import QueueUsage

# Gives the room on a machine that reservations keep from the job that is being placed.
ReservedRoom = Callable[[Machine], Request | None]


def nothing_reserved(_: Machine) -> None:
    return None


def fit(
    allocations: Allocations,
    job: SchedJob,
    reserved: ReservedRoom,
    borrow: bool,
    avoid: Collection[str] = (),
) -> Placement | None:
    """Returns a placement for all replicas that both quotas and machines allow, or None."""
    usage = allocations.usage_of(job)
    if usage.limited and allocations.exceeded_capability(usage, job.resources):
        return None
    if allocations.blocked_by_no_preempt(job) or (not borrow and allocations.would_borrow(job)):
        return None
    gpu_quota = allocations.gpu_quota_for(job, capped=QueueUsage.headroom, deserved=not borrow)
    placement = _fit_within(allocations, job, gpu_quota, reserved, avoid)
    if placement and allocations.best_avoided and job.time_limit is None:
        used = {place for slot in placement for place in (slot.node, *slot.gpus)}
        for places in takewhile(used.intersection, allocations.best_avoided):
            wary = replace(job.request, off_limits=job.request.off_limits | places)
            if better := _fit_within(
                allocations, replace(job, request=wary), gpu_quota, reserved, avoid
            ):
                return better
    return placement


def _fit_within(
    allocations: Allocations,
    job: SchedJob,
    gpu_quota: GpuQuota | None,
    reserved: ReservedRoom,
    avoid: Collection[str],
) -> Placement | None:
    if not (allocations.quota_tree.vgpu.names and job.gpus):
        return room_for(allocations, job, gpu_quota, reserved, avoid)
    # What a card costs under a vGPU quota depends on its size, so each model gets a try.
    for variant in variants_by_model(allocations, job):
        if placement := room_for(allocations, variant, gpu_quota, reserved, avoid):
            charge = allocations.allocation_for(job, placement, 0.0).charge
            if not allocations.exceeded_capability(allocations.usage_of(job), charge.items()):
                return placement
    return None


def room_for(
    allocations: Allocations,
    job: SchedJob,
    gpu_quota: GpuQuota | None = None,
    reserved: ReservedRoom = nothing_reserved,
    avoid: Collection[str] = (),
) -> Placement | None:
    """Returns a placement for all replicas, or None. Of quotas, only `gpu_quota` applies."""
    if gpu_quota and not gpu_quota.could_cover(job.gpus, allocations.least_each(job)):
        return None
    for per_machine in (1, None) if job.request.spread else (None,):
        for among in allocations.cluster.candidates(
            job.request, allocations.usage_of(job).affinity
        ):
            slots = slots_for(allocations, job, among, gpu_quota, reserved, avoid, per_machine)
            if len(slots) == job.replicas:
                return tuple(slots)
    return None


def slots_for(
    allocations: Allocations,
    job: SchedJob,
    among: dict[str, Machine],
    gpu_quota: GpuQuota | None = None,
    reserved: ReservedRoom = nothing_reserved,
    avoid: Collection[str] = (),
    per_machine: int | None = None,
) -> list[Slot]:
    """Returns a slot for as many of the job's replicas as fit, best machine first."""
    request, slots, gpu_quota = job.request, list[Slot](), gpu_quota and gpu_quota.copy()
    for machine in allocations.cluster.best_first(request, among):
        most = per_machine or job.replicas - len(slots)
        slots += machine.slots(request, most, gpu_quota, reserved(machine), avoid)
        if len(slots) == job.replicas:
            break
    return slots


def has_room_for(allocations: Allocations, allocation: Allocation) -> bool:
    """Whether exactly this allocation's GPUs and resources are free, and quotas allow it."""
    for node, held in allocation.by_node.items():
        machine = allocations.cluster.machines[node]
        fitting = {device.uuid for device in machine.cards.with_room(held.request)}
        fitting -= held.request.off_limits
        taken = any(uuid not in fitting for uuid, _ in held.gpus)
        short = any(amount > machine.free(name) for name, amount in held.request.resources)
        if taken or short or machine.cap_on(held.request) or not machine.takes_jobs:
            return False
    capped = allocations.over_user_cap(allocation.job)
    return not (
        capped or allocations.exceeded_capability(allocation.usage, allocation.charge.items())
    )


def variants_by_model(allocations: Allocations, job: SchedJob) -> list[SchedJob]:
    """Returns the job and, if quotas may rule out a GPU model, a copy for each model."""
    restricted = allocations.usage_of(job).limited or not job.preemptible
    kinds = allocations.cluster.kinds(job.request) if job.gpus and restricted else []
    if len(kinds) > 1:  # some may be MIG slices, on machines that the job would not use
        kinds = kinds_on(allocations.machines_for(job), job.request)
    if len(kinds) < 2:
        return [job]
    narrowed = (replace(job.request, gpu_vendor=v, gpu_model=name) for v, name in kinds)
    return [job, *(replace(job, request=request) for request in narrowed)]
