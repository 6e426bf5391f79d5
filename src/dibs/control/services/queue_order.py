"""Lists unfinished jobs in the queue's order: running, then pending by rank, then blocked."""

from collections.abc import Callable, Container, Iterator
from itertools import islice

from dibs.control.services.pacing import filter_paced
from dibs.control.state.census import JobKind
from dibs.control.state.view import StateView
from dibs.model.job import JobRecord
from dibs.model.states import Status

# So many jobs are sorted, or passed over, without a pause.
_AT_ONCE = 2000
# Of a group with more jobs alike than this, the one that came first counts as the foremost.
_FEW_JOBS = 100


async def first_in_order(
    state: StateView,
    wanted: Callable[[JobKind], object],
    most: int,
    folded: bool = False,
    among: Container[str] | None = None,
) -> list[JobRecord]:
    """Returns the first jobs of the wanted kinds. If `folded`, a group gives only its first.

    With `among`, only the jobs with those ids count.
    """
    order = _Order(state, wanted, folded, among)
    found: list[JobRecord] = []
    for status in (Status.RUNNING, Status.PENDING, Status.BLOCKED):
        if room := most - len(found):
            found += await order.first(status, room)
    # A job that was requeued during a pause may have been met twice.
    return list({job.id: job for job in found}.values())


class _Order:
    def __init__(
        self,
        state: StateView,
        wanted: Callable[[JobKind], object],
        folded: bool,
        among: Container[str] | None,
    ) -> None:
        self._state, self._folded, self._among = state, folded, among
        self._kinds = {kind: jobs for kind, jobs in state.census.kinds.items() if wanted(kind)}
        self._groups_taken: set[str] = set()

    async def first(self, status: Status, most: int) -> list[JobRecord]:
        if status is Status.PENDING:
            ids = await self._pending(most)
        else:
            by = "number" if status is Status.RUNNING else "approval_id"
            jobs = sorted(self._candidates(status), key=lambda job: getattr(job, by) or 0)
            ids = await filter_paced(self._takes, [job.id for job in jobs], most)
        return list(filter(None, map(self._state.jobs.get, ids)))

    async def _pending(self, most: int) -> list[str]:
        """Sorts the candidates if they are few, and else goes along the backlog."""
        scheduler = self._state.scheduler
        few = list(islice(self._candidates(Status.PENDING), _AT_ONCE + 1))
        if len(few) <= _AT_ONCE:
            in_order = scheduler.in_order(job.id for job in few if job.id in scheduler.waiting)
            return list(islice(filter(self._takes, in_order), most))
        backlog = iter(scheduler.waiting)
        taken = list(islice(filter(self._takes, islice(backlog, _AT_ONCE)), most))
        if room := most - len(taken):
            taken += await filter_paced(self._takes, list(backlog), room)
        return taken

    def _candidates(self, status: Status) -> Iterator[JobRecord]:
        for kind, jobs in self._kinds.items():
            if kind.status is status:
                is_large = kind.group_id and len(jobs) > _FEW_JOBS
                one_will_do = is_large and self._folded and self._among is None
                yield from islice(jobs.values(), 1 if one_will_do else None)

    def _takes(self, job_id: str) -> bool:
        if self._among is not None and job_id not in self._among:
            return False
        kind = self._state.census.kind_of(job_id)
        if kind is None or kind.group_id in self._groups_taken or kind not in self._kinds:
            return False
        if self._folded and kind.group_id:
            self._groups_taken.add(kind.group_id)
        return True
