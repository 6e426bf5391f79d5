"""The use cases for queues and plans, as the API calls them."""

import asyncio
from collections import Counter
from typing import Any

from msgspec import Struct

from dibs.control.loop.runner import ControlLoop
from dibs.control.queues import apply, cluster_sync
from dibs.control.queues.apply import Application
from dibs.manifests.queues import read_manifests
from dibs.model.people import User
from dibs.model.queue import ROOT, Queue, QueueState, children_of, lineage
from dibs.model.queue_rules import require_queue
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
        on_nodes = (job for job in state.jobs.values() if not job.spec.cloud)
        own = Counter((job.spec.queue, job.status is Status.RUNNING) for job in on_nodes)
        for (name, runs), count in own.items():
            counts.update({(queue.name, runs): count for queue in lineage(tree, name)})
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

    async def apply(self, caller: User, text: str, source: str, only_new: bool) -> Application:
        manifests = await asyncio.to_thread(read_manifests, text, source)
        return await self._loop.do(lambda state: apply.apply(state, caller, manifests, only_new))

    async def try_out(
        self, text: str, source: str, only_new: bool
    ) -> tuple[Application, PlanReport]:
        """Returns what applying the manifests would change, and the plan that would follow."""
        manifests = await asyncio.to_thread(read_manifests, text, source)
        application = apply.check_manifests(self._loop.state, manifests, only_new)
        return application, await self.plan(SetQueues(application.tree))

    async def plan(self, *what_if: SetQueues) -> PlanReport:
        state = self._loop.state
        return await asyncio.to_thread(plan, [*state.scheduler.history(), *what_if], state.now())

    async def scenario(self) -> dict[str, Any]:
        return await asyncio.to_thread(write_scenario, self._loop.state.scheduler.history())
