"""The waiting jobs, in rank order."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import filterfalse, islice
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
_MOST_OUTDATED_BOOSTS = 1000
_EVERYONE = -1  # in place of a user, for the one listing that there is without fair share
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


class Line:
    """The waiting jobs of one shape, in rank order."""

    def __init__(self, shape: Shape, head: RankKey) -> None:
        self.shape = shape
        self.keys: SortedList[RankKey] = SortedList()
        self.head = head  # the first of `keys`, kept apart since indexing them is slow

    @cached_property
    def by_time_limit(self) -> "SortedList[tuple[float, RankKey]]":
        return SortedList()

    def leaders(self, count: int) -> list[str]:
        """Returns that many of the first jobs, and as many of those that could backfill best."""
        shortest = (key for _, key in self.by_time_limit.islice(0, count))
        return [key.job_id for key in (*self.keys.islice(0, count), *shortest)]


class _Entry(Struct, frozen=True, gc=False):
    job: SchedJob
    rank_key: RankKey
    next_boost: float | None
    line: Line | None  # None for a held job
    listing: int


class Backlog:
    def __init__(self, slice_jobs: int | None) -> None:
        self.slice_jobs = slice_jobs
        self._threshold, self._fair = math.inf, False
        self._standings: dict[int, int] = {}
        self.last_starts: dict[int, float] = {}
        self._boosted_of: dict[int, dict[str, None]] = {}  # by user, under fair share
        self.now = -math.inf
        self._entries: dict[str, _Entry] = {}
        # All jobs in order: a list for each user under fair share, and else one list. Decisions do
        # not read these, so a job is added only when someone asks, and most have started by then.
        self._listings: defaultdict[int, SortedList[RankKey]] = defaultdict(SortedList)
        self._unlisted: dict[str, None] = {}  # in order, which makes them quick to sort
        self._lines: dict[str, dict[Shape, Line]] = {}  # by queue
        self._heads: dict[str, list[RankKey]] = {}
        self._least_needs: dict[str, LeastNeeds] = {}
        self._boosts: list[tuple[float, str]] = []  # a heap, in which some are out of date
        # Rises with each change that a decision could notice. A job that joins, leaves or moves up
        # behind the head of its line, with no time limit to backfill by, makes none.
        self.changes = 0
        self.withheld: set[str] = set()  # jobs that keep their places, but may not start
        # Jobs that may not start until they have been looked at again, in the order of that.
        self.stale: dict[str, None] = {}
        self._skipped: dict[Line, tuple[RankKey, RankKey]] = {}  # only withheld jobs lie between
        self._held: dict[Shape, dict[str, None]] = {}

    def __contains__(self, job_id: object) -> bool:
        return job_id in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        lists = (map(self._with_standing, keys) for keys in self._listed().values())
        return (key.job_id for key in heapq.merge(*lists))

    def job(self, job_id: str) -> SchedJob:
        return self._entries[job_id].job

    def jobs(self) -> list[SchedJob]:
        """Returns all the jobs, in no order."""
        return list(map(attrgetter("job"), self._entries.values()))

    def lines(self) -> Iterator[Line]:
        return (line for lines in self._lines.values() for line in lines.values())

    def line_of(self, job_id: str) -> Line | None:
        return self._entries[job_id].line

    def one_of_each_shape(self) -> list[str]:
        held = (next(reversed(job_ids)) for job_ids in self._held.values())
        return [*held, *(line.keys[-1].job_id for line in self.lines())]

    def rank_key(self, job_id: str) -> RankKey:
        return self._with_standing(self._entries[job_id].rank_key)

    def rank(self, job_id: str) -> int:
        return -self.rank_key(job_id).minus_rank

    def position(self, job_id: str) -> int:
        return self._position_of(self.rank_key(job_id))

    def position_for(self, job: SchedJob) -> int:
        standing = self._standings.get(job.user_id, 0)
        return self._position_of(RankKey(-self._boosted(job)[0], standing, job.order, job.id))

    def _position_of(self, key: RankKey) -> int:
        ahead = 0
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

    def is_withheld(self, job_id: str) -> bool:
        return job_id in self.withheld or job_id in self.stale

    def set_withheld(self, job_ids: Collection[str], withheld: bool) -> None:
        if withheld:
            self.withheld.update(job_ids)
            return
        self.withheld.difference_update(job_ids)
        for entry in filter(None, map(self._entries.get, job_ids)):
            if entry.line:
                self._skipped.pop(entry.line, None)
        if not self.withheld:
            self._skipped.clear()  # so that no line that has gone is kept

    def next_not_withheld(self, job_id: str) -> RankKey | None:
        """Returns the first job behind this one in its line that is not withheld."""
        entry = self._entries[job_id]
        assert entry.line is not None
        first, last = self._skipped.get(entry.line, (entry.rank_key, entry.rank_key))
        if not first <= entry.rank_key <= last:
            first = last = entry.rank_key
        behind = map(attrgetter("job_id"), entry.line.keys.irange(last))
        not_stale = filterfalse(self.stale.__contains__, behind)
        found = next(filterfalse(self.withheld.__contains__, not_stale), None)
        last = self._entries[found].rank_key if found else entry.line.keys[-1]
        self._skipped[entry.line] = first, last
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
        dropped = 0
        while self._boosts:
            due, job_id = self._boosts[0]
            if (entry := self._entries.get(job_id)) and entry.next_boost == due:
                return due
            heapq.heappop(self._boosts)
            if (dropped := dropped + 1) > _MOST_OUTDATED_BOOSTS + len(self._entries) // 10:
                self._renew_boosts()  # which is quicker than dropping a whole sweep's one by one
        return math.inf

    def add(self, job: SchedJob) -> None:
        rank, next_boost = self._boosted(job)
        key, line = RankKey(-rank, 0, job.order, job.id), None
        self._unlisted[job.id] = None
        if self._fair and rank > job.priority:
            self._boosted_of.setdefault(job.user_id, {})[job.id] = None
        if job.waiting_since is not None:
            shape = shape_of(job)
            lines = self._lines.setdefault(shape.queue, {})
            if (line := lines.get(shape)) is None:
                line = lines[shape] = Line(shape, key)
                self._least_needs.pop(shape.queue, None)
            line.keys.add(key)
            line.head = min(line.head, key)
            self._note_change(line, key, job)
            if job.time_limit is not None:
                line.by_time_limit.add((job.time_limit, key))
            if self._skipped:
                self._note_free(line, key)
        else:
            self._held.setdefault(shape_of(job), {})[job.id] = None
        self._entries[job.id] = _Entry(job, key, next_boost, line, self._listing_of(job))
        if next_boost is not None:
            heapq.heappush(self._boosts, (next_boost, job.id))
            if len(self._boosts) > 2 * len(self._entries) + _MOST_OUTDATED_BOOSTS:
                self._renew_boosts()

    def remove(self, job_id: str) -> SchedJob:
        entry = self._entries.pop(job_id)
        job, key, line = entry.job, entry.rank_key, entry.line
        if job_id in self._unlisted:
            del self._unlisted[job_id]
        else:
            self._listings[entry.listing].remove(key)
        if boosted := self._boosted_of.get(job.user_id):
            boosted.pop(job_id, None)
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
                self._skipped.pop(line, None)
                self._least_needs.pop(shape.queue, None)
                if not self._lines[shape.queue]:
                    del self._lines[shape.queue]
        else:
            del self._held[shape := shape_of(job)][job_id]
            if not self._held[shape]:
                del self._held[shape]
        return job

    def rank_again(self, job_id: str) -> None:
        """Moves a job, if the rules now give it another place or another time to move up."""
        entry = self._entries[job_id]
        as_is = -entry.rank_key.minus_rank, entry.next_boost, entry.listing
        if as_is != (*self._boosted(entry.job), self._listing_of(entry.job)):
            self.add(self.remove(job_id))
        elif entry.line:
            self._note_free(entry.line, entry.rank_key)

    def advance(self, now: float, most_jobs: int | None) -> None:
        """Moves up the jobs whose next boost has come, or that many of the most overdue."""
        self.now, moved = now, 0
        while self.next_boost() <= now and moved != most_jobs:
            self.add(self.remove(self._boosts[0][1]))
            moved += 1
        if self.slice_jobs and len(self._unlisted) > self.slice_jobs:
            self._listed()  # or whoever next asks for a position would wait for all of them

    def set_rules(self, threshold_seconds: float, fair: bool) -> None:
        """Changes how jobs are ranked, which makes them stale."""
        if (threshold_seconds, fair) != (self._threshold, self._fair):
            self._threshold, self._fair = threshold_seconds, fair
            self.set_standings(self._standings if fair else {})
            self.mark_all_stale()

    def mark_all_stale(self) -> None:
        self.stale = dict.fromkeys(self._entries)
        self._put_leaders_first()

    def mark_stale(self, job_ids: Iterable[str]) -> None:
        self.stale |= dict.fromkeys(filter(self._entries.__contains__, job_ids))
        self._put_leaders_first()

    def take_stale(self, most_jobs: int | None) -> list[SchedJob]:
        """Returns the next stale jobs, each of which the caller must queue or rank again."""
        job_ids = list(islice(self.stale, most_jobs))
        for job_id in job_ids:
            del self.stale[job_id]
        self.changes += len(job_ids)
        return [self.job(job_id) for job_id in job_ids]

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
        boosted = self._boosted_of.pop(user_id, {})
        if not boosted:
            return False
        at_once: Iterable[str] = boosted
        if self.slice_jobs and len(boosted) > self.slice_jobs:
            at_once = [job_id for job_id in self._leaders(self.slice_jobs) if job_id in boosted]
            for job_id in at_once:
                del boosted[job_id]
            self.mark_stale(boosted)
        for job_id in at_once:
            self.add(self.remove(job_id))
        return True

    def starves_at(self, job: SchedJob) -> float:
        """Returns when the job will have waited the starvation threshold."""
        if job.waiting_since is None:
            return math.inf
        return job.waiting_since + self._threshold - job.waited

    def _note_free(self, line: Line, key: RankKey) -> None:
        """Keeps the next search for a job that is not withheld from skipping this one."""
        if (span := self._skipped.get(line)) and span[0] <= key < span[1]:
            self._skipped[line] = span[0], key

    def _renew_boosts(self) -> None:
        entries = self._entries.items()
        self._boosts = [(e.next_boost, each) for each, e in entries if e.next_boost is not None]
        heapq.heapify(self._boosts)

    def _leaders(self, about: int) -> dict[str, None]:
        """Returns about that many jobs: the first of every line, which decisions look at."""
        lines = list(self.lines())
        each = max(1, about // max(1, 2 * len(lines)))
        return dict.fromkeys(job_id for line in lines for job_id in line.leaders(each))

    def _put_leaders_first(self) -> None:
        """Keeps a short line from waiting until all of a long one has been looked at."""
        if self.slice_jobs and len(self.stale) > self.slice_jobs:
            leaders = filter(self.stale.__contains__, self._leaders(self.slice_jobs))
            self.stale = dict.fromkeys(leaders) | self.stale

    def _listing_of(self, job: SchedJob) -> int:
        return job.user_id if self._fair else _EVERYONE

    def _listed(self) -> "dict[int, SortedList[RankKey]]":
        arrivals = defaultdict[int, list[RankKey]](list)
        for entry in map(self._entries.__getitem__, self._unlisted):
            arrivals[entry.listing].append(entry.rank_key)
        self._unlisted.clear()
        for user_id, keys in arrivals.items():
            self._listings[user_id].update(keys)
        return self._listings

    def _note_change(self, line: Line, key: RankKey, job: SchedJob) -> None:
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
