"""Finding sweeps and arrays, and their jobs."""

from typing import Any

from dibs.client.connection import Connection
from dibs.client.jobs import Job
from dibs.model.size_limits import MAX_PAGE_ROWS

Group = dict[str, Any]


def find(connection: Connection, reference: str) -> Job | Group:
    return unwrap(connection.get("/api/v1/find", name=reference))


def unwrap(entry: dict[str, dict[str, Any]]) -> Job | Group:
    return entry["job"] or entry["group"]


def is_group(found: Job | Group) -> bool:
    return "counts" in found


def id_of(found: Job | Group) -> str:
    return str(found["group_id" if is_group(found) else "job_id"])


def path_of(found: Job | Group) -> str:
    return f"/api/v1/{'groups' if is_group(found) else 'jobs'}/{id_of(found)}"


def members(
    connection: Connection, group_id: str, most: int | None, **filters: object
) -> list[Job]:
    """Oldest first, without those that a retry has replaced."""
    jobs: list[Job] = []
    while True:
        limit = MAX_PAGE_ROWS if most is None else min(MAX_PAGE_ROWS, most - len(jobs))
        page = connection.get(
            "/api/v1/jobs", group=group_id, order="oldest", limit=limit, offset=len(jobs), **filters
        )["jobs"]
        jobs += page
        if len(page) < limit or len(jobs) == most:
            return jobs


def described(connection: Connection, found: Job | Group) -> Job:
    """The job, or a group's foremost, with all that `show` knows of it."""
    job: Job = connection.get(path_of(found.get("foremost", found)))
    return job
