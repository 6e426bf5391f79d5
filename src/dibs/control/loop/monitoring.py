"""What monitoring gets of each commit: counts for the metrics, and a log line for each event."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict

from dibs.model.job import JobRecord
from dibs.model.queue import Tree, lineage
from dibs.model.states import ENDED
from dibs.model.transaction import Changes

log = logging.getLogger("dibs.events")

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


def log_committed(changes: Changes) -> None:
    """Logs a commit's events without their causes, which may quote a secret in a command."""
    if not log.isEnabledFor(logging.INFO):
        return
    for number, event in changes.events:
        job = changes.job_numbered(number)
        fields: dict[str, object] = {"event": event.kind, "actor": event.actor}
        fields |= {"job_id": job.id, "user": job.user, "queue": job.spec.queue}
        fields |= _of_its_attempt(job, event.kind)
        log.info("job %s: %s", job.id, event.kind, extra={"fields": fields})
    for job_id, event in changes.late_events:
        fields = {"event": event.kind, "actor": event.actor, "job_id": job_id}
        log.info("job %s: %s", job_id, event.kind, extra={"fields": fields})
    for entry in changes.audit:
        fields = {"event": entry.action, "actor": entry.actor, "target": entry.target}
        log.info("%s: %s", entry.action, entry.target, extra={"fields": fields})


def _of_its_attempt(job: JobRecord, kind: str) -> dict[str, object]:
    """Returns an event's log fields. The job's next attempt may have begun already."""
    if kind in ("started", "evicted", "stopping") and job.attempts:
        last = job.attempts[-1]
        return {"attempt": last.number, "nodes": last.nodes, "gpus": last.gpus}
    if kind in (*ENDED, "requeued") and (ended := [a for a in job.attempts if a.outcome]):
        last = ended[-1]
        how = {"outcome": last.outcome, "exit_code": last.exit_code, "signal": last.signal}
        return {"attempt": last.number, **how}
    return {}
