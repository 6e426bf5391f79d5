"""The reason that lies in whose code an account's owner will run."""

from msgspec.structs import replace

from dibs.model.reasons import Reason, ReasonCode
from dibs.model.text import listing, printable
from dibs.scheduler.allocations import Allocations
from dibs.scheduler.messages import SchedJob


def untrusted(allocations: Allocations, job: SchedJob) -> Reason | None:
    """Returns the reason of a job that only nodes which do not trust its authors could hold."""
    request, cluster, affinity = (
        job.request,
        allocations.cluster,
        allocations.usage_of(job).affinity,
    )
    anyones = replace(request, authors=frozenset())
    if not (request.authors and cluster.could_ever_hold(anyones, job.replicas, affinity)):
        return None
    feasible = (machine.node for machine in cluster.candidates(anyones, affinity)[-1].values())
    refusing = [node for node in feasible if not node.trusts(request.authors)]
    if not refusing:
        return None
    node = min(refusing, key=lambda node: (bool(node.closed), not node.local))
    strangers = sorted(request.authors.difference(node.trusted or ()))
    account = printable(node.account or "its agent's account")
    message = (
        f"{node.name} runs every job as {account}, who has not chosen to trust {listing(strangers)}"
    )
    if others := [other.name for other in refusing if other is not node]:
        message += f"; nor may it run on {listing(others)}"
    if node.local:
        names = ",".join([*sorted(node.trusted or ()), *strangers])
        line = f"run: dibs limits set trusted_users={names}"
    else:
        line = f"add this to `dibs worker` on {node.name}: --trust {','.join(strangers)}"
    remedy = f"to give them all that the account can do, {account} can {line}"
    return Reason(ReasonCode.UNTRUSTED, message, remedy=remedy)
