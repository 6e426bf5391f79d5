"""Keeps the scheduler's nodes true: the server's own machine, workers, and a cluster's."""

import logging
import math
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dibs.control.state import trust
from dibs.model.gpu_health import GpuHealth, with_health
from dibs.model.job import JobRecord, Replica
from dibs.model.node import Node, Place, model_of
from dibs.model.states import Status
from dibs.model.workers import Worker
from dibs.scheduler import messages
from dibs.scheduler.messages import SchedJob

if TYPE_CHECKING:
    from dibs.control.state.live import State

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, state: "State") -> None:
        self._state, self._machines = state, state.scheduler.machines
        self._leaving: set[str] = set()  # nodes that are gone but for their attempts
        workers = sorted(state.workers.values(), key=lambda worker: worker.joined or 0)
        self._worker_ids = {w.name: w.id for w in workers if not w.removed or w.node}
        self._drained = self._drained_by_kind()
        self._sample_of: dict[str, str] = {}  # a job's id for each of those kinds, to save a search
        self._reported: dict[str, Node] = {}  # before the GPUs' health is laid over them
        self.next_rest_end = self._find_next_rest_end()  # on the steady clock
        # Until some node tells users apart, equal requests of different users stay equal, which
        # saves the scheduler work. No job is known yet, so none has to be rescheduled.
        self._names_authors = True
        self.local = node = state.backends.local.node
        in_cluster = state.backends.cluster.nodes if state.backends.cluster else {}
        clashes = node.name in self._worker_ids or node.name in in_cluster
        self._local_name = node.name + " (server)" * clashes
        self.set_node(node)
        for worker in workers:
            self.publish(worker)
        for node in in_cluster.values():
            self.set_node(node)
        self._names_authors = any(m.node.trusted is not None for m in self._machines.values())

    def node(self, name: str) -> Node:
        return self._machines[name].node

    def jobs_on(self, name: str) -> list[str]:
        return list(self._machines[name].jobs) if name in self._machines else []

    def worker_named(self, name: str) -> Worker | None:
        return self._state.workers.get(self._worker_ids.get(name, ""))

    def is_taken(self, name: str) -> bool:
        return name in self._machines or self.worker_named(name) is not None

    def avoid_drained(self, job: JobRecord, ticket: SchedJob) -> SchedJob:
        """Returns the ticket, kept off nodes that distrust the job or are drained of its kind."""
        if names := self._drained and self._drained.get(kind_of(job)):
            ticket = replace(ticket, request=replace(ticket.request, avoid=names))
        if self._names_authors and (authors := trust.authors_of(self._state.directory, job)):
            ticket = replace(ticket, request=replace(ticket.request, authors=authors))
        return ticket

    def review_trust(self) -> None:
        """Works out again whom each node trusts. Call when a user or a setting has changed."""
        self.set_node(self._reported.get(self._local_name, self.local))
        for worker in self._state.workers.values():
            self.publish(worker)

    def has_job_of(self, kind: str) -> bool:
        jobs = self._state.jobs
        if self._sample_of.get(kind) not in jobs:
            alike = (job.id for job in reversed(jobs.values()) if kind_of(job) == kind)
            self._sample_of[kind] = next(alike, "")
        return self._sample_of[kind] in jobs

    def set_node(self, node: Node) -> None:
        if node.local:
            directory = self._state.directory
            trusted = trust.trusted_by_server(directory, self._state.settings)
            self.local = node = replace(
                node, name=self._local_name, account=directory.owner.name, trusted=trusted
            )
            if not self._state.backends.local_jobs:
                self.local = replace(node, devices=(), gpu_note="this server runs no local jobs")
                return
        if node.place is Place.KUBERNETES and self._is_outside_cluster(node.name):
            log.warning("the cluster's node %s is left out: another has its name", node.name)
            return
        self._leaving.discard(node.name)
        self._reported[node.name] = node
        node = with_health(node, self._state.gpu_health)
        if node.local:
            self.local = node
        if node.name not in self._machines or self.node(node.name) != node:
            self._state.scheduler.apply(messages.SetNode(node))
        if node.trusted is not None and not self._names_authors:
            self._names_authors = True
            for job in list(self._state.jobs.values()):
                if job.status is Status.PENDING and trust.authors_of(self._state.directory, job):
                    self._state.reschedule(job)

    def set_gpu_health(self, uuid: str, health: GpuHealth) -> None:
        records = self._state.gpu_health
        if health == records.get(uuid, GpuHealth()):
            return
        if health == GpuHealth():
            records.remove(uuid)
        else:
            records.put(uuid, health)
        self.next_rest_end = self._find_next_rest_end()
        for node in list(self._reported.values()):
            if uuid in self._machines[node.name].devices:
                self.set_node(node)

    def end_rests(self) -> None:
        """Gives back the GPUs whose rest is over. Each stays suspect until a job runs well."""
        if self.next_rest_end <= (now := self._state.now()):
            for uuid, health in list(self._state.gpu_health.items()):
                if health.rest_until is not None and health.rest_until <= now:
                    self.set_gpu_health(
                        uuid, replace(health, failures=(), rest=None, rest_until=None)
                    )

    def _find_next_rest_end(self) -> float:
        ends = (health.rest_until for health in self._state.gpu_health.values())
        return min((end for end in ends if end is not None), default=math.inf)

    def remove(self, name: str) -> None:
        if gone := self._reported.pop(name, None):
            for device in gone.devices:
                self.set_gpu_health(device.uuid, GpuHealth())
        if name in self._machines:
            self._state.scheduler.apply(messages.SetNode(replace(self.node(name), closed="gone")))
            self._leaving.add(name)
            self.drop_empty_nodes()

    def remove_from_cluster(self, name: str) -> None:
        if not self._is_outside_cluster(name):
            self.remove(name)

    def _is_outside_cluster(self, name: str) -> bool:
        in_cluster = name in self._machines and self.node(name).place is Place.KUBERNETES
        return self.is_taken(name) and not in_cluster

    def drop_empty_nodes(self) -> None:
        for name in [name for name in self._leaving if not self.jobs_on(name)]:
            self._leaving.remove(name)
            self._state.scheduler.apply(messages.RemoveNode(name))

    def node_of(self, part: Replica) -> str:
        """The node of a running replica. One that is not known now is stood in for."""
        # Not a local one's own node name: the host may have been renamed since.
        name = self._local_name if part.place is Place.LOCAL else part.node
        if name not in self._machines:
            stand_in = Node(name=name, place=part.place, closed="gone")
            self._state.scheduler.apply(messages.SetNode(stand_in))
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
        self.publish(worker)
        if before and (before.name, before.drained_of) != (worker.name, worker.drained_of):
            self._steer_anew()
        return worker

    def forget(self, worker: Worker, tombstone: bool) -> None:
        """A tombstone lets a worker that returns be told to stop what it still runs."""
        self.remove(worker.name)
        self._worker_ids.pop(worker.name, None)
        if tombstone:
            self._state.workers.put(worker.id, replace(worker, removed=True, node=None))
        else:
            self._state.workers.remove(worker.id)
        if worker.drained_of:
            self._steer_anew()

    def publish(self, worker: Worker) -> None:
        if worker.node and (facts := worker.facts):
            presence = self._state.backends.workers.presence(worker.id)
            causes = (
                worker.removed and "removed",
                not presence.ready and ("connecting" if presence.connected else "offline"),
                worker.fully_drained and f"draining: {worker.draining}",
                worker.spent and "it has had its one job",
            )
            node = replace(
                worker.node,
                name=worker.name,
                place=Place.WORKER,
                labels=labels_of(worker),
                closed=next((str(cause) for cause in causes if cause), None),
                single_use=not worker.persistent,
                account=facts.account,
                trusted=trust.trusted_by_worker(self._state.directory, facts),
            )
            self.set_node(node)

    def _drained_by_kind(self) -> dict[str, tuple[str, ...]]:
        names: dict[str, tuple[str, ...]] = {}
        for worker in self._state.workers.values():
            for kind in worker.drained_of if worker.node else ():
                names[kind] = (*names.get(kind, ()), worker.name)
        return names

    def _steer_anew(self) -> None:
        before, self._drained, self._sample_of = self._drained, self._drained_by_kind(), {}
        if kinds := {kind for kind, _ in before.items() ^ self._drained.items()}:
            for job in list(self._state.jobs.values()):
                if job.status is Status.PENDING and kind_of(job) in kinds:
                    self._state.reschedule(job)


def kind_of(job: JobRecord) -> str:
    """Jobs that are alike in this start on a node, or fail to, together."""
    return "\n".join((str(job.user_id), job.spec.cwd, *job.spec.command[:1]))


def labels_of(worker: Worker) -> dict[str, str]:
    node = worker.node
    model = node and node.devices and model_of(node.devices[0].name)
    return (
        ({"gpu_type": str(model)} if model else {}) | (node.labels if node else {}) | worker.labels
    )
