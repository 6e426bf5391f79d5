"""What the dashboard asks about the cluster: who holds its GPUs, and which queues take jobs."""

from dibs.control.permissions import may_see
from dibs.control.state.view import StateView
from dibs.model.job import JobRecord
from dibs.model.people import User
from dibs.model.units import UNIT


def holders(state: StateView, caller: User) -> list[JobRecord]:
    """Returns the running jobs with GPUs that the caller may see."""
    with_gpus = (job for job in state.running_jobs() if job.attempts[-1].gpu_uuids)
    return [job for job in with_gpus if may_see(caller, job, state.settings)]


def sharers(state: StateView, _: User, job: JobRecord) -> list[JobRecord]:
    """Returns the other jobs that hold a part of a card of which this one holds a part."""

    def cards_of(each: JobRecord) -> set[str]:
        replicas = each.running_attempt.parts if each.running_attempt else []
        return {uuid for part in replicas if part.gpu_amount < UNIT for uuid in part.gpu_uuids}

    if not (cards := cards_of(job)):
        return []
    return [
        other for other in state.running_jobs() if other.id != job.id and cards & cards_of(other)
    ]


def borrowed_gpus(state: StateView, _: User) -> list[str]:
    return state.scheduler.borrowed_gpus()


def unreclaimable_gpus(state: StateView, _: User) -> list[str]:
    """Returns the borrowed GPUs that an unreclaimable queue, or a `no_preempt` job, keeps."""
    kept, lent = set[str](), set[str]()
    for job in map(state.jobs.__getitem__, state.scheduler.borrowers()):
        gives_back = job.spec.preemptible and state.queues[job.spec.queue].reclaimable
        (lent if gives_back else kept).update(*(part.gpu_uuids for part in job.attempts[-1].parts))
    return sorted(kept.difference(lent).intersection(state.scheduler.borrowed_gpus()))


def borrowers(state: StateView, _: User) -> set[str]:
    return state.scheduler.borrowers()


def leaf_queues(state: StateView, _: User) -> list[str]:
    """Returns the names of the queues that take jobs."""
    return sorted(state.queues.keys() - {queue.parent for queue in state.queues.values()})


def queue_colours(state: StateView, _: User) -> dict[str, int]:
    return dict(state.queue_colours)


def is_team(state: StateView, _: User) -> bool:
    return state.directory.team_mode
