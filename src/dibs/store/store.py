"""The one place that writes to the database."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, delete, exists, insert, select, update
from sqlalchemy.exc import DBAPIError

from dibs.model.errors import Unavailable
from dibs.model.job import Changes
from dibs.store.migrate import open_migrated
from dibs.store.reader import Reader
from dibs.store.rows import attempt_row, job_row, job_state_row, to_json
from dibs.store.schema import attempts, events, jobs, meta, payloads, queues
from dibs.store.sqlite import scrub_log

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


class Store:
    """`commit` belongs to the control loop. Any thread may `read`."""

    def __init__(self, path: str) -> None:
        self._engine = open_migrated(path)
        with self.read() as reader:
            known = reader.meta().get("installation")
        self.installation: str = known or secrets.token_hex(8)
        if not known:
            self.commit(Changes(meta={"installation": self.installation}))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def read(self) -> Iterator[Reader]:
        with _reporting("read"), self._engine.connect() as connection:
            yield Reader(connection)

    def commit(self, changes: Changes) -> None:
        """Writes all of the changes durably, or none of them."""
        with _reporting("write to"), self._engine.connect() as connection:
            with connection.begin():
                _write(connection, changes)
            if changes.deleted_jobs:
                # The deletion stands even if this fails.
                with suppress(sqlite3.Error):
                    scrub_log(connection)


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise Unavailable(f"cannot {action} the database: {error.orig}") from None


def _write(connection: Connection, changes: Changes) -> None:
    def each(statement: Executable, rows: list[dict[str, Any]]) -> None:
        if rows:
            connection.execute(statement, rows)

    new, changed = changes.new_jobs.values(), changes.changed_jobs.values()
    each(_INSERT_PAYLOAD, [{"digest": d, "content": c} for d, c in changes.payloads.items()])
    each(_INSERT_JOB, [job_row(job) for job in new])
    each(_UPDATE_JOB, [job_state_row(job) for job in changed])
    each(_DELETE_ATTEMPTS, [{"job_number": job.number} for job in changed])
    each(_INSERT_ATTEMPT, [attempt_row(job, a) for job in (*new, *changed) for a in job.attempts])
    each(
        _INSERT_EVENT,
        [
            {"job_number": number, "at": e.at, "kind": e.kind, "actor": e.actor, "cause": e.cause}
            for number, e in changes.events
        ],
    )
    if deleted := changes.deleted_jobs:
        numbers = [{"job_number": job.number} for job in deleted]
        each(delete(jobs).where(jobs.c.number == _NUMBER), numbers)
        each(_DELETE_ATTEMPTS, numbers)
        each(delete(events).where(events.c.job_number == _NUMBER), numbers)
        each(_DELETE_UNUSED_PAYLOAD, [{"digest": d} for d in {j.payload_digest for j in deleted}])
    each(
        delete(queues).where(queues.c.name == bindparam("old")),
        [{"old": n} for n in changes.queues],
    )
    each(insert(queues), [{"name": n, "body": to_json(q)} for n, q in changes.queues.items() if q])
    if changes.meta:
        connection.execute(delete(meta).where(meta.c.key.in_(changes.meta)))
        each(insert(meta), [{"key": k, "value": to_json(v)} for k, v in changes.meta.items()])
