"""Keeps the scheduler's nodes up to date: the server's own machine, workers, and a cluster's."""

import logging
import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from dibs.control.state import trust
from dibs.control.state.records import Records
from dibs.control.state.sched_jobs import kind_of
from dibs.control.state.view import StateView
from dibs.model.backend_messages import RUN_OPTION_NAMES
from dibs.model.gpu_models import model_of
from dibs.model.job import JobRecord, Replica
from dibs.model.node import GpuHealth, Node, Place, with_health
from dibs.model.states import Status
from dibs.model.workers import Worker
from dibs.scheduler import messages
from dibs.scheduler.core import Scheduler
from dibs.scheduler.messages import SchedJob

log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        state: StateView,
        scheduler: Scheduler,
        workers: Records[Worker],
        gpu_health: Records[GpuHealth],
        reschedule: Callable[[list[JobRecord]], None],
    ) -> None:
        self._state, self._scheduler, self._nodes = state, scheduler, scheduler.nodes
        self._workers, self._gpu_health, self._reschedule = workers, gpu_health, reschedule
        self._scarce_options = frozenset[str]()  # the run options that some worker does not know
        self._leaving: set[str] = set()  # nodes that are gone but for their attempts
        joined = sorted(workers.values(), key=lambda worker: worker.joined or 0)
        self._worker_ids = {w.name: w.id for w in joined if not w.removed or w.node}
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
        self._local_name = f"{node.name} (server)" if clashes else node.name
        self.set_node(node)
        for worker in joined:
            self.publish(worker)
        for node in in_cluster.values():
            self.set_node(node)
        self._names_authors = any(node.trusted is not None for node in self._nodes.values())

    def worker_named(self, name: str) -> Worker | None:
        return self._workers.get(self._worker_ids.get(name, ""))

    def is_taken(self, name: str) -> bool:
        return name in self._nodes or self.worker_named(name) is not None

    def restrict(self, job: JobRecord, sched_job: SchedJob) -> SchedJob:
        """Keeps a job off nodes that are drained of its kind, distrust it, or cannot serve it."""
        limits: dict[str, Any] = {}
        if names := self._drained and self._drained.get(kind_of(job)):
            limits["avoid"] = names
        if self._names_authors and (authors := trust.authors_of(self._state.directory, job)):
            limits["authors"] = authors
        if needed := self._scarce_options and self._scarce_options & job.spec.stated_options:
            limits["run_options"] = needed
        if only := job.spec.snapshot and self._state.trees.nodes_for(job):
            limits |= {"only": only, "most_per_node": self._state.trees.most_per_node(job)}
        if not limits:
            return sched_job
        return replace(sched_job, request=replace(sched_job.request, **limits))

    def review_trust(self) -> None:
        """Works out again whom each node trusts. Call when a user or a setting has changed."""
        self.set_node(self._reported.get(self._local_name, self.local))
        for worker in self._workers.values():
            self.publish(worker)

    def has_job_of(self, kind: str) -> bool:
        jobs = self._state.jobs
        if self._sample_of.get(kind) not in jobs:
            alike = (job.id for job in reversed(list(jobs.values())) if kind_of(job) == kind)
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
        node = with_health(node, self._gpu_health)
        if node.local:
            self.local = node
        if self._nodes.get(node.name) != node:
            self._scheduler.apply(messages.SetNode(node))
        if node.trusted is not None and not self._names_authors:
            self._names_authors = True
            self._reschedule_waiting(lambda job: trust.authors_of(self._state.directory, job))
        if scarce := node.unknown_options - self._scarce_options:
            self._scarce_options |= scarce
            self._reschedule_waiting(lambda job: scarce & job.spec.stated_options)

    def set_gpu_health(self, uuid: str, health: GpuHealth) -> None:
        if health == self._gpu_health.get(uuid, GpuHealth()):
            return
        if health == GpuHealth():
            self._gpu_health.remove(uuid)
        else:
            self._gpu_health.put(uuid, health)
        self.next_rest_end = self._find_next_rest_end()
        for node in list(self._reported.values()):
            if any(device.uuid == uuid for device in node.devices):
                self.set_node(node)

    def end_rests(self) -> None:
        """Gives back the GPUs whose rest is over. Each stays suspect until a job runs well."""
        if self.next_rest_end <= (now := self._state.now()):
            for uuid, health in list(self._gpu_health.items()):
                if health.rest_until is not None and health.rest_until <= now:
                    rested = replace(health, failures=(), rest=None, rest_until=None)
                    self.set_gpu_health(uuid, rested)

    def _find_next_rest_end(self) -> float:
        ends = (health.rest_until for health in self._gpu_health.values())
        return min((end for end in ends if end is not None), default=math.inf)

    def remove(self, name: str) -> None:
        if gone := self._reported.pop(name, None):
            for device in gone.devices:
                self.set_gpu_health(device.uuid, GpuHealth())
        if name in self._nodes:
            self._scheduler.apply(messages.SetNode(replace(self._nodes[name], closed="gone")))
            self._leaving.add(name)
            self.drop_empty_nodes()

    def remove_from_cluster(self, name: str) -> None:
        if not self._is_outside_cluster(name):
            self.remove(name)

    def _is_outside_cluster(self, name: str) -> bool:
        in_cluster = name in self._nodes and self._nodes[name].place is Place.KUBERNETES
        return self.is_taken(name) and not in_cluster

    def drop_empty_nodes(self) -> None:
        for name in [name for name in self._leaving if not self._scheduler.jobs_on(name)]:
            self._leaving.remove(name)
            self._scheduler.apply(messages.RemoveNode(name))

    def node_of(self, replica: Replica) -> str:
        """Returns the name of a running replica's node. An unknown node is added, as closed."""
        # A local replica's stored node name is not used: the host may have been renamed since.
        name = self._local_name if replica.place is Place.LOCAL else replica.node
        if name not in self._nodes:
            stand_in = Node(name=name, place=replica.place, closed="gone")
            self._scheduler.apply(messages.SetNode(stand_in))
            self._leaving.add(name)
        return name

    def store(self, worker: Worker) -> Worker:
        """Stores a worker and updates its node. Call after any change to it or its presence."""
        before = self._workers.get(worker.id)
        if before and before.name != worker.name:
            del self._worker_ids[before.name]
            self.remove(before.name)
        if worker != before:
            self._workers.put(worker.id, worker)
        self._worker_ids[worker.name] = worker.id
        self.publish(worker)
        if before and (before.name, before.drained_of) != (worker.name, worker.drained_of):
            self._review_drains()
        if before and _machine_of(before) != _machine_of(worker):
            self._reschedule_waiting(lambda job: job.spec.snapshot)
        return worker

    def forget(self, worker: Worker, tombstone: bool) -> None:
        """Removes a worker. With a tombstone, it is told on its return to stop what it runs."""
        self.remove(worker.name)
        self._worker_ids.pop(worker.name, None)
        if tombstone:
            self._workers.put(worker.id, replace(worker, removed=True, node=None))
        else:
            self._workers.remove(worker.id)
        if worker.drained_of:
            self._review_drains()

    def publish(self, worker: Worker) -> None:
        """Tells the scheduler how the worker's node now stands."""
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
                unknown_options=RUN_OPTION_NAMES.difference(facts.run_options),
                trusted=trust.trusted_by_worker(self._state.directory, facts),
            )
            self.set_node(node)

    def _drained_by_kind(self) -> dict[str, tuple[str, ...]]:
        names: dict[str, tuple[str, ...]] = {}
        for worker in (each for each in self._workers.values() if each.node):
            for kind in worker.drained_of:
                names[kind] = (*names.get(kind, ()), worker.name)
        return names

    def _review_drains(self) -> None:
        before, self._drained, self._sample_of = self._drained, self._drained_by_kind(), {}
        if kinds := {kind for kind, _ in before.items() ^ self._drained.items()}:
            self._reschedule_waiting(lambda job: kind_of(job) in kinds)

    def _reschedule_waiting(self, is_affected: Callable[[JobRecord], object]) -> None:
        waiting = (job for job in self._state.jobs.values() if job.status is Status.PENDING)
        if affected := list(filter(is_affected, waiting)):
            self._reschedule(affected)


def _machine_of(worker: Worker) -> tuple[str, str | None]:
    return worker.name, worker.facts.instance if worker.facts else None


def labels_of(worker: Worker) -> dict[str, str]:
    node = worker.node
    model = node and node.devices and model_of(node.devices[0].name)
    of_gpus = {"gpu_type": str(model)} if model else {}
    return of_gpus | (node.labels if node else {}) | worker.labels
