"""New jobs: single ones, sweeps and batches. They are drafted first, outside any turn."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from dibs import accounts
from dibs.control.drafting import source_tree, sweeps
from dibs.control.drafting.config_files import ConfigFolder, Guest
from dibs.control.drafting.snapshots import SnapshotFacts
from dibs.control.drafting.spec import (
    Context,
    JobDraft,
    draft_submission,
)
from dibs.control.drafting.start_conditions import references_in
from dibs.control.jobs import admission, admission_checks, previews
from dibs.control.jobs.admission import Admitted, Idempotency
from dibs.control.jobs.edits import group_edits
from dibs.control.jobs.edits.group_edits import GroupEdit
from dibs.control.jobs.lookup import id_to_follow, warn_of_references
from dibs.control.jobs.new_jobs import screen_drafts, unused_number
from dibs.control.jobs.previews import Preview
from dibs.control.jobs.staging import Prepared
from dibs.control.loop.runner import ControlLoop
from dibs.control.people.team_queues import queue_of_user
from dibs.control.permissions import require_role, require_submitter
from dibs.control.services.notifications import NotificationService
from dibs.control.services.people import account_watch
from dibs.control.services.queries import Queries
from dibs.control.state.bulk.steps import LongList, Steps, at_once, between_turns
from dibs.control.state.live import State
from dibs.control.state.trees import line_of
from dibs.control.state.view import StateView
from dibs.model.errors import DibsError, Invalid, NotFound, TooLarge
from dibs.model.job import JobRecord
from dibs.model.node import Place
from dibs.model.people import OWNER_ID, Level, User
from dibs.model.settings import Settings
from dibs.model.size_limits import MAX_BATCH_JOBS
from dibs.model.submission import JobOptions, Submission
from dibs.model.summary import JobSummary
from dibs.model.text import check_name, wire_to_bytes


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
        once = idempotency_of(key, without_commit(submission))
        notes = warn_of_references(self._loop.state, caller, submission)
        made = await self.admit(caller, caller, lambda: self._drafts(caller, submission), once)
        return replace(made, warnings=(*made.warnings, *notes)) if notes else made

    async def submit_batch(
        self, caller: User, submissions: Sequence[Submission], key: str | None
    ) -> Admitted:
        require_submitter(caller, self._loop.state.settings)
        if len(submissions) > MAX_BATCH_JOBS:
            raise TooLarge(f"a batch may hold {MAX_BATCH_JOBS:,} jobs, not {len(submissions):,}")
        if not submissions:
            raise Invalid("the batch is empty")
        once = idempotency_of(key, submissions)
        if earlier := await self.repeated(caller, once):
            return earlier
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
            at_once(screen_drafts(self._loop.state, caller, drafts, unused_number(len(drafts))))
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

    async def admit(
        self,
        caller: User,
        owner: User,
        make_drafts: Callable[[], Awaitable[list[JobDraft]]],
        once: Idempotency | None,
        group_edit: GroupEdit | None = None,
    ) -> Submitted:
        """Drafts jobs and queues them, unless the request is a dry run or a repeat."""
        try:
            drafts = await make_drafts()
        except DibsError:
            # A repeated request still gets its jobs, though what it names may be gone by now.
            if earlier := await self.repeated(owner, once):
                return Submitted(earlier.jobs)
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

    async def repeated(self, owner: User, once: Idempotency | None) -> Admitted | None:
        """Returns the jobs that the same request has made before, if any."""
        earlier = once and admission.find_repeated(self._loop.state, owner, once)
        return await self._with_all(earlier) if earlier else None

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
            group_id = str(drafts[0].group_id)
            checked = yield from group_edits.check(state, group_id, group_edit)
            present = group_edits.with_present_limit(state, drafts[0], group_edit)
            edited = yield from group_edits.in_drafts(drafts, present)
            renamed = yield from group_edits.as_renamed(state, group_id, group_edit.title)
            prepared = yield from admission.prepare(state, caller, edited, once, owner.id, renamed)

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


def without_commit(options: JobOptions) -> JobOptions:
    """Leaves the commit out of a digest: a script run again after a commit means the same jobs."""
    return replace(options, git_root=None, git_commit=None)


def idempotency_of(key: str | None, request: object) -> Idempotency | None:
    if key is None:
        return None
    # Long enough to catch a key that is reused by mistake, and too short to confirm a guess at a
    # secret in the request, which it outlives.
    digest = hashlib.sha256(json.encode(request, order="sorted")).hexdigest()[:4]
    return Idempotency(check_name("the Idempotency-Key", key), digest)
