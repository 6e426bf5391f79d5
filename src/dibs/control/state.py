"""The live state: unfinished jobs, the scheduler, and what is waiting to be committed."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from dibs.backends import Backend
from dibs.control.clock import Clock, steady_anchor
from dibs.control.settle import Settling
from dibs.model.job import Attempt, Changes, Event, Job, JobFilter
from dibs.model.launch import AttemptRef, Launch
from dibs.model.node import Node
from dibs.model.queue import BUILT_IN, Tree
from dibs.model.settings import Settings
from dibs.model.states import UNFINISHED, Outcome
from dibs.scheduler import changes
from dibs.scheduler.changes import Slot, Ticket
from dibs.scheduler.core import Scheduler
from dibs.store import Store


class Effects(Struct):
    """What to do in the world once the changes are committed, and not before."""

    launches: list[Launch] = []
    stops: list[AttemptRef] = []
    releases: list[AttemptRef] = []


class State:
    def __init__(
        self,
        store: Store,
        backend: Backend,
        clock: Clock,
        configured: Mapping[str, Any],
        settling: Settling,
    ) -> None:
        """Loads from the store. `configured` holds the settings from the server's own options."""
        self.store, self.backend, self.clock = store, backend, clock
        self.configured, self.settling = configured, settling
        self.changes, self.effects = Changes(), Effects()
        with store.read() as reader:
            self._meta = reader.meta()
            self.queues: Tree = {**BUILT_IN, **reader.queues()}
            unfinished = reader.jobs(JobFilter(statuses=UNFINISHED), newest=False)
            self.last_number = max(reader.last_job_number(), self._meta.get("last_job_number", 0))
        latest = max((job.waiting_since or 0.0 for job in unfinished), default=0.0)
        anchor = self.remember("clock", steady_anchor(clock, self._meta.get("clock"), latest))
        self._clock_offset: float = anchor["offset"]

        # Deleted jobs whose files, which hold secrets, are still to go; with their attempts.
        self.unerased: dict[str, int] = self._meta.get("unerased", {})
        self.stored_settings: dict[str, Any] = self._meta.get("settings", {})
        self.settings = Settings(**{**configured, **self.stored_settings})
        self.scheduler = Scheduler(self.settings)
        self.scheduler.apply(changes.SetQueues(self.queues))
        self.node = backend.node
        self.set_node(backend.node)
        self._paused: set[int] = set()

        self.jobs: dict[str, Job] = {}
        for job in unfinished:
            self._track(job)

    def now(self) -> float:
        """The steady clock."""
        return self.clock.monotonic() + self._clock_offset

    def remember(self, key: str, value: Any) -> Any:
        if self._meta.get(key) != value:
            self._meta[key] = self.changes.meta[key] = value
        return value

    def set_node(self, node: Node) -> None:
        self.node = node
        self.scheduler.apply(changes.SetNode(node))

    def set_queues(self, tree: Tree) -> None:
        for name in self.queues.keys() | tree.keys():
            if tree.get(name) != self.queues.get(name):
                self.changes.queues[name] = tree.get(name)
        self.queues = tree
        self.scheduler.apply(changes.SetQueues(tree))

    def store_settings(self, stored: dict[str, Any]) -> None:
        self.stored_settings = self.remember("settings", stored)
        self.settings = Settings(**{**self.configured, **stored})
        self.scheduler.apply(changes.SetSettings(self.settings))

    def sync_pauses(self) -> None:
        self.settling.expire(self.now())
        for user_id in self._paused ^ self.settling.until.keys():
            self.scheduler.apply(changes.SetPaused(user_id, user_id not in self._paused))
        self._paused = set(self.settling.until)

    def job_id_for(self, number: int) -> str:
        """Scrambles the number one to one: ids never repeat, and differ from their first digit."""
        mixed = (number + int(self.store.installation[:8], 16)) % 2**32
        for odd_multiplier in (0x7FEB352D, 0x846CA68B):
            mixed = (mixed ^ mixed >> 16) * odd_multiplier % 2**32
        return f"{mixed ^ mixed >> 16:08x}"

    def find(self, job_id: str) -> Job | None:
        """Any job, as this batch has left it so far."""
        if job := self.jobs.get(job_id):
            return job
        if any(job.id == job_id for job in self.changes.deleted_jobs):
            return None
        for job in (*self.changes.new_jobs.values(), *self.changes.changed_jobs.values()):
            if job.id == job_id:
                return job
        with self.store.read() as reader:
            return reader.job(job_id)

    def add(self, job: Job, actor: str, cause: str) -> None:
        self.last_number = job.number
        self.changes.new_jobs[job.number] = job
        self.update(job, "submitted", actor, cause)

    def update(self, job: Job, kind: str, actor: str, cause: str) -> None:
        """Call after every change to a job: it stores it, tells its story, and reschedules it."""
        self.record(job, kind, actor, cause)
        self._track(job)

    def record(self, job: Job, kind: str, actor: str, cause: str) -> None:
        """For a change that the scheduler made itself."""
        if job.number not in self.changes.new_jobs:
            self.changes.changed_jobs[job.number] = job
        self.changes.events.append((job.number, Event(self.clock.wall(), kind, actor, cause)))

    def delete(self, job: Job) -> None:
        self.changes.deleted_jobs.append(job)
        if job.attempts:
            self.unerased[job.id] = len(job.attempts)
            self.changes.meta["unerased"] = self.unerased
        # Its number must not be given out again, or its id would be.
        self.remember("last_job_number", self.last_number)

    def note_erased(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            self.unerased.pop(job_id, None)
        self.changes.meta["unerased"] = self.unerased

    def _track(self, job: Job) -> None:
        if job.ended:
            self.jobs.pop(job.id, None)
            self.scheduler.apply(changes.Remove(job.id))
            return
        self.jobs[job.id] = job
        if attempt := job.running_attempt:
            # Not the attempt's own node name: the host may have been renamed since.
            placement = (Slot(self.node.name, attempt.gpu_uuids),)
            evicted_for = attempt.evicted_for if attempt.stopping is Outcome.EVICTED else None
            started, leaving = attempt.started_steady, attempt.stopping is not None
            self.scheduler.apply(
                changes.Occupy(ticket_for(job), placement, started, leaving, evicted_for)
            )
        else:
            self.scheduler.apply(changes.Enqueue(ticket_for(job)))


def ticket_for(job: Job) -> Ticket:
    return Ticket(
        id=job.id,
        order=job.number,
        request=job.spec.request,
        queue=job.spec.queue,
        user_id=job.user_id,
        priority=job.effective_priority,
        preemptible=job.spec.preemptible,
        time_limit=job.spec.time_limit,
        waited=job.waited,
        waiting_since=job.waiting_since,
    )


def ref_to(job: Job, attempt: Attempt) -> AttemptRef:
    return AttemptRef(job.id, attempt.number, attempt.handle)
