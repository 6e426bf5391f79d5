"""The live state: unfinished jobs, the scheduler, and what is waiting to be committed."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from dibs.backends.protocol import Backends
from dibs.control.state.bulk.changes import BulkChanges
from dibs.control.state.bulk.steps import SLICE_JOBS, is_large
from dibs.control.state.cancel_pause import CancelPause
from dibs.control.state.census import JobCensus
from dibs.control.state.clock import Clock, steady_anchor
from dibs.control.state.closures import Closures
from dibs.control.state.effects import (
    ConfigureBackends,
    Effect,
    EraseFiles,
    RetimeReplica,
    StopReplica,
)
from dibs.control.state.fleet import Fleet
from dibs.control.state.gpu_findings import GpuFindings
from dibs.control.state.job_errors import JobError, blaming, is_outage, log_cause, plain_spec
from dibs.control.state.outbox import Outbox
from dibs.control.state.prerequisites.dependents import Dependents
from dibs.control.state.prerequisites.namesakes import Namesakes
from dibs.control.state.prerequisites.tracking import MemberIds, Prerequisites
from dibs.control.state.records import Records
from dibs.control.state.sched_jobs import sched_job_of, start_check_key
from dibs.control.state.spending import Spending
from dibs.control.state.trees import Trees
from dibs.control.state.usage import HALF_LIVES_REMEMBERED, recent_use, usage_so_far
from dibs.control.state.user_directory import Directory
from dibs.model.accounting import AuditEntry, StrayPrediction
from dibs.model.approvals import Approval, ApprovalStatus, Rule
from dibs.model.backend_messages import AttemptRef
from dibs.model.bulk_changes import LimitEach, RescheduleEach
from dibs.model.errors import Invalid
from dibs.model.job import (
    SYSTEM,
    UNREADABLE,
    Event,
    JobFilter,
    JobRecord,
    Payload,
    Replica,
    live_refs,
)
from dibs.model.job_numbers import scrambled_id
from dibs.model.node import GpuHealth, Place
from dibs.model.people import User
from dibs.model.queue import BUILT_IN, SyncedQueues, Tree
from dibs.model.queue_colours import with_colours
from dibs.model.reasons import Reason
from dibs.model.restores import HOLD_RECORD, SUCCESSORS
from dibs.model.settings import Settings, restore_settings
from dibs.model.states import UNFINISHED, Outcome, Status
from dibs.model.transaction import Changes
from dibs.model.workers import Worker
from dibs.scheduler import messages
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import Slot
from dibs.store import Store


class QueueSync(Struct):
    """How far the server has got in taking its queues from a cluster."""

    source: SyncedQueues | None = None
    troubles: dict[str, str] = {}  # why a queue is not as the cluster states it
    awaited: list[str] = []  # jobs whose end may change that


class Successors(Struct):
    """The waiting jobs that keepers may start by themselves, and whether that pays."""

    offered: dict[str, str]  # each one's handle, by its id, in order; only this is stored
    is_settled: bool = False  # a turn has withdrawn the offers that were loaded
    may_offer: bool = True
    review_at: float = -math.inf  # until then, a turn may leave the successors out
    basis: object = None  # what their launches depend on, apart from their jobs
    streak: int = 0  # how many short jobs have completed lately
    last_short: JobRecord | None = None
    last_short_at: float = -math.inf


class State:
    """All that a turn may change. Code that only reads takes a `StateView`."""

    def __init__(
        self,
        store: Store,
        backends: Backends,
        clock: Clock,
        configured: Mapping[str, Any],
        cancel_pause: CancelPause,
        unloadable: Mapping[str, str],
    ) -> None:
        """Loads from the store. `configured` holds the settings from the server's own options.

        A JobError names the jobs that cannot be loaded. Given as `unloadable`, they are failed.
        """
        self.store, self.backends, self.clock = store, backends, clock
        self.configured, self.cancel_pause = configured, cancel_pause
        self.changes = Changes()
        self.effects: list[Effect] = []  # to run once the changes are committed
        with store.read() as reader:
            self._meta = reader.meta()
            self.queues: Tree = {**BUILT_IN, **reader.queues()}
            unfinished = reader.jobs(JobFilter(statuses=UNFINISHED), newest=False)
            self.directory = Directory(reader, lambda: self.changes, lambda: self.settings)
            self.rules = Records("rule", Rule, reader, lambda: self.changes)
            # By handle.
            self.strays = Records("stray", StrayPrediction, reader, lambda: self.changes)
            self.workers = Records("worker", Worker, reader, lambda: self.changes)  # by id
            self.gpu_health = Records("gpu", GpuHealth, reader, lambda: self.changes)  # by UUID
            # By user: the number of the last job whose end a `wait --all` has reported.
            self.reported = Records("reported", int, reader, lambda: self.changes)
            self.restore_holds = Records(HOLD_RECORD, str, reader, lambda: self.changes)  # by job
            # By group: the payloads of URLs that its completed jobs keep, by the job's number.
            self.kept_urls = Records("kept_urls", dict[int, str], reader, lambda: self.changes)
            self.closures = Closures(self, reader, lambda: self.changes)
            self.trees = Trees(self, reader, lambda: self.changes)
            self.outbox = Outbox(reader, lambda: self.changes)
            self.bulk = BulkChanges(store, reader, lambda: self.changes)
            self.spending = Spending(self, reader, lambda: self.changes)
            # The pending approvals, oldest first.
            self.approvals = {a.id: a for a in reversed(reader.approvals(ApprovalStatus.PENDING))}
            self.last_number = max(reader.last_job_number(), self._meta.get("last_job_number", 0))
        latest = max((job.waiting_since or 0.0 for job in unfinished), default=0.0)
        anchor = self.remember("clock", steady_anchor(clock, self._meta.get("clock"), latest))
        self._clock_offset: float = anchor["offset"]

        self.queue_colours: dict[str, int] = with_colours(
            self.queues, self._meta.get("queue_colours", {})
        )
        # Deleted jobs whose files, which hold secrets, are still to go; with their attempts.
        self.unerased: dict[str, int] = self._meta.get("unerased", {})
        # The job, host and home of each attempt that another server's keepers have, by handle.
        self.foreign_attempts: dict[str, dict[str, str]] = self._meta.get("elsewhere", {})
        # The jobs that failed under the first release, whose logs are yet to be read for the cause.
        self.unread_failures: list[str] = self._meta.get("unread_failures", [])
        self.stored_settings = restore_settings(self._meta.get("settings", {}))
        # The defaults that this database was made under, where a later release has others.
        self.kept_defaults: dict[str, Any] = self._meta.get("kept_defaults", {})
        self.settings: Settings = Settings(
            **{**self.kept_defaults, **configured, **self.stored_settings}
        )
        self.scheduler = Scheduler(self.settings, SLICE_JOBS)
        self.scheduler.apply(messages.SetQueues(self.queues))
        self.bulk.attach(self.scheduler)
        self.jobs: dict[str, JobRecord] = {}  # the unfinished ones
        self.fleet = Fleet(self, self.scheduler, self.workers, self.gpu_health, self.reschedule_all)
        self.queue_sync = QueueSync()
        self.successors = Successors(dict(self._meta.get(SUCCESSORS) or {}))
        self.gpu_findings = GpuFindings()
        self.next_notice_end = -math.inf  # when an evicted job with a terminal is due its stop
        self._paused: set[int] = set()

        # Kinds of pending job that the start checks keep from starting: one of each, and why.
        self.deferred: dict[object, tuple[JobRecord, Reason]] = {}
        self.prerequisites = Prerequisites(clock, Namesakes(self.jobs), Dependents(self.jobs))
        self.blamed = dict(unloadable)  # the cause for each job that the next turn fails, by id
        self._load_jobs(unfinished)
        self._resume_limit_changes()
        self.census = JobCensus(unfinished, self.store)
        for group_id in {kind.group_id for kind in self.census.kinds if kind.group_id}:
            if is_large(len(self.unfinished_ids(group_id))):
                self.count_members(group_id)  # now, rather than in a turn that others wait for
        self.closures.publish(self.scheduler)
        self._recall_usage()

    def _load_jobs(self, unfinished: list[JobRecord]) -> None:
        causes: dict[str, str] = {}
        for job in unfinished:
            if job.id in self.blamed:
                job.spec = plain_spec(job)
        # Running jobs count against `max_parallel` before any other is let through.
        running = [job for job in unfinished if job.status is Status.RUNNING]
        for step, jobs in ((self.prerequisites.track, running), (self.reschedule, unfinished)):
            for job in jobs:
                try:
                    if job.spec is UNREADABLE:
                        raise Invalid("what is stored of it cannot be read")
                    step(job)
                except Exception as error:
                    if is_outage(error):
                        raise
                    causes[job.id] = log_cause(job.id, "load", error)
        if causes:
            raise JobError(causes)

    def _resume_limit_changes(self) -> None:
        """Gives each group the `max_parallel` that only some of its jobs have been given so far."""
        for underway in self.bulk.underway.values():
            if isinstance(action := underway.change.action, LimitEach):
                group_id = str(underway.change.group_id)
                self.set_max_parallel(group_id, action.max_parallel)
                for job in self.unfinished_in(group_id):
                    if job.status is Status.PENDING and job.id not in underway.job_ids:
                        self.reschedule(job)

    def now(self) -> float:
        """Returns the time on the steady clock, which no change of the wall clock moves."""
        return self.clock.monotonic() + self._clock_offset

    def remember(self, key: str, value: Any) -> Any:
        if self._meta.get(key) != value:
            self._meta[key] = self.changes.meta[key] = value
        return value

    def next_id(self, kind: str) -> int:
        key = f"last_{kind}_id"
        return int(self.remember(key, self._meta.get(key, 0) + 1))

    def audit(self, actor: User | None, action: str, target: str, detail: str = "") -> None:
        """Adds an entry to the audit trail. Without an actor, it is of what dibs did by itself."""
        name = actor.name if actor else SYSTEM
        self.changes.audit.append(AuditEntry(self.clock.wall(), name, action, target, detail))

    def note_admitted(self, job: JobRecord) -> None:
        if (key := f"{job.user_id} {job.spec.provider}") not in self.directory.admitted_before:
            self.directory.admitted_before.put(key, True)

    def note_approval(self, approval: Approval) -> None:
        self.changes.approvals[approval.id] = self.approvals[approval.id] = approval
        if approval.status is not ApprovalStatus.PENDING:
            del self.approvals[approval.id]

    def set_queues(self, tree: Tree) -> None:
        for name in self.queues.keys() | tree.keys():
            if tree.get(name) != self.queues.get(name):
                self.changes.queues[name] = tree.get(name)
        self.queues = tree
        self.queue_colours = self.remember("queue_colours", with_colours(tree, self.queue_colours))
        self.scheduler.apply(messages.SetQueues(tree))

    def store_settings(self, stored: dict[str, Any]) -> None:
        self.stored_settings = self.remember("settings", stored)
        values = {**self.kept_defaults, **self.configured, **stored}
        before, self.settings = self.settings, Settings(**values)
        self.scheduler.apply(messages.SetSettings(self.settings))
        self.effects.append(ConfigureBackends(self.settings))
        if before.trusted_users != self.settings.trusted_users:
            self.fleet.review_trust()
        has_new_half_life = before.fair_share_half_life != self.settings.fair_share_half_life
        if has_new_half_life or not before.enable_fair_share:
            self._recall_usage()

    def sync_pauses(self) -> None:
        self.cancel_pause.expire(self.now())
        for user_id in self._paused ^ self.cancel_pause.until.keys():
            self.scheduler.apply(messages.SetPaused(user_id, user_id not in self._paused))
        self._paused = set(self.cancel_pause.until)

    def job_id_for(self, number: int) -> str:
        return scrambled_id(self.store.installation, number)

    def find(self, job_id: str) -> JobRecord | None:
        """Returns any job, ended or not, as this turn has left it so far."""
        if job := self.jobs.get(job_id):
            return job
        if any(job.id == job_id for job in self.changes.deleted_jobs):
            return None
        if job := self.changes.job_with_id(job_id):
            return job
        with self.store.read() as reader:
            return reader.job(job_id)

    def find_all(self, job_ids: Sequence[str]) -> list[JobRecord]:
        """Returns those of up to a slice of jobs that `find` would, in the order given."""
        found = {job.id: job for job in self.changes.touched_jobs()}
        found |= {job.id: job for job in map(self.jobs.get, job_ids) if job}
        if missing := [job_id for job_id in job_ids if job_id not in found]:
            with self.store.read() as reader:
                found |= {job.id: job for job in reader.with_ids(missing)}
        for job in self.changes.deleted_jobs:
            found.pop(job.id, None)
        return [found[job_id] for job_id in job_ids if job_id in found]

    def payload(self, job: JobRecord) -> Payload:
        """Reads a job's payload. Payloads are large, so they are not kept in memory."""
        if uncommitted := self.changes.payloads.get(job.payload_digest):
            return json.decode(uncommitted, type=Payload)
        return self.store.payload(job.payload_digest)

    def newest_job_by_queue(self, with_cloud: bool) -> dict[str, str]:
        """Returns the id of a late unfinished job of each queue that has any, as of this turn."""

        found: list[JobRecord] = []
        for kind, jobs in self.census.kinds.items():
            still = (j for j in reversed(jobs.values()) if j.id in self.jobs)
            found += islice((job for job in still if job.spec.queue == kind.queue), 1)
        touched = chain(self.changes.new_jobs.values(), self.changes.changed_jobs.values())
        found += (job for job in touched if job.id in self.jobs)
        found.sort(key=lambda job: job.number)
        return {job.spec.queue: job.id for job in found if with_cloud or not job.spec.cloud}

    def running_jobs(self) -> list[JobRecord]:
        return [self.jobs[job_id] for job_id in self.scheduler.running]

    def unfinished_ids(self, group_id: str) -> MemberIds:
        return self.prerequisites.groups.unfinished(group_id)

    def unfinished_in(self, group_id: str) -> list[JobRecord]:
        return list(map(self.jobs.__getitem__, self.unfinished_ids(group_id)))

    def has_ended(self, group_id: str) -> bool:
        """Whether a group has no unfinished job, and none that is yet to be added."""
        return not (self.unfinished_ids(group_id) or self.bulk.still_to_add(group_id))

    def is_paused(self, user_id: int) -> bool:
        return user_id in self.cancel_pause.until

    def count_members(self, group_id: str) -> Counter[Status]:
        """Counts a group's jobs by status, as of this turn. A retry stands in for its job."""
        return self.census.tallies.count(group_id, self.changes)

    def add(self, job: JobRecord, actor: str, cause: str) -> None:
        self.last_number = max(self.last_number, job.number)
        self.changes.new_jobs[job.number] = job
        self.update(job, "submitted", actor, cause)

    def update(self, job: JobRecord, kind: str, actor: str, cause: str) -> None:
        """Stores a changed job, adds an event to its story, and reschedules it."""
        self.record(job, kind, actor, cause)
        self.reschedule(job)

    def record(self, job: JobRecord, kind: str, actor: str, cause: str) -> None:
        """Stores a job and an event, for a change that the scheduler knows of already."""
        self.touch(job)
        self.changes.events.append((job.number, Event(self.clock.wall(), kind, actor, cause)))

    def delete(self, job: JobRecord) -> None:
        self.changes.deleted_jobs.append(job)
        for tree in self.trees.of(job):
            if tree.job_id == job.id and not self.trees.users_of(tree.line):
                self.trees.put(tree, discarded=True)
        self.unerased[job.id] = len(job.attempts)
        if not (self.effects and isinstance(erase := self.effects[-1], EraseFiles)):
            self.effects.append(erase := EraseFiles([]))
        erase.jobs.append((job.id, len(job.attempts)))
        self.changes.meta["unerased"] = self.unerased
        # A deleted job's number must not be given out again, or its id would be.
        self.remember("last_job_number", self.last_number)

    def note_erased(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            self.unerased.pop(job_id, None)
        self.changes.meta["unerased"] = self.unerased

    def reschedule(self, job: JobRecord) -> None:
        """Tells the scheduler how the job stands."""
        self.spending.track(job)
        may_start = self.prerequisites.track(job)
        if job.spec.snapshot:
            self.trees.track(job)
        if job.spec.booking:
            self.closures.track_booking(job)
        if job.ended:
            self.jobs.pop(job.id, None)
            self.scheduler.apply(messages.Remove(job.id))
            if self.bulk.underway:
                self.bulk.note_end(job, not self.unfinished_ids(job.group_id or ""))
            return
        self.jobs[job.id] = job
        if attempt := job.running_attempt:
            holding = [replica for replica in attempt.parts if not replica.vacated]
            on_nodes = (replica for replica in holding if replica.place is not Place.CLOUD)
            slots = tuple(Slot(self.fleet.node_of(r), r.gpu_uuids, r.gpu_amount) for r in on_nodes)
            evicted_for = attempt.evicted_for if attempt.stopping is Outcome.EVICTED else None
            started, leaving = attempt.started_steady, attempt.stopping is not None
            sched_job = sched_job_of(job)
            if len(holding) < len(attempt.parts):
                sched_job = replace(sched_job, replicas=len(holding))
            # The job cannot be stopped from here, so no other job may count on its end.
            if all(self.is_unreachable(replica) for replica in holding if not replica.end):
                sched_job = replace(sched_job, preemptible=False, time_limit=None)
                leaving, evicted_for = False, None
            self.scheduler.apply(messages.Occupy(sched_job, slots, started, leaving, evicted_for))
        elif job.status is Status.PENDING:
            self._set_waiting(job, may_start)
            sched_job = self.fleet.restrict(job, sched_job_of(job))
            if self.deferred and start_check_key(job) in self.deferred:
                sched_job = replace(sched_job, waiting_since=None)
            self.scheduler.apply(messages.Enqueue(sched_job))

    def reschedule_all(self, jobs: list[JobRecord]) -> None:
        """Reschedules jobs. Of very many, the rest cannot start until later turns have done so."""
        for job in self.bulk.defer_if_large(
            RescheduleEach(), self.bulk.not_yet_due(RescheduleEach(), jobs)
        ):
            with blaming(job.id):
                self.reschedule(job)

    def is_unreachable(self, replica: Replica) -> bool:
        """Returns whether nobody can tell when a stop would reach the replica."""
        return replica.silent or replica.handle in self.foreign_attempts

    def can_retime(self, ref: AttemptRef) -> bool:
        """Returns whether a new time limit would reach the running replica now."""
        backend, is_own = self.backends.at(ref.place), ref.handle not in self.foreign_attempts
        return backend.capabilities.retimes and is_own and backend.is_in_reach(ref)

    def retime_replicas(self, job: JobRecord, seconds: float) -> None:
        """Sends a running job a new time limit, unless it is to be stopped sooner for a closure."""
        if (planned := job.attempts[-1].parts[0].stop_for) and planned.after:
            seconds = min(seconds, planned.after)
        self.effects += [RetimeReplica(ref, seconds) for ref in live_refs(job, job.attempts[-1])]

    def stop_replicas(self, job: JobRecord) -> None:
        """Has a running job's replicas stopped. A foreign one's own server does, on its return."""
        refs = live_refs(job, job.attempts[-1])
        self.effects += [StopReplica(r) for r in refs if r.handle not in self.foreign_attempts]

    def withdraw(self, job: JobRecord) -> None:
        """Takes a waiting job out of every line. `reschedule` puts it back, as it then is."""
        self.spending.forget(job)
        self.prerequisites.withdraw(job)
        self.scheduler.apply(messages.Remove(job.id))

    def set_max_parallel(self, group_id: str, most: int) -> None:
        """Gives a group a new limit. Each of its waiting jobs must then be rescheduled."""
        self.prerequisites.groups.set_limit(group_id, most, self.scheduler.running)

    def stop_waiting(self, job: JobRecord) -> None:
        if job.waiting_since is not None:
            job.waited += max(0.0, self.now() - job.waiting_since)
        job.waiting_since = None

    def _set_waiting(self, job: JobRecord, waiting: bool) -> None:
        if waiting != (job.waiting_since is not None):
            self.stop_waiting(job)
            job.waiting_since = self.now() if waiting else None
            self.touch(job)

    def touch(self, job: JobRecord) -> None:
        """Has a changed job stored, with no event."""
        if job.number not in self.changes.new_jobs:
            self.changes.changed_jobs[job.number] = job

    def _recall_usage(self) -> None:
        if self.settings.enable_fair_share:
            wall, half_life = self.clock.wall(), self.settings.fair_share_half_life
            recent = [*self.changes.usage, *usage_so_far(self.jobs.values(), wall)]
            with self.store.read() as reader:
                stored = reader.usage(wall - half_life * HALF_LIVES_REMEMBERED)
                self.scheduler.apply(recent_use(chain(recent, stored), wall, self.now(), half_life))
