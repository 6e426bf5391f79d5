"""The few fields of Kubernetes' objects that dibs reads. Skipping the rest keeps a watch cheap."""

from datetime import datetime
from typing import Any

from msgspec import Struct

Quantities = dict[str, str]


class _Camel(Struct, frozen=True, rename="camel"):
    pass


class Metadata(_Camel, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None


class Object(_Camel, frozen=True):
    metadata: Metadata = Metadata()


class Condition(_Camel, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class Taint(_Camel, frozen=True):
    key: str
    effect: str
    value: str = ""


class NodeSpec(_Camel, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(_Camel, frozen=True):
    capacity: Quantities = {}
    allocatable: Quantities = {}
    conditions: tuple[Condition, ...] = ()


class KubeNode(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class Resources(_Camel, frozen=True):
    requests: Quantities = {}


class Container(_Camel, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    restart_policy: str | None = None


class PodSpec(_Camel, frozen=True):
    node_name: str | None = None
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    ephemeral_containers: tuple[Container, ...] = ()
    host_network: bool = False
    overhead: Quantities = {}
    resources: Resources = Resources()


class Waiting(_Camel, frozen=True):
    reason: str = ""
    message: str = ""


class Running(_Camel, frozen=True):
    pass


class Terminated(_Camel, frozen=True):
    exit_code: int
    reason: str = ""
    message: str = ""
    finished_at: datetime | None = None


class ContainerState(_Camel, frozen=True):
    waiting: Waiting | None = None
    running: Running | None = None
    terminated: Terminated | None = None


class ContainerStatus(_Camel, frozen=True):
    name: str
    state: ContainerState = ContainerState()


class PodStatus(_Camel, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def shares_network(self) -> bool:
        """Whether anything but its first container can listen on its ports."""
        spec = self.spec
        sidecars = any(each.restart_policy == "Always" for each in spec.init_containers)
        others = spec.containers[1:] + spec.ephemeral_containers
        return spec.host_network or sidecars or bool(others)

    def state_of(self, container: str) -> ContainerState:
        """Returns a container's state. It goes by name, since a webhook may have added others."""
        states = (s.state for s in self.status.container_statuses if s.name == container)
        return next(states, ContainerState())


class VolcanoQueue(Object, frozen=True):
    """A Queue object. Its fields are untyped, so that one odd Queue cannot break the watch."""

    spec: Any = None
    status: Any = None


def condition(conditions: tuple[Condition, ...], kind: str) -> Condition | None:
    return next((found for found in conditions if found.type == kind), None)
