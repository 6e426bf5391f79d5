"""Questions about jobs and the server, answered from memory and from the store."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting import bookings
from dibs.control.execution import advance_bookings
from dibs.control.jobs import restore_holds, results
from dibs.control.jobs.actions import no_such_job
from dibs.control.jobs.approvals import Question, question_about, why_blocked
from dibs.control.loop.runner import ControlLoop
from dibs.control.nodes import node_status
from dibs.control.nodes.node_status import Gpu, local_gpus
from dibs.control.permissions import (
    JobAccess,
    job_access,
    may_see,
    readable,
    sees_jobs_of,
    visibility_scope,
)
from dibs.control.policy import start_checks
from dibs.control.services.forecasts import Forecasts
from dibs.control.services.queue_order import first_in_order
from dibs.control.state.bulk.reasons import why_withheld
from dibs.control.state.census import JobKind, count_by_status
from dibs.control.state.sched_jobs import start_check_key
from dibs.model.errors import Invalid
from dibs.model.job import Event, JobFilter, JobRecord
from dibs.model.node import Node
from dibs.model.people import User
from dibs.model.reasons import Basis, Forecast, Reason
from dibs.model.resources import Target
from dibs.model.settings import ShownSettings, show_settings
from dibs.model.size_limits import MAX_PAGE_ROWS
from dibs.model.states import ENDED, Status
from dibs.model.text import quote
from dibs.store.reader import Reader

_WAITS_AVERAGED = 1000
_FORECAST_PATIENCE_SECONDS = 1.0
_LISTING_PATIENCE_SECONDS = 0.03
_FEW_JOBS = 100
# A wait for many jobs gathers their ends for this long, so that it is not answered for each.
_GATHERING_SECONDS = 0.5

T = TypeVar("T")


class WaitStatus(Struct, frozen=True):
    """Why and for how long a job waits. Only a pending job has a position other than 0."""

    position: int = 0
    rank: int | None = None
    reason: Reason | None = None
    forecast: Forecast | None = None
    wait_seconds: float | None = None
    is_unforecast: bool = False  # it came after the last forecast, or that was cut short


class Overview(Struct, frozen=True):
    """The figures of the server's status. "Here" is the server's own machine."""

    settings: ShownSettings
    by_status: dict[Status, int]
    by_user: dict[int, int]
    mean_wait: float | None
    node: Node
    gpus: list[Gpu]
    running_here: int
    pending_here: int
    unwatched: list[str]
    running_in_cloud: int
    pending_in_cloud: int


class Queries:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        self._forecasts = Forecasts(loop)
        self._questions: tuple[int, dict[str, Question | None]] = -1, {}  # as of a version

    @property
    def settings(self) -> ShownSettings:
        return show_settings(self._loop.state.settings, self.node.cores)

    @property
    def node(self) -> Node:
        return self._loop.state.fleet.local

    def job(self, job_id: str) -> JobRecord:
        job = self._loop.state.find(job_id) if re.fullmatch("[0-9a-f]{8}", job_id) else None
        if job is None:
            raise no_such_job(job_id)
        return job

    def readable(self, caller: User, job_id: str) -> JobRecord:
        return readable(caller, self.job(job_id))

    def wait_status(self, job: JobRecord) -> WaitStatus:
        """Returns the job's place in the backlog, why it waits, and when it should start."""
        state = self._loop.state
        scheduler = state.scheduler
        if state.bulk.underway and (due := why_withheld(job, state.bulk.due_to(job.id))):
            if job.id not in scheduler.waiting:
                return WaitStatus(reason=due)
            return WaitStatus(scheduler.position(job.id), scheduler.rank(job.id), due)
        if approval := state.approvals.get(job.approval_id or 0):
            asked, level = self.question_about(job), approval.approver_level
            assert asked is not None
            why = why_blocked(approval.reason, level, asked.summary, asked.reference)
            return WaitStatus(reason=why)
        if job.status is not Status.PENDING or job.id not in scheduler.waiting:
            return WaitStatus()
        place = scheduler.position(job.id), scheduler.rank(job.id)
        if held := restore_holds.why_held(state, job):
            return WaitStatus(*place, held)
        is_kept_back = job.waiting_since is None and not job.held
        if is_kept_back and (unmet := state.prerequisites.blocker(job)):
            earliest = unmet.numbers.get("earliest")
            wait = earliest and max(0.0, round(earliest - state.clock.wall(), 1))
            forecast = None if wait is None else Forecast(state.now() + wait, Basis.CLOCK)
            return WaitStatus(*place, advance_bookings.describe(state, job, unmet), forecast, wait)
        deferred = state.deferred.get(start_check_key(job)) if state.deferred else None
        blocker = deferred[1] if deferred else start_checks.lasting_blocker(state, job)
        if blocker and not job.held:
            return WaitStatus(*place, blocker)
        forecast = None if job.held else self._forecasts.of(job.id)
        wait = max(0.0, round(forecast.starts_at - state.now(), 1)) if forecast else None
        reason = results.why_waiting(state, job, scheduler.explain(job.id, state.now()))
        reason = bookings.reworded(job.spec, reason)
        return WaitStatus(*place, reason, forecast, wait, not self._forecasts.covers(job.id))

    def place_in_line(self, job: JobRecord) -> WaitStatus:
        """Returns only the job's place in the backlog, which costs far less than its reason."""
        scheduler = self._loop.state.scheduler
        if job.id not in scheduler.waiting:
            return self.wait_status(job)
        return WaitStatus(scheduler.position(job.id), scheduler.rank(job.id))

    def question_about(self, job: JobRecord) -> Question | None:
        """Returns what approvers are asked. A sweep is added up once, however many jobs show it."""
        if self._questions[0] != self._loop.version:
            self._questions = self._loop.version, {}
        known, key = self._questions[1], job.group_id or job.id
        if key not in known:
            known[key] = question_about(self._loop.state, job)
        return known[key]

    async def await_forecast(self) -> None:
        """Waits up to a second for a fresh forecast, for a caller who asked about one job."""
        await self._forecasts.refresh(_FORECAST_PATIENCE_SECONDS)

    async def nudge_forecast(self) -> None:
        """Starts a fresh forecast for a listing, and waits briefly for it if jobs are few."""
        if self._forecasts.stands_in_rush():
            return
        short = len(self._loop.state.jobs) <= _FEW_JOBS
        await self._forecasts.refresh(_LISTING_PATIENCE_SECONDS if short else 0)

    def events_of(self, job: JobRecord) -> list[Event]:
        with self._loop.store.read() as reader:
            return reader.events(job)

    def why_unwatched(self, job: JobRecord) -> str | None:
        """Returns why dibs cannot watch a job that may be running, and costing money in a cloud."""
        state = self._loop.state
        if not ((attempt := job.running_attempt) and attempt.remote):
            return node_status.why_job_unreachable(state, job)
        return attempt.remote.trouble if state.backends.cloud else start_checks.NO_PROVIDER

    def require_user(self, user_id: int) -> None:
        self._loop.state.directory.user(user_id)

    def has_gpus(self) -> bool:
        return any(node.devices for node in self._loop.state.scheduler.nodes.values())

    def job_access(self, caller: User, job: JobRecord) -> JobAccess:
        return job_access(caller, job, self._loop.state.settings)

    def may_see(self, caller: User, job: JobRecord) -> bool:
        return may_see(caller, job, self._loop.state.settings)

    async def unfinished(
        self,
        caller: User,
        wanted: Callable[[JobKind], object],
        most: int,
        folded: bool = False,
        among: Container[str] | None = None,
    ) -> list[JobRecord]:
        """Returns what `first_in_order` does, of the jobs that the caller may see."""
        state = self._loop.state

        def is_listed(kind: JobKind) -> object:
            return wanted(kind) and sees_jobs_of(caller, kind.user_id, kind.team, state.settings)

        return await first_in_order(state, is_listed, most, folded, among)

    def count_unfinished(self, wanted: Callable[[JobKind], object]) -> dict[Status, int]:
        kinds = self._loop.state.census.kinds.items()
        return count_by_status({kind: jobs for kind, jobs in kinds if wanted(kind)})

    def count_waiting(self, group_id: str) -> int:
        counts = count_by_status(self._loop.state.census.kinds_in(group_id))
        return counts[Status.PENDING] + counts[Status.BLOCKED]

    def running_here(self) -> int:
        return len(self._loop.state.scheduler.jobs_on(self.node.name))

    def pending_and_running(self) -> tuple[int, int]:
        scheduler = self._loop.state.scheduler
        return len(scheduler.waiting), len(scheduler.running)

    async def page(
        self, caller: User, wanted: JobFilter, limit: int, offset: int, newest: bool = True
    ) -> tuple[list[JobRecord], int]:
        """Returns a page of the stored jobs that match, and how many match in all."""
        wanted = await self._for_page(caller, wanted, limit, offset)
        return await self.read(lambda r: (r.jobs(wanted, limit, offset, newest), r.count(wanted)))

    async def uncounted_page(
        self, caller: User, wanted: JobFilter, limit: int, offset: int, newest: bool
    ) -> list[JobRecord]:
        wanted = await self._for_page(caller, wanted, limit, offset)
        return await self.read(lambda reader: reader.jobs(wanted, limit, offset, newest))

    async def _for_page(
        self, caller: User, wanted: JobFilter, limit: int, offset: int
    ) -> JobFilter:
        check_page(limit, offset)
        await self.nudge_forecast()
        return replace(wanted, within=visibility_scope(caller, self._loop.state.settings))

    async def rows_in_queue_order(self, caller: User, limit: int) -> list[JobRecord]:
        """Returns up to `limit` running jobs, and as many waiting ones, of each group its first."""
        check_page(limit, 0)
        await self.nudge_forecast()
        jobs = await self.unfinished(caller, lambda kind: kind.status is Status.RUNNING, limit)
        jobs += await self.unfinished(
            caller, lambda kind: kind.status is not Status.RUNNING, limit, folded=True
        )
        return list({job.id: job for job in jobs}.values())

    async def page_in_queue_order(
        self, caller: User, statuses: frozenset[Status], limit: int, offset: int
    ) -> list[JobRecord]:
        """Returns a page of the unfinished jobs in their order, then the ended, newest first."""
        check_page(limit, offset)
        await self.nudge_forecast()
        within = visibility_scope(caller, self._loop.state.settings)
        live = await self.unfinished(caller, lambda kind: kind.status in statuses, offset + limit)
        jobs = {job.id: job for job in live[offset:]}
        if statuses & ENDED and len(jobs) < limit:
            ended, room = JobFilter(statuses=statuses & ENDED, within=within), limit - len(jobs)
            more = await self.read(lambda r: r.jobs(ended, room, max(0, offset - len(live))))
            jobs |= {job.id: job for job in more}
        return list(jobs.values())

    async def overview(self, caller: User) -> Overview:
        mean_wait = await self.read(lambda reader: reader.mean_wait(_WAITS_AVERAGED))
        state = self._loop.state
        counts, by_user, unwatched = Counter[tuple[Target, Status]](), Counter[int](), list[str]()
        for kind, jobs in state.census.kinds.items():
            counts[kind.target, kind.status] += len(jobs)
            if sees_jobs_of(caller, kind.user_id, kind.team, state.settings):
                by_user[kind.user_id] += len(jobs)
                if kind.target is Target.CLOUD and kind.status is Status.RUNNING:
                    unwatched += (job.id for job in jobs.values() if self.why_unwatched(job))
        return Overview(
            settings=self.settings,
            by_status=state.census.by_status(),
            by_user=by_user,
            mean_wait=mean_wait,
            node=self.node,
            gpus=local_gpus(self._loop.state, caller),
            running_here=self.running_here(),
            pending_here=sum(counts[t, Status.PENDING] for t in (Target.AUTO, Target.LOCAL)),
            unwatched=unwatched,
            running_in_cloud=counts[Target.CLOUD, Status.RUNNING],
            pending_in_cloud=counts[Target.CLOUD, Status.PENDING],
        )

    async def wait(
        self, job_id: str, until: Callable[[JobRecord], bool], seconds: float
    ) -> JobRecord:
        """Returns the job once it meets the condition or has ended, or when the time is up."""
        with self._loop.watching(job_id) as changed, suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not ((job := self.job(job_id)).ended or until(job)):
                    await changed.wait()
                    changed.clear()
                return job
        return self.job(job_id)

    async def await_end(self, job_id: str, deadline: float) -> bool:
        """Returns whether the job has ended or gone by the deadline, on the monotonic clock."""
        with self._loop.watching(job_id) as changed, suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                while job_id in self._loop.state.jobs:
                    await changed.wait()
                    changed.clear()
        return job_id not in self._loop.state.jobs

    async def await_ends(self, caller: User, job_ids: list[str], seconds: float) -> list[str]:
        """Returns which of the caller's own jobs are unfinished, soon after the first has ended."""

        def unfinished() -> list[str]:
            jobs = map(self._loop.state.jobs.get, job_ids)
            return [job.id for job in jobs if job and job.user_id == caller.id]

        deadline, awaited = time.monotonic() + seconds, unfinished()
        if awaited[:1] != job_ids[:1] or await self.await_end(job_ids[0], deadline):
            deadline = min(deadline, time.monotonic() + _GATHERING_SECONDS)
            while (awaited := unfinished()) and await self.await_end(awaited[-1], deadline):
                pass
        return unfinished()

    async def read(self, question: Callable[[Reader], T]) -> T:
        """Asks the store a question in a thread, since that may take long."""

        def ask() -> T:
            with self._loop.store.read() as reader:
                return question(reader)

        return await asyncio.to_thread(ask)


def check_page(limit: int, offset: int) -> None:
    if not 1 <= limit <= MAX_PAGE_ROWS:
        raise Invalid(f"limit must be from 1 to {MAX_PAGE_ROWS}, not {quote(limit)}")
    if not 0 <= offset < 2**53:
        raise Invalid(f"offset must be 0 or more, and less than 2^53, not {quote(offset)}")
