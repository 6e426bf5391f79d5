"""Jobs and attempts as rows, and back."""

from functools import lru_cache
from typing import Any

from msgspec import json, structs
from sqlalchemy import RowMapping

from dibs.model.job import Attempt, Job, JobSpec
from dibs.model.states import Outcome, Status

_LIST_COLUMNS = ("nodes", "gpus", "gpu_uuids")
_NOT_JOB_FIELDS = ("user_name", "name", "queue")


def job_row(job: Job) -> dict[str, Any]:
    row = structs.asdict(job)
    del row["attempts"]
    row["user_name"] = row.pop("user")
    return row | {"spec": to_json(job.spec), "name": job.spec.name, "queue": job.spec.queue}


def job_state_row(job: Job) -> dict[str, Any]:
    """The columns that change after submission."""
    return {
        "job_number": job.number,
        "status": job.status,
        "priority_override": job.priority_override,
        "held": job.held,
        "waited": job.waited,
        "waiting_since": job.waiting_since,
        "started_at": job.started_at,
        "completed_at": job.completed_at,
        "error": job.error,
    }


def job_from(row: RowMapping) -> Job:
    fields = {key: value for key, value in row.items() if key not in _NOT_JOB_FIELDS}
    fields.update(user=row["user_name"], spec=spec_from(row["spec"]), status=Status(row["status"]))
    return Job(**fields)


def attempt_row(job: Job, attempt: Attempt) -> dict[str, Any]:
    row = structs.asdict(attempt) | {"job_number": job.number}
    return row | {column: to_json(row[column]) for column in _LIST_COLUMNS}


def attempt_from(row: RowMapping) -> Attempt:
    fields = {key: value for key, value in row.items() if key != "job_number"}
    fields.update({column: tuple(json.decode(row[column])) for column in _LIST_COLUMNS})
    fields.update({key: row[key] and Outcome(row[key]) for key in ("stopping", "outcome")})
    return Attempt(**fields)


def to_json(value: object) -> str:
    return json.encode(value).decode()


@lru_cache(maxsize=256)
def spec_from(text: str) -> JobSpec:
    return json.decode(text, type=JobSpec)
