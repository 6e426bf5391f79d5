"""Turns a request of `sbatch`, `srun` or `salloc` into the fields of a dibs submission."""

import os
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from dibs.client.connection import Connection
from dibs.client.surroundings import local_zone
from dibs.model.errors import Invalid
from dibs.model.job_numbers import EXACT
from dibs.model.text import os_to_wire, quote
from dibs.slurm import fitting
from dibs.slurm.annotations import annotations_of
from dibs.slurm.exports import exported
from dibs.slurm.request import JobRequest, describe_ignored, refuse_unsupported
from dibs.slurm.runner_plan import runner_fields
from dibs.slurm.size import JobSize
from dibs.slurm.values import Condition

_DEPENDENCY_FIELDS = {
    "afterok": "after",
    "afterany": "after_any",
    "afterburstbuffer": "after_any",
    "afternotok": "after_failed",
}


class Translation(NamedTuple):
    """All of a submission but its command and its output files, and what to tell its author."""

    fields: dict[str, Any]
    request: JobRequest  # as it was fitted to the nodes
    size: JobSize
    remarks: list[str]
    queue: str | None  # the one that it joins, if that had to be looked up


def translate(connection: Connection, request: JobRequest, portable: bool = False) -> Translation:
    """Returns the submission for a request, or raises if the job would not be what it asks for.

    A `portable` job may also go to the nodes that do not have its submitter's files.
    """
    refuse_unsupported(request)
    needs_nodes = fitting.needs_nodes(request)
    needs_queue = needs_nodes or request.partition or request.has("test-only")
    queue, is_named = _queue_for(connection, request.partition) if needs_queue else ({}, False)
    nodes = connection.get("/api/v1/nodes")["nodes"] if needs_nodes else []
    within = set(queue.get("nodes", ()))
    request, size, fields, ignored, remarks = fitting.fit(request, nodes, portable, within)
    here = working_directory()
    fields |= exported(request) | _start_conditions(request)
    # A script's `cd $SLURM_SUBMIT_DIR` must not lead out of its snapshot.
    fields |= runner_fields(request, size, None if portable else here)
    fields["cwd"] = os_to_wire(os.path.abspath(os.path.join(here, request.stated.get("chdir", ""))))
    fields["annotations"] = annotations_of(request, size)
    if request.name:
        fields["name"] = os_to_wire(request.name)
    if request.time_limit is not None:
        fields["time_limit"] = f"{request.time_limit}s" if request.time_limit else "none"
    if request.has("no-requeue"):  # an eviction would start it again
        fields["no_preempt"] = True
    if is_named:
        fields["queue"] = queue["name"]
    elif written := request.stated.get("partition"):
        remarks.append(f"no queue is named {quote(written)}, so it joins your default one")
    ignored = request.treated_as("harmless") | ignored
    return Translation(
        fields, request, size, remarks + describe_ignored(ignored), queue.get("name")
    )


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise Invalid("the current directory no longer exists") from None


def _queue_for(connection: Connection, partitions: str | None) -> tuple[dict[str, Any], bool]:
    """Returns the first of the partitions that is a queue and True, or else the caller's own."""
    queues = {each["name"]: each for each in connection.get("/api/v1/queue-choices")["queues"]}
    for written in (partitions or "").split(","):
        if found := queues.get(written) or queues.get(written.lower()):
            return found, True
    return next((each for each in queues.values() if each["default"]), {}), False


def dependency_fields(conditions: Iterable[Condition]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for condition in conditions:
        if condition.kind == "singleton":
            fields["one_at_a_time"] = True
        elif condition.kind in _DEPENDENCY_FIELDS:
            fields.setdefault(_DEPENDENCY_FIELDS[condition.kind], []).append(EXACT + condition.job)
        else:
            raise Invalid(f"a dependency of the kind {condition.kind} is not supported")
    return fields


def _start_conditions(request: JobRequest) -> dict[str, Any]:
    fields = dependency_fields(request.dependency)
    if request.begin and request.begin.timestamp() > time.time():
        fields |= {"at": request.begin.isoformat(), "timezone": local_zone()}
    if request.has("hold"):
        fields["hold"] = True
    return fields
