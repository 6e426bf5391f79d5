"""The scheduler: `apply` what happened, `decide` what starts, `explain` what does not."""

import heapq

from dibs.model.reasons import Reason
from dibs.model.resources import Request
from dibs.model.settings import Settings
from dibs.scheduler import explain
from dibs.scheduler.backlog import Backlog, shape_of
from dibs.scheduler.caps import cap_in_the_way
from dibs.scheduler.changes import (
    Change,
    Enqueue,
    Occupy,
    Placement,
    Plan,
    Remove,
    SetNode,
    SetPaused,
    SetSettings,
    Start,
    Ticket,
)
from dibs.scheduler.machine import Machine


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.backlog = Backlog(settings.starvation_threshold_minutes * 60)
        self.machines: dict[str, Machine] = {}
        self._running: dict[str, Placement] = {}
        self._paused: set[int] = set()

    def apply(self, change: Change) -> None:
        match change:
            case Enqueue(ticket):
                self._remove(ticket.id)
                self.backlog.add(ticket)
            case Occupy(ticket, placement):
                self._occupy(ticket, placement)
            case Remove(job_id):
                self._remove(job_id)
            case SetNode(node):
                self.machines.setdefault(node.name, Machine(node)).node = node
            case SetPaused(user_id, paused):
                (self._paused.add if paused else self._paused.discard)(user_id)
            case SetSettings(settings):
                self._settings = settings
                self.backlog.set_threshold(settings.starvation_threshold_minutes * 60)

    def decide(self, now: float) -> Plan:
        """Starts all that fits, in rank order. The scheduler takes its plan as carried out."""
        self.backlog.advance(now)
        plan = Plan()
        candidates = self.backlog.heads()
        heapq.heapify(candidates)
        while candidates:
            ticket = self.backlog.ticket(heapq.heappop(candidates).job_id)
            if ticket.user_id in self._paused:
                continue
            # Room only shrinks during a decision, so a shape that fails once is done with.
            if placement := self.place(ticket.request):
                self._occupy(ticket, placement)
                plan.starts.append(Start(ticket.id, placement))
                if successor := self.backlog.head(shape_of(ticket)):
                    heapq.heappush(candidates, successor)
        return plan

    def explain(self, ticket: Ticket) -> Reason | None:
        """What holds back a job, queued or not. None if it could start now."""
        if ticket.waiting_since is None:
            return explain.held(ticket.id)
        request = ticket.request
        if reason := self.why_never(request):
            return reason
        if self.place(request) is None:
            machines = [m for m in self._accepting(request) if m.could_hold(request)]
            nearest = max(machines, key=lambda machine: len(machine.free_devices()))
            return explain.no_room(self._settings, nearest, request)
        return explain.settling(self._settings) if ticket.user_id in self._paused else None

    def why_never(self, request: Request) -> Reason | None:
        """Why no known node could hold the job, even if it were empty."""
        machines = self._accepting(request)
        if any(machine.could_hold(request) for machine in machines):
            return None
        return explain.no_node(request, machines)

    def place(self, request: Request) -> Placement | None:
        """Where such a job would start now."""
        for machine in self._accepting(request):
            capped = cap_in_the_way(self._settings, machine, request)
            if not capped and (placement := machine.place(request)):
                return placement
        return None

    def _accepting(self, request: Request) -> list[Machine]:
        return [machine for machine in self.machines.values() if machine.accepts(request)]

    def _occupy(self, ticket: Ticket, placement: Placement) -> None:
        self._remove(ticket.id)
        self._running[ticket.id] = placement
        self.machines[placement.node].take(ticket, placement)

    def _remove(self, job_id: str) -> None:
        if job_id in self.backlog:
            self.backlog.remove(job_id)
        elif placement := self._running.pop(job_id, None):
            self.machines[placement.node].give_back(job_id, placement)
