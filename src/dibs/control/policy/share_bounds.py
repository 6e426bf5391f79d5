"""Bounds how much of a card a `gpu_share` comes to, for budgets and approvals to go by.

That is known exactly only once the job is placed: 8 GB is a tenth of one card, and half of another.
"""

from msgspec.structs import replace

from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.job import JobRecord, JobSpec
from dibs.model.resources import Request
from dibs.model.units import Amount
from dibs.scheduler.messages import Placement


def bound_for(state: StateView, request: Request) -> Amount | None:
    """Returns a share's amount on the smallest card that suits it; None if no card does."""
    if not request.gpu_share:
        return None
    devices = (device for node in state.scheduler.nodes.values() for device in node.devices)
    return max((request.amount_of(d.memory) for d in devices if d.suits(request)), default=None)


def with_bound(spec: JobSpec, bound: Amount | None) -> JobSpec:
    return spec if bound == spec.share_bound else replace(spec, share_bound=bound)


def raise_to_cover(state: State, job: JobRecord, placement: Placement) -> None:
    """Raises the bound of a job that is about to start on a smaller card, which joined later."""
    bound = job.spec.share_bound
    if bound and (amount := max((slot.amount for slot in placement), default=bound)) > bound:
        job.spec = with_bound(job.spec, amount)
        state.changes.edited_jobs.setdefault(job.number, job.payload_digest)
        state.touch(job)
        state.spending.track(job)
