"""Starts cloud jobs, which use no node and no quota. Only three caps on their number apply."""

import heapq
from collections.abc import Container

from dibs.model.reasons import ReasonCode
from dibs.model.settings import Settings
from dibs.scheduler.backlog import CLOUD_LINES, Backlog, shape_of
from dibs.scheduler.messages import Occupy, PlannedStart, SchedJob
from dibs.scheduler.placement.machine import Cap


class Cloud:
    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.running: dict[str, Occupy] = {}

    def start_what_can(
        self, settings: Settings, paused: Container[int], now: float
    ) -> list[PlannedStart]:
        backlog, starts = self._backlog, []
        line = backlog.heads(CLOUD_LINES).copy()
        while line and len(self.running) < settings.max_concurrent:
            job = backlog.job(heapq.heappop(line).job_id)
            if job.user_id in paused or self.cap_on(job, settings):
                continue
            if backlog.is_withheld(job.id):
                if following := backlog.next_not_withheld(job.id):
                    heapq.heappush(line, following)
                continue
            backlog.remove(job.id)
            self.running[job.id] = Occupy(job, (), now)
            starts.append(PlannedStart(job.id, ()))
            if backlog.note_start(job.user_id):
                line = backlog.heads(CLOUD_LINES).copy()
            elif following := backlog.head(shape_of(job)):
                heapq.heappush(line, following)
        return starts

    def cap_on(self, job: SchedJob, settings: Settings) -> tuple[Cap, list[str]] | None:
        """Returns the first cap that the job has reached, with the jobs that count under it."""
        everyone = [occupied.job for occupied in self.running.values()]
        own = [other for other in everyone if other.user_id == job.user_id]
        caps = [
            (ReasonCode.CLOUD_LIMIT, "max_concurrent", everyone),
            (ReasonCode.USER_CLOUD_LIMIT, "user_max_concurrent", own),
        ]
        if settings.enable_fair_share and job.team:
            team = [other for other in everyone if other.team == job.team]
            caps.append((ReasonCode.TEAM_CLOUD_LIMIT, "team_max_concurrent", team))
        for code, setting, counted in caps:
            if len(counted) >= (limit := getattr(settings, setting)):
                return Cap(code, setting, limit, len(counted)), [other.id for other in counted]
        return None
