"""Keeps the nodes and the waiting jobs in step with the blackouts, the rules and the time.

A change can touch every waiting job. Those that are yet to be looked at are "stale", and cannot
start, so the work can be spread over several decisions.
"""

from dibs.model.node import Node
from dibs.scheduler.messages import Blackout
from dibs.scheduler.state import SchedulerState


class Upkeep:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._backlog, self._blackouts = state.backlog, state.blackouts
        self.nodes: dict[str, Node] = {}  # as drains leave them
        self.undrained: dict[str, Node] = {}

    def set_node(self, node: Node) -> None:
        if node.name not in self.nodes:
            self._blackouts.note_new_node()
        self.undrained[node.name] = node
        self._publish(self._blackouts.close(node))
        self._state.reservations.review()

    def remove_node(self, name: str) -> None:
        del self.nodes[name], self.undrained[name]
        self._state.remove_node(name)

    def set_blackouts(self, blackouts: tuple[Blackout, ...], most_jobs: int | None) -> None:
        marked_jobs = self._blackouts.marks_jobs
        self._blackouts.set(blackouts, self.nodes)
        for node in map(self._blackouts.close, self.undrained.values()):
            if node != self.nodes[node.name]:
                self._publish(node)
        if marked_jobs or self._blackouts.marks_jobs:
            self._backlog.mark_all_stale()
            self.renew_stale(most_jobs)
        self._state.reservations.review()

    def advance(self, now: float, most_jobs: int | None) -> bool:
        """Brings blackouts and boosts up to that time. True if a blackout has begun or ended."""
        blackouts, has_edge = self._blackouts, False
        blackouts.now = now
        if blackouts.all and blackouts.next_change() <= now:
            if has_edge := blackouts.has_edge_by(now):
                self.set_blackouts(blackouts.all, most_jobs)
            self._backlog.mark_stale(blackouts.take_due())
        if self._backlog.stale:
            self.renew_stale(most_jobs)
        self._backlog.advance(now, most_jobs)
        return has_edge

    def renew_stale(self, most_jobs: int | None) -> None:
        """Gives stale jobs the rank that they have now, and the places that are off limits."""
        for job in self._backlog.take_stale(most_jobs):
            if self._blackouts.mark(job) is job:
                self._backlog.rank_again(job.id)
            else:
                self._state.enqueue(job)

    def _publish(self, node: Node) -> None:
        self.nodes[node.name] = node
        self._state.allocations.set_node(node)
