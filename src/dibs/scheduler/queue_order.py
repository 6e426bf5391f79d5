"""The order between queues: each offers its next job, and the least key is tried first.

The key is (would it borrow?, -queue priority, the shares along its path from the root, age).
"""

import heapq

from dibs.scheduler.messages import SchedJob
from dibs.scheduler.quota.queue_usage import QueueUsage

# Borrows, -queue priority, shares, order of submission, job id.
_Key = tuple[bool, int, tuple[float, ...], int, str]


class QueueOrder:
    """A heap of offers for each child of the root, under one heap of those branches.

    A start raises the share of a whole branch, which leaves the order within it as it was.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._offers: dict[QueueUsage, list[tuple[_Key, SchedJob, QueueUsage]]] = {}
        self._branches: list[tuple[_Key, int, QueueUsage]] = []
        self._latest: dict[QueueUsage, int] = {}  # only a branch's latest entry counts
        self._changed: dict[QueueUsage, None] = {}

    def offer(self, job: SchedJob, usage: QueueUsage, borrows: bool) -> None:
        branch = usage.path[0]
        offer = self._key(job, usage, borrows), job, usage
        heapq.heappush(self._offers.setdefault(branch, []), offer)
        self._changed[branch] = None

    def take(self) -> tuple[SchedJob, bool] | None:
        """Removes and returns the next job, with whether it was offered as a borrower."""
        while self._changed:
            self._push_branch(self._changed.popitem()[0])
        while self._branches:
            _, entry, branch = heapq.heappop(self._branches)
            if entry == self._latest[branch]:
                key, job, _ = heapq.heappop(self._offers[branch])
                self._changed[branch] = None
                return job, key[0]
        return None

    def _push_branch(self, branch: QueueUsage) -> None:
        offers = self._offers[branch]
        self._latest[branch] = entry = self._latest.get(branch, 0) + 1
        while offers:
            key, job, usage = offers[0]
            if len(usage.path) > 2 and (current := self._key(job, usage, key[0])) > key:
                # A start elsewhere in its branch has raised a share on its path.
                heapq.heapreplace(offers, (current, job, usage))
                continue
            borrows, priority, shares, order, job_id = key
            whole = borrows, priority, (branch.share, *shares), order, job_id
            heapq.heappush(self._branches, (whole, entry, branch))
            return

    def _key(self, job: SchedJob, usage: QueueUsage, borrows: bool) -> _Key:
        if self._depth == 1:
            return borrows, -usage.queue.priority, (), job.order, job.id
        shares = [below.share for below in usage.path[1:]]
        # A leaf near the root stands for itself at the levels that it lacks.
        shares += [usage.share] * (self._depth - len(usage.path))
        return borrows, -usage.queue.priority, tuple(shares), job.order, job.id
