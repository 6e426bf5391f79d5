"""Finding a job or a group (a sweep or an array), and waiting for its outcome."""

from typing import Any

from dibs.client.connection import Connection
from dibs.client.jobs import Job, list_jobs, poll_to_end
from dibs.model.errors import NotFound

Group = dict[str, Any]


def find(
    connection: Connection, reference: str, to_change: bool = False, to_destroy: bool = False
) -> Job | Group:
    """Returns the job or the group that a reference means.

    With `to_change`, digits that are one job's name and another's number are refused. With
    `to_destroy`, so is a name that several jobs have.
    """
    purpose = {"to_change": to_change or None, "to_destroy": to_destroy or None}
    return unwrap(connection.get("/api/v1/find", name=reference, **purpose))


def unwrap(entry: dict[str, dict[str, Any]]) -> Job | Group:
    return entry["job"] or entry["group"]


def is_group(found: Job | Group) -> bool:
    return "counts" in found


def id_of(found: Job | Group) -> str:
    return str(found["group_id" if is_group(found) else "job_id"])


def path_of(found: Job | Group) -> str:
    return f"/api/v1/{'groups' if is_group(found) else 'jobs'}/{id_of(found)}"


def members(connection: Connection, group: str, most: int | None, **filters: object) -> list[Job]:
    """Returns a group's jobs, oldest first, without those that a retry has replaced."""
    return list_jobs(connection, most, group=group, order="oldest", counted=False, **filters)


def described(connection: Connection, found: Job | Group) -> Job:
    """Returns the job, or a group's foremost job, with its attempts and events."""
    job: Job = connection.get(path_of(found.get("foremost", found)))
    return job


def outcome_of(connection: Connection, reference: str) -> dict[str, Any]:
    """Returns the id and the status of what a reference means to `--after`, even if deleted."""
    return unwrap(connection.get("/api/v1/outcome", name=reference))


def await_outcome(connection: Connection, path: str, deadline: float) -> Job | Group | None:
    """Returns the job or the group at `path` as it ended, or as it is at the deadline.

    Of one that has been deleted, it returns only the outcome. None means that the server is away.
    """
    try:
        return poll_to_end(connection, f"{path}/wait", deadline)
    except NotFound:
        return outcome_of(connection, path.rpartition("/")[2])
