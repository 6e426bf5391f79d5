"""Reasons that lie in what one person, or one team, may have at a time."""

from dibs.model.reasons import Reason, ReasonCode
from dibs.model.settings import Settings
from dibs.model.text import plural
from dibs.scheduler.allocations import Allocations
from dibs.scheduler.explain.phrases import blockers, in_brackets, naming
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.placement.machine import Cap


def above_user_cap(settings: Settings, job: SchedJob) -> Reason | None:
    most = settings.user_max_gpus
    if most is None or job.gpus <= most:
        return None
    return Reason(
        ReasonCode.USER_GPU_LIMIT,
        f"it asks for {job.gpus} GPUs, and user_max_gpus lets one person hold {most}",
        {"needed": job.gpus, "limit": most},
        remedy=f"ask for at most {most}, or have an admin raise user_max_gpus",
    )


def user_cap(allocations: Allocations, job: SchedJob, first: SchedJob) -> Reason:
    most = allocations.cluster.settings.user_max_gpus or 0
    held = allocations.gpus_of_user[job.user_id]
    running = (allocation.job for allocation in allocations.by_job.values())
    own = blockers(other.id for other in running if other.user_id == job.user_id and other.gpus)
    message = (
        f"its owner holds {plural(held, 'GPU')}{in_brackets(own)}, and user_max_gpus is {most}"
    )
    if first is not job:
        message += f"; the rest is kept for their job {first.id}, which has waited too long"
    numbers: dict[str, float] = {"held": held, "limit": most, "needed": job.gpus}
    return Reason(ReasonCode.USER_GPU_LIMIT, message, numbers, own)


def cloud_cap(job: SchedJob, cap: Cap, counted: list[str]) -> Reason:
    who = {
        ReasonCode.CLOUD_LIMIT: "the server",
        ReasonCode.USER_CLOUD_LIMIT: "its owner",
        ReasonCode.TEAM_CLOUD_LIMIT: f"team {job.team}",
    }[cap.code]
    jobs = blockers(counted)
    return Reason(
        cap.code,
        f"{who} runs {plural(cap.used, 'cloud job')} ({naming(jobs)}), and {cap.setting} is "
        f"{cap.limit}",
        {"running": cap.used, "limit": cap.limit},
        jobs,
        f"an admin can raise it: dibs limits set {cap.setting}={cap.used + 1}",
    )
