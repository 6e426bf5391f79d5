"""The use cases, as the API calls them."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec import Struct, json
from msgspec.structs import replace

from dibs import accounts
from dibs.control import actions, admission, people
from dibs.control.admission import Admitted, Idempotency, Preview
from dibs.control.config_files import ConfigFolder
from dibs.control.logs import Logs
from dibs.control.loop import ControlLoop
from dibs.control.people import NewUser
from dibs.control.permissions import changeable, require_role, require_submitter
from dibs.control.queries import Queries
from dibs.control.queue_service import QueueService
from dibs.control.reports import Reports
from dibs.control.specs import Context, Draft, draft_retry, draft_submission
from dibs.control.state import State
from dibs.model.errors import DibsError, Invalid, NotFound, TooLarge, Unauthenticated, WrongState
from dibs.model.job import Job, JobFilter
from dibs.model.limits import MAX_BATCH_JOBS
from dibs.model.people import Level, User
from dibs.model.queue import DEFAULT_QUEUE
from dibs.model.settings import Settings
from dibs.model.states import ENDED, Status
from dibs.model.submission import JobOptions, Submission
from dibs.model.text import check_name

# Most jobs stop at once, and whoever cancelled one may want to delete or retry it next.
_CANCEL_PATIENCE_SECONDS = 1.0
_PURGE_AT_A_TIME = 2000

P = ParamSpec("P")
T = TypeVar("T")
UseCase = Callable[Concatenate[State, User, P], T]


class Submitted(Struct, frozen=True):
    result: Job | Preview
    warnings: tuple[str, ...] = ()


class Service:
    def __init__(self, loop: ControlLoop, config_root: str) -> None:
        self._loop, self._config_root = loop, config_root
        self.queries = Queries(loop)
        self.queues = QueueService(loop)
        self.serve_worker = loop.backends.workers.serve
        self.reports = Reports(loop, self.queries)
        self.logs = Logs(self.queries, loop.backends.local.files)
        # For the server, which opens its socket to everyone once there are users.
        self.when_user_added: Callable[[], Awaitable[str | None]] | None = None

    async def do(
        self, use_case: UseCase[P, T], caller: User, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs it in a turn, and returns once what it changed is committed."""
        return await self._loop.do(lambda state: use_case(state, caller, *args, **kwargs))

    def ask(self, use_case: UseCase[P, T], caller: User, *args: P.args, **kwargs: P.kwargs) -> T:
        """For one that changes nothing."""
        return use_case(self._loop.state, caller, *args, **kwargs)

    async def submit(self, caller: User, submission: Submission, key: str | None) -> Submitted:
        _check_options(caller, submission, self._loop.state.settings)
        once = _idempotency(key, submission)
        try:
            draft = await self._draft(caller, submission)
        except DibsError:
            # Its config may be gone by the time that a request is repeated.
            if once and (earlier := admission.find_repeated(self._loop.state, caller, once, 1)):
                return Submitted(earlier[0])
            raise
        return await self._admit(caller, caller, draft, once)

    async def submit_batch(
        self, caller: User, submissions: Sequence[Submission], key: str | None
    ) -> Admitted:
        require_submitter(caller, self._loop.state.settings)
        if len(submissions) > MAX_BATCH_JOBS:
            raise TooLarge(f"a batch may hold {MAX_BATCH_JOBS:,} jobs, not {len(submissions):,}")
        if not submissions:
            raise Invalid("the batch is empty")
        context = await self._context(caller)

        def draft(nth: int, submission: Submission) -> Draft:
            try:
                if submission.no_wait or submission.dry_run:
                    raise Invalid("no_wait and dry_run are for single jobs")
                _check_options(caller, submission, context.settings)
                return draft_submission(submission, context)
            except DibsError as error:
                raise type(error)(f"jobs[{nth}]: {error}") from None

        drafts = await asyncio.to_thread(lambda: [draft(*pair) for pair in enumerate(submissions)])
        return await self.do(admission.admit, caller, drafts, _idempotency(key, submissions))

    async def retry(
        self, caller: User, job: Job, options: JobOptions, key: str | None
    ) -> Submitted:
        """The new job has the old one's owner, whoever asks, since it runs their code."""
        state = self._loop.state
        owner = state.directory.user(changeable(caller, job).user_id)
        _check_options(caller, options, state.settings)
        if job.status not in (Status.FAILED, Status.CANCELLED):
            raise WrongState(
                f"job {job.id} is {job.status}, and only a failed or cancelled job can be retried"
            )
        with self._loop.store.read() as reader:
            payload = reader.payload(job.payload_digest)
        draft = await asyncio.to_thread(
            draft_retry, job, payload, options, await self._context(owner)
        )
        if options.priority is None and caller.level.reaches(Level.LEAD):
            draft = replace(draft, priority_override=job.priority_override)
        return await self._admit(caller, owner, draft, _idempotency(key, (job.id, options)))

    async def add_user(self, caller: User, form: NewUser) -> tuple[User, str, list[str]]:
        user, secret, warnings = await self.do(people.add_user, caller, form)
        if self.when_user_added and (trouble := await self.when_user_added()):
            warnings.append(trouble)
        return user, secret, warnings

    async def hear_from_cloud(self, headers: Mapping[str, str], body: bytes) -> None:
        if (cloud := self._loop.backends.cloud) is None:
            raise Unauthenticated(
                "this server has no cloud provider whose signature it could check"
            )
        await cloud.hear(headers, body)

    async def cancel(self, caller: User, job_ids: Sequence[str]) -> list[Job]:
        jobs = await self._loop.do(
            lambda state: actions.cancel(
                state, caller, [actions.require(state, job_id) for job_id in dict.fromkeys(job_ids)]
            )
        )
        return await self._after_stopping(jobs)

    async def cancel_own(self, caller: User, statuses: frozenset[Status]) -> list[Job]:
        jobs = await self._loop.do(
            lambda state: actions.cancel(
                state,
                caller,
                [j for j in state.jobs.values() if j.user_id == caller.id and j.status in statuses],
            )
        )
        return await self._after_stopping(jobs)

    async def purge(
        self, caller: User, statuses: frozenset[Status], older_than: float | None, own: bool
    ) -> int:
        """In portions, so that a long history does not hold up the queue."""
        if Status.RUNNING in statuses:
            raise Invalid("running jobs cannot be purged; cancel them first")
        now = self._loop.state.clock.wall()
        wanted = JobFilter(
            statuses=statuses if older_than is None else statuses & ENDED,
            user_id=caller.id if own else None,
            ended_before=None if older_than is None else now - older_than,
        )
        deleted = 0
        while True:
            chosen = await self.queries.read(lambda reader: reader.jobs(wanted, _PURGE_AT_A_TIME))
            deleted += await self.do(actions.purge, caller, chosen)
            if len(chosen) < _PURGE_AT_A_TIME:
                return deleted

    async def named_config(self, caller: User, name: str) -> dict[str, Any]:
        folder = ConfigFolder(self._config_root, (await self._context(caller)).account)
        return await asyncio.to_thread(folder.shown_values, name)

    async def validate_config(self, caller: User, name: str) -> tuple[list[str], list[str]]:
        """The errors and the warnings that submitting it would give."""
        try:
            draft = await self._draft(caller, Submission(config_name=name))
        except NotFound:
            raise
        except DibsError as error:
            return [str(error)], []
        try:
            admission.preview(self._loop.state, caller, draft)
        except DibsError as error:  # the config is sound, and this machine is too small for it
            return [], [*draft.warnings, str(error)]
        return [], list(draft.warnings)

    async def _context(self, owner: User) -> Context:
        state, account = self._loop.state, None
        team = state.directory.teams.get(owner.team or "")
        if name := state.directory.account_of(owner, state.settings):
            account = await asyncio.to_thread(
                accounts.look_up, name
            )  # it may ask a directory server
        elif state.directory.needs_account(owner):
            account = accounts.NOBODY
        queue = team.queue if team and team.queue else DEFAULT_QUEUE
        return Context(
            state.settings, self._config_root, queue, account, bool(state.backends.cluster)
        )

    async def _draft(self, owner: User, submission: Submission) -> Draft:
        context = await self._context(owner)
        if submission.config_name is None:
            return draft_submission(submission, context)
        return await asyncio.to_thread(draft_submission, submission, context)

    async def _admit(
        self, caller: User, owner: User, draft: Draft, once: Idempotency | None
    ) -> Submitted:
        warnings = draft.warnings
        if draft.gpus_unstated and not draft.spec.request.gpus and self.queries.has_gpus():
            warnings += ("the job gets no GPUs, since it asked for none; --gpus 1 asks for one",)
        if draft.dry_run:
            preview = admission.preview(self._loop.state, owner, draft)
            return Submitted(preview, warnings + preview.warnings)
        admitted = await self.do(admission.admit, caller, [draft], once, owner.id)
        return Submitted(admitted.jobs[0], (*warnings, *admitted.warnings))

    async def _after_stopping(self, jobs: Sequence[Job]) -> list[Job]:
        # Well inside the settling time, or a client that cancels one by one would be too slow.
        settle = self._loop.state.settings.cancel_settle_seconds
        patience = min(_CANCEL_PATIENCE_SECONDS, settle / 2) if settle else _CANCEL_PATIENCE_SECONDS

        async def stopped(job: Job) -> Job:
            try:
                return await self.queries.wait(job.id, lambda _: False, patience)
            except NotFound:
                return job

        stopping = await asyncio.gather(*(stopped(job) for job in jobs if not job.ended))
        latest = {job.id: job for job in stopping}
        return [latest.get(job.id, job) for job in jobs]


def _check_options(caller: User, options: JobOptions, settings: Settings) -> None:
    require_submitter(caller, settings)
    if options.priority is not None:
        require_role(caller, Level.LEAD, "choosing a priority")


def _idempotency(key: str | None, request: object) -> Idempotency | None:
    if key is None:
        return None
    digest = hashlib.sha256(json.encode(request, order="sorted")).hexdigest()[:32]
    return Idempotency(check_name("the Idempotency-Key", key), digest)
