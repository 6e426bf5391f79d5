"""The Kubernetes back end: passes the watches' news to the replicas, and removes orphaned Pods."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from dibs.backends.kubernetes import names
from dibs.backends.kubernetes.api import Api, KubeError, Writes
from dibs.backends.kubernetes.informer import Informer
from dibs.backends.kubernetes.inventory import Inventory
from dibs.backends.kubernetes.nodes import resource_names
from dibs.backends.kubernetes.objects import KubeNode, Pod
from dibs.backends.kubernetes.options import ClusterOptions
from dibs.backends.kubernetes.pods.endings import has_run, is_refused_by_node
from dibs.backends.kubernetes.pods.pod_specs import lasting_paths, manifests_for
from dibs.backends.kubernetes.pods.replica import PodReplica, ReplicaContext
from dibs.backends.kubernetes.preflight import check_access, check_optional_access, dry_run_template
from dibs.backends.kubernetes.queues import QueueSource
from dibs.backends.protocol import ClusterBackend, RunningReplica
from dibs.model.backend_messages import (
    AttemptEnded,
    AttemptRef,
    Ending,
    Launch,
    QueuesChanged,
    Report,
)
from dibs.model.errors import Unavailable, WrongState
from dibs.model.node import API_AWAY, Node
from dibs.model.queue import SyncedQueues
from dibs.model.settings import Settings
from dibs.model.streams import Stream, StreamRequest
from dibs.node.job_files import JobFiles

log = logging.getLogger(__name__)

_START_UP_SECONDS = 10.0
_HOLDS_RESOURCES = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


class KubernetesCluster(ClusterBackend):
    """Runs attempts as Pods. Call `connect`, then `serve` and `adopt` with no await between."""

    def __init__(
        self,
        options: ClusterOptions,
        installation: str,
        is_active: Callable[[], bool],
        restore: str | None,
    ) -> None:
        self._options, self._installation = options, installation
        self._restore = restore
        self._api = api = Api(options.kubeconfig, options.namespace)
        api.is_active = is_active
        self._writes = Writes(api, options.pod_timeout)
        self._listener: Callable[[Report], None] | None = None
        self._inventory = Inventory(options.tolerations, self._report)
        self._inventory.select_nodes_for(options.pod_template.spec)
        own = {"labelSelector": f"{names.INSTALLATION}={installation}"}
        others = {"labelSelector": f"{names.INSTALLATION}!={installation}"}
        others["fieldSelector"] = _HOLDS_RESOURCES
        self._pods = Informer(api, api.path("pods"), Pod, own, self._on_pod, self._on_list)
        self._informers: list[Informer[Any]] = [
            self._pods,
            Informer(api, "/api/v1/nodes", KubeNode, {}, self._on_node, self._on_list),
            Informer(api, "/api/v1/pods", Pod, others, self._inventory.note_foreign, self._on_list),
        ]
        self._queues = QueueSource(api, self._queues_changed) if options.sync_queues else None
        self._context = ReplicaContext(
            api,
            self._writes,
            options.pod_timeout,
            is_current=lambda: self._away is None,
            has_node=lambda name: name in self._inventory.found,
        )
        self._away = self._pods.trouble
        self._inventory.close_all(_unreachable(self._away))
        self._replicas: dict[str, PodReplica] = {}  # by the name of the Pod
        self._leaving: set[str] = set()  # the uids of Pods that are no replica's
        self._tasks: set[asyncio.Task[None]] = set()
        self._adopted = False
        self._news = asyncio.Event()

    async def connect(self) -> str | None:
        """Checks the set-up and starts the watches. Raises Invalid for a wrong set-up.

        Returns a notice if the API does not answer, or an optional right is lacking.
        """
        cause = "it is slow to answer"
        try:
            async with asyncio.timeout(_START_UP_SECONDS):
                await check_access(self._api, self._options.sync_queues)
                notice = await check_optional_access(self._api)
                if admitted := await dry_run_template(self._api, self._options, self._installation):
                    self._inventory.select_nodes_for(admitted)
                self._watch()
                while self._away or (self.queues and self.queues.away):
                    await self._news.wait()
                    self._news.clear()
        except (KubeError, TimeoutError) as error:
            self._watch()
            return f"{_unreachable(str(error) or cause)}; its jobs wait until it can"
        self._inventory.flush()
        log.info("Pods go to the namespace %s at %s", self._api.namespace, self._api.server)
        return notice

    def serve(self, files: JobFiles, report: Callable[[Report], None]) -> None:
        self._files, self._listener = files, report

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self._inventory.nodes

    @property
    def queues(self) -> SyncedQueues | None:
        return self._queues.latest if self._queues else None

    @property
    def lasting_paths(self) -> tuple[str, ...]:
        return lasting_paths(self._options)

    def empty_nodes(self) -> list[Node]:
        return self._inventory.empty_nodes()

    def configure(self, settings: Settings) -> None:
        self._inventory.health.most_failures = settings.drain_after_launch_failures

    def address_of(self, leader: AttemptRef) -> str:
        return names.address_of(leader, self._api.namespace)

    def start(self, launch: Launch) -> None:
        replica, node = self._add(launch.ref), self._inventory.found.get(launch.ref.node)
        self._inventory.hold(launch.ref.node, replica.name, [d.index for d in launch.devices])
        offered = resource_names(node) if node else {}
        manifests = manifests_for(launch, self._options, self._installation, offered, self._restore)
        self._spawn(self._report_end(replica, replica.run(manifests, launch.env.values())))

    def stop(self, ref: AttemptRef) -> None:
        if replica := self._replicas.get(names.name_of(ref)):
            replica.stop()

    async def serve_stream(self, ref: AttemptRef, request: StreamRequest, stream: Stream) -> None:
        if (replica := self._replicas.get(names.name_of(ref))) is None:
            raise WrongState("the job has ended")
        if self._away and replica.pod is None:
            raise Unavailable(_unreachable(self._away))
        await replica.entrance.serve(request, stream)

    def adopt(self, replicas: Sequence[RunningReplica]) -> None:
        for running in replicas:
            replica = self._add(running.ref)
            replica.log.take_over()
            replica.entrance.is_adopted = True
            self._spawn(self._report_end(replica, replica.resume()))
        self._adopted = True
        for pod in self._pods.objects.values():
            self._on_pod(pod, gone=False, left_over=True)
        self._inventory.flush()

    def recover_start(self, replica: RunningReplica, cause: str) -> None:
        self.adopt([replica])

    def release(self, ref: AttemptRef) -> None:
        if replica := self._replicas.pop(names.name_of(ref), None):
            replica.log.close()
            replica.entrance.release()
            self._inventory.hold(ref.node, replica.name, ())
            if replica.pod:
                self._leaving.add(replica.pod.metadata.uid)
                self._inventory.note_foreign(replica.pod, gone=False)
                self._spawn(self._writes.delete_pod(replica.pod))

    def _add(self, ref: AttemptRef) -> PodReplica:
        name, path = names.name_of(ref), self._files.log_path(ref.job_id, ref.number, ref.rank)
        self._replicas[name] = PodReplica(ref, self._context, path)
        return self._replicas[name]

    def _watch(self) -> None:
        if self._tasks:
            return
        for informer in self._informers:
            self._spawn(informer.run())
        if self._queues:
            self._spawn(self._queues.informer.run())
            self._spawn(self._queues.run())

    def _on_pod(self, pod: Pod, gone: bool, left_over: bool = False) -> None:
        if replica := self._replicas.get(pod.metadata.name):
            if replica.pod is None:  # only its Pod tells an adopted replica's GPUs
                listed = pod.metadata.annotations.get(names.GPUS, "").split(",")
                indices = [int(index) for index in listed if index.isdecimal()]
                self._inventory.hold(replica.ref.node, replica.name, indices)
            self._note_health(replica, pod)
            replica.see(pod, gone)
        elif self._adopted:
            self._inventory.note_foreign(pod, gone)
            # A restored database does not know the jobs that began after its copy was made.
            is_own = pod.metadata.labels.get(names.RESTORE) == self._restore
            if gone:
                self._leaving.discard(pod.metadata.uid)
            elif is_own and pod.metadata.uid not in self._leaving:
                self._leaving.add(pod.metadata.uid)
                self._spawn(self._remove_orphan(pod, left_over))

    def _note_health(self, replica: PodReplica, pod: Pod) -> None:
        if replica.tried_node:
            return
        if has_run(pod):
            replica.tried_node = True
            self._inventory.health.note_start(replica.ref.node)
        elif is_refused_by_node(pod):
            replica.tried_node = True
            self._inventory.health.note_failure(replica.ref.node, replica.ref.job_id)

    async def _remove_orphan(self, pod: Pod, left_over: bool) -> None:
        if not left_over:  # a standby may have taken over, and this server be about to learn so
            await asyncio.sleep(self._options.pod_timeout)
        while not self._api.is_active():
            await asyncio.sleep(self._options.pod_timeout)
        log.warning("removing the Pod %s, which belongs to no attempt", pod.metadata.name)
        for kind in ("secrets", "services"):
            await self._writes.delete(kind, pod.metadata.name)
        await self._writes.delete_pod(pod)

    def _on_node(self, node: KubeNode, gone: bool) -> None:
        self._inventory.note_node(node, gone)
        if gone:
            for replica in self._replicas.values():
                if replica.ref.node == node.metadata.name:
                    replica.look_again()

    def _on_list(self) -> None:
        before = self._away
        self._away = next((each.trouble for each in self._informers if each.trouble), None)
        if self._adopted and bool(before) != bool(self._away):
            log.warning("%s", _unreachable(self._away) or "the Kubernetes API answers again")
        if not (before and self._away):
            self._inventory.close_all(_unreachable(self._away))
            for replica in self._replicas.values():
                replica.look_again()
        self._news.set()

    def _queues_changed(self) -> None:
        self._news.set()
        self._report(QueuesChanged())

    def _report(self, report: Report) -> None:
        if self._listener:  # before `serve`, nobody has read anything that could be out of date
            self._listener(report)

    async def _report_end(
        self, replica: PodReplica, running: Coroutine[None, None, AttemptEnded]
    ) -> None:
        try:
            ended = await running
        except Exception as error:
            # Its Pod may exist, so the end is reported only once that is gone.
            ref = replica.ref
            log.exception("job %s: cannot follow its Pod, and stops it", ref.job_id)
            replica.stop()
            await replica.resume()
            detail = f"dibs could not follow the Pod of job {ref.job_id}: {type(error).__name__}"
            ended = AttemptEnded(ref=ref, ending=Ending.UNKNOWN, detail=detail)
        self._report(ended)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _unreachable(cause: str | None) -> str | None:
    return cause and f"{API_AWAY}: {cause}"
