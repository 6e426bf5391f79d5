"""The statements that store a transaction's changes."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from msgspec import structs
from sqlalchemy import Column, Executable, Table, bindparam, delete, exists, insert, select, update

from dibs.model.job import Event
from dibs.model.states import Status
from dibs.model.transaction import Changes
from dibs.store import rows
from dibs.store.database import Writing
from dibs.store.dependency_lists import AfterLists
from dibs.store.rows import fingerprint, to_json
from dibs.store.schema import (
    approvals,
    attempts,
    audit,
    dependency_lists,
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
_INSERT_LATE_EVENT = insert(events).from_select(
    ["job_number", *Event.__struct_fields__],
    select(
        jobs.c.number, *(bindparam(f, type_=events.c[f].type) for f in Event.__struct_fields__)
    ).where(jobs.c.id == bindparam("job_id", type_=jobs.c.id.type)),
)
_GROUP = bindparam("group", type_=jobs.c.group_id.type)
_RENAME_TOMBSTONES = update(tombstones).where(tombstones.c.group_id == _GROUP)
_DELETE_LIST = delete(dependency_lists).where(
    dependency_lists.c.group_id == _GROUP, dependency_lists.c.name == bindparam("old")
)
_DELETE_UNUSED_LISTS = delete(dependency_lists).where(
    dependency_lists.c.group_id == _GROUP, ~exists().where(jobs.c.group_id == _GROUP)
)
_SET_META = update(meta).where(meta.c.key == bindparam("name"))
_DELETE_RECORD = delete(records).where(
    records.c.kind == bindparam("old_kind"), records.c.key == bindparam("old")
)
_FORGET_SUBMISSIONS = delete(submissions).where(submissions.c.at < bindparam("cut"))


class _Writer:
    """Runs statements for lists of rows, and does nothing for an empty list."""

    def __init__(self, connection: Writing) -> None:
        self._connection = connection

    def each(self, statement: Executable, values: list[dict[str, Any]]) -> None:
        if values:
            self._connection.execute(statement, values)

    def insert(self, table: Table, values: list[dict[str, Any]]) -> None:
        if values:
            self._connection.execute(_INSERT[table], values)

    def delete(self, key: Column[Any], values: Iterable[object]) -> None:
        self.each(_deleting_by(key), [{"old": value} for value in values])

    def delete_unused_payloads(self, digests: Iterable[str]) -> None:
        self.each(_DELETE_UNUSED_PAYLOAD, [{"digest": digest} for digest in set(digests)])


@cache
def _deleting_by(key: Column[Any]) -> Executable:
    return delete(key.table).where(key == bindparam("old"))


def write(connection: Writing, changes: Changes) -> None:
    writer = _Writer(connection)
    _write_jobs(writer, changes)
    _write_accounts(writer, changes)
    if changes.queues or changes.records or changes.meta:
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
    writer.each(_INSERT_PAYLOAD, [{"digest": d, "content": c} for d, c in changes.payloads.items()])
    after = AfterLists()
    writer.insert(jobs, [rows.job_row(job, after.name_for(job)) for job in new])
    writer.each(_UPDATE_JOB, [rows.job_state_row(job) for job in changed])
    writer.delete(attempts.c.job_number, changes.changed_jobs)
    if edited := changes.edited_jobs:
        revised = (job for job in changed if job.number in edited)
        writer.each(_UPDATE_JOB, [rows.job_edit_row(job, after.name_for(job)) for job in revised])
        writer.delete_unused_payloads(edited.values())
    if failed := [job for job in (*new, *changed) if job.status is Status.FAILED]:
        writer.each(_UPDATE_JOB, [rows.job_failure_row(job) for job in failed])
    if lists := after.lists | changes.awaits_lists:
        writer.each(_DELETE_LIST, [{"group": group, "old": name} for group, name in lists])
        bodies = [{"group_id": g, "name": n, "body": to_json(d)} for (g, n), d in lists.items()]
        writer.insert(dependency_lists, bodies)
    if erased := changes.erased_payloads:
        kept = [{"job_number": n, "payload_digest": new} for n, (_, new) in erased.items()]
        writer.each(_UPDATE_JOB, kept)
        writer.delete_unused_payloads(old for old, _ in erased.values())
    writer.insert(attempts, [rows.attempt_row(j, a) for j in (*new, *changed) for a in j.attempts])
    writer.insert(events, [structs.asdict(e) | {"job_number": n} for n, e in changes.events])
    if late := changes.late_events:
        writer.each(_INSERT_LATE_EVENT, [structs.asdict(e) | {"job_id": i} for i, e in late])
    if changes.approvals:
        writer.delete(approvals.c.id, changes.approvals)
        writer.insert(approvals, [rows.approval_row(a) for a in changes.approvals.values()])


def _write_accounts(writer: _Writer, changes: Changes) -> None:
    counts = [{"user_id": u, "at": t, "jobs": n} for u, t, n in changes.submissions]
    writer.insert(submissions, counts)
    writer.insert(usage, [rows.usage_row(used) for used in changes.usage])
    writer.insert(audit, [structs.asdict(entry) for entry in changes.audit])
    if (cut := changes.submissions_forgotten_before) is not None:
        writer.each(_FORGET_SUBMISSIONS, [{"cut": cut}])


def _write_records(writer: _Writer, changes: Changes) -> None:
    changed = changes.queues
    writer.delete(queues.c.name, changed)
    writer.insert(queues, [{"name": n, "body": to_json(q)} for n, q in changed.items() if q])
    writer.each(_DELETE_RECORD, [{"old_kind": k, "old": n} for k, n in changes.records])
    kept = ((*name, body) for name, body in changes.records.items() if body is not None)
    writer.insert(records, [{"kind": k, "key": n, "body": to_json(b)} for k, n, b in kept])
    writer.delete(meta.c.key, changes.meta)
    writer.insert(meta, [{"key": k, "value": to_json(v)} for k, v in changes.meta.items()])


def _delete_jobs(writer: _Writer, changes: Changes) -> None:
    deleted = changes.deleted_jobs
    # Two purges that overlap may both delete a job.
    for key in (jobs.c.number, attempts.c.job_number, events.c.job_number, tombstones.c.number):
        writer.delete(key, [job.number for job in deleted])
    writer.delete(approvals.c.job_id, [job.id for job in deleted if job.approval_id])
    writer.delete_unused_payloads(job.payload_digest for job in deleted)
    groups = {job.group_id for job in deleted if job.group_id}
    writer.each(_DELETE_UNUSED_LISTS, [{"group": group} for group in groups])
    once_each = {job.number: job for job in deleted}.values()
    writer.insert(tombstones, [rows.tombstone_row(job) for job in once_each])
