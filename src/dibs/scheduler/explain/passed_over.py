"""Names the nodes that have room for a waiting job and do not take it, and says why not.

Without this, a reason would speak of busy GPUs to someone who can see idle ones.
"""

from msgspec.structs import replace

from dibs.model.node import Node
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import Request
from dibs.model.text import listing, printable
from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocations
from dibs.scheduler.messages import SchedJob

# The reasons that another node's room would answer.
_FOR_WANT_OF_ROOM = frozenset(
    {
        *(ReasonCode.GPUS_BUSY, ReasonCode.GPUS_UNAVAILABLE, ReasonCode.RESOURCES_BUSY),
        *(ReasonCode.LOCAL_JOB_LIMIT, ReasonCode.LOCAL_GPU_LIMIT, ReasonCode.CPU_JOB_LIMIT),
        *(ReasonCode.NODES_CLOSED, ReasonCode.MAINTENANCE, ReasonCode.BOOKED, ReasonCode.RESERVED),
    }
)
_NO_FILES = (
    "takes only jobs that are sent to it, since it was started without --shared-fs",
    "--target worker sends it there, without your files; or, if that machine sees them at the "
    "same paths, restart its `dibs worker` with --shared-fs",
)


def with_idle_nodes(allocations: Allocations, job: SchedJob, reason: Reason) -> Reason:
    """Adds to a reason that a node has room, but lacks the job's files or distrusts its owner."""
    if reason.code not in _FOR_WANT_OF_ROOM:
        return reason
    request, machines = job.request, allocations.cluster.machines
    anyones = replace(request, portable=True, authors=frozenset())
    refusing = frozenset(
        name
        for name, machine in machines.items()
        if not machine.accepts(request) and machine.takes_jobs and machine.accepts(anyones)
    )
    if not refusing:
        return reason
    placement = fitting.room_for(allocations, replace(job, request=replace(anyones, only=refusing)))
    if placement is None:
        return reason
    machine = machines[placement[0].node]
    lacks_files = not machine.accepts(replace(request, authors=frozenset()))
    cause, remedy = _NO_FILES if lacks_files else _distrust(machine.node, request)
    return replace(
        reason,
        message=f"{reason.message}; {machine.name} has room, but {cause}",
        remedy=f"{reason.remedy}; or {remedy}" if reason.remedy else remedy,
    )


def _distrust(node: Node, request: Request) -> tuple[str, str]:
    strangers = sorted(request.authors.difference(node.trusted or ()))
    account = printable(node.account or "its agent's account")
    cause = f"runs every job as {account}, who has not chosen to trust {listing(strangers)}"
    return cause, how_to_trust(node, strangers)


def how_to_trust(node: Node, strangers: list[str]) -> str:
    """Returns what the account of a node that is not root does, to take these users' jobs."""
    if node.local:
        names = ",".join([*sorted(node.trusted or ()), *strangers])
        line = f"run: dibs limits set trusted_users={names}"
    else:
        line = f"add this to `dibs worker` on {node.name}: --trust {','.join(strangers)}"
    account = printable(node.account or "its agent's account")
    return f"to give them all that the account can do, {account} can {line}"
