"""Puts screened jobs into slices, and takes them out again.

A large submission or edit is checked between turns, and its slices are stored one by one. Until one
last commit begins the change, nobody sees any of it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting.spec import JobDraft
from dibs.control.execution import dependencies
from dibs.control.state.bulk.changes import Outlook, Underway
from dibs.control.state.bulk.steps import slices_of
from dibs.control.state.live import State
from dibs.model.approvals import ApprovalNeed
from dibs.model.bulk_changes import BulkAction, BulkChange, ScreenedJob, SharedParts, Slice
from dibs.model.errors import WrongState
from dibs.model.job import Dependency, JobRecord, JobSpec

T = TypeVar("T")
_Dependencies = tuple[Dependency, ...]


class Overtaken(WrongState):
    """Refuses a change that was checked against what has changed since. It is checked anew."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} changed while the request was being checked; try again")


class Prepared(Struct, Generic[T]):
    """A change that has been checked. `commit` takes the id that its slices are staged under."""

    commit: Callable[[State, int], T]
    slices: Iterator[Slice] = iter(())


def in_this_turn(state: State, prepared: Prepared[T]) -> T:
    """Stages a change's slices and commits it."""
    change_id = state.bulk.open()
    try:
        for part in prepared.slices:
            state.bulk.stage(change_id, part)
        return prepared.commit(state, change_id)
    finally:
        state.bulk.abandon(change_id)


class SliceWriter:
    """Makes the slices of new or edited jobs, and after those, their change."""

    def __init__(self, drafts: Sequence[JobDraft]) -> None:
        self._drafts = drafts
        first = drafts[0]
        self._shared = SharedParts(payloads={first.payload_digest: first.payload.decode()})
        self._cases: set[tuple[int, int | None]] = set()  # each `after`, with its `unmet`
        self._queues: set[str] = set()
        # A sweep's drafts hold the same tuples, which are long to hash once for each job.
        self._by_identity: dict[int, int] = {}
        self._by_value: dict[_Dependencies, int] = {}

    def slices(
        self, jobs: Sequence[JobRecord], needs: Sequence[ApprovalNeed | None], are_new: bool
    ) -> Iterator[Slice]:
        for part in slices_of(range(len(jobs))):
            drafts = [self._drafts[nth] for nth in part]
            own = (each for each in drafts if each.payload_digest not in self._shared.payloads)
            yield Slice(
                job_ids=[] if are_new else [jobs[nth].id for nth in part],
                screened=[self._pack(self._drafts[n], jobs[n].spec, needs[n]) for n in part],
                payloads={draft.payload_digest: draft.payload.decode() for draft in own},
                offset=part[0],
            )

    def dependencies(self) -> list[tuple[_Dependencies, _Dependencies | None]]:
        """Returns each different `after` of the jobs, with its `unmet`."""
        lists = self._shared.dependencies
        return [(lists[a], None if unmet is None else lists[unmet]) for a, unmet in self._cases]

    def change(
        self, action: BulkAction, group_id: str | None, reserved: dict[int, float]
    ) -> BulkChange:
        size, queues = len(self._drafts), frozenset(self._queues)
        return BulkChange(action, size, group_id, self._shared, queues, reserved)

    def _pack(self, draft: JobDraft, spec: JobSpec, need: ApprovalNeed | None) -> ScreenedJob:
        after = self._place_of(draft.spec.after)
        unmet = None if draft.unmet is None else self._place_of(draft.unmet)
        self._cases.add((after, unmet))
        self._queues.add(spec.queue)
        return ScreenedJob(
            spec=replace(spec, after=()) if spec.after else spec,
            payload_digest=draft.payload_digest,
            after=after,
            unmet=unmet,
            need=need,
            priority_override=draft.priority_override,
            hold=draft.hold,
            retry_of=draft.retry_of,
        )

    def _place_of(self, stated: _Dependencies) -> int:
        if (place := self._by_identity.get(id(stated))) is None:
            place = self._by_value.setdefault(stated, len(self._by_value))
            self._by_identity[id(stated)] = place
            if place == len(self._shared.dependencies):
                self._shared.dependencies.append(stated)
        return place


class SliceReader:
    """Gives the jobs of one slice their specs, payloads and dependencies."""

    def __init__(self, state: State, underway: Underway, part: Slice) -> None:
        assert underway.change.shared is not None
        self._state, self._underway, self._shared = state, underway, underway.change.shared
        self._payloads = self._shared.payloads | part.payloads

    def spec(self, screened: ScreenedJob) -> JobSpec:
        """Returns the job's spec, and has its payload stored."""
        payloads, digest = self._state.changes.payloads, screened.payload_digest
        if digest not in payloads:
            payloads[digest] = self._payloads[digest].encode()
        after = self._shared.dependencies[screened.after]
        return replace(screened.spec, after=after) if after else screened.spec

    def outlook(self, screened: ScreenedJob) -> Outlook:
        """Returns what the job is to await as things stand now, and has its list stored."""
        state, underway, lists = self._state, self._underway, self._shared.dependencies
        outlook = underway.outlooks.get(case := (screened.after, screened.unmet))
        if outlook and (outlook.why_never or not outlook.is_stale):
            if outlook.awaits_list:  # it is gone if all the earlier slices' jobs have been deleted
                key = str(underway.change.group_id), outlook.awaits_list
                state.changes.awaits_lists[key] = outlook.awaits
            return outlook
        if outlook:
            found = dependencies.evaluate(state, outlook.awaits)
        else:
            unmet = None if screened.unmet is None else lists[screened.unmet]
            found = dependencies.evaluate(state, lists[screened.after], unmet)
        outlook = underway.outlooks[case] = Outlook(found.awaits, found.why_never)
        underway.awaited.update(each.on for each in found.awaits)
        if (group_id := underway.change.group_id) and found.awaits and underway.change.size > 1:
            outlook.awaits_list = dependencies.store_list(state, group_id, found.awaits)
        return outlook
