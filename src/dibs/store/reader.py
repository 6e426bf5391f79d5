"""The queries on jobs, approvals, usage and records."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from msgspec import json
from msgspec.structs import replace
from sqlalchemy import (
    ColumnElement,
    Connection,
    Result,
    Select,
    Table,
    bindparam,
    case,
    exists,
    func,
    or_,
    select,
)

from dibs.model.accounting import AuditEntry, Usage
from dibs.model.approvals import Approval, ApprovalStatus
from dibs.model.errors import WrongState
from dibs.model.job import Event, JobFilter, JobRecord, JobSpec, Payload
from dibs.model.queue import Queue
from dibs.model.size_limits import ENVIRONMENT_KEPT_DAYS
from dibs.model.states import Outcome, Status
from dibs.store.dependency_lists import StoredLists
from dibs.store.rows import JOB_COLUMNS, attempt_from, job_from, spec_from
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
    tombstones,
    usage,
)

PAYLOAD = select(payloads.c.content).where(payloads.c.digest == bindparam("digest"))

_JOBS = select(*JOB_COLUMNS)
_HAS_PAYLOAD = jobs.c.payload_digest != ""
_ALL = JobFilter()
_ROWS_AT_A_TIME = 1000

T = TypeVar("T")


class Reader:
    """Reads within one transaction, so that its answers agree with each other."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def is_sqlite(self) -> bool:
        return self._connection.dialect.name == "sqlite"

    def meta(self) -> dict[str, Any]:
        return {key: json.decode(value) for key, value in self._connection.execute(select(meta))}

    def queues(self) -> dict[str, Queue]:
        rows = self._connection.execute(select(queues).order_by(queues.c.name))
        return {name: json.decode(body, type=Queue) for name, body in rows}

    def records(self, kind: str, of_type: type[T]) -> dict[str, T]:
        query = select(records.c.key, records.c.body).where(records.c.kind == kind)
        rows = self._connection.execute(query.order_by(records.c.key))
        return {key: json.decode(body, type=of_type) for key, body in rows}

    def approval(self, approval_id: int) -> Approval | None:
        found = self._approvals(select(approvals.c.body).where(approvals.c.id == approval_id))
        return found[0] if found else None

    def approvals(
        self,
        status: ApprovalStatus | None,
        user_id: int | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Approval]:
        """Returns the approval requests that match, newest first."""
        wanted = _equal(approvals, status=status, user_id=user_id)
        query = select(approvals.c.body).where(*wanted).order_by(approvals.c.id.desc())
        return self._approvals(query.limit(limit).offset(offset))

    def jobs_submitted(self, user_id: int, since: float) -> int:
        """Counts the jobs that a user has submitted since a time, deleted ones included."""
        recent = (submissions.c.user_id == user_id) & (submissions.c.at > since)
        return int(self._connection.scalar(select(func.sum(submissions.c.jobs)).where(recent)) or 0)

    def usage(self, since: float, user: str | None = None) -> Iterator[Usage]:
        """Yields the usage of attempts that ended after `since`. Consume it in the transaction."""
        columns = [c.label("user") if c is usage.c.user_name else c for c in usage.c[1:]]
        query = select(*columns).where(usage.c.ended_at >= since, *_equal(usage, user_name=user))
        return (Usage(**row) for row in self._connection.execute(query).mappings())

    def spent(self, since: float) -> list[tuple[str, str | None, float, float]]:
        """Returns the GPU-hours and dollars of ended attempts from a time on, by user and team."""
        used = usage.c
        seconds = used.ended_at - used.started_at
        part = case((used.started_at < since, (used.ended_at - since) / seconds), else_=1.0)
        sums = func.sum(used.gpus * seconds * part) / 3600, func.sum(used.usd * part)
        counted = used.ended_at >= since, (used.gpus > 0) | (used.usd > 0)
        query = select(used.user_name, used.team, *sums).where(*counted)
        rows = self._connection.execute(query.group_by(used.user_name, used.team))
        return [(user, team, float(hours), usd) for user, team, hours, usd in rows]

    def audit(
        self, actor: str | None, action: str | None, since: float, limit: int, offset: int
    ) -> list[AuditEntry]:
        """Returns audit entries, newest first. `action` may be just the part before the dot."""
        query = select(*audit.c[1:]).where(audit.c.at >= since, *_equal(audit, actor=actor))
        if action:
            starts = audit.c.action.istartswith(f"{action}.", autoescape=True)
            query = query.where((audit.c.action == action) | starts)
        page = query.order_by(audit.c.number.desc()).limit(limit).offset(offset)
        return [AuditEntry(*row) for row in self._connection.execute(page)]

    def last_job_number(self) -> int:
        return self._connection.scalar(select(func.max(jobs.c.number))) or 0

    def job_ids(self) -> set[str]:
        return set(self._connection.scalars(select(jobs.c.id)))

    def end_times(self, job_ids: Sequence[str]) -> dict[str, float | None]:
        """Returns when each of these jobs ended, or None while it has not. It skips unknown ids."""
        query = select(jobs.c.id, jobs.c.completed_at).where(jobs.c.id.in_(job_ids))
        return {row.id: row.completed_at for row in self._connection.execute(query)}

    def plainly_completed(self, job_ids: Sequence[str], user_id: int) -> list[str]:
        """Returns those of a user's jobs that have completed, with no fault in their result."""
        own = attempts.c.job_number == jobs.c.number
        faulty = exists().where(own, attempts.c.parts.contains('"result_error"'))
        query = select(jobs.c.id, jobs.c.user_id, jobs.c.status).where(jobs.c.id.in_(job_ids))
        # Sifted here, or SQLite might go by the index of users or of statuses.
        rows = self._connection.execute(query.where(~faulty))
        return [i for i, owner, status in rows if owner == user_id and status == Status.COMPLETED]

    def job(self, job_id: str) -> JobRecord | None:
        found = self._load(_JOBS.where(jobs.c.id == job_id))
        return found[0] if found else None

    def jobs(
        self, wanted: JobFilter, limit: int | None = None, offset: int = 0, newest: bool = True
    ) -> list[JobRecord]:
        order = jobs.c.number.desc() if newest else jobs.c.number
        if limit and wanted.user_id is not None:
            return self.numbered(self._numbers_of_user(wanted, order, limit, offset))
        query = _JOBS.where(*_conditions(wanted)).order_by(order)
        return self._load(query.limit(limit).offset(offset))

    def _numbers_of_user(
        self, wanted: JobFilter, order: ColumnElement[Any], limit: int, offset: int
    ) -> Sequence[int]:
        """Finds a page of one user's jobs. By their index, SQLite must sort them all."""
        query = select(jobs.c.number).order_by(order).limit(limit).offset(offset)
        if wanted.statuses or wanted.number_below:
            # Adding 0 keeps it off that index, since a better one is at hand.
            query = query.where(jobs.c.user_id + 0 == wanted.user_id)
            wanted = replace(wanted, user_id=None)
        return self.narrowed(query, wanted).scalars().all()

    def numbers(self, wanted: JobFilter) -> list[int]:
        """Returns the numbers of the jobs that match, newest first."""
        portions = (
            self.narrowed(select(jobs.c.number), wanted).scalars().partitions(_ROWS_AT_A_TIME)
        )
        return sorted(chain.from_iterable(portions), reverse=True)

    def running_jobs(self) -> list[JobRecord]:
        return self.jobs(JobFilter(statuses=frozenset({Status.RUNNING})))

    def numbered(self, numbers: Sequence[int]) -> list[JobRecord]:
        """Returns the jobs with these numbers, in the order given."""
        found = self._load(_JOBS.where(jobs.c.number.in_(numbers)))
        places = {number: nth for nth, number in enumerate(numbers)}
        return sorted(found, key=lambda job: places[job.number])

    def narrowed(
        self, query: Select[*tuple[Any, ...]], wanted: JobFilter = _ALL
    ) -> Result[*tuple[Any, ...]]:
        """Runs a query that another module of the store has built, on the `wanted` jobs."""
        return self._connection.execute(query.where(*_conditions(wanted)))

    def count(self, wanted: JobFilter) -> int:
        query = select(func.count()).select_from(jobs).where(*_conditions(wanted))
        return self._connection.scalar(query) or 0

    def count_among(self, job_ids: Sequence[str], wanted: JobFilter) -> int:
        """Counts those of the jobs with these ids that match."""
        count, query = 0, select(func.count()).select_from(jobs)
        for start in range(0, len(job_ids), _ROWS_AT_A_TIME):
            among = query.where(jobs.c.id.in_(job_ids[start : start + _ROWS_AT_A_TIME]))
            count += self.narrowed(among, wanted).scalar_one()
        return count

    def count_by_status(self, wanted: JobFilter = _ALL) -> dict[Status, int]:
        query = select(jobs.c.status, func.count()).where(*_conditions(wanted))
        rows = self._connection.execute(query.group_by(jobs.c.status))
        return dict.fromkeys(Status, 0) | {Status(status): count for status, count in rows}

    def mean_wait(self, most: int) -> float | None:
        """Returns the mean seconds from submission to first start, of the newest started jobs."""
        wait = (jobs.c.started_at - jobs.c.queued_at).label("wait")
        # They are found by their attempts, since the whole backlog may be newer.
        firsts = select(attempts.c.job_number).where(attempts.c.number == 1)
        newest = firsts.order_by(attempts.c.job_number.desc()).limit(most)
        recent = select(wait).where(jobs.c.number.in_(newest)).subquery()
        mean = self._connection.scalar(select(func.avg(recent.c.wait)))
        return None if mean is None else max(0.0, float(mean))

    def recent_durations(self, most: int) -> list[tuple[int, JobSpec, float]]:
        """Returns the user, spec and last attempt's seconds of the newest completed jobs."""
        query = (
            select(jobs.c.user_id, jobs.c.spec, attempts.c.ended_at - attempts.c.started_at)
            .join(attempts, attempts.c.job_number == jobs.c.number)
            .where(jobs.c.status == Status.COMPLETED, attempts.c.outcome == Outcome.COMPLETED)
        )
        rows = self._connection.execute(query.order_by(jobs.c.number.desc()).limit(most))
        return [(user_id, spec_from(spec), seconds) for user_id, spec, seconds in rows]

    def named(self, name: str, wanted: JobFilter, most: int) -> list[JobRecord]:
        """Returns the newest jobs with this name, newest first."""
        query = _JOBS.where(jobs.c.name == name, *_conditions(wanted))
        return self._load(query.order_by(jobs.c.number.desc()).limit(most))

    def member_ids(self, group_id: str, after: int, most: int) -> list[tuple[int, str]]:
        """Returns the number and the id of a group's jobs that follow a number."""
        query = select(jobs.c.number, jobs.c.id).where(jobs.c.group_id == group_id)
        rows = self.narrowed(query.where(jobs.c.number > after).order_by(jobs.c.number).limit(most))
        return [(number, job_id) for number, job_id in rows]

    def with_ids(self, job_ids: Sequence[str]) -> list[JobRecord]:
        return self._load(_JOBS.where(jobs.c.id.in_(job_ids)))

    def count_erased(self, group_id: str) -> dict[Status, int]:
        """Counts, by status, a group's deleted jobs that no retry has replaced."""
        erased = tombstones.c
        query = select(erased.status, func.count()).where(erased.group_id == group_id)
        rows = self.narrowed(query.where(*not_retried(tombstones)).group_by(erased.status))
        return {Status(status): count for status, count in rows}

    def payload(self, digest: str) -> Payload:
        if (content := self._connection.scalar(PAYLOAD, {"digest": digest})) is None:
            raise WrongState(
                "the job's environment has been erased, as it is when a job completes, or "
                f"{ENVIRONMENT_KEPT_DAYS} days after it fails or is cancelled; submit it anew"
            )
        return json.decode(content, type=Payload)

    def payloads_unused_since(self, cut: float, most: int) -> dict[int, str]:
        """Returns, by job number, the payload digests of jobs and groups ended before `cut`."""
        recent = jobs.alias()
        in_use = select(recent.c.group_id).where(
            recent.c.group_id.is_not(None),
            recent.c.completed_at.is_(None) | (recent.c.completed_at >= cut),
        )
        query = select(jobs.c.number, jobs.c.payload_digest).where(
            _HAS_PAYLOAD,
            jobs.c.completed_at < cut,
            jobs.c.group_id.is_(None) | jobs.c.group_id.not_in(in_use.distinct()),
        )
        return {row.number: row.payload_digest for row in self.narrowed(query.limit(most))}

    def events(self, job: JobRecord) -> list[Event]:
        columns = select(events.c.at, events.c.kind, events.c.actor, events.c.cause)
        query = columns.where(events.c.job_number == job.number).order_by(events.c.number)
        return [Event(*row) for row in self._connection.execute(query)]

    def _approvals(self, query: Select[Any]) -> list[Approval]:
        return [json.decode(body, type=Approval) for body in self._connection.scalars(query)]

    def _load(self, query: Select[Any]) -> list[JobRecord]:
        portions = self._connection.execute(query).partitions(_ROWS_AT_A_TIME)
        lists = StoredLists(self._connection)
        loaded = (job_from(row, lists) for rows in portions for row in rows)
        found = {job.number: job for job in loaded}
        if any(job.started_at is not None for job in found.values()):
            theirs = attempts.c.job_number.in_(query.with_only_columns(jobs.c.number))
            in_order = select(attempts).where(theirs).order_by(attempts.c.number)
            for row in self._connection.execute(in_order).mappings():
                found[row["job_number"]].attempts.append(attempt_from(row))
        return list(found.values())


def _equal(table: Table, **values: object) -> list[ColumnElement[bool]]:
    """Returns a condition for each column's value. A value of None matches every row."""
    return [table.c[name] == value for name, value in values.items() if value is not None]


def not_retried(table: Table) -> list[ColumnElement[bool]]:
    return [~exists().where(t.alias().c.retry_of == table.c.id) for t in (jobs, tombstones)]


def _conditions(wanted: JobFilter) -> list[ColumnElement[bool]]:
    conditions = _equal(jobs, user_name=wanted.user, queue=wanted.queue)
    if wanted.user_id is not None:
        # Adding 0 makes SQLite go by the time of the end, and not through all of the user's jobs.
        owner = jobs.c.user_id if wanted.ended_before is None else jobs.c.user_id + 0
        conditions.append(owner == wanted.user_id)
    conditions += _equal(jobs, provider=wanted.provider, group_id=wanted.group_id)
    if wanted.latest:
        conditions += not_retried(jobs)
    if wanted.outside_groups:
        in_other = jobs.c.group_id.not_in(sorted(wanted.outside_groups))
        conditions.append(jobs.c.group_id.is_(None) | in_other)
    if wanted.within is not None:
        user_id, team = wanted.within
        conditions.append(or_(*_equal(jobs, user_id=user_id, team=team)))
    if wanted.statuses is not None:
        conditions.append(jobs.c.status.in_(sorted(wanted.statuses)))
    if wanted.ended_before is not None:
        conditions.append(jobs.c.completed_at < wanted.ended_before)
    if wanted.active_since is not None:
        ended = jobs.c.completed_at
        conditions.append(ended.is_(None) | (ended >= wanted.active_since))
    if wanted.number_below is not None:
        conditions.append(jobs.c.number < min(max(wanted.number_below, 0), 2**62))
    if wanted.started:
        conditions.append(jobs.c.started_at.is_not(None))
    if wanted.number_above is not None:
        conditions.append(jobs.c.number > min(max(wanted.number_above, 0), 2**62))
    return conditions
