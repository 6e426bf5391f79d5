"""Waiting for how a job or a group ends, which is known even once it has been deleted."""

from typing import Any

from dibs.client.connection import Connection
from dibs.client.groups import Group, unwrap
from dibs.client.jobs import Job, poll_to_end
from dibs.model.errors import NotFound


def outcome_of(connection: Connection, reference: str) -> dict[str, Any]:
    """Returns the id and the status of what a reference means to `--after`."""
    return unwrap(connection.get("/api/v1/outcome", name=reference))


def wait_for_job(connection: Connection, job_id: str, deadline: float) -> Job | None:
    return _wait(connection, f"/api/v1/jobs/{job_id}/wait", job_id, deadline)


def wait_for_group(connection: Connection, group_id: str, deadline: float) -> Group | None:
    return _wait(connection, f"/api/v1/groups/{group_id}/wait", group_id, deadline)


def _wait(connection: Connection, path: str, its_id: str, deadline: float) -> Job | Group | None:
    """Returns the job or the group as it ended, or as it is at the deadline.

    Of one that has been deleted, it returns only the outcome. None means that the server is away.
    """
    try:
        return poll_to_end(connection, path, deadline)
    except NotFound:
        return outcome_of(connection, its_id)
