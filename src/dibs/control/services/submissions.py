"""New jobs: single ones, sweeps, batches and retries. They are drafted first, outside any turn."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from dibs import accounts
from dibs.control.drafting import reruns, source_tree, sweeps
from dibs.control.drafting.config_files import ConfigFolder, Guest
from dibs.control.drafting.snapshots import SnapshotFacts
from dibs.control.drafting.spec import (
    Context,
    JobDraft,
    draft_retry,
    draft_submission,
)
from dibs.control.drafting.start_conditions import references_in
from dibs.control.jobs import admission, admission_checks, group_edits, previews
from dibs.control.jobs.admission import Admitted, Idempotency
from dibs.control.jobs.group_edits import GroupEdit
from dibs.control.jobs.lookup import id_to_follow, warn_of_references
from dibs.control.jobs.previews import Preview
from dibs.control.jobs.staging import Prepared
from dibs.control.loop.runner import ControlLoop
from dibs.control.people import trust_checks
from dibs.control.people.team_queues import queue_of_user
from dibs.control.permissions import changeable, require_role, require_submitter
from dibs.control.services.notifications import NotificationService
from dibs.control.services.people import account_watch
from dibs.control.services.queries import Queries
from dibs.control.state.bulk.steps import LongList, Steps, at_once, between_turns
from dibs.control.state.live import State
from dibs.control.state.trees import line_of
from dibs.control.state.view import StateView
from dibs.model.approvals import ApprovalStatus
from dibs.model.errors import DibsError, Invalid, NotFound, TooLarge, WrongState
from dibs.model.failure_causes import cause_id
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter, JobRecord
from dibs.model.node import Place
from dibs.model.people import OWNER_ID, Level, User
from dibs.model.settings import Settings
from dibs.model.size_limits import MAX_BATCH_JOBS
from dibs.model.states import Status
from dibs.model.submission import JobOptions, Submission
from dibs.model.summary import JobSummary
from dibs.model.text import check_name, plural, quote, wire_to_bytes
from dibs.store.reader import Reader

_RETRIABLE = frozenset({Status.FAILED, Status.CANCELLED})


class Submitted(Struct, frozen=True):
    result: Sequence[JobRecord | JobSummary] | Preview
    warnings: tuple[str, ...] = ()


class Submissions:
    def __init__(
        self, loop: ControlLoop, queries: Queries, notifier: NotificationService, config_root: str
    ) -> None:
        self._loop, self._queries, self._config_root = loop, queries, config_root
        self._notifier = notifier

    async def submit(self, caller: User, submission: Submission, key: str | None) -> Submitted:
        check_options(caller, submission, self._loop.state.settings)
        once = _idempotency(key, _without_commit(submission))
        notes = warn_of_references(self._loop.state, caller, submission)
        made = await self._admit(caller, caller, lambda: self._drafts(caller, submission), once)
        return replace(made, warnings=(*made.warnings, *notes)) if notes else made

    async def submit_batch(
        self, caller: User, submissions: Sequence[Submission], key: str | None
    ) -> Admitted:
        require_submitter(caller, self._loop.state.settings)
        if len(submissions) > MAX_BATCH_JOBS:
            raise TooLarge(f"a batch may hold {MAX_BATCH_JOBS:,} jobs, not {len(submissions):,}")
        if not submissions:
            raise Invalid("the batch is empty")
        once = _idempotency(key, submissions)
        if once and (earlier := admission.find_repeated(self._loop.state, caller, once)):
            return await self._with_all(earlier)
        context = await self.context(caller, submissions)

        def draft(nth: int, submission: Submission) -> JobDraft:
            try:
                if submission.no_wait or submission.dry_run:
                    raise Invalid("no_wait and dry_run are for single jobs")
                if submission.makes_group:
                    raise Invalid("a sweep or an array is a submission of its own, not of a batch")
                check_options(caller, submission, context.settings)
                return draft_submission(submission, context)
            except DibsError as error:
                raise type(error)(f"jobs[{nth}]: {error}") from None

        drafts = await asyncio.to_thread(lambda: [draft(*pair) for pair in enumerate(submissions)])
        return await self._queue(caller, caller, drafts, once)

    async def retry(
        self, caller: User, job: JobRecord, options: JobOptions, key: str | None, only: bool = False
    ) -> Submitted:
        """Retries a job. With `only`, it is refused if the job has a retry already."""

        def choose(_: Reader) -> list[JobRecord]:
            if not job.ended:
                raise WrongState(
                    f"job {job.id} is {job.status}, and only an ended job can be retried"
                )
            sweeps.refuse_max_parallel(job, options)
            return [job]

        once = _idempotency(key, (job.id, _without_commit(options)))
        return await self._retry(caller, job, choose, options, once, only=only)

    async def retry_group(
        self,
        caller: User,
        group: GroupRef,
        only_failed: bool,
        options: JobOptions,
        key: str | None,
        cause: str | None = None,
    ) -> Submitted:
        statuses = frozenset({Status.FAILED}) if only_failed or cause is not None else _RETRIABLE

        def choose(reader: Reader) -> list[JobRecord]:
            wanted = JobFilter(group_id=group.id, statuses=statuses, latest=True)
            if not (jobs := reader.jobs(wanted, newest=False)):
                ends = " or ".join(sorted(statuses)[::-1])
                deleted = not statuses.isdisjoint(reader.count_erased(group.id))
                exception = " but deleted ones" if deleted else ""
                raise WrongState(f"{group.id} has no {ends} jobs{exception}")
            return jobs if cause is None else _of_cause(group, jobs, cause)

        once = _idempotency(key, (group.id, cause or only_failed, _without_commit(options)))
        group_edit = GroupEdit(options.name, sweeps.check_max_parallel(options.max_parallel))
        submitted = await self._retry(caller, group.member, choose, options, once, group_edit)
        erased = await self._queries.read(lambda reader: reader.count_erased(group.id))
        if cause is None and (missed := sum(erased.get(status, 0) for status in statuses)):
            warning = (
                f"{plural(missed, 'deleted job')} cannot run again, so the group cannot complete"
            )
            return replace(submitted, warnings=(*submitted.warnings, warning))
        return submitted

    async def named_config(self, caller: User, name: str) -> dict[str, Any]:
        context = await self.context(caller)
        folder = ConfigFolder(self._config_root, context.account, trusted=context.trusted)
        return await asyncio.to_thread(folder.shown_values, name)

    async def validate_config(self, caller: User, name: str) -> tuple[list[str], list[str]]:
        """Returns the errors and the warnings that submitting a config would give."""
        try:
            drafts = await self._drafts(caller, Submission(config_name=name))
        except NotFound:
            raise
        except DibsError as error:
            return [str(error)], []
        try:
            at_once(previews.preview(self._loop.state, caller, drafts))
        except DibsError as error:  # the config is sound, and this machine is too small for it
            return [], [*drafts[0].warnings, str(error)]
        return [], list(drafts[0].warnings)

    async def context(self, owner: User, requests: Sequence[JobOptions] = ()) -> Context:
        await self._notifier.check_options(owner, requests)
        state, account = self._loop.state, None
        for options in requests:
            admission_checks.refuse_unknown_nodes(state, options)
        named = {reference for options in requests for reference in references_in(options)}
        ids = {reference: id_to_follow(state, owner, reference) for reference in named}
        copies = {each.cwd for each in requests if each.snapshot_of and each.cwd}
        sent = {each.cwd: each.snapshot_sent for each in requests if each.snapshot_sent}
        copies -= sent.keys()
        if name := state.directory.account_of(owner, state.settings):
            # In a thread, since the lookup may ask a directory server.
            account = await asyncio.to_thread(accounts.look_up, name)
            await account_watch.require_same(self._loop, owner, account)
        elif state.directory.needs_account(owner):
            account = accounts.NOBODY
        if account and copies:
            await asyncio.to_thread(source_tree.refuse_closed_copies, account, copies)
        return Context(
            state.settings,
            self._config_root,
            queue_of_user(state, owner),
            account,
            bool(state.backends.cluster),
            state.clock.wall(),
            ids,
            bool(state.backends.cloud and state.backends.cloud.is_private),
            lasting_paths=state.backends.cluster.lasting_paths if state.backends.cluster else (),
            guest=None if owner.id == OWNER_ID else Guest(owner.unix_user),
            trusted=owner.id == OWNER_ID or state.fleet.local.trusts(frozenset({owner.name})),
            snapshots=await self._snapshot_facts(owner, account, sent.values(), ids.values()),
        )

    async def _snapshot_facts(
        self,
        owner: User,
        account: accounts.Account | None,
        sent: Collection[dict[str, str]],
        awaited: Iterable[str],
    ) -> SnapshotFacts:
        def is_stored(digest: str) -> bool:
            from dibs.snapshots.content import ContentStore

            return ContentStore(self._loop.backends.files.content_folder, owner.id).renew(digest)

        def is_own(copy: str) -> bool:
            with suppress(OSError, ValueError):
                owner_id = os.lstat(wire_to_bytes(copy)).st_uid
                return owner_id == (account.uid if account else os.geteuid())
            return False

        state = self._loop.state
        jobs = filter(None, map(state.find, awaited))
        own = (job for job in jobs if job.spec.snapshot and job.user_id == owner.id)
        lines = {job.id: line_of(job) for job in own if not job.ended or state.trees.of(job)}
        if not sent:
            return SnapshotFacts(is_stored, lines=lines)
        nodes = [n for n in state.scheduler.nodes.values() if n.place is not Place.KUBERNETES]
        return SnapshotFacts(
            is_stored,
            await asyncio.to_thread(lambda: all(is_own(each.get("copy", "")) for each in sent)),
            max((len(node.devices) for node in nodes if node.shared_fs), default=-1),
            any(not node.shared_fs for node in nodes),
            lines,
        )

    async def _drafts(self, owner: User, submission: Submission) -> list[JobDraft]:
        context = await self.context(owner, [submission])

        def drafts() -> list[JobDraft]:
            draft = draft_submission(submission, context)
            if submission.makes_group:
                return LongList(sweeps.expand(draft, submission, context))
            return [draft]

        is_quick = submission.config_name is None and not submission.makes_group
        return drafts() if is_quick else await asyncio.to_thread(drafts)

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
            context = await self.context(owner, [options])
            if group_id := sample.group_id:  # or a cancel under way would have only a part retried
                await self._loop.await_settled(lambda s: group_edits.require_settled(s, group_id))
            return await self._queries.read(lambda reader: redraft(reader, context))

        return await self._admit(caller, owner, drafts, once, group_edit)

    async def _admit(
        self,
        caller: User,
        owner: User,
        make_drafts: Callable[[], Awaitable[list[JobDraft]]],
        once: Idempotency | None,
        group_edit: GroupEdit | None = None,
    ) -> Submitted:
        try:
            drafts = await make_drafts()
        except DibsError:
            # A repeated request still gets its jobs, though what it names may be gone by now.
            if once and (earlier := admission.find_repeated(self._loop.state, owner, once)):
                return Submitted((await self._with_all(earlier)).jobs)
            raise
        first, warnings = drafts[0], drafts[0].warnings
        if first.gpus_unstated and not first.spec.request.gpus and self._queries.has_gpus():
            warnings += ("the job gets no GPUs, since it asked for none; --gpus 1 asks for one",)
        if first.dry_run:
            preview = await between_turns(previews.preview(self._loop.state, owner, drafts))
            return Submitted(preview, warnings + preview.warnings)
        if first.group_id:
            admitted = await self._rejoin(caller, owner, drafts, once, group_edit or GroupEdit())
        else:
            admitted = await self._queue(caller, owner, drafts, once)
        return Submitted(admitted.jobs, (*warnings, *admitted.warnings))

    async def _queue(
        self, caller: User, owner: User, drafts: list[JobDraft], once: Idempotency | None
    ) -> Admitted:
        request = caller, drafts, once, owner.id
        if admission.fits_one_turn(drafts):
            admitted = await self._loop.do(lambda state: admission.admit(state, *request))
        else:
            admitted = await self._loop.do_in_steps(
                lambda state: admission.prepare(state, *request)
            )
        return await self._with_all(admitted) if admitted.more else admitted

    async def _rejoin(
        self,
        caller: User,
        owner: User,
        drafts: list[JobDraft],
        once: Idempotency | None,
        group_edit: GroupEdit,
    ) -> Admitted:
        """Queues retries in their group, whose name and `max_parallel` may change with them."""

        def prepare(state: StateView) -> Steps[Prepared[Admitted]]:
            checked = yield from group_edits.check(state, str(drafts[0].group_id), group_edit)
            present = group_edits.with_present_limit(state, drafts[0], group_edit)
            edited = yield from group_edits.in_drafts(drafts, present)
            prepared = yield from admission.prepare(state, caller, edited, once, owner.id)

            def commit(state: State, change_id: int) -> Admitted:
                if once and (earlier := admission.find_repeated(state, owner, once)):
                    return earlier
                group_edits.confirm(state, checked)
                admitted = prepared.commit(state, change_id)
                group_edits.change(state, caller, checked, [job.id for job in admitted.jobs])
                return admitted

            return Prepared(commit, prepared.slices)

        return await self._with_all(await self._loop.do_in_steps(prepare))

    async def _with_all(self, admitted: Admitted) -> Admitted:
        if admitted.more:
            # A repeated request can come while the first one's jobs are still being added.
            first = admitted.jobs[0].number
            await self._loop.await_admitted(lambda each: each.first_number == first)
        return await between_turns(admission.with_all(self._loop.state, admitted))


def check_options(caller: User, options: JobOptions, settings: Settings) -> None:
    require_submitter(caller, settings)
    if options.priority is not None:
        require_role(caller, Level.LEAD, "choosing a priority")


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


def _without_commit(options: JobOptions) -> JobOptions:
    """Leaves the commit out of a digest: a script run again after a commit means the same jobs."""
    return replace(options, git_root=None, git_commit=None)


def _idempotency(key: str | None, request: object) -> Idempotency | None:
    if key is None:
        return None
    # Long enough to catch a key that is reused by mistake, and too short to confirm a guess at a
    # secret in the request, which it outlives.
    digest = hashlib.sha256(json.encode(request, order="sorted")).hexdigest()[:4]
    return Idempotency(check_name("the Idempotency-Key", key), digest)
