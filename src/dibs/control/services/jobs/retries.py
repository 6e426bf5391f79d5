"""Submits ended jobs again: one of them, or a group's failed and cancelled ones."""

from collections.abc import Callable
from functools import lru_cache

from msgspec.structs import replace

from dibs.control.drafting import reruns, source_tree, sweeps
from dibs.control.drafting.spec import (
    Context,
    JobDraft,
    draft_retry,
)
from dibs.control.jobs.admission import Idempotency
from dibs.control.jobs.edits import group_edits
from dibs.control.jobs.edits.group_edits import GroupEdit
from dibs.control.jobs.lookup import owner_of_reference, resolve_group, resolve_job
from dibs.control.loop.runner import ControlLoop
from dibs.control.people import trust_checks
from dibs.control.permissions import changeable
from dibs.control.services.jobs.submissions import (
    Submissions,
    Submitted,
    check_options,
    idempotency_of,
    without_commit,
)
from dibs.control.services.queries import Queries
from dibs.control.state.bulk.steps import LongList
from dibs.model.approvals import ApprovalStatus
from dibs.model.errors import DibsError, Invalid, WrongState
from dibs.model.failure_causes import cause_id
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter, JobRecord
from dibs.model.people import Level, User
from dibs.model.states import Status
from dibs.model.submission import JobOptions
from dibs.model.text import plural, quote
from dibs.store.reader import Reader

_RETRIABLE = frozenset({Status.FAILED, Status.CANCELLED})


class Retries:
    """An idempotency key goes by the reference as given, since a retry takes its job's name."""

    def __init__(self, loop: ControlLoop, queries: Queries, submissions: Submissions) -> None:
        self._loop, self._queries, self._submissions = loop, queries, submissions

    async def retry(
        self, caller: User, reference: str, options: JobOptions, key: str | None, only: bool = False
    ) -> Submitted:
        """Retries a job. With `only`, it is refused if the job has a retry already."""
        once = idempotency_of(key, (reference, without_commit(options)))
        try:
            job = resolve_job(self._loop.state, caller, reference, to_change=True)
        except DibsError as refusal:
            return await self._repeated(caller, reference, once, refusal)

        def choose(_: Reader) -> list[JobRecord]:
            if not job.ended:
                raise WrongState(
                    f"job {job.id} is {job.status}, and only an ended job can be retried"
                )
            sweeps.refuse_max_parallel(job, options)
            return [job]

        return await self._retry(caller, job, choose, options, once, only=only)

    async def retry_group(
        self,
        caller: User,
        reference: str,
        only_failed: bool,
        options: JobOptions,
        key: str | None,
        cause: str | None = None,
    ) -> Submitted:
        once = idempotency_of(key, (reference, cause or only_failed, without_commit(options)))
        try:
            group = resolve_group(self._loop.state, caller, reference, to_change=True)
        except DibsError as refusal:
            return await self._repeated(caller, reference, once, refusal)
        statuses = frozenset({Status.FAILED}) if only_failed or cause is not None else _RETRIABLE

        def choose(reader: Reader) -> list[JobRecord]:
            wanted = JobFilter(group_id=group.id, statuses=statuses, latest=True)
            if not (jobs := reader.jobs(wanted, newest=False)):
                ends = " or ".join(sorted(statuses)[::-1])
                deleted = not statuses.isdisjoint(reader.count_erased(group.id))
                exception = " but deleted ones" if deleted else ""
                raise WrongState(f"{group.id} has no {ends} jobs{exception}")
            return jobs if cause is None else _of_cause(group, jobs, cause)

        group_edit = GroupEdit(options.name, sweeps.check_max_parallel(options.max_parallel))
        submitted = await self._retry(caller, group.member, choose, options, once, group_edit)
        erased = await self._queries.read(lambda reader: reader.count_erased(group.id))
        if cause is None and (missed := sum(erased.get(status, 0) for status in statuses)):
            warning = (
                f"{plural(missed, 'deleted job')} cannot run again, so the group cannot complete"
            )
            return replace(submitted, warnings=(*submitted.warnings, warning))
        return submitted

    async def _repeated(
        self, caller: User, reference: str, once: Idempotency | None, refusal: DibsError
    ) -> Submitted:
        """Answers a repeated request whose job has been deleted since, and else refuses it."""
        if once is None:
            raise refusal
        state, owner = self._loop.state, caller
        if caller.level is Level.ADMIN:  # the key is stored with the owner's job
            owner = state.directory.user(owner_of_reference(state, caller, reference) or caller.id)
        if earlier := await self._submissions.repeated(owner, once):
            return Submitted(earlier.jobs)
        raise refusal

    async def _retry(
        self,
        caller: User,
        sample: JobRecord,
        choose: Callable[[Reader], list[JobRecord]],
        options: JobOptions,
        once: Idempotency | None,
        group_edit: GroupEdit | None = None,
        only: bool = False,
    ) -> Submitted:
        """Retries the chosen jobs. They keep their owner, whose code they run, whoever asks."""
        owner = self._loop.state.directory.user(changeable(caller, sample).user_id)
        check_options(caller, options, self._loop.state.settings)
        source_tree.refuse_anothers_snapshot(caller, sample, options)
        keeps_priority = options.priority is None and caller.level.reaches(Level.LEAD)

        def redraft(reader: Reader, context: Context) -> list[JobDraft]:
            jobs = choose(reader)
            if options.no_wait and len(jobs) > 1:
                raise Invalid("no_wait is for single jobs")
            payload_of, made = lru_cache(maxsize=1)(reader.payload), sweeps.Redrafts()
            jobs.reverse()
            while jobs:  # so that they are not all freed at once, which would hold the GIL
                job = jobs.pop()
                digest, refused = job.payload_digest, _refused(reader, job)
                if job.has_environment:
                    draft = draft_retry(job, payload_of(digest), options, context, refused)
                else:
                    reruns.check(caller, job, options)
                    draft = reruns.draft(job, options, context, refused)
                if only:
                    draft = replace(draft, is_only_retry=True)
                if keeps_priority:
                    draft = replace(draft, priority_override=job.priority_override)
                made.add(trust_checks.with_editor(caller, owner.id, job.spec, digest, draft))
            return LongList(made.drafts)

        async def drafts() -> list[JobDraft]:
            context = await self._submissions.context(owner, [options])
            if group_id := sample.group_id:  # or a cancel under way would have only a part retried
                await self._loop.await_settled(lambda s: group_edits.require_settled(s, group_id))
            return await self._queries.read(lambda reader: redraft(reader, context))

        return await self._submissions.admit(caller, owner, drafts, once, group_edit)


def _of_cause(group: GroupRef, failed: list[JobRecord], cause: str) -> list[JobRecord]:
    if jobs := [job for job in failed if cause_id(job.error_line or "") == cause]:
        return jobs
    raise WrongState(
        f"no failed job of {group.id} has the cause {quote(cause)}; `dibs show {group.id}` "
        "lists the causes"
    )


def _refused(reader: Reader, job: JobRecord) -> bool:
    """Whether the job asked for approval in vain. It may have run before the edit that asked."""
    request = job.approval_id and reader.approval(job.approval_id)
    return bool(request and request.status is not ApprovalStatus.APPROVED)
