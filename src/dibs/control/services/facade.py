"""`Service`, the one object through which the API reaches every use case."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from dibs.control.jobs import actions, lookup, outcomes
from dibs.control.jobs.outcomes import GroupResult, JobResult, Unreported
from dibs.control.jobs.staging import Prepared
from dibs.control.loop.runner import ControlLoop
from dibs.control.services.dashboard.gpu_history import GpuHistory
from dibs.control.services.dashboard.job_search import Listings
from dibs.control.services.dashboard.timeline import UsageCharts
from dibs.control.services.group_queries import GroupQueries
from dibs.control.services.history import HistoryQueries
from dibs.control.services.jobs.edits import Editing
from dibs.control.services.jobs.retries import Retries
from dibs.control.services.jobs.submissions import Submissions
from dibs.control.services.log_retention import LogRetention
from dibs.control.services.logs import Logs
from dibs.control.services.metrics import MetricsSnapshot, take_snapshot
from dibs.control.services.notifications import NotificationService
from dibs.control.services.people.service import PeopleService
from dibs.control.services.queries import Queries
from dibs.control.services.queues import QueueService
from dibs.control.services.snapshots import SnapshotUpkeep
from dibs.control.services.streams.service import StreamService
from dibs.control.services.sweep_tables import SweepTables
from dibs.control.state.bulk import steps
from dibs.control.state.bulk.steps import Steps, between_turns, map_in_steps
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.model.errors import Invalid, NoRoom, NotFound, Unauthenticated, Unavailable, WrongState
from dibs.model.group import GroupRef
from dibs.model.job import JobFilter, JobRecord
from dibs.model.people import Level, User
from dibs.model.states import ENDED, Status
from dibs.model.text import plural
from dibs.store.reader import Reader

# A cancel waits this long for its jobs to stop. Most stop at once, and their owner may want to
# delete or retry them next.
_CANCEL_PATIENCE_SECONDS = 1.0

P = ParamSpec("P")
T = TypeVar("T")
UseCase = Callable[Concatenate[State, User, P], T]
Query = Callable[Concatenate[StateView, User, P], T]


class Dashboard:
    """The services that only the dashboard uses."""

    def __init__(self, loop: ControlLoop, queries: Queries, groups: GroupQueries) -> None:
        self.changes = loop.changes
        self.listings = Listings(loop, queries, groups)
        self.usage_charts = UsageCharts(loop, queries)
        self.gpu_history = GpuHistory(loop)


class Service:
    def __init__(self, loop: ControlLoop, config_root: str) -> None:
        self._loop = loop
        self.queries = Queries(loop)
        self.groups = GroupQueries(loop, self.queries)
        self.sweep_tables = SweepTables(loop, self.queries)
        self.notifications = NotificationService(loop)
        self.submissions = Submissions(loop, self.queries, self.notifications, config_root)
        self.retries = Retries(loop, self.queries, self.submissions)
        self.editing = Editing(loop, self.queries, self.submissions)
        self.queues = QueueService(loop)
        self.serve_worker = loop.backends.workers.serve
        self.streams = StreamService(loop)
        self.snapshots = SnapshotUpkeep(loop)
        self.require_ready, self.catch_up = loop.require_ready, loop.catch_up
        self.history = HistoryQueries(loop, self.queries)
        self.dashboard = Dashboard(loop, self.queries, self.groups)
        self.logs = Logs(self.queries, loop.backends.files)
        self.log_retention = LogRetention(loop, self.logs.is_being_read)
        self.people = PeopleService(loop)

    async def do(
        self, use_case: UseCase[P, T], caller: User, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs a use case in a turn, and returns once what it changed is committed."""
        return await self._loop.do(lambda state: use_case(state, caller, *args, **kwargs))

    async def do_in_steps(
        self,
        use_case: Query[P, Steps[Prepared[T]]],
        caller: User,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Runs a use case that may have too many jobs to check in one turn."""
        return await self._loop.do_in_steps(lambda state: use_case(state, caller, *args, **kwargs))

    def ask(self, use_case: Query[P, T], caller: User, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a use case that changes nothing, at once and outside any turn."""
        return use_case(self._loop.state, caller, *args, **kwargs)

    def metrics_snapshot(self) -> MetricsSnapshot:
        return take_snapshot(self._loop.state, self._loop.counters)

    async def hear_from_cloud(self, headers: Mapping[str, str], body: bytes) -> None:
        """Passes a webhook from the cloud provider to its back end."""
        if (cloud := self._loop.backends.cloud) is None:
            raise Unauthenticated(
                "this server has no cloud provider whose signature it could check"
            )
        await cloud.take_webhook(headers, body)

    async def cancel(self, caller: User, targets: Sequence[str | GroupRef]) -> list[JobRecord]:
        jobs = await self.do(actions.cancel_named, caller, targets, self._loop.is_held_up())
        return await self._after_stopping(jobs)

    async def cancel_all(
        self, caller: User, statuses: frozenset[Status], owner_id: int | None
    ) -> list[JobRecord]:
        jobs = await self.do(
            actions.cancel_all, caller, statuses, owner_id, self._loop.is_held_up()
        )
        return await self._after_stopping(jobs)

    async def result_of(self, caller: User, name: str) -> JobResult | GroupResult:
        """Returns how a job stands, or a group once all of its jobs have been added."""
        its_id = self.ask(lookup.id_to_await, caller, name)
        await self._loop.await_admitted(lambda admission: admission.group_id == its_id)
        return await outcomes.result_of(self.queries.read, its_id)

    async def unreported(self, caller: User) -> Unreported:
        """Returns what `wait --all` is to await, once all the caller's jobs have been added."""
        await self._loop.await_admitted(lambda admission: admission.user_id == caller.id)
        return await self.ask(outcomes.unreported, caller, self.queries.read)

    def purgeable(self, statuses: frozenset[Status], older_than: float | None) -> JobFilter:
        """Returns the filter for the jobs, of any user, that a purge with these options means."""
        if Status.RUNNING in statuses:
            raise Invalid("running jobs cannot be purged; cancel them first")
        if older_than is None:
            return JobFilter(statuses=statuses)
        ended_before = self._loop.state.clock.wall() - older_than
        return JobFilter(statuses=statuses & ENDED, ended_before=ended_before)

    async def count_others(self, caller: User, wanted: JobFilter) -> int:
        """Counts other people's jobs that match, if the caller is an admin and could take them."""
        if caller.level is not Level.ADMIN:
            return 0
        own = replace(wanted, user_id=caller.id)
        return await self.queries.read(lambda reader: reader.count(wanted) - reader.count(own))

    async def delete_group(self, caller: User, group: GroupRef) -> int:
        if unfinished := await self.do(actions.unfinished_of, caller, group):
            raise WrongState(
                f"{group.id} has {plural(len(unfinished), 'unfinished job')}; cancel it before you "
                "delete it"
            )
        if unfetched := await self.count_unfetched(JobFilter(group_id=group.id)):
            raise WrongState(
                f"what {plural(unfetched, 'job')} of {group.id} wrote has not been fetched; run "
                f"`dibs fetch {group.id}` or `dibs discard {group.id}` first"
            )
        return await self.purge(caller, JobFilter(group_id=group.id, statuses=ENDED))

    async def purge(self, caller: User, wanted: JobFilter) -> int:
        """Deletes jobs in portions, so that a long history does not hold up the queue."""
        numbers = await self.queries.read(lambda reader: reader.numbers(wanted))
        deleted, done, portion = 0, 0, steps.SLICE_JOBS
        while done < len(numbers):
            due = numbers[done : done + portion]
            jobs = await self.queries.read(partial(Reader.numbered, numbers=due))
            # One that was waiting may have started, or ended, since it was listed.
            chosen = [job for job in jobs if job.status in (wanted.statuses or {*Status})]
            try:
                deleted += await self.do(actions.purge, caller, chosen)
            except Unavailable as error:
                if len(due) <= 1 or not isinstance(error, NoRoom):
                    left = plural(len(numbers) - done, "job")
                    raise type(error)(f"{error}; {left} not deleted yet") from None
                portion = len(due) // 2  # even deleting takes room, until it is committed
            else:
                done += len(due)
        return deleted

    async def count_unfetched(self, wanted: JobFilter) -> int:
        """Counts the jobs that match, and that a purge spares for what they wrote."""
        state = self._loop.state
        ids = {tree.job_id for tree in state.trees.held.values() if tree.is_unfetched}
        if not ids:
            return 0
        return await self.queries.read(lambda reader: reader.count_among(sorted(ids), wanted))

    async def _after_stopping(self, jobs: Sequence[JobRecord]) -> list[JobRecord]:
        """Waits briefly for cancelled jobs to stop, and returns them as they then are."""
        # A client that cancels jobs one by one must reach the next before the cancel pause ends.
        settle = self._loop.state.settings.cancel_settle_seconds
        patience = min(_CANCEL_PATIENCE_SECONDS, settle / 2) if settle else _CANCEL_PATIENCE_SECONDS

        async def stopped(job: JobRecord) -> JobRecord:
            try:
                return await self.queries.wait(job.id, lambda _: False, patience)
            except NotFound:
                return job

        running = [job for job in jobs if job.status not in ENDED]
        latest = {job.id: job for job in await asyncio.gather(*map(stopped, running))}
        return await between_turns(map_in_steps(jobs, lambda job: latest.get(job.id, job)))
