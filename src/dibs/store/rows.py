"""Converts the model's objects to table rows, and back."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from msgspec import DecodeError, json, structs
from sqlalchemy import RowMapping

from dibs.model.accounting import Usage
from dibs.model.approvals import Approval
from dibs.model.cloud import CloudProgress
from dibs.model.job import UNREADABLE, Attempt, Dependency, JobRecord, JobSpec, Replica
from dibs.model.states import Outcome, Status
from dibs.model.summary import JobSummary, summary_of
from dibs.store.dependency_lists import StoredLists
from dibs.store.schema import jobs
from dibs.store.search_text import search_columns

_LIST_COLUMNS = ("nodes", "gpus", "gpu_uuids")
_SPECS = json.Decoder(JobSpec)
_STATUSES = {status.value: status for status in Status}
_DECODED_FIELDS = ("spec", "status", "awaits")
_PLAIN_FIELDS = [f for f in JobRecord.__struct_fields__ if f not in (*_DECODED_FIELDS, "attempts")]
_STATE_FIELDS = (
    *("status", "priority_override", "held", "waited", "waiting_since", "started_at"),
    *("completed_at", "error", "moved_to"),
)
_state_of = attrgetter(*_STATE_FIELDS)
JOB_COLUMNS = [
    jobs.c["user_name" if field == "user" else field]
    for field in ("after_list", *_DECODED_FIELDS, *_PLAIN_FIELDS)
]
SUMMARY_FIELDS = tuple(field for field in JobSummary.__struct_fields__ if field != "deleted")


def job_row(job: JobRecord, after_list: str | None) -> dict[str, Any]:
    row = structs.asdict(job)
    del row["attempts"]
    row["user_name"] = row.pop("user")
    return row | _spec_columns(job.spec, after_list) | {"awaits": _awaits(job)}


def job_edit_row(job: JobRecord, after_list: str | None) -> dict[str, Any]:
    """Returns the columns that only an edit changes."""
    links = {"payload_digest": job.payload_digest, "approval_id": job.approval_id}
    links["awaits_list"] = job.awaits_list
    return {"job_number": job.number} | _spec_columns(job.spec, after_list) | links


def job_failure_row(job: JobRecord) -> dict[str, Any]:
    """Returns the columns by which a failed job is searched, with its error line."""
    return {"job_number": job.number} | search_columns(job.spec, job.error_line)


def _spec_columns(spec: JobSpec, after_list: str | None) -> dict[str, Any]:
    searched = {"name": spec.name, "queue": spec.queue, "provider": spec.provider}
    stored = to_json(structs.replace(spec, after=()) if after_list else spec)
    return searched | search_columns(spec) | {"spec": stored, "after_list": after_list}


def job_state_row(job: JobRecord) -> dict[str, Any]:
    """Returns the columns that change after submission."""
    row = dict(zip(_STATE_FIELDS, _state_of(job), strict=True))
    return row | {"job_number": job.number, "awaits": _awaits(job)}


def _awaits(job: JobRecord) -> str | None:
    return to_json(job.awaits) if job.awaits and not job.awaits_list else None


def job_from(row: Sequence[Any], lists: StoredLists) -> JobRecord:
    """Returns the job in a row of the `JOB_COLUMNS`, without its attempts."""
    after_list, spec, status, awaits, *plain = row
    job = JobRecord(
        spec=spec_from(spec),
        status=_STATUSES[status],
        awaits=json.decode(awaits, type=tuple[Dependency, ...]) if awaits else (),
        **dict(zip(_PLAIN_FIELDS, plain, strict=True)),
    )
    if after_list and job.spec is not UNREADABLE:
        job.spec = structs.replace(job.spec, after=lists.get(job.group_id, after_list))
    if job.awaits_list:
        job.awaits = lists.get(job.group_id, job.awaits_list)
    return job


def tombstone_row(job: JobRecord) -> dict[str, Any]:
    summary = summary_of(job)
    return {field: getattr(summary, field) for field in SUMMARY_FIELDS} | {
        "name_digest": fingerprint(job.spec.name),
        "key_digest": fingerprint(job.idempotency_key),
    }


def fingerprint(text: str | None) -> str | None:
    """Returns the digest that stands for a name or an idempotency key in a tombstone."""
    if text is None:
        return None
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def attempt_row(job: JobRecord, attempt: Attempt) -> dict[str, Any]:
    row = structs.asdict(attempt) | {"job_number": job.number}
    row["parts"] = to_json(attempt.parts)
    row["remote"] = attempt.remote and to_json(attempt.remote)
    return row | {column: to_json(row[column]) for column in _LIST_COLUMNS}


def attempt_from(row: RowMapping) -> Attempt:
    fields = {key: value for key, value in row.items() if key != "job_number"}
    fields.update({column: tuple(json.decode(row[column])) for column in _LIST_COLUMNS})
    fields.update({key: row[key] and Outcome(row[key]) for key in ("stopping", "outcome")})
    fields["remote"] = row["remote"] and json.decode(row["remote"], type=CloudProgress)
    fields["parts"] = json.decode(row["parts"], type=list[Replica])
    return Attempt(**fields)


def approval_row(approval: Approval) -> dict[str, Any]:
    searched = {name: getattr(approval, name) for name in ("id", "job_id", "user_id", "status")}
    return searched | {"body": to_json(approval)}


def usage_row(used: Usage) -> dict[str, Any]:
    row = structs.asdict(used)
    row["user_name"] = row.pop("user")
    return row


def to_json(value: object) -> str:
    return json.encode(value).decode()


@lru_cache(maxsize=256)
def spec_from(text: str) -> JobSpec:
    try:
        return _SPECS.decode(text)
    except DecodeError:
        return UNREADABLE
