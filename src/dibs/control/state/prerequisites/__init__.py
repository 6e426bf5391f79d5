"""What a pending job awaits before the scheduler considers it: jobs, a time, `max_parallel`.

A job that lacks a prerequisite is in the backlog as a held job is, and earns no boost.
"""

from dibs.control.state.clock import Clock
from dibs.control.state.prerequisites.max_parallel import GroupTracker
from dibs.control.state.prerequisites.start_times import Calendar
from dibs.model.job import GROUP_PREFIX, JobRecord
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.states import Status
from dibs.model.text import listing


class Prerequisites:
    def __init__(self, clock: Clock) -> None:
        self.calendar, self.groups = Calendar(clock), GroupTracker()
        # The jobs that await each job or group. Some may have ended, or await it no longer.
        self.dependents: dict[str, dict[str, None]] = {}
        self.newly_ended: list[JobRecord] = []  # whose dependents have yet to be dealt with

    def track(self, job: JobRecord) -> bool:
        """Takes note of a change to a job. Returns True if it is pending and awaits nothing."""
        if job.ended and (job.id in self.dependents or job.group_id in self.dependents):
            self.newly_ended.append(job)
        if not job.ended:
            for dependency in job.awaits:
                self.dependents.setdefault(dependency.on, {})[job.id] = None
        on_time = self.calendar.track(job)
        ready = on_time and job.status is Status.PENDING and not job.held and not job.awaits
        return self.groups.track(job, ready) if job.group_id else ready

    def withdraw(self, job: JobRecord) -> None:
        self.calendar.forget(job)
        if job.group_id:
            self.groups.track(job, ready=False)

    def blocker(self, job: JobRecord) -> Reason | None:
        """Returns the first prerequisite that the job lacks, as a reason, if it lacks any."""
        return _dependency_blocker(job) or self.calendar.blocker(job) or self.groups.blocker(job)


def _dependency_blocker(job: JobRecord) -> Reason | None:
    if not job.awaits:
        return None
    wanted = {
        verb: [
            f"every job of {d.on}" if d.on.startswith(GROUP_PREFIX) else d.on
            for d in job.awaits
            if d.any_end == any_end
        ]
        for verb, any_end in (("complete", False), ("end", True))
    }
    clauses = (f"{listing(names)} must {verb}" for verb, names in wanted.items() if names)
    blockers = tuple(dependency.on for dependency in job.awaits)
    return Reason(ReasonCode.DEPENDENCY, f"{', and '.join(clauses)} first", blockers=blockers)
