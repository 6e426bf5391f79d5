"""The statements that store a transaction's changes."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from msgspec import structs
from sqlalchemy import (
    Column,
    Executable,
    Table,
    bindparam,
    delete,
    exists,
    insert,
    select,
    update,
)

from dibs.model.transaction import Changes
from dibs.store.database import Writing
from dibs.store.rows import (
    approval_row,
    attempt_row,
    fingerprint,
    job_edit_row,
    job_row,
    job_state_row,
    to_json,
    tombstone_row,
    usage_row,
)
from dibs.store.schema import (
    approvals,
    attempts,
    audit,
    events,
    jobs,
    meta,
    metadata,
    payloads,
    queues,
    records,
    submissions,
    tombstones,
    usage,
)

_NUMBER = bindparam("job_number", type_=jobs.c.number.type)
_DIGEST = bindparam("digest", type_=payloads.c.digest.type)

_INSERT = {table: insert(table) for table in metadata.tables.values()}
_UPDATE_JOB = update(jobs).where(jobs.c.number == _NUMBER)
_INSERT_PAYLOAD = insert(payloads).from_select(
    ["digest", "content"],
    select(_DIGEST, bindparam("content", type_=payloads.c.content.type)).where(
        ~exists().where(payloads.c.digest == _DIGEST)
    ),
)
_DELETE_UNUSED_PAYLOAD = delete(payloads).where(
    payloads.c.digest == _DIGEST, ~exists().where(jobs.c.payload_digest == _DIGEST)
)
_GROUP = bindparam("group", type_=jobs.c.group_id.type)
_RENAME_TOMBSTONES = update(tombstones).where(tombstones.c.group_id == _GROUP)
_SET_META = update(meta).where(meta.c.key == bindparam("name"))
_DELETE_RECORD = delete(records).where(
    records.c.kind == bindparam("old_kind"), records.c.key == bindparam("old")
)
_FORGET_SUBMISSIONS = delete(submissions).where(submissions.c.at < bindparam("cut"))


class _Writer:
    def __init__(self, connection: Writing) -> None:
        self._connection = connection

    def each(self, statement: Executable, rows: list[dict[str, Any]]) -> None:
        if rows:
            self._connection.execute(statement, rows)

    def insert(self, table: Table, rows: list[dict[str, Any]]) -> None:
        self.each(_INSERT[table], rows)

    def delete(self, key: Column[Any], values: Iterable[object]) -> None:
        self.each(_deleting_by(key), [{"old": value} for value in values])


@cache
def _deleting_by(key: Column[Any]) -> Executable:
    return delete(key.table).where(key == bindparam("old"))


def write(connection: Writing, changes: Changes) -> None:
    writer = _Writer(connection)
    _write_jobs(writer, changes)
    _write_accounts(writer, changes)
    _write_records(writer, changes)
    if changes.deleted_jobs:
        _delete_jobs(writer, changes)
    for group_id, name in changes.renamed_groups.items():
        named = {"name_digest": fingerprint(name), "has_group_name": name is not None}
        writer.each(_RENAME_TOMBSTONES, [{"group": group_id} | named])


def update_meta(connection: Writing, key: str, value: object) -> None:
    """Changes an existing row of `meta`, in one statement."""
    connection.execute(_SET_META, [{"name": key, "value": to_json(value)}])


def _write_jobs(writer: _Writer, changes: Changes) -> None:
    new, changed = changes.new_jobs.values(), changes.changed_jobs.values()
    if new or changes.payloads:
        contents = [{"digest": d, "content": c} for d, c in changes.payloads.items()]
        writer.each(_INSERT_PAYLOAD, contents)
        writer.insert(jobs, [job_row(job) for job in new])
    if changed:
        writer.each(_UPDATE_JOB, [job_state_row(job) for job in changed])
        writer.delete(attempts.c.job_number, changes.changed_jobs)
    if edited := changes.edited_jobs:
        writer.each(_UPDATE_JOB, [job_edit_row(job) for job in changed if job.number in edited])
        writer.each(_DELETE_UNUSED_PAYLOAD, [{"digest": old} for old in set(edited.values())])
    if erased := changes.erased_payloads:
        kept = [{"job_number": n, "payload_digest": new} for n, (_, new) in erased.items()]
        writer.each(_UPDATE_JOB, kept)
        lost = {old for old, _ in erased.values()}
        writer.each(_DELETE_UNUSED_PAYLOAD, [{"digest": digest} for digest in lost])
    writer.insert(attempts, [attempt_row(job, a) for job in (*new, *changed) for a in job.attempts])
    writer.insert(events, [structs.asdict(e) | {"job_number": n} for n, e in changes.events])
    if changes.approvals:
        writer.delete(approvals.c.id, changes.approvals)
        writer.insert(approvals, [approval_row(a) for a in changes.approvals.values()])


def _write_accounts(writer: _Writer, changes: Changes) -> None:
    if counts := changes.submissions:
        writer.insert(submissions, [{"user_id": u, "at": t, "jobs": n} for u, t, n in counts])
    if changes.usage:
        writer.insert(usage, [usage_row(used) for used in changes.usage])
    if changes.audit:
        writer.insert(audit, [structs.asdict(entry) for entry in changes.audit])
    if (cut := changes.submissions_forgotten_before) is not None:
        writer.each(_FORGET_SUBMISSIONS, [{"cut": cut}])


def _write_records(writer: _Writer, changes: Changes) -> None:
    if changed := changes.queues:
        writer.delete(queues.c.name, changed)
        writer.insert(queues, [{"name": n, "body": to_json(q)} for n, q in changed.items() if q])
    if changes.records:
        writer.each(_DELETE_RECORD, [{"old_kind": k, "old": n} for k, n in changes.records])
        kept = ((*name, body) for name, body in changes.records.items() if body is not None)
        writer.insert(records, [{"kind": k, "key": n, "body": to_json(b)} for k, n, b in kept])
    if changes.meta:
        writer.delete(meta.c.key, changes.meta)
        writer.insert(meta, [{"key": k, "value": to_json(v)} for k, v in changes.meta.items()])


def _delete_jobs(writer: _Writer, changes: Changes) -> None:
    deleted = changes.deleted_jobs
    # Two purges that overlap may both delete a job.
    for key in (jobs.c.number, attempts.c.job_number, events.c.job_number, tombstones.c.number):
        writer.delete(key, [job.number for job in deleted])
    writer.delete(approvals.c.job_id, [job.id for job in deleted if job.approval_id])
    digests = {job.payload_digest for job in deleted}
    writer.each(_DELETE_UNUSED_PAYLOAD, [{"digest": digest} for digest in digests])
    writer.insert(tombstones, list({job.number: tombstone_row(job) for job in deleted}.values()))
