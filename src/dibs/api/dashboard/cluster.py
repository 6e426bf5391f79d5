"""GPUs and queues, now and in the past. Times are seconds since the epoch."""

from litestar.params import FromQuery
from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.dashboard.common import PREFIX, TAG
from dibs.api.routes import Routes
from dibs.api.v1.nodes import NodeView, node_view
from dibs.api.v1.queues import QueueView, queue_view
from dibs.api.views.jobs import title_of
from dibs.control.nodes import node_status
from dibs.control.permissions import may_read_of, sees_jobs_of
from dibs.control.services.dashboard import cluster, offers
from dibs.control.services.dashboard.timeline import DailyUsage
from dibs.control.state.usage import Grouping
from dibs.model.job import JobRecord
from dibs.sim.plan import Numbers, plain_numbers

routes = Routes(TAG)


class Holder(Struct, kw_only=True):
    """A job that holds GPUs. `readable` says whether the caller may look into it."""

    title: str
    user: str
    queue: str
    started_at: float
    readable: bool
    borrows: bool


class GpuMap(Struct):
    nodes: list[NodeView]
    holders: dict[str, Holder]  # by the job's id
    borrowed: list[str]  # UUIDs
    unreclaimable: list[str]  # those of them that no eviction can take back


class RunView(Struct, kw_only=True):
    """One attempt on the timeline. Of a job that is hidden from the caller, only when and where."""

    title: str = "Someone else's job"
    user: str | None = None
    queue: str | None = None
    readable: bool = False
    job_id: str | None = None
    attempt: int | None = None
    started_at: float
    ended_at: float | None
    evicted: bool
    seats: list[tuple[str, tuple[int, ...]]]
    gpu_fraction: float


class TimelineView(Struct):
    since: float
    until: float
    nodes: dict[str, list[int]]
    runs: list[RunView]
    left_out: int


class Quota(QueueView, kw_only=True):
    weight: int
    guarantee: Numbers
    capability: Numbers
    deserves: list[str]  # the resources of which its manifest states what it deserves
    states: list[str]  # those of which it states any quota
    actions: list[str]


class Quotas(Struct):
    queues: list[Quota]


def holder_views(call: Call, jobs: list[JobRecord]) -> dict[str, Holder]:
    holders, borrowers = {}, call.ask(cluster.borrowers)
    for job in jobs:
        readable = may_read_of(call.user, job.user_id)
        holders[job.id] = Holder(
            title=title_of(job.spec, readable),
            user=job.user,
            queue=job.spec.queue,
            started_at=job.attempts[-1].started_at,
            readable=readable,
            borrows=job.id in borrowers,
        )
    return holders


@routes.get(PREFIX + "/gpus", "Every GPU, its holder, and whether it is borrowed")
async def gpu_map(request: Call) -> GpuMap:
    holders = holder_views(request, request.ask(cluster.holders))
    shown = [node_view(request, each) for each in request.ask(node_status.all_nodes)]
    return GpuMap(
        shown, holders, request.ask(cluster.borrowed_gpus), request.ask(cluster.unreclaimable_gpus)
    )


@routes.get(PREFIX + "/timeline", "Who ran on which GPU")
async def timeline(request: Call, since: FromQuery[str] = "24h") -> TimelineView:
    found, runs = await request.service.dashboard.usage_charts.timeline(since), []
    settings = request.queries.settings
    for run in found.runs:
        view = RunView(
            started_at=run.started_at,
            ended_at=run.ended_at,
            evicted=run.evicted,
            seats=run.seats,
            gpu_fraction=run.gpu_fraction,
        )
        if sees_jobs_of(request.user, run.user_id, run.team, settings):
            view.readable = may_read_of(request.user, run.user_id)
            view.title, view.queue = title_of(run.spec, view.readable), run.spec.queue
            view.job_id, view.attempt, view.user = run.job_id, run.attempt, run.user
        runs.append(view)
    return TimelineView(found.since, found.until, found.nodes, runs, found.left_out)


@routes.get(PREFIX + "/quotas", "Every queue, with all its amounts as numbers")
async def quotas(request: Call) -> Quotas:
    shown = [
        Quota(
            **structs.asdict(queue_view(each)),
            weight=each.queue.weight,
            guarantee=plain_numbers(each.queue.guarantee),
            capability=plain_numbers(each.queue.capability),
            deserves=list(each.queue.deserved),
            states=list(each.queue.deserved | each.queue.guarantee | each.queue.capability),
            actions=request.ask(offers.actions_on_queue, each.queue.name),
        )
        for each in request.service.queues.all()
    ]
    return Quotas(shown)


@routes.get(PREFIX + "/usage", "Use on each day; below lead, the caller's")
async def daily_usage(
    request: Call, by: FromQuery[Grouping] = Grouping.USER, days: FromQuery[int] = 30
) -> DailyUsage:
    return await request.service.dashboard.usage_charts.usage(request.user, by, days)
