"""The cluster's nodes and what others hold on them. It reports a node only when that changes."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from dibs.backends.kubernetes.nodes import describe_node, requests_of, tolerations_in, why_left_out
from dibs.backends.kubernetes.objects import KubeNode, Pod
from dibs.backends.kubernetes.options import Manifest, Toleration
from dibs.model.backend_messages import NodeChanged, NodeGone, Report
from dibs.model.node import Node
from dibs.model.units import format_duration

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 600.0


class NodeHealth:
    """Drains a node that refuses one Pod after another. Always free, it would get every job."""

    def __init__(self, changed: Callable[[str], None]) -> None:
        self._changed = changed
        self.most_failures: int | None = None
        self._failures = Counter[str]()  # in a row, by node
        self._drained: dict[str, tuple[str, asyncio.TimerHandle]] = {}

    def why_drained(self, node: str) -> str | None:
        return self._drained[node][0] if node in self._drained else None

    def note_start(self, node: str) -> None:
        del self._failures[node]

    def note_failure(self, node: str, job_id: str) -> None:
        """Counts a refused Pod. The count outlasts a drain, so one more refusal drains again."""
        self._failures[node] += 1
        failures, most = self._failures[node], self.most_failures
        if most and failures >= most and node not in self._drained:
            why = (
                f"drained for {format_duration(_DRAIN_SECONDS)}: {failures} jobs in a row could "
                f"not start; the last was {job_id}"
            )
            log.warning("%s is %s", node, why)
            timer = asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._undrain, node)
            self._drained[node] = why, timer
            self._changed(node)

    def forget(self, node: str) -> None:
        del self._failures[node]
        self._undrain(node)

    def _undrain(self, node: str) -> None:
        if drain := self._drained.pop(node, None):
            drain[1].cancel()
            self._changed(node)


class Inventory:
    def __init__(self, tolerations: Sequence[Toleration], report: Callable[[Report], None]) -> None:
        self._tolerations, self._report = tolerations, report
        self._pod_spec: Manifest = {}
        self.found: dict[str, KubeNode] = {}
        self.nodes: dict[str, Node] = {}
        self._foreign: defaultdict[str, dict[str, Counter[str]]] = defaultdict(dict)  # node, uid
        self._held: defaultdict[str, dict[str, Sequence[int]]] = defaultdict(dict)  # node, Pod
        self._closed: str | None = None
        self._stale: dict[str, None] = {}
        self.health = NodeHealth(lambda name: self._mark_stale([name]))

    def select_nodes_for(self, pod_spec: Manifest) -> None:
        """Opens and closes nodes by the spec's tolerations, node selector and node affinity."""
        self._pod_spec = pod_spec
        self._mark_stale(self.found)

    def note_node(self, node: KubeNode, gone: bool) -> None:
        if gone or node.spec.unschedulable:  # a cordon means that an admin is mending it
            self.health.forget(node.metadata.name)
        if gone:
            self.found.pop(node.metadata.name, None)
        else:
            self.found[node.metadata.name] = node
        self._mark_stale([node.metadata.name])

    def note_foreign(self, pod: Pod, gone: bool) -> None:
        if (node := pod.spec.node_name) is None:
            return
        requests = Counter[str]() if gone or pod.finished else requests_of(pod)
        if requests != self._foreign[node].pop(pod.metadata.uid, Counter()):
            self._mark_stale([node])
        if requests:
            self._foreign[node][pod.metadata.uid] = requests

    def hold(self, node: str, pod_name: str, indices: Sequence[int]) -> None:
        """Records the GPUs that dibs has given a Pod. No indices release them."""
        self._held[node].pop(pod_name, None)
        if indices:
            self._held[node][pod_name] = indices
        if node in self.nodes and not all(device.usable for device in self.nodes[node].devices):
            self._mark_stale([node])

    def empty_nodes(self) -> list[Node]:
        return [self._describe_for_pods(node, {}, ()) for node in self.found.values()]

    def close_all(self, cause: str | None) -> None:
        """Closes every node for the given cause, or with None opens them again."""
        if cause != self._closed:
            self._closed = cause
            self._mark_stale(self.found)

    def flush(self) -> None:
        """Describes the nodes that are marked stale, and reports those that have changed."""
        stale, self._stale = self._stale, {}
        for name in stale:
            if name not in self.found:
                if self.nodes.pop(name, None):
                    self._report(NodeGone(name))
            elif (node := self._describe(name)) != self.nodes.get(name):
                self.nodes[name] = node
                self._report(NodeChanged(node))

    def _mark_stale(self, names: Iterable[str]) -> None:
        """Schedules one flush, so that a list of a node's many Pods describes the node once."""
        if not self._stale:
            asyncio.get_running_loop().call_soon(self.flush)
        self._stale |= dict.fromkeys(names)

    def _describe(self, name: str) -> Node:
        taken = sum(self._foreign[name].values(), Counter[str]())
        held = {index for indices in self._held[name].values() for index in indices}
        node = self._describe_for_pods(self.found[name], taken, held)
        return replace(node, closed=self._closed or node.closed or self.health.why_drained(name))

    def _describe_for_pods(
        self, found: KubeNode, taken: Mapping[str, int], held: Collection[int]
    ) -> Node:
        tolerations = [*self._tolerations, *tolerations_in(self._pod_spec)]
        node = describe_node(found, taken, held, tolerations)
        return replace(node, closed=node.closed or why_left_out(found.metadata, self._pod_spec))
