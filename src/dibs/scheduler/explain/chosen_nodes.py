"""What a job's own choice of nodes has to do with its wait."""

from msgspec.structs import replace

from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import Request
from dibs.model.text import listing, printable
from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocations
from dibs.scheduler.fitting import nothing_reserved
from dibs.scheduler.messages import SchedJob

_OF_ROOM = (
    *(ReasonCode.GPUS_BUSY, ReasonCode.GPUS_UNAVAILABLE, ReasonCode.RESOURCES_BUSY),
    *(ReasonCode.NODES_CLOSED, ReasonCode.MAINTENANCE, ReasonCode.BOOKED, ReasonCode.CPU_JOB_LIMIT),
    *(ReasonCode.LOCAL_JOB_LIMIT, ReasonCode.LOCAL_GPU_LIMIT),
)


def if_never(allocations: Allocations, job: SchedJob, reason: Reason | None) -> Reason | None:
    """Rewords why no node could hold a job, if its choice of nodes is the cause."""
    request, cluster = job.request, allocations.cluster
    if reason is None or not _has_choice(request):
        return reason
    affinity = allocations.usage_of(job).affinity
    fits_elsewhere = cluster.could_ever_hold(_anywhere(request), job.replicas, affinity)
    remedy = f"{_lifting(request)}, since other nodes could hold it" if fits_elsewhere else None
    if request.nodes and cluster.machines.keys().isdisjoint(request.nodes):
        message = f"{_choice(request)}, and no such node has joined, or it has left"
        return Reason(ReasonCode.NO_WORKER, message, remedy=remedy)
    if not (fits_elsewhere or request.nodes):
        return reason
    # Whom a node trusts and which options it knows have reasons of their own.
    plain = replace(request, authors=frozenset(), run_options=frozenset(), avoid=())
    if any(machine.accepts(plain) for machine in cluster.machines.values()):
        message = f"{reason.message}; {_choice(request)}"
        return replace(reason, message=message, remedy=reason.remedy or remedy)
    message = f"{_choice(request)}, which leaves none that suits its target, labels and files"
    return Reason(ReasonCode.NO_NODE_FITS, message, remedy=remedy)


def if_busy(allocations: Allocations, job: SchedJob, reason: Reason) -> Reason:
    """Adds a job's choice of nodes to why it has no room now, and says if others have some."""
    if reason.code not in _OF_ROOM or not _has_choice(request := job.request):
        return reason
    free = replace(job, request=_anywhere(request))
    placement = fitting.fit(allocations, free, nothing_reserved, allocations.may_borrow(job))
    remedy = reason.remedy
    if placement:
        where = listing(list(dict.fromkeys(slot.node for slot in placement)))
        remedy = f"{_lifting(request)}, since there is room on {where} now"
    return replace(reason, message=f"{reason.message}; {_choice(request)}", remedy=remedy)


def _has_choice(request: Request) -> bool:
    return bool(request.nodes or request.excluded_nodes)


def _anywhere(request: Request) -> Request:
    return replace(request, nodes=(), excluded_nodes=())


def _choice(request: Request) -> str:
    if request.nodes:
        left = [name for name in request.nodes if name not in request.excluded_nodes]
        return f"it may run only on {printable(listing(left))}"
    return f"it may not run on {printable(listing(request.excluded_nodes))}"


def _lifting(request: Request) -> str:
    flags = (("--node none", request.nodes), ("--exclude-node none", request.excluded_nodes))
    return " ".join(flag for flag, names in flags if names)
