"""What one transaction writes."""

from typing import Any

from msgspec import Struct

from dibs.model.accounting import AuditEntry, Usage
from dibs.model.approvals import Approval
from dibs.model.job import Dependency, Event, JobRecord
from dibs.model.queue import Queue


class Changes(Struct):
    new_jobs: dict[int, JobRecord] = {}
    changed_jobs: dict[int, JobRecord] = {}
    edited_jobs: dict[int, str] = {}  # jobs with a new spec, each with its old payload's digest
    deleted_jobs: list[JobRecord] = []
    # By group, the name that its deleted jobs now have; None if it differs from job to job.
    renamed_groups: dict[str, str | None] = {}
    events: list[tuple[int, Event]] = []
    late_events: list[tuple[str, Event]] = []  # by the id of an ended job, which may be deleted
    payloads: dict[str, bytes] = {}
    # What the jobs that share an `awaits_list` now await, by their group and its name.
    awaits_lists: dict[tuple[str, str], tuple[Dependency, ...]] = {}
    # By job, the digest of the payload that it loses, and of what it keeps of it, if anything.
    erased_payloads: dict[int, tuple[str, str]] = {}
    queues: dict[str, Queue | None] = {}  # None deletes one
    records: dict[tuple[str, str], object | None] = {}  # by kind and key; None deletes one
    approvals: dict[int, Approval] = {}
    submissions: list[tuple[int, float, int]] = []  # a user, a time, and a number of jobs
    submissions_forgotten_before: float | None = None
    usage: list[Usage] = []
    audit: list[AuditEntry] = []
    meta: dict[str, Any] = {}

    def job_numbered(self, number: int) -> JobRecord:
        """Returns the job with that number, which this transaction must add or change."""
        return self.new_jobs.get(number) or self.changed_jobs[number]

    def job_with_id(self, job_id: str) -> JobRecord | None:
        """Returns that job, if this transaction adds or changes it."""
        return next((job for job in self.touched_jobs() if job.id == job_id), None)

    def touched_jobs(self) -> tuple[JobRecord, ...]:
        """Returns the jobs that this transaction adds or changes."""
        return (*self.new_jobs.values(), *self.changed_jobs.values())

    def __bool__(self) -> bool:
        return self != _NOTHING


_NOTHING = Changes()
