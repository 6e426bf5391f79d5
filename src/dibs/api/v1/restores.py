"""Releasing the jobs that a restore has held."""

from litestar import post
from msgspec import Struct

from dibs.api.call import Call, Routes
from dibs.control import restores
from dibs.model.people import Level


class Released(Struct):
    released: int


@post(
    "/api/v1/release-restored",
    summary="Release the jobs that a restore has held: one's own, or for an admin all",
    status_code=200,
    tags=["jobs"],
)
async def release_restored(request: Call) -> Released:
    return Released(await request.do(restores.release))


ROUTES: Routes = {Level.VIEWER: [release_restored]}
