"""The bulk changes that are committed, and whose slices are yet to be applied."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.state.bulk.steps import is_large, slices_of
from dibs.model.bulk_changes import (
    CHANGE_RECORD,
    SLICE_RECORD,
    AdmitEach,
    BulkAction,
    BulkChange,
    CancelEach,
    EditEach,
    RenameEach,
    Slice,
)
from dibs.model.errors import WrongState
from dibs.model.job import SYSTEM, Dependency, Event, JobRecord
from dibs.model.states import Status
from dibs.model.transaction import Changes
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import SetWithheld
from dibs.store import Store
from dibs.store.reader import Reader

_DISCARDED_AT_A_TIME = 10


class Unsettled(WrongState):
    """Refuses a command that a bulk change is in the way of. The loop runs it again after that."""

    def __init__(self, change_id: int) -> None:
        super().__init__("an earlier change to these jobs is still under way; try again")
        self.change_id = change_id


class Outlook(Struct):
    """What the jobs of a change that have the same dependencies are to await."""

    awaits: tuple[Dependency, ...]
    why_never: str | None
    awaits_list: str | None = None
    is_stale: bool = False  # something that they await has ended since


class Underway:
    """A change, and how far it has got."""

    def __init__(self, change_id: int, change: BulkChange, slices: int = 0) -> None:
        self.id, self.change = change_id, change
        self.slices = deque(range(slices))  # the numbers of those that are left
        self.job_ids: set[str] = set()  # of those slices
        self.newcomers: list[str] = []  # added by its first commit, and withheld until its next
        self.done = 0  # how many jobs it has changed
        self.outlooks: dict[tuple[int, int | None], Outlook] = {}
        self.awaited: set[str] = set()  # the jobs and groups that the outlooks have named

    @property
    def is_admission(self) -> bool:
        return isinstance(self.change.action, AdmitEach)


def slices_of_ids(job_ids: Sequence[str]) -> Iterator[Slice]:
    for part in slices_of(range(len(job_ids))):
        yield Slice(list(job_ids[part[0] : part[-1] + 1]), offset=part[0])


class _SliceHead(Struct):
    job_ids: list[str] = []
    offset: int = 0


class BulkChanges:
    """The jobs of a change keep their places, but cannot start until their slice is applied."""

    def __init__(self, store: Store, reader: Reader, changes: Callable[[], Changes]) -> None:
        self._store, self._changes = store, changes
        stored = {int(key): c for key, c in reader.records(CHANGE_RECORD, BulkChange).items()}
        heads: defaultdict[int, dict[int, _SliceHead]] = defaultdict(dict)
        for key, head in reader.records(SLICE_RECORD, _SliceHead).items():
            change_id, nth = map(int, key.split("."))
            heads[change_id][nth] = head
        self.last_id = max([0, *heads, *stored])
        self.underway: dict[int, Underway] = {}  # oldest first
        for change_id in sorted(stored):
            own = heads.pop(change_id)
            underway = self.underway[change_id] = Underway(change_id, stored[change_id])
            underway.slices += sorted(own)
            underway.job_ids.update(*(head.job_ids for head in own.values()))
            underway.done = own[underway.slices[0]].offset
        # The keys of slices that were staged for a change that was never made.
        self._abandoned = [f"{change}.{nth}" for change, own in heads.items() for nth in own]
        self._staged: dict[int, int] = {}  # the number of slices so far, by change
        self._last_advanced = 0
        # By group: the newest event that asks for approval, which is told when the change is done.
        self.untold: dict[str, tuple[JobRecord, Event]] = {}
        # By group: how often an edit or a retry has changed what its jobs can use in all.
        self.resizes: Counter[str] = Counter()

    def attach(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        for underway in self.underway.values():
            scheduler.apply(SetWithheld(underway.job_ids, True))

    @property
    def has_work(self) -> bool:
        return bool(self.underway or self._abandoned)

    # Making a change

    def defer_if_large(self, action: BulkAction, jobs: Sequence[JobRecord]) -> Sequence[JobRecord]:
        """Returns the jobs for the caller to change now: all, or none once it has stored them."""
        if not is_large(len(jobs)):
            return jobs
        self.store(BulkChange(action, len(jobs)), [job.id for job in jobs])
        return ()

    def not_yet_due(self, action: BulkAction, jobs: list[JobRecord]) -> list[JobRecord]:
        """Returns those of the jobs that no change is about to do just this to."""
        for underway in self.underway.values():
            if underway.change.action == action:
                jobs = [job for job in jobs if job.id not in underway.job_ids]
        return jobs

    def store(self, change: BulkChange, job_ids: Sequence[str]) -> None:
        """Begins a change whose slices hold nothing but ids."""
        change_id = self.open()
        for part in slices_of_ids(job_ids):
            self.stage(change_id, part)
        self.begin(change_id, change, job_ids)

    def open(self) -> int:
        """Returns the id under which to stage the slices of a change."""
        self.last_id += 1
        self._staged[self.last_id] = 0
        return self.last_id

    def stage(self, change_id: int, part: Slice) -> None:
        self._changes().records[SLICE_RECORD, f"{change_id}.{self._staged[change_id]}"] = part
        self._staged[change_id] += 1

    def abandon(self, change_id: int) -> None:
        """Has a change's slices removed, unless it has begun."""
        for nth in range(self._staged.pop(change_id, 0)):
            if not self._changes().records.pop((SLICE_RECORD, key := f"{change_id}.{nth}"), None):
                self._abandoned.append(key)

    def begin(self, change_id: int, change: BulkChange, job_ids: Collection[str]) -> Underway:
        self._changes().records[CHANGE_RECORD, str(change_id)] = change
        underway = Underway(change_id, change, self._staged.pop(change_id))
        underway.job_ids.update(job_ids)
        self.underway[change_id] = underway
        self._scheduler.apply(SetWithheld(job_ids, True))
        return underway

    def withhold_newcomers(self, underway: Underway, job_ids: list[str]) -> None:
        """Keeps the jobs that a change's first commit adds from starting in that turn.

        An error in such a start would undo the commit, and would come again at each try.
        """
        if underway.slices:
            underway.newcomers = job_ids
            self._scheduler.apply(SetWithheld(job_ids, True))

    def cancel_rest(self, is_meant: Callable[[AdmitEach], bool], cancel: CancelEach) -> None:
        """Has the jobs that such submissions have yet to add cancelled as they are added."""
        for change_id, action, _ in self._admissions():
            if is_meant(action):
                underway = self.underway[change_id]
                underway.change = replace(underway.change, cancel=cancel)
                self._changes().records[CHANGE_RECORD, str(change_id)] = underway.change

    # Applying it

    def next_due(self) -> Underway:
        """Returns the change whose turn it is, of which there must be one."""
        later = (each for each in self.underway.values() if each.id > self._last_advanced)
        due = next(later, None) or next(iter(self.underway.values()))
        self._last_advanced = due.id
        return due

    @contextmanager
    def next_slice(self, underway: Underway) -> Iterator[Slice]:
        """Yields a change's next slice for the caller to apply, and then lets its jobs start."""
        key, records = (
            (SLICE_RECORD, f"{underway.id}.{underway.slices[0]}"),
            self._changes().records,
        )
        if not isinstance(part := records.pop(key, None), Slice):  # or it was staged in this turn
            part, records[key] = self._store.record(*key, Slice), None
        underway.slices.popleft()
        underway.job_ids.difference_update(part.job_ids)
        underway.done = part.offset + len(part.job_ids or part.screened)
        if not underway.slices:
            del self.underway[underway.id]
            if not records.pop(key := (CHANGE_RECORD, str(underway.id)), None):
                records[key] = None
        yield part
        freed, underway.newcomers = {*part.job_ids, *underway.newcomers}, []
        for other in self.underway.values():
            freed -= freed & other.job_ids
        self._scheduler.apply(SetWithheld(freed, False))

    def discard_some(self) -> None:
        for _ in range(min(len(self._abandoned), _DISCARDED_AT_A_TIME)):
            records, key = self._changes().records, self._abandoned.pop()
            # The change was never stored, but its removal is what has the secrets scrubbed.
            records[SLICE_RECORD, key] = records[CHANGE_RECORD, key.partition(".")[0]] = None

    def note_end(self, job: JobRecord, ends_its_group: bool) -> None:
        """Has dependencies evaluated again, if the job's end bears on those of a change."""
        decides_group = ends_its_group or job.status is not Status.COMPLETED
        for underway in self.underway.values():
            if job.id in underway.awaited or (decides_group and job.group_id in underway.awaited):
                for outlook in underway.outlooks.values():
                    outlook.is_stale = True

    # What others must know of the changes

    def require_settled(self, job_ids: Iterable[str], group_id: str | None = None) -> None:
        """Raises Unsettled while a change to that group, or to any of these jobs, is under way."""
        if len(self.underway) > 1:
            job_ids = list(job_ids)  # an iterator would be used up by the first change
        for underway in self.underway.values():
            is_groups = group_id is not None and underway.change.group_id == group_id
            if is_groups or not underway.job_ids.isdisjoint(job_ids):
                raise Unsettled(underway.id)

    def require_admitted(self, is_meant: Callable[[AdmitEach], bool]) -> None:
        """Raises Unsettled while some of the jobs of such a submission are yet to be added."""
        for change_id, action, _ in self._admissions():
            if is_meant(action):
                raise Unsettled(change_id)

    def require_unawaited(self, job_id: str) -> None:
        """Raises Unsettled while a change may yet make jobs follow this job, or a retry of it."""
        for underway in self.underway.values():
            if job_id in underway.awaited:
                raise Unsettled(underway.id)

    def are_given_up(self, alike: Collection[JobRecord]) -> bool:
        """Whether dibs itself is about to cancel these jobs, which await the same."""
        return any(
            not each.job_ids.isdisjoint(job.id for job in alike)
            for each in self.underway.values()
            if isinstance(action := each.change.action, CancelEach) and action.actor == SYSTEM
        )

    def due_to(self, job_id: str) -> list[BulkAction]:
        """Returns what is yet to be done to a job, the oldest change first."""
        return [each.change.action for each in self.underway.values() if job_id in each.job_ids]

    def is_cancelling(self) -> bool:
        return any(isinstance(each.change.action, CancelEach) for each in self.underway.values())

    def is_changing(self, group_id: str) -> bool:
        return any(each.change.group_id == group_id for each in self.underway.values())

    def still_to_add(self, group_id: str) -> int:
        """Returns how many jobs are yet to be added to the group."""
        return sum(
            self.underway[change_id].change.size - done
            for change_id, action, done in self._admissions()
            if action.group_id == group_id
        )

    def first_number_to_come(self, user_id: int) -> int | None:
        """Returns the lowest number of a user's jobs that are yet to be added."""
        own = (a.first_number + done for _, a, done in self._admissions() if a.user_id == user_id)
        return min(own, default=None)

    def restating_dependencies(self) -> dict[int, set[str]]:
        """Returns the jobs whose dependencies an edit is about to replace, by its change."""
        return {
            each.id: each.job_ids
            for each in self.underway.values()
            if isinstance(action := each.change.action, EditEach) and action.states_dependencies
        }

    def changing_waits(self) -> dict[str, int]:
        """Returns, by group, the changes that may yet give jobs other names or dependencies."""
        return {
            group_id: each.id
            for each in self.underway.values()
            if (group_id := each.change.group_id)
            and isinstance(each.change.action, AdmitEach | EditEach | RenameEach)
        }

    def queues(self) -> set[str]:
        """Returns the queues that jobs are about to be put in."""
        return {queue for each in self.underway.values() for queue in each.change.queues}

    def reserved(self, budget_id: int) -> float:
        """Returns what the jobs that are yet to be added or changed will add to a budget."""
        return sum(
            each.change.reserved.get(budget_id, 0.0) * (1 - each.done / each.change.size)
            for each in self.underway.values()
        )

    def _admissions(self) -> Iterator[tuple[int, AdmitEach, int]]:
        for underway in self.underway.values():
            if isinstance(action := underway.change.action, AdmitEach):
                yield underway.id, action, underway.done
