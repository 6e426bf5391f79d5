"""Who may do what to whose job. The least role for each route stands beside the route."""

from enum import Enum, auto

from dibs.model.errors import Forbidden
from dibs.model.job import JobRecord
from dibs.model.people import Level, User
from dibs.model.settings import Settings, Visibility


class JobAccess(Enum):
    """How much of a job a user may see."""

    NOTHING = auto()
    OUTLINE = auto()  # its owner, name, queue, node, GPUs and times
    EVERYTHING = auto()


def require_role(caller: User, level: Level, action: str = "that") -> None:
    if not caller.level.reaches(level):
        who = {Level.ADMIN: "an admin", Level.LEAD: "a lead or an admin"}.get(level, f"a {level}")
        raise Forbidden(f"{action} takes {who}, and {caller.name} is a {caller.level}")


def require_submitter(user: User, settings: Settings) -> None:
    if user.disabled:
        raise Forbidden(f"the user {user.name} is disabled")
    if user.level is Level.VIEWER and not settings.viewers_can_submit:
        raise Forbidden(
            f"{user.name} is a viewer, and viewers submit only if an admin sets viewers_can_submit"
        )


def may_read(caller: User, job: JobRecord) -> bool:
    """Whether the caller may see all of the job, with its command and its log."""
    return may_read_of(caller, job.user_id)


def may_read_of(caller: User, owner_id: int) -> bool:
    """Whether the caller may see all of the jobs of that owner."""
    return owner_id == caller.id or caller.level.reaches(Level.LEAD)


def readable(caller: User, job: JobRecord) -> JobRecord:
    """Returns the job, or refuses if the caller may not see all of it."""
    if not may_read(caller, job):
        raise not_readable(f"job {job.id}")
    return job


def not_readable(subject: str) -> Forbidden:
    """Returns the refusal of a job or a group, which holds whatever it was asked for."""
    return Forbidden(
        f"{subject} is someone else's; only its owner or an admin can use it, and leads can "
        "look into it"
    )


def changeable(caller: User, job: JobRecord) -> JobRecord:
    """Returns the job, or refuses if the caller may not change it."""
    if job.user_id != caller.id and caller.level is not Level.ADMIN:
        raise Forbidden(f"job {job.id} is someone else's; only its owner or an admin can do that")
    return job


def visibility_scope(caller: User, settings: Settings) -> tuple[int, str | None] | None:
    """Returns the user and the team whose jobs the caller's lists show, or None for everyone's."""
    if settings.job_visibility is Visibility.ALL or caller.level.reaches(Level.LEAD):
        return None
    return caller.id, caller.team if settings.job_visibility is Visibility.TEAM else None


def sees_jobs_of(caller: User, owner_id: int, team: str | None, settings: Settings) -> bool:
    """Whether the caller's lists show a job of that owner and team."""
    view = visibility_scope(caller, settings)
    return view is None or owner_id == caller.id or (team is not None and team == view[1])


def may_see(caller: User, job: JobRecord, settings: Settings) -> bool:
    """Whether the caller's lists show the job."""
    return sees_jobs_of(caller, job.user_id, job.team, settings)


def job_access(caller: User, job: JobRecord, settings: Settings) -> JobAccess:
    """Returns how much of the job the caller may see."""
    if may_read(caller, job):
        return JobAccess.EVERYTHING
    return JobAccess.OUTLINE if may_see(caller, job, settings) else JobAccess.NOTHING
