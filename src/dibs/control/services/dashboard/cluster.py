"""Who holds the GPUs now, and the queues that they are held for."""

from dibs.control.permissions import Sight, sight
from dibs.control.state.live import State
from dibs.model.job import JobRecord
from dibs.model.people import User


def holders(state: State, caller: User) -> list[JobRecord]:
    """The running jobs with GPUs that the caller may see."""
    running = (state.jobs[job_id] for job_id in state.scheduler.running)
    with_gpus = (job for job in running if job.attempts[-1].gpu_uuids)
    return [job for job in with_gpus if sight(caller, job, state.settings) is not Sight.NOTHING]


def borrowed_gpus(state: State, _: User) -> list[str]:
    return state.scheduler.borrowed_gpus()


def leaf_queues(state: State, _: User) -> list[str]:
    """Those that take jobs."""
    return sorted(state.queues.keys() - {queue.parent for queue in state.queues.values()})


def is_team(state: State, _: User) -> bool:
    return state.directory.team_mode
