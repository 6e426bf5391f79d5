"""The use cases for queues and plans, as the API calls them."""

import asyncio
from collections import Counter
from typing import Any

from msgspec import Struct

from dibs.control.loop.runner import ControlLoop
from dibs.control.queues import apply, cluster_sync, review
from dibs.control.queues.apply import Application
from dibs.control.queues.review import QueueEdit, QueueReview
from dibs.manifests.queues import read_manifests
from dibs.model.queue import ROOT, Queue, QueueState, Tree, children_of, lineage
from dibs.model.queue_rules import require_queue
from dibs.model.resources import Target
from dibs.model.states import Status
from dibs.scheduler.messages import SetQueues
from dibs.sim.dump import write_scenario
from dibs.sim.plan import PlanReport, QueueReport, plan, report_of


class QueueOverview(Struct, frozen=True):
    """A queue with its state, its share of the cluster, and its numbers of jobs."""

    queue: Queue
    state: QueueState
    numbers: QueueReport
    running: int  # this and `pending` count its whole subtree
    pending: int
    note: str | None  # why it is not as the cluster states it


class QueueService:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop

    def all(self) -> list[QueueOverview]:
        """Returns every queue, each before its children, and siblings by name."""
        state = self._loop.state
        tree, numbers = state.queues, state.scheduler.queue_numbers()
        counts: Counter[tuple[str, bool]] = Counter()
        for kind, jobs in state.census.kinds.items():
            if kind.target is not Target.CLOUD:
                for queue in lineage(tree, kind.queue):
                    counts[queue.name, kind.status is Status.RUNNING] += len(jobs)
        children, ahead, found = children_of(tree), [tree[ROOT]], []
        while ahead:
            queue = ahead.pop()
            ahead += reversed(children[queue.name])
            running, pending = counts[queue.name, True], counts[queue.name, False]
            shown = QueueState.OPEN
            if apply.closed_by(tree, queue.name):
                shown = QueueState.CLOSING if running or pending else QueueState.CLOSED
            if away := cluster_sync.why_unknown(state):
                shown = QueueState.UNKNOWN
            note = away or state.queue_sync.troubles.get(queue.name)
            report = report_of(numbers[queue.name])
            found.append(QueueOverview(queue, shown, report, running, pending, note))
        return found

    def one(self, name: str) -> QueueOverview:
        cluster_sync.refuse_if_left_out(self._loop.state, name)
        require_queue(self._loop.state.queues, name)
        return next(each for each in self.all() if each.queue.name == name)

    async def read_edit(
        self, text: str, source: str, only_new: bool, base: str | None
    ) -> QueueEdit:
        manifests = await asyncio.to_thread(read_manifests, text, source)
        bases = await asyncio.to_thread(read_manifests, base, "base") if base else None
        return QueueEdit(manifests, only_new, bases)

    async def try_out(self, edit: QueueEdit) -> tuple[Application, PlanReport, QueueReview]:
        """Returns what an edit would change, the next decision's plan, and the whole effect."""
        state = self._loop.state
        application, now = review.check(state, edit), state.now()
        history = [*state.scheduler.history(), SetQueues(application.tree)]
        found = await asyncio.to_thread(review.reviewer(state, application.tree))
        return application, await asyncio.to_thread(plan, history, now), found

    async def confirm(self, edit: QueueEdit, digest: str) -> Tree:
        """Returns the queues for which an edit has the effect of a review, or refuses."""
        return await asyncio.to_thread(review.confirmer(self._loop.state, edit, digest))

    async def plan(self) -> PlanReport:
        state = self._loop.state
        return await asyncio.to_thread(plan, state.scheduler.history(), state.now())

    async def scenario(self) -> dict[str, Any]:
        return await asyncio.to_thread(write_scenario, self._loop.state.scheduler.history())
