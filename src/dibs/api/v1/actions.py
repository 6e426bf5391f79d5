"""Requeuing a running job."""

from litestar import post
from litestar.params import FromPath
from msgspec import Struct

from dibs.api.call import Call, Routes
from dibs.api.job_views import JobView, job_view
from dibs.control import requeue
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


ROUTES: Routes = {Level.VIEWER: [requeue_job]}
