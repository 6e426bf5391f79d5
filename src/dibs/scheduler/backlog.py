"""The waiting jobs, in rank order."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import filterfalse
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace
from sortedcontainers import SortedList

from dibs.model.resources import Request, Target
from dibs.scheduler.messages import SchedJob

BOOST_STEP = 10
BOOST_CEILING = 30

# Looking for a short job to backfill with stops after this many different time limits.
_MOST_LIMITS_TRIED = 50
_MOST_STALE_BOOSTS = 1000
# The lines of cloud jobs, whatever their queue, are kept under this name, which no queue can have.
CLOUD_LINES = ""


class RankKey(Struct, frozen=True, order=True, gc=False):
    """The sort key of a waiting job: the least goes first."""

    minus_rank: int
    # The owner's place in fair share. It changes often, so it is stored as 0 and filled in on read.
    standing: int
    order: int
    job_id: str


class Shape(Struct, frozen=True, gc=False):
    """What waiting jobs share if they meet the same obstacles, so that only the first is tried."""

    queue: str
    user_id: int
    team: str | None
    request: Request
    replicas: int
    priority: int
    preemptible: bool


def shape_of(job: SchedJob) -> Shape:
    request = job.request
    queue = CLOUD_LINES if request.target is Target.CLOUD else job.queue
    return Shape(queue, job.user_id, job.team, request, job.replicas, job.priority, job.preemptible)


class LeastNeeds(Struct, frozen=True):
    """The least amount of GPUs that any of a queue's waiting jobs needs."""

    gpus_each: int  # on one machine
    gpus: int
    only_gpus: bool  # no job asks for another resource


class _Line:
    """The waiting jobs of one shape, in rank order."""

    def __init__(self, shape: Shape, head: RankKey) -> None:
        self.shape = shape
        self.keys: SortedList[RankKey] = SortedList()
        self.head = head  # the first of `keys`, kept apart since indexing them is slow

    @cached_property
    def by_time_limit(self) -> "SortedList[tuple[float, RankKey]]":
        return SortedList()


class _Entry(Struct, frozen=True, gc=False):
    job: SchedJob
    rank_key: RankKey
    next_boost: float | None
    line: _Line | None  # None for a held job


class Backlog:
    def __init__(self) -> None:
        self._threshold, self._fair = math.inf, False
        self._standings: dict[int, int] = {}
        self.last_starts: dict[int, float] = {}
        self._boosted_of: dict[int, set[str]] = {}  # by user, under fair share
        self.now = -math.inf
        self._entries: dict[str, _Entry] = {}
        # All jobs in order: a list for each user under fair share, and else one list. Decisions do
        # not read these, so a job is added only when someone asks, and most have started by then.
        self._listings: defaultdict[int, SortedList[RankKey]] = defaultdict(SortedList)
        self._unlisted: set[str] = set()
        self._lines: dict[str, dict[Shape, _Line]] = {}  # by queue
        self._heads: dict[str, list[RankKey]] = {}
        self._least_needs: dict[str, LeastNeeds] = {}
        self._boosts: list[tuple[float, str]] = []  # a heap, in which some are out of date
        # Rises with each change that a decision could notice. A job that joins, leaves or moves up
        # behind the head of its line, with no time limit to backfill by, makes none.
        self.changes = 0
        self.withheld: set[str] = set()  # jobs that keep their places, but may not start

    def __contains__(self, job_id: object) -> bool:
        return job_id in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        lists = (map(self._with_standing, keys) for keys in self._listed().values())
        return (key.job_id for key in heapq.merge(*lists))

    def job(self, job_id: str) -> SchedJob:
        return self._entries[job_id].job

    def rank_key(self, job_id: str) -> RankKey:
        return self._with_standing(self._entries[job_id].rank_key)

    def rank(self, job_id: str) -> int:
        return -self.rank_key(job_id).minus_rank

    def position(self, job_id: str) -> int:
        key, ahead = self.rank_key(job_id), 0
        for user_id, keys in self._listed().items():
            # The stored standings are all 0, so compare by the difference between the two users'.
            lead = key.standing - self._standings.get(user_id, 0)
            ahead += keys.bisect_left(replace(key, standing=lead))
        return ahead + 1

    def has_jobs_of(self, user_id: int) -> bool:
        """Whether the user has a waiting job that is not held."""
        return any(shape.user_id == user_id for lines in self._lines.values() for shape in lines)

    def queues(self) -> Iterable[str]:
        return filter(None, self._lines)

    def heads(self, queue: str) -> list[RankKey]:
        """Returns the first job of each shape, in order. It is one list until that changes."""
        if (heads := self._heads.get(queue)) is None:
            heads = [line.head for line in self._lines.get(queue, {}).values()]
            heads = sorted(map(self._with_standing, heads) if self._standings else heads)
            self._heads[queue] = heads
        return heads

    def least_needs(self, queue: str) -> LeastNeeds:
        if (least := self._least_needs.get(queue)) is None:
            lines = self._lines.get(queue, {})
            each = {shape: shape.request.gpus * shape.request.least_part for shape in lines}
            least = self._least_needs[queue] = LeastNeeds(
                min(each.values(), default=0),
                min([amount * shape.replicas for shape, amount in each.items()], default=0),
                not any([shape.request.resources for shape in lines]),
            )
        return least

    def head(self, shape: Shape) -> RankKey | None:
        line = self._lines.get(shape.queue, {}).get(shape)
        return self._with_standing(line.head) if line else None

    def next_not_withheld(self, job_id: str) -> RankKey | None:
        """Returns the first job behind this one in its line that is not withheld."""
        entry = self._entries[job_id]
        assert entry.line is not None
        behind = map(attrgetter("job_id"), entry.line.keys.irange(entry.rank_key))
        found = next(filterfalse(self.withheld.__contains__, behind), None)
        return self.rank_key(found) if found else None

    def first_shorter(self, job_id: str, seconds: float) -> RankKey | None:
        """Returns the first job of the same shape whose time limit is at most `seconds`."""
        line, found, at = self._entries[job_id].line, list[RankKey](), 0
        assert line is not None
        while at < len(line.by_time_limit) and len(found) < _MOST_LIMITS_TRIED:
            limit, key = line.by_time_limit[at]
            if limit > seconds:
                break
            found.append(key)
            at = line.by_time_limit.bisect_left((math.nextafter(limit, math.inf), key))
        return self._with_standing(min(found)) if found else None

    def next_boost(self) -> float:
        while self._boosts:
            due, job_id = self._boosts[0]
            if (entry := self._entries.get(job_id)) and entry.next_boost == due:
                return due
            heapq.heappop(self._boosts)
        return math.inf

    def add(self, job: SchedJob) -> None:
        rank, next_boost = self._boosted(job)
        key, line = RankKey(-rank, 0, job.order, job.id), None
        self._unlisted.add(job.id)
        if self._fair and rank > job.priority:
            self._boosted_of.setdefault(job.user_id, set()).add(job.id)
        if job.waiting_since is not None:
            shape = shape_of(job)
            lines = self._lines.setdefault(shape.queue, {})
            if (line := lines.get(shape)) is None:
                line = lines[shape] = _Line(shape, key)
                self._least_needs.pop(shape.queue, None)
            line.keys.add(key)
            line.head = min(line.head, key)
            self._note_change(line, key, job)
            if job.time_limit is not None:
                line.by_time_limit.add((job.time_limit, key))
        self._entries[job.id] = _Entry(job, key, next_boost, line)
        if next_boost is not None:
            heapq.heappush(self._boosts, (next_boost, job.id))
            if len(self._boosts) > 2 * len(self._entries) + _MOST_STALE_BOOSTS:
                entries = self._entries.items()
                self._boosts = sorted(
                    (e.next_boost, job_id) for job_id, e in entries if e.next_boost is not None
                )

    def remove(self, job_id: str) -> SchedJob:
        entry = self._entries.pop(job_id)
        job, key, line = entry.job, entry.rank_key, entry.line
        if job_id in self._unlisted:
            self._unlisted.remove(job_id)
        else:
            self._listings[self._fair and job.user_id].remove(key)
        if boosted := self._boosted_of.get(job.user_id):
            boosted.discard(job_id)
        if line:
            shape = line.shape
            self._note_change(line, key, job)
            if key is line.head:  # as for nearly every start, which this spares a search
                line.keys.pop(0)
            else:
                line.keys.remove(key)
            if job.time_limit is not None:
                line.by_time_limit.remove((job.time_limit, key))
            if line.keys:
                line.head = line.keys[0]
            else:
                del self._lines[shape.queue][shape]
                self._least_needs.pop(shape.queue, None)
                if not self._lines[shape.queue]:
                    del self._lines[shape.queue]
        return job

    def advance(self, now: float) -> None:
        """Moves up the jobs whose next boost has come."""
        self.now = now
        while self.next_boost() <= now:
            self.add(self.remove(self._boosts[0][1]))

    def set_rules(self, threshold_seconds: float, fair: bool) -> None:
        if (threshold_seconds, fair) != (self._threshold, self._fair):
            jobs = [self.remove(job_id) for job_id in list(self._entries)]
            self._threshold, self._fair = threshold_seconds, fair
            self._listings.clear()
            self._standings = self._standings if fair else {}
            for job in jobs:
                self.add(job)

    def set_standings(self, standings: dict[int, int]) -> None:
        if standings != self._standings:
            self._standings = standings
            self._heads.clear()

    def note_start(self, user_id: int, at: float | None = None) -> bool:
        """Restarts the wait of a user's jobs, under fair share. True if any lost a boost.

        Jobs without a boost keep their timers, which go off early and are set again.
        """
        if not self._fair:
            return False
        self.last_starts[user_id] = self.now if at is None else at
        boosted = self._boosted_of.pop(user_id, set())
        for job_id in boosted:
            self.add(self.remove(job_id))
        return bool(boosted)

    def starves_at(self, job: SchedJob) -> float:
        """Returns when the job will have waited the starvation threshold."""
        if job.waiting_since is None:
            return math.inf
        return job.waiting_since + self._threshold - job.waited

    def _listed(self) -> "dict[int, SortedList[RankKey]]":
        arrivals = defaultdict[int, list[RankKey]](list)
        for entry in map(self._entries.__getitem__, self._unlisted):
            arrivals[self._fair and entry.job.user_id].append(entry.rank_key)
        self._unlisted.clear()
        for user_id, keys in arrivals.items():
            self._listings[user_id].update(keys)
        return self._listings

    def _note_change(self, line: _Line, key: RankKey, job: SchedJob) -> None:
        heads_it = line.head is key
        if heads_it:
            self._heads.pop(line.shape.queue, None)
        self.changes += heads_it or job.time_limit is not None

    def _with_standing(self, key: RankKey) -> RankKey:
        if not self._standings:
            return key
        user_id = self._entries[key.job_id].job.user_id
        return replace(key, standing=self._standings.get(user_id, 0))

    def _boosted(self, job: SchedJob) -> tuple[int, float | None]:
        """Returns the job's rank with its starvation boost, and when that next rises."""
        rank, wait_needed = job.priority, self._threshold
        last_start = self.last_starts.get(job.user_id, -math.inf) if self._fair else -math.inf
        while rank < BOOST_CEILING:
            due = last_start + wait_needed
            if wait_needed > job.waited:
                if job.waiting_since is None:
                    return rank, None
                due = max(due, job.waiting_since + wait_needed - job.waited)
            if due > self.now:
                return rank, due
            rank = min(rank + BOOST_STEP, BOOST_CEILING)
            wait_needed += self._threshold
        return rank, None
