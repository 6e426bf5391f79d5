"""Keeps the scheduler's nodes true: the server's own machine, workers, and a cluster's."""

import logging
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dibs.model.job import Part
from dibs.model.node import Node, Place, model_of
from dibs.model.workers import Worker
from dibs.scheduler import changes

if TYPE_CHECKING:
    from dibs.control.state import State

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, state: "State") -> None:
        self._state, self._machines = state, state.scheduler.machines
        self._leaving: set[str] = set()  # nodes that are gone but for their attempts
        workers = sorted(state.workers.values(), key=lambda worker: worker.joined or 0)
        self._worker_ids = {w.name: w.id for w in workers if not w.removed or w.node}
        self.local = node = state.backends.local.node
        in_cluster = state.backends.cluster.nodes if state.backends.cluster else {}
        clashes = node.name in self._worker_ids or node.name in in_cluster
        self._local_name = node.name + " (server)" * clashes
        self.set_node(node)
        for worker in workers:
            self.show(worker)
        for node in in_cluster.values():
            self.set_node(node)

    def node(self, name: str) -> Node:
        return self._machines[name].node

    def jobs_on(self, name: str) -> list[str]:
        return list(self._machines[name].tenants) if name in self._machines else []

    def worker_named(self, name: str) -> Worker | None:
        return self._state.workers.get(self._worker_ids.get(name, ""))

    def is_taken(self, name: str) -> bool:
        return name in self._machines or self.worker_named(name) is not None

    def set_node(self, node: Node) -> None:
        if node.local:
            self.local = node = replace(node, name=self._local_name)
            if not self._state.backends.local_jobs:
                self.local = replace(node, devices=(), gpu_note="this server runs no local jobs")
                return
        if node.place is Place.KUBERNETES and self._is_outside_cluster(node.name):
            log.warning("the cluster's node %s is left out: another has its name", node.name)
            return
        self._leaving.discard(node.name)
        if node.name not in self._machines or self.node(node.name) != node:
            self._state.scheduler.apply(changes.SetNode(node))

    def remove(self, name: str) -> None:
        if name in self._machines:
            self._state.scheduler.apply(changes.SetNode(replace(self.node(name), closed="gone")))
            self._leaving.add(name)
            self.tidy()

    def remove_from_cluster(self, name: str) -> None:
        if not self._is_outside_cluster(name):
            self.remove(name)

    def _is_outside_cluster(self, name: str) -> bool:
        in_cluster = name in self._machines and self.node(name).place is Place.KUBERNETES
        return self.is_taken(name) and not in_cluster

    def tidy(self) -> None:
        for name in [name for name in self._leaving if not self.jobs_on(name)]:
            self._leaving.remove(name)
            self._state.scheduler.apply(changes.RemoveNode(name))

    def seat(self, part: Part) -> str:
        """The node of a running replica. One that is not known now is stood in for."""
        # Not a local one's own node name: the host may have been renamed since.
        name = self._local_name if part.place is Place.LOCAL else part.node
        if name not in self._machines:
            stand_in = Node(name=name, place=part.place, closed="gone")
            self._state.scheduler.apply(changes.SetNode(stand_in))
            self._leaving.add(name)
        return name

    def store(self, worker: Worker) -> Worker:
        """Call after every change to a worker, or to its presence."""
        before = self._state.workers.get(worker.id)
        if before and before.name != worker.name:
            del self._worker_ids[before.name]
            self.remove(before.name)
        if worker != before:
            self._state.workers.put(worker.id, worker)
        self._worker_ids[worker.name] = worker.id
        self.show(worker)
        return worker

    def forget(self, worker: Worker, tombstone: bool) -> None:
        """A tombstone lets a worker that returns be told to stop what it still runs."""
        self.remove(worker.name)
        self._worker_ids.pop(worker.name, None)
        if tombstone:
            self._state.workers.put(worker.id, replace(worker, removed=True, node=None))
        else:
            self._state.workers.remove(worker.id)

    def show(self, worker: Worker) -> None:
        if worker.node:
            presence = self._state.backends.workers.presence(worker.id)
            causes = (
                worker.removed and "removed",
                not presence.ready and ("connecting" if presence.connected else "offline"),
                worker.draining and f"draining: {worker.draining}",
                worker.spent and "it has had its one job",
            )
            node = replace(
                worker.node,
                name=worker.name,
                place=Place.WORKER,
                labels=labels_of(worker),
                closed=next((str(cause) for cause in causes if cause), None),
                single_use=not worker.persistent,
            )
            self.set_node(node)


def labels_of(worker: Worker) -> dict[str, str]:
    node = worker.node
    model = node and node.devices and model_of(node.devices[0].name)
    return (
        ({"gpu_type": str(model)} if model else {}) | (node.labels if node else {}) | worker.labels
    )
