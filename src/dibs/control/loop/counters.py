"""What has happened since the server started, counted for its metrics."""

from bisect import bisect_left
from collections import Counter, defaultdict

from dibs.model.queue import Tree, lineage
from dibs.model.states import ENDED
from dibs.model.transaction import Changes

WAIT_BOUNDS = (1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 4 * 3600.0, 12 * 3600.0, 86400.0, 3 * 86400.0)
_TURN_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0)
_COUNTED = frozenset({"started", "evicted", *ENDED})


class Durations:
    """A histogram. prometheus-client has one, but is loaded only by the first scrape."""

    def __init__(self, bounds: tuple[float, ...] = WAIT_BOUNDS) -> None:
        self.bounds, self.total = bounds, 0.0
        self.counts = [0] * (len(bounds) + 1)  # the last is of those above every bound

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total += seconds


class QueueCounters:
    def __init__(self) -> None:
        self.waits = Durations()
        self.events: Counter[str] = Counter()  # by kind


class Counters:
    def __init__(self) -> None:
        self.decisions, self.commits = Durations(_TURN_BOUNDS), Durations(_TURN_BOUNDS)
        # Each counts its subtree as that was at the time, so moving a queue lowers no count.
        self.queues: defaultdict[str, QueueCounters] = defaultdict(QueueCounters)

    def count(self, committed: Changes, tree: Tree) -> None:
        for number, event in committed.events:
            if event.kind not in _COUNTED:
                continue
            if (job := committed.job_numbered(number)).spec.queue not in tree:
                continue  # a queue may be deleted in the turn in which its last job ends
            is_first_start = event.kind == "started" and len(job.attempts) == 1
            for queue in lineage(tree, job.spec.queue):
                tally = self.queues[queue.name]
                tally.events[event.kind] += 1
                if is_first_start:
                    tally.waits.add(job.waited)
        for name in committed.queues.keys() - tree.keys():
            self.queues.pop(name, None)
