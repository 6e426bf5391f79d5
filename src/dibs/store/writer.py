"""The statements that store a transaction's changes."""

from collections.abc import Callable
from typing import Any

from msgspec import structs
from sqlalchemy import Connection, Executable, bindparam, delete, exists, insert, select, update

from dibs.model.changes import Changes
from dibs.store.rows import (
    approval_row,
    attempt_row,
    job_edit_row,
    job_row,
    job_state_row,
    to_json,
    usage_row,
)
from dibs.store.schema import (
    approvals,
    attempts,
    audit,
    events,
    jobs,
    meta,
    payloads,
    queues,
    records,
    submissions,
    usage,
)

_NUMBER = bindparam("job_number", type_=jobs.c.number.type)
_DIGEST = bindparam("digest", type_=payloads.c.digest.type)

_INSERT_JOB, _INSERT_ATTEMPT, _INSERT_EVENT = insert(jobs), insert(attempts), insert(events)
_UPDATE_JOB = update(jobs).where(jobs.c.number == _NUMBER)
_DELETE_ATTEMPTS = delete(attempts).where(attempts.c.job_number == _NUMBER)
_INSERT_PAYLOAD = insert(payloads).from_select(
    ["digest", "content"],
    select(_DIGEST, bindparam("content", type_=payloads.c.content.type)).where(
        ~exists().where(payloads.c.digest == _DIGEST)
    ),
)
_DELETE_UNUSED_PAYLOAD = delete(payloads).where(
    payloads.c.digest == _DIGEST, ~exists().where(jobs.c.payload_digest == _DIGEST)
)
_INSERT_SUBMISSION, _INSERT_USAGE = insert(submissions), insert(usage)

Each = Callable[[Executable, list[dict[str, Any]]], None]


def write(connection: Connection, changes: Changes) -> None:
    def each(statement: Executable, rows: list[dict[str, Any]]) -> None:
        if rows:
            connection.execute(statement, rows)

    _write_jobs(each, changes)
    _write_accounts(each, changes)
    _write_records(each, changes)
    if changes.deleted_jobs:
        _delete_jobs(each, changes)


def _write_jobs(each: Each, changes: Changes) -> None:
    new, changed = changes.new_jobs.values(), changes.changed_jobs.values()
    each(_INSERT_PAYLOAD, [{"digest": d, "content": c} for d, c in changes.payloads.items()])
    each(_INSERT_JOB, [job_row(job) for job in new])
    each(_UPDATE_JOB, [job_state_row(job) for job in changed])
    if edited := changes.edited_jobs:
        each(_UPDATE_JOB, [job_edit_row(job) for job in changed if job.number in edited])
        each(_DELETE_UNUSED_PAYLOAD, [{"digest": digest} for digest in set(edited.values())])
    each(_DELETE_ATTEMPTS, [{"job_number": job.number} for job in changed])
    each(_INSERT_ATTEMPT, [attempt_row(job, a) for job in (*new, *changed) for a in job.attempts])
    each(_INSERT_EVENT, [structs.asdict(e) | {"job_number": n} for n, e in changes.events])
    if changes.approvals:
        by_id = approvals.c.id == bindparam("old")
        each(delete(approvals).where(by_id), [{"old": old} for old in changes.approvals])
        each(insert(approvals), [approval_row(a) for a in changes.approvals.values()])


def _write_accounts(each: Each, changes: Changes) -> None:
    each(
        _INSERT_SUBMISSION, [{"user_id": u, "at": t, "jobs": n} for u, t, n in changes.submissions]
    )
    each(_INSERT_USAGE, [usage_row(used) for used in changes.usage])
    if changes.audit:
        each(insert(audit), [structs.asdict(entry) for entry in changes.audit])
    if (cut := changes.submissions_forgotten_before) is not None:
        each(delete(submissions).where(submissions.c.at < bindparam("cut")), [{"cut": cut}])


def _write_records(each: Each, changes: Changes) -> None:
    if changed := changes.queues:
        each(delete(queues).where(queues.c.name == bindparam("old")), [{"old": n} for n in changed])
        each(insert(queues), [{"name": n, "body": to_json(q)} for n, q in changed.items() if q])
    if changes.records:
        named = (records.c.kind == bindparam("old_kind")) & (records.c.key == bindparam("old"))
        each(delete(records).where(named), [{"old_kind": k, "old": n} for k, n in changes.records])
        kept = ((*name, body) for name, body in changes.records.items() if body is not None)
        each(insert(records), [{"kind": k, "key": n, "body": to_json(b)} for k, n, b in kept])
    if changes.meta:
        each(delete(meta).where(meta.c.key == bindparam("old")), [{"old": k} for k in changes.meta])
        each(insert(meta), [{"key": k, "value": to_json(v)} for k, v in changes.meta.items()])


def _delete_jobs(each: Each, changes: Changes) -> None:
    deleted = changes.deleted_jobs
    numbers = [{"job_number": job.number} for job in deleted]
    each(delete(jobs).where(jobs.c.number == _NUMBER), numbers)
    each(_DELETE_ATTEMPTS, numbers)
    each(delete(events).where(events.c.job_number == _NUMBER), numbers)
    each(
        delete(approvals).where(approvals.c.job_id == bindparam("old")),
        [{"old": job.id} for job in deleted if job.approval_id],
    )
    each(_DELETE_UNUSED_PAYLOAD, [{"digest": d} for d in {job.payload_digest for job in deleted}])
