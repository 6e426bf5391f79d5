"""A Kubernetes Node, as dibs's scheduler sees it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from dibs.backends.kubernetes.objects import KubeNode, Pod, Quantities, Taint, condition
from dibs.backends.kubernetes.options import Toleration
from dibs.model.errors import Invalid
from dibs.model.node import NOT_READY, Device, Node, Place, model_of
from dibs.model.resources import AMD, GPU_VENDORS, NVIDIA, gpu_resource, split_gpu_resource
from dibs.model.units import UNIT, parse_quantity, parse_size

# What each vendor's labeller calls a card's model and its memory, and the memory's unit.
_GPU_LABELS = {
    NVIDIA: ("nvidia.com/gpu.product", "nvidia.com/gpu.memory", "Mi"),
    AMD: ("amd.com/gpu.product-name", "amd.com/gpu.vram", ""),
}
_MOST_GPUS = 1024


def describe_node(
    node: KubeNode,
    taken: Mapping[str, int],
    held: Collection[int],
    tolerations: Sequence[Toleration],
) -> Node:
    """`taken` is what others' Pods hold, and `held` has the indices that dibs has given out."""
    devices = tuple(_devices(node, taken, held))
    labels = node.metadata.labels
    if devices and (model := model_of(devices[0].name)):
        labels = {"gpu_type": model} | labels
    resources = {
        name: max(0, amount - taken.get(name, 0))
        for name, amount in _amounts(node.status.allocatable).items()
        if amount and name != "pods" and not split_gpu_resource(name)
    }
    return Node(
        name=node.metadata.name,
        devices=devices,
        resources=resources,
        labels=labels,
        place=Place.KUBERNETES,
        closed=_why_closed(node, tolerations),
    )


def requests_of(pod: Pod) -> Counter[str]:
    """As kube-scheduler counts: sidecars run all along, and other init containers one by one."""
    sidecars, starting = Counter[str](), Counter[str]()
    for container in pod.spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += _amounts(container.resources.requests)
        else:
            starting |= sidecars + _amounts(container.resources.requests)
    running = sum((_amounts(c.resources.requests) for c in pod.spec.containers), sidecars)
    whole = {**(starting | running), **_amounts(pod.spec.resources.requests)}
    return Counter(whole) + _amounts(pod.spec.overhead)


def _devices(node: KubeNode, taken: Mapping[str, int], held: Collection[int]) -> Iterator[Device]:
    """Kubernetes only counts GPUs, so these are made up. Those that cannot be had are chosen among
    the ones that dibs has not given out, so that the number of free ones is right."""
    capacity, allocatable = _amounts(node.status.capacity), _amounts(node.status.allocatable)
    name, labels, first = node.metadata.name, node.metadata.labels, 0
    for vendor in GPU_VENDORS:
        resource, (model_label, memory_label, unit) = gpu_resource(vendor), _GPU_LABELS[vendor]
        count = min(max(capacity[resource], allocatable[resource]) // UNIT, _MOST_GPUS)
        indices = range(first, first + count)
        spare = sorted(indices, key=lambda index: (index in held, -index))
        unhealthy = max(0, count - allocatable[resource] // UNIT)
        faulty, foreign = spare[:unhealthy], spare[unhealthy:][: taken.get(resource, 0) // UNIT]
        memory = None
        with suppress(KeyError, Invalid):
            memory = parse_size(labels[memory_label] + unit)
        for index in indices:
            yield Device(
                uuid=f"{name}/{index}",
                index=index,
                name=labels.get(model_label, "GPU"),
                memory=memory,
                vendor=vendor,
                fault="its device plugin calls it unhealthy" if index in faulty else None,
                outsider="a Pod that is not a job's" if index in foreign else None,
            )
        first += count


def _why_closed(node: KubeNode, tolerations: Sequence[Toleration]) -> str | None:
    ready = condition(node.status.conditions, "Ready")
    if ready is None or ready.status != "True":
        return NOT_READY
    if node.spec.unschedulable:
        return "cordoned"
    for taint in node.spec.taints:
        if taint.effect != "PreferNoSchedule" and not any(_covers(t, taint) for t in tolerations):
            return f"tainted {taint.key}{f'={taint.value}' * bool(taint.value)}:{taint.effect}"
    return None


def _covers(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.key == taint.key
        and toleration.value in (None, taint.value)
        and toleration.effect in (None, taint.effect)
    )


def _amounts(quantities: Quantities) -> Counter[str]:
    return Counter({name.lower(): _amount(text) for name, text in quantities.items()})


@lru_cache(maxsize=4096)
def _amount(quantity: str) -> int:
    try:
        return parse_quantity(quantity)
    except Invalid:  # too large to be meant
        return 0
