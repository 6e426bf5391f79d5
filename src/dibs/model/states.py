"""A job's states, how an attempt can end, and the one table of legal changes."""

from enum import StrEnum


class Status(StrEnum):
    BLOCKED = "blocked"
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


TRANSITIONS: dict[Status, frozenset[Status]] = {
    Status.BLOCKED: frozenset({Status.PENDING, Status.FAILED, Status.CANCELLED}),
    Status.PENDING: frozenset({Status.RUNNING, Status.BLOCKED, Status.FAILED, Status.CANCELLED}),
    Status.RUNNING: frozenset({Status.PENDING, Status.COMPLETED, Status.FAILED, Status.CANCELLED}),
    Status.COMPLETED: frozenset(),
    Status.FAILED: frozenset(),
    Status.CANCELLED: frozenset(),
}

ENDED = frozenset(status for status, successors in TRANSITIONS.items() if not successors)
UNFINISHED = frozenset(Status) - ENDED


class Outcome(StrEnum):
    """How an attempt ended."""

    COMPLETED = "completed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    LAUNCH_FAILED = "launch_failed"
    # dibs stopped it for what it took or wasted: memory, a neighbour's part of a GPU, idle GPUs.
    STOPPED = "stopped"
    LOST = "lost"
    EVICTED = "evicted"
    REQUEUED = "requeued"
    # dibs itself raised while it handled the job, which is never run again by itself.
    ERROR = "error"
    CANCELLED = "cancelled"
    # A cloud provider may or may not have run it, so it is never run again by itself.
    UNKNOWN = "unknown"


# These use up a job's `retries`; LOST uses up its `max_attempts`.
FAILURES = frozenset({Outcome.FAILED, Outcome.TIMED_OUT, Outcome.LAUNCH_FAILED, Outcome.STOPPED})
