"""The files that jobs with a snapshot have left on nodes. A stream fetches them."""

from litestar.params import FromQuery
from msgspec import Struct

from dibs.api.call import Call
from dibs.api.routes import Routes
from dibs.api.views.trees import TreeView, tree_view
from dibs.control.jobs import results
from dibs.control.permissions import changeable, require_role
from dibs.model.errors import Malformed
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter
from dibs.model.people import Level

routes = Routes("jobs")


class Files(Struct):
    trees: list[TreeView]
    snapshot_bytes: int  # in the server's store
    max_snapshot_storage: int  # for each user, as is the next
    max_unfetched: int | None


class FilesRelease(Struct, forbid_unknown_fields=True):
    """Either a job or a group whose files to `discard`, or a tree that has been `fetched` whole."""

    discard: str | None = None
    fetched: tuple[str, float] | None = None  # the `folder` and `used_at` that its stream gave


class ReleasedFiles(Struct):
    discarded: list[TreeView]


@routes.get("/api/v1/files", "List the files that your jobs have left on nodes")
async def list_files(request: Call, all_users: FromQuery[bool] = False) -> Files:
    if all_users:
        require_role(request.user, Level.ADMIN, "listing other people's files")
    kept = await request.service.snapshots.kept(request.user, all_users)
    views = [request.ask(tree_view, tree) for tree in sorted(kept.trees, key=lambda t: t.used_at)]
    settings = request.queries.settings
    return Files(views, kept.stored, settings.max_snapshot_storage, settings.max_unfetched)


@routes.action("/api/v1/files/release", "Let a job's files go: they are fetched, or not wanted")
async def release_files(request: Call, data: FilesRelease) -> ReleasedFiles:
    if data.fetched and data.discard is None:
        await request.do(results.mark_fetched, *data.fetched)
        return ReleasedFiles([])
    if data.fetched or data.discard is None:
        raise Malformed("give either discard or fetched")
    if isinstance(found := request.job_or_group(data.discard, to_destroy=True), GroupRef):
        changeable(request.user, found.member)
        wanted = JobFilter(group_id=found.id)
        jobs = await request.queries.read(lambda reader: reader.jobs(wanted))
    else:
        jobs = [found]
    trees = await request.do(results.discard, jobs)
    return ReleasedFiles([request.ask(tree_view, tree) for tree in trees])
