"""Finding jobs, and watching one for as long as it takes, across attempts and restarts."""

import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from dibs.client.connection import Connection
from dibs.model.errors import Unavailable
from dibs.model.size_limits import MAX_AWAITED_JOBS, MAX_PAGE_ROWS

Job = dict[str, Any]

_LONG_POLL_SECONDS = 30.0
_WAITING_LOOK_SECONDS = 2.0


def list_jobs(connection: Connection, most: int | None, **filters: object) -> list[Job]:
    """Returns up to `most` jobs: newest first or, with `order="oldest"`, oldest first."""
    return list(each_job(connection, most, **filters))


def each_job(connection: Connection, most: int | None, **filters: object) -> Iterator[Job]:
    """Yields what `list_jobs` returns, and holds only a page at a time."""
    count = 0
    while True:
        limit = MAX_PAGE_ROWS if most is None else min(MAX_PAGE_ROWS, most - count)
        page = connection.get("/api/v1/jobs", limit=limit, **filters)["jobs"]
        yield from page
        count += len(page)
        if len(page) < limit or count == most:
            return
        if filters.get("sort") or filters.get("cause"):
            filters["offset"] = count
        else:  # paged by number, since jobs that come and go would shift an offset
            side = "after" if filters.get("order") == "oldest" else "before"
            filters |= {side: page[-1]["id"], "counted": False}


def requeue(connection: Connection, job_id: str, attempt: int | None, force: bool = False) -> Job:
    """Has a job requeued. If this process is part of it, it runs again however it then exits."""
    body: dict[str, object] = {"force": force, "attempt": attempt}
    if os.environ.get("DIBS_JOB_ID") == job_id and os.environ.get("DIBS_ATTEMPT", "").isdecimal():
        body |= {"by_job": True, "attempt": int(os.environ["DIBS_ATTEMPT"])}
    job: Job = connection.call("POST", f"/api/v1/jobs/{job_id}/requeue", body)
    return job


def _poll(
    connection: Connection, path: str, query: dict[str, object], seconds: float, deadline: float
) -> dict[str, Any] | None:
    """Makes one long poll, through any restart. None if the server is away at the deadline."""
    while True:
        timed = query | {"timeout": max(0.0, min(seconds, deadline - time.monotonic()))}
        try:
            reply: dict[str, Any] = connection.call("GET", path, query=timed, deadline=deadline)
        except Unavailable:
            if time.monotonic() >= deadline:
                return None
            connection.await_return(deadline)
        else:
            return reply


def look_at(connection: Connection, job_id: str, until: str, seconds: float) -> Job:
    """Returns the job once it is `running` or has `ended`, or after so many seconds."""
    job = _poll(connection, f"/api/v1/jobs/{job_id}/wait", {"until": until}, seconds, math.inf)
    assert job is not None
    return job


def await_start(
    connection: Connection, job_id: str, tell: Callable[[Job], None] = lambda _: None
) -> Job:
    """Returns the job once it runs or has ended. `tell` sees it as it waits, and then."""
    tell(job := look_at(connection, job_id, "running", 0))
    while job["status"] in ("pending", "blocked"):
        tell(job := look_at(connection, job_id, "running", _WAITING_LOOK_SECONDS))
    return job


def wait_for_end(connection: Connection, job_id: str, deadline: float) -> Job | None:
    return poll_to_end(connection, f"/api/v1/jobs/{job_id}/wait", deadline)


def poll_to_end(connection: Connection, path: str, deadline: float) -> dict[str, Any] | None:
    """Returns the job or the group as it ended, or as it is at the deadline."""
    while True:
        found = _poll(connection, path, {}, _LONG_POLL_SECONDS, deadline)
        if found is None or found["is_terminal"] or time.monotonic() >= deadline:
            return found


def ends_of(
    connection: Connection, job_ids: list[str], deadline: float, in_full: bool = False
) -> Iterator[tuple[str, Job | None]]:
    """Yields one's own jobs in order, as they end or at the deadline, with few requests.

    Unless `in_full`, one that has plainly completed or is unfinished has only its id and how it
    stands. A job that is someone else's comes as None.
    """
    known: dict[str, Job | None] = {}
    for nth, job_id in enumerate(job_ids):
        while job_id not in known:
            asked = [each for each in job_ids[nth : nth + MAX_AWAITED_JOBS] if each not in known]
            is_late = time.monotonic() >= deadline
            show = "others" if not in_full else "all" if is_late else "ended"
            query: dict[str, object] = {"jobs": ",".join(asked), "show": show}
            reply = _poll(connection, "/api/v1/ends", query, _LONG_POLL_SECONDS, deadline)
            if reply is None:
                known = {each: _unfinished(each) for each in job_ids[nth:]} | known
                break
            known |= dict.fromkeys(set(asked).difference(reply["unfinished"]))
            for each in reply["completed"]:
                known[each] = {"job_id": each, "status": "completed", "is_terminal": True}
            if is_late:
                known |= {each: _unfinished(each) for each in reply["unfinished"]}
            known |= {job["job_id"]: job for job in (*reply["others"], *reply["jobs"])}
        yield job_id, known.pop(job_id)


def _unfinished(job_id: str) -> Job:
    return {"job_id": job_id, "is_terminal": False}


def retries_of(connection: Connection, job_ids: list[str]) -> dict[str, str | None]:
    """Returns the newest retry, or None, of each of one's own jobs that has not completed."""
    retries: dict[str, str | None] = {}
    for start in range(0, len(job_ids), MAX_AWAITED_JOBS):
        asked = ",".join(job_ids[start : start + MAX_AWAITED_JOBS])
        others = connection.get("/api/v1/ends", jobs=asked, timeout=0)["others"]
        retries |= {each["job_id"]: each["retried_as"] for each in others}
    return retries


class Follower:
    """Follows a job's log. It keeps its place, so it can be interrupted and taken up again."""

    def __init__(
        self,
        connection: Connection,
        job_id: str,
        attempt: int | None,
        tail: int | None = None,
        rank: int = 0,
    ) -> None:
        self._connection, self._job_id, self._path = connection, job_id, f"/api/v1/jobs/{job_id}"
        self._following = {"follow": True, "rank": rank}
        self._attempt, self._tail, self._offset = attempt, tail, 0

    def one_attempt(self) -> Iterator[bytes]:
        path = f"{self._path}/logs"
        while True:
            query = {"attempt": self._attempt, "tail": self._tail, "offset": self._offset}
            try:
                with self._connection.stream(path, query | self._following) as (headers, chunks):
                    self._attempt, self._tail = int(headers["dibs-attempt"]), None
                    self._offset = int(headers["dibs-offset"])
                    for chunk in chunks:
                        self._offset += len(chunk)
                        yield chunk
                return
            except Unavailable:
                self._connection.await_return()

    def to_the_end(self, tell: Callable[[Job], None]) -> Iterator[bytes]:
        """Yields each further attempt's log. `tell` sees the job before each, and as it waits."""
        job, caught_up = self._look(0), False
        self._attempt = self._attempt or job["attempt"]
        while True:
            tell(job)
            # A lost attempt may yet be adopted back, so it is left only once the next has begun.
            coming = self._attempt + caught_up
            if job["attempt"] <= coming and job["status"] in ("pending", "blocked"):
                job = self._look(_WAITING_LOOK_SECONDS)
                continue
            if job["attempt"] < self._attempt and job["status"] == "cancelled":
                return  # it was cancelled before this attempt could begin
            if (attempt := min(job["attempt"], coming)) != self._attempt:
                self._attempt, self._offset = attempt, 0
            was_over = job["is_terminal"]
            yield from self.one_attempt()
            job, caught_up = self._look(0), True
            whole = was_over or not job["away"]
            if whole and job["is_terminal"] and job["attempt"] <= self._attempt:
                return

    def _look(self, seconds: float) -> Job:
        return look_at(self._connection, self._job_id, "running", seconds)
