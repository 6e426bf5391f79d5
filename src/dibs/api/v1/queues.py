"""Queues, and what the scheduler would do."""

from typing import Any

from litestar import Response
from litestar.openapi import ResponseSpec
from litestar.params import FromPath, FromQuery
from msgspec import Struct, structs

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.control.queues.apply import delete as delete_one
from dibs.control.queues.apply import set_closed
from dibs.control.queues.choices import QueueChoice, queue_choices
from dibs.control.queues.review import apply_edit
from dibs.control.services.queues import QueueOverview
from dibs.manifests.differences import FieldChange
from dibs.manifests.queues import as_yaml, manifest_of
from dibs.model.people import Level
from dibs.model.queue import QueueState
from dibs.sim.plan import PlanReport, QueueReport
from dibs.sim.what_if import ExpectedEviction, ExpectedStart

_QUEUES = "/api/v1/queues"
_QUEUE = _QUEUES + "/{name:str}"
_YAML = "application/yaml"

routes = Routes("queues")


class QueueView(QueueReport, kw_only=True):
    """A queue. `spec` is as a manifest states it, and the other amounts are computed."""

    name: str
    parent: str | None
    state: QueueState
    spec: dict[str, Any]
    labels: dict[str, str]
    annotations: dict[str, str]
    running_jobs: int
    pending_jobs: int
    sync_note: str | None


class Queues(Struct):
    queues: list[QueueView]


class QueueChoices(Struct):
    queues: list[QueueChoice]


class ManifestFile(Struct, forbid_unknown_fields=True):
    """Queues to apply. `manifest` is YAML or JSON text, and `source` is what errors call it.

    Given the `base` that it was edited from, others' changes since then are kept. Given the
    `digest` of a dry run's effect as `expect`, it is refused if the effect would now differ.
    """

    manifest: str
    source: str = "the manifest"
    dry_run: bool = False
    only_new: bool = False
    base: str | None = None
    expect: str | None = None


class QueueResult(Struct):
    name: str
    result: str  # created, changed, unchanged or deleted


class EffectView(Struct):
    """The values that would change, and the jobs that would start and be evicted, now or soon."""

    changes: list[FieldChange]
    start: list[ExpectedStart]
    evict: list[ExpectedEviction]
    digest: str


class Applied(Struct):
    """What became of each queue. Only a dry run has a `plan`, of one decision, and an `effect`."""

    queues: list[QueueResult]
    warnings: list[str]
    plan: PlanReport | None
    effect: EffectView | None


@routes.get(_QUEUES, "Every queue, each before its children")
async def list_queues(request: Call) -> Queues:
    return Queues([queue_view(standing) for standing in request.service.queues.all()])


@routes.get("/api/v1/queue-choices", "The queues that hold jobs, with their limits and nodes")
async def list_queue_choices(request: Call) -> QueueChoices:
    return QueueChoices(request.ask(queue_choices))


@routes.action(_QUEUES, "Apply Volcano manifests: all, or none", Level.ADMIN)
async def apply_queues(request: Call, data: ManifestFile) -> Applied:
    queues = request.service.queues
    edit = await queues.read_edit(data.manifest, data.source[:253], data.only_new, data.base)
    if data.dry_run:
        application, plan, review = await queues.try_out(edit)
        moves = review.consequences
        effect = EffectView(review.changes, moves.start, moves.evict, review.digest)
    else:
        confirmed = None if data.expect is None else await queues.confirm(edit, data.expect)
        application, plan, effect = await request.do(apply_edit, edit, confirmed), None, None
    results = [QueueResult(name, result) for name, result in application.results.items()]
    return Applied(results, application.warnings, plan, effect)


@routes.get(_QUEUE, "A queue")
async def get_queue(request: Call, name: FromPath[str]) -> QueueView:
    return queue_view(request.service.queues.one(name))


@routes.get(
    _QUEUE + "/manifest",
    "A queue's manifest",
    media_type=_YAML,
    responses={200: ResponseSpec(dict[str, Any], False, "A Volcano Queue", _YAML)},
)
async def get_manifest(request: Call, name: FromPath[str]) -> Response[bytes]:
    return Response(as_yaml(manifest_of(request.service.queues.one(name).queue)).encode())


@routes.action(_QUEUE + "/open", "Let a queue take jobs", Level.ADMIN)
async def open_queue(request: Call, name: FromPath[str]) -> QueueView:
    await request.do(set_closed, name, False)
    return queue_view(request.service.queues.one(name))


@routes.action(_QUEUE + "/close", "Drain a queue and its subtree", Level.ADMIN)
async def close_queue(request: Call, name: FromPath[str]) -> QueueView:
    await request.do(set_closed, name, True)
    return queue_view(request.service.queues.one(name))


@routes.delete(_QUEUE, "Delete a leaf that has no unfinished jobs", Level.ADMIN)
async def delete_queue(request: Call, name: FromPath[str]) -> QueueResult:
    await request.do(delete_one, name)
    return QueueResult(name, "deleted")


@routes.get("/api/v1/plan", "What a decision would do now; it changes nothing", Level.LEAD)
async def live_plan(request: Call) -> PlanReport:
    return await request.service.queues.plan()


@routes.get("/api/v1/scenario", "The present state, as a scenario for `dibs plan`", Level.LEAD)
async def scenario(request: Call) -> dict[str, Any]:
    return await request.service.queues.scenario()


@routes.get("/api/v1/history", "Finished jobs, nodes and queues, for `dibs replay`", Level.LEAD)
async def history(request: Call, since: FromQuery[str | None] = None) -> dict[str, Any]:
    return await request.service.history.workload(since)


def queue_view(standing: QueueOverview) -> QueueView:
    queue = standing.queue
    return QueueView(
        **structs.asdict(standing.numbers),
        name=queue.name,
        parent=queue.parent,
        state=standing.state,
        spec=manifest_of(queue)["spec"],
        labels=queue.labels,
        annotations=queue.annotations,
        running_jobs=standing.running,
        pending_jobs=standing.pending,
        sync_note=standing.note,
    )
