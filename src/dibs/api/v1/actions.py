"""Routes that requeue a running job, and release the jobs that a restore has held."""

from litestar import post
from litestar.params import FromPath
from msgspec import Struct

from dibs.api.call import Call, Routes
from dibs.api.views.jobs import JobView, job_view
from dibs.control.jobs import requeue, restore_holds
from dibs.model.people import Level


class Requeue(Struct, forbid_unknown_fields=True):
    """`force` gives up a job whose node is away. With `attempt`, no other attempt is stopped."""

    force: bool = False
    attempt: int | None = None


@post(
    "/api/v1/jobs/{job:str}/requeue",
    summary="Stop a running job, and give it back its place",
    status_code=200,
    tags=["jobs"],
)
async def requeue_job(request: Call, job: FromPath[str], data: Requeue | None = None) -> JobView:
    job_id, asked = request.job(job).id, data or Requeue()
    return job_view(request, await request.do(requeue.requeue, job_id, asked.force, asked.attempt))


class Released(Struct):
    released: int


@post(
    "/api/v1/release-restored",
    summary="Release the jobs that a restore has held: one's own, or for an admin all",
    status_code=200,
    tags=["jobs"],
)
async def release_restored(request: Call) -> Released:
    return Released(await request.do(restore_holds.release))


ROUTES: Routes = {Level.VIEWER: [requeue_job, release_restored]}
