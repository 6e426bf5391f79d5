"""A job as the scheduler sees it, and the keys under which alike jobs are treated as one."""

import os

from dibs.model.backend_messages import RunOptions
from dibs.model.job import JobRecord
from dibs.model.states import Outcome
from dibs.scheduler.messages import SchedJob

# Beside a job's grace, the time for a stop to reach it, and for its end to be seen.
STOP_MARGIN_SECONDS = 1.0
# Nobody asked for the default grace, so it may shrink to this rather than keep a job from starting.
DEFAULT_GRACE, _SHORTEST_GRACE = RunOptions().grace, 1.0


def sched_job_of(job: JobRecord) -> SchedJob:
    return SchedJob(
        id=job.id,
        order=job.order,
        request=job.spec.scheduled_request,
        replicas=job.spec.replicas,
        queue=job.spec.queue,
        user_id=job.user_id,
        team=job.team,
        priority=job.effective_priority,
        preemptible=job.spec.preemptible,
        time_limit=job.spec.own_time_limit,
        # A booking ends at once, so that one can follow another.
        grace=0.0 if job.spec.booking else job.grace + STOP_MARGIN_SECONDS,
        spare_grace=DEFAULT_GRACE - _SHORTEST_GRACE if may_shorten_grace(job) else 0.0,
        waited=job.waited,
        waiting_since=job.waiting_since,
    )


def may_shorten_grace(job: JobRecord) -> bool:
    """Whether the job would start with less than its grace. One just requeued would not."""
    if job.spec.grace != DEFAULT_GRACE or job.spec.booking or job.running_attempt:
        return False
    return not (job.attempts and job.attempts[-1].outcome is Outcome.REQUEUED)


def start_check_key(job: JobRecord) -> object:
    """Returns a key that is equal for jobs which pass or fail the start checks together."""
    spec = job.spec
    runs = spec.cloud and (spec.retries, len(job.attempts))
    limit = spec.own_time_limit
    return job.user_id, job.team, spec.cloud, spec.gpus, spec.request.target, limit, runs


def kind_of(job: JobRecord) -> str:
    """Returns a key that is equal for jobs which start on a node, or fail to, together."""
    spec = job.spec
    folders = [os.path.dirname(file) for file in (spec.output, spec.error) if file]
    script = [str(spec.script_bytes)] if spec.script_bytes else []  # its program is a placeholder
    return "\n".join((str(job.user_id), spec.cwd, *spec.command[:1], *script, *folders))
