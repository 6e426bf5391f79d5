"""The use cases, as the API calls them."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence

from msgspec import Struct, json

from dibs import configs
from dibs.control import actions, admission
from dibs.control.admission import Idempotency, Preview
from dibs.control.logs import Logs
from dibs.control.loop import ControlLoop
from dibs.control.queries import Queries
from dibs.control.queue_service import QueueService
from dibs.control.specs import Draft, draft_retry, draft_submission
from dibs.model.errors import DibsError, Invalid, NotFound, TooLarge, WrongState
from dibs.model.job import Job, JobFilter
from dibs.model.limits import MAX_BATCH_JOBS
from dibs.model.people import Caller
from dibs.model.states import ENDED, Status
from dibs.model.submission import JobOptions, Submission
from dibs.model.text import check_name, quote

# Most jobs stop at once, and whoever cancelled one may want to delete or retry it next.
_CANCEL_PATIENCE_SECONDS = 1.0
_PURGE_AT_A_TIME = 2000


class Submitted(Struct, frozen=True):
    result: Job | Preview
    warnings: tuple[str, ...] = ()


class Service:
    def __init__(self, loop: ControlLoop, config_root: str) -> None:
        self._loop, self._config_root = loop, config_root
        self.queries = Queries(loop)
        self.queues = QueueService(loop)
        self.logs = Logs(self.queries, loop.backend.files)

    async def submit(self, caller: Caller, submission: Submission, key: str | None) -> Submitted:
        once = _idempotency(key, submission)
        try:
            draft = await self._draft(submission)
        except DibsError:
            # Its config may be gone by the time that a request is repeated.
            if once and (earlier := admission.find_repeated(self._loop.state, caller, once, 1)):
                return Submitted(earlier[0])
            raise
        return await self._admit(caller, draft, once)

    async def submit_batch(
        self, caller: Caller, submissions: Sequence[Submission], key: str | None
    ) -> list[Job]:
        if len(submissions) > MAX_BATCH_JOBS:
            raise TooLarge(f"a batch may hold {MAX_BATCH_JOBS:,} jobs, not {len(submissions):,}")
        if not submissions:
            raise Invalid("the batch is empty")
        settings = self._loop.state.settings

        def draft(nth: int, submission: Submission) -> Draft:
            try:
                if submission.no_wait or submission.dry_run:
                    raise Invalid("no_wait and dry_run are for single jobs")
                return draft_submission(submission, settings, self._config_root)
            except DibsError as error:
                raise type(error)(f"jobs[{nth}]: {error}") from None

        drafts = await asyncio.to_thread(lambda: [draft(*pair) for pair in enumerate(submissions)])
        once = _idempotency(key, submissions)
        return await self._loop.do(lambda state: admission.admit(state, caller, drafts, once))

    async def retry(
        self, caller: Caller, job: Job, options: JobOptions, key: str | None
    ) -> Submitted:
        if job.status not in (Status.FAILED, Status.CANCELLED):
            raise WrongState(
                f"job {job.id} is {job.status}, and only a failed or cancelled job can be retried"
            )
        with self._loop.store.read() as reader:
            payload = reader.payload(job.payload_digest)
        draft = draft_retry(job, payload, options, self._loop.state.settings)
        return await self._admit(caller, draft, _idempotency(key, (job.id, options)))

    async def cancel(self, caller: Caller, job_ids: Sequence[str]) -> list[Job]:
        jobs = await self._loop.do(
            lambda state: actions.cancel(
                state, caller, [actions.require(state, job_id) for job_id in dict.fromkeys(job_ids)]
            )
        )
        return await self._after_stopping(jobs)

    async def cancel_own(self, caller: Caller, statuses: frozenset[Status]) -> list[Job]:
        jobs = await self._loop.do(
            lambda state: actions.cancel(
                state,
                caller,
                [j for j in state.jobs.values() if j.user_id == caller.id and j.status in statuses],
            )
        )
        return await self._after_stopping(jobs)

    async def cancel_waiting(self, caller: Caller, job_id: str) -> Job:
        return await self._loop.do(lambda state: actions.cancel_waiting(state, caller, job_id))

    async def set_held(self, caller: Caller, job_id: str, held: bool) -> Job:
        return await self._loop.do(lambda state: actions.set_held(state, caller, job_id, held))

    async def set_priority(
        self, caller: Caller, job_id: str, priority: int | None
    ) -> tuple[Job, int]:
        return await self._loop.do(
            lambda state: actions.set_priority(state, caller, job_id, priority)
        )

    async def delete(self, job_id: str) -> Job:
        return await self._loop.do(lambda state: actions.delete(state, job_id))

    async def purge(
        self, caller: Caller, statuses: frozenset[Status], older_than: float | None, own: bool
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
            deleted += await self._purge(caller, chosen)
            if len(chosen) < _PURGE_AT_A_TIME:
                return deleted

    async def change_settings(self, values: Mapping[str, object]) -> None:
        await self._loop.do(lambda state: actions.change_settings(state, values))

    async def reset_setting(self, name: str) -> None:
        await self._loop.do(lambda state: actions.reset_setting(state, name))

    async def process(self) -> list[str]:
        return await self._loop.do(actions.process)

    async def named_config(self, name: str) -> configs.TrainingConfig:
        def load() -> configs.TrainingConfig:
            text = configs.read_text(configs.find_named(self._config_root, name))
            return configs.TrainingConfig(text, f"the config {quote(name)}")

        return await asyncio.to_thread(load)

    async def validate_config(self, caller: Caller, name: str) -> tuple[list[str], list[str]]:
        """The errors and the warnings that submitting it would give."""
        try:
            draft = await self._draft(Submission(config_name=name))
        except NotFound:
            raise
        except DibsError as error:
            return [str(error)], []
        try:
            admission.preview(self._loop.state, caller, draft)
        except DibsError as error:  # the config is sound, and this machine is too small for it
            return [], [*draft.warnings, str(error)]
        return [], list(draft.warnings)

    async def _draft(self, submission: Submission) -> Draft:
        arguments = submission, self._loop.state.settings, self._config_root
        if submission.config_name is None:
            return draft_submission(*arguments)
        return await asyncio.to_thread(draft_submission, *arguments)

    async def _admit(self, caller: Caller, draft: Draft, once: Idempotency | None) -> Submitted:
        warnings = draft.warnings
        if draft.gpus_unstated and not draft.spec.request.gpus and self.queries.node.devices:
            warnings += ("the job gets no GPUs, since it asked for none; --gpus 1 asks for one",)
        if draft.dry_run:
            return Submitted(admission.preview(self._loop.state, caller, draft), warnings)
        jobs = await self._loop.do(lambda state: admission.admit(state, caller, [draft], once))
        return Submitted(jobs[0], warnings)

    async def _purge(self, caller: Caller, chosen: Sequence[Job]) -> int:
        return await self._loop.do(lambda state: actions.purge(state, caller, chosen))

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


def _idempotency(key: str | None, request: object) -> Idempotency | None:
    if key is None:
        return None
    digest = hashlib.sha256(json.encode(request, order="sorted")).hexdigest()[:32]
    return Idempotency(check_name("the Idempotency-Key", key), digest)
