"""Every question that dibs asks its database."""

from collections.abc import Sequence
from typing import Any

from msgspec import json
from sqlalchemy import ColumnElement, Connection, Select, bindparam, func, select

from dibs.model.job import Event, Job, JobFilter, JobSpec, Payload
from dibs.model.queue import Queue
from dibs.model.states import Outcome, Status
from dibs.store.rows import attempt_from, job_from, spec_from
from dibs.store.schema import attempts, events, jobs, meta, payloads, queues

_PAYLOAD = select(payloads.c.content).where(payloads.c.digest == bindparam("digest"))
_BY_KEY = select(jobs.c.id).where(
    jobs.c.user_id == bindparam("user_id"), jobs.c.idempotency_key == bindparam("key")
)


class Reader:
    """Reads within one transaction, so that its answers agree with each other."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def meta(self) -> dict[str, Any]:
        return {key: json.decode(value) for key, value in self._connection.execute(select(meta))}

    def queues(self) -> dict[str, Queue]:
        rows = self._connection.execute(select(queues).order_by(queues.c.name))
        return {name: json.decode(body, type=Queue) for name, body in rows}

    def last_job_number(self) -> int:
        return self._connection.scalar(select(func.max(jobs.c.number))) or 0

    def job(self, job_id: str) -> Job | None:
        found = self._load(select(jobs).where(jobs.c.id == job_id))
        return found[0] if found else None

    def jobs(
        self, wanted: JobFilter, limit: int | None = None, offset: int = 0, newest: bool = True
    ) -> list[Job]:
        order = jobs.c.number.desc() if newest else jobs.c.number
        query = select(jobs).where(*_conditions(wanted)).order_by(order)
        return self._load(query.limit(limit).offset(offset))

    def count(self, wanted: JobFilter) -> int:
        query = select(func.count()).select_from(jobs).where(*_conditions(wanted))
        return self._connection.scalar(query) or 0

    def count_by_status(self) -> dict[Status, int]:
        rows = self._connection.execute(select(jobs.c.status, func.count()).group_by(jobs.c.status))
        return dict.fromkeys(Status, 0) | {Status(status): count for status, count in rows}

    def mean_wait(self, most: int) -> float | None:
        """From submission to first start, over the newest jobs that have started."""
        wait = (jobs.c.started_at - jobs.c.queued_at).label("wait")
        started = select(wait).where(jobs.c.started_at.is_not(None))
        recent = started.order_by(jobs.c.number.desc()).limit(most).subquery()
        mean = self._connection.scalar(select(func.avg(recent.c.wait)))
        return None if mean is None else max(0.0, float(mean))

    def recent_durations(self, most: int) -> list[tuple[int, JobSpec, float]]:
        """The user, the spec and the last attempt's seconds of the newest completed jobs."""
        query = (
            select(jobs.c.user_id, jobs.c.spec, attempts.c.ended_at - attempts.c.started_at)
            .join(attempts, attempts.c.job_number == jobs.c.number)
            .where(jobs.c.status == Status.COMPLETED, attempts.c.outcome == Outcome.COMPLETED)
        )
        rows = self._connection.execute(query.order_by(jobs.c.number.desc()).limit(most))
        return [(user_id, spec_from(spec), seconds) for user_id, spec, seconds in rows]

    def ids_named(self, name: str, most: int) -> Sequence[str]:
        return self._ids(jobs.c.name == name, most)

    def ids_starting(self, prefix: str, most: int) -> Sequence[str]:
        # A range uses the index, which LIKE would not. Ids are hexadecimal.
        return self._ids((jobs.c.id >= prefix) & (jobs.c.id < prefix + "g"), most)

    def submitted_with(self, user_id: int, key: str) -> str | None:
        """The id of the job that carries an idempotency key."""
        found: str | None = self._connection.scalar(_BY_KEY, {"user_id": user_id, "key": key})
        return found

    def payload(self, digest: str) -> Payload:
        content = self._connection.execute(_PAYLOAD, {"digest": digest}).scalar_one()
        return json.decode(content, type=Payload)

    def events(self, job: Job) -> list[Event]:
        columns = select(events.c.at, events.c.kind, events.c.actor, events.c.cause)
        query = columns.where(events.c.job_number == job.number).order_by(events.c.number)
        return [Event(*row) for row in self._connection.execute(query)]

    def _ids(self, condition: ColumnElement[bool], most: int) -> Sequence[str]:
        newest_first = select(jobs.c.id).where(condition).order_by(jobs.c.number.desc())
        return self._connection.scalars(newest_first.limit(most)).all()

    def _load(self, query: Select[Any]) -> list[Job]:
        rows = self._connection.execute(query).mappings()
        found = {row["number"]: job_from(row) for row in rows}
        if any(job.started_at is not None for job in found.values()):
            theirs = attempts.c.job_number.in_(query.with_only_columns(jobs.c.number))
            in_order = select(attempts).where(theirs).order_by(attempts.c.number)
            for row in self._connection.execute(in_order).mappings():
                found[row["job_number"]].attempts.append(attempt_from(row))
        return list(found.values())


def _conditions(wanted: JobFilter) -> list[ColumnElement[bool]]:
    equal = {"user_id": wanted.user_id, "user_name": wanted.user, "queue": wanted.queue}
    conditions = [jobs.c[name] == value for name, value in equal.items() if value is not None]
    if wanted.statuses is not None:
        conditions.append(jobs.c.status.in_(sorted(wanted.statuses)))
    if wanted.ended_before is not None:
        conditions.append(jobs.c.completed_at < wanted.ended_before)
    if wanted.number_below is not None:
        conditions.append(jobs.c.number < min(max(wanted.number_below, 0), 2**62))
    return conditions
