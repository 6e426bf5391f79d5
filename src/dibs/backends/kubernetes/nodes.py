"""A Kubernetes Node, as dibs's scheduler sees it: what it offers, and whether Pods may run on it.

dibs chooses a Pod's node, so it must itself judge taints, node selectors and node affinity.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from dibs.backends.kubernetes.gpu_labels import gpu_kind, is_shared
from dibs.backends.kubernetes.objects import KubeNode, Metadata, Pod, Quantities, Taint, condition
from dibs.backends.kubernetes.options import Manifest, Toleration
from dibs.model.errors import Invalid
from dibs.model.gpu_models import model_of
from dibs.model.node import NOT_READY, Device, Node, Place
from dibs.model.resources import GPU_VENDORS, NVIDIA, gpu_resource, split_gpu_resource
from dibs.model.units import UNIT, parse_quantity

_CARDS = gpu_resource(NVIDIA)
# NVIDIA's name for shares of cards. dibs uses it also for a Node that offers them as _CARDS.
_SHARES = f"{_CARDS}.shared"
_MOST_GPUS = 1024
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")


def describe_node(
    node: KubeNode,
    taken: Mapping[str, int],
    held: Collection[int],
    tolerations: Sequence[Toleration],
) -> Node:
    """Returns dibs's view of a Node. Others' Pods have `taken`; dibs's have the GPUs `held`."""
    allocatable = _amounts(node.status.allocatable)
    free = {
        name: max(0, amount - taken.get(name, 0)) for name, amount in allocatable.items() if amount
    }
    vendors = list(GPU_VENDORS)
    if _offers_shares_as_cards(node):
        vendors.remove(NVIDIA)
        free[_SHARES] = free.get(_CARDS, 0)
    devices = tuple(_devices(node, vendors, taken, held))
    resources = {
        n: amount for n, amount in free.items() if n != "pods" and not split_gpu_resource(n)
    }
    labels, note = node.metadata.labels, None
    if _SHARES in resources:
        note = f"its cards are shared between Pods; --resource {_SHARES}=1 asks for a share"
    if devices or note:
        name = devices[0].name if devices else gpu_kind(labels, NVIDIA).name
        if model := model_of(name):
            labels = {"gpu_type": model} | labels
    return Node(
        name=node.metadata.name,
        devices=devices,
        resources=resources,
        labels=labels,
        place=Place.KUBERNETES,
        closed=_why_closed(node, tolerations),
        gpu_note=note,
    )


def resource_names(node: KubeNode) -> dict[str, str]:
    """Maps dibs's name for each resource to the name that a Pod on the Node must use."""
    found = {name.lower(): name for name in node.status.allocatable}
    return found | {_SHARES: _CARDS} if _offers_shares_as_cards(node) else found


def requests_of(pod: Pod) -> Counter[str]:
    """Sums a Pod's requests as kube-scheduler does.

    Sidecars run all along, and other init containers one by one.
    """
    sidecars, starting = Counter[str](), Counter[str]()
    for container in pod.spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += _amounts(container.resources.requests)
        else:
            starting |= sidecars + _amounts(container.resources.requests)
    running = sum((_amounts(c.resources.requests) for c in pod.spec.containers), sidecars)
    whole = {**(starting | running), **_amounts(pod.spec.resources.requests)}
    return Counter(whole) + _amounts(pod.spec.overhead)


def _offers_shares_as_cards(node: KubeNode) -> bool:
    capacity, allocatable = _amounts(node.status.capacity), _amounts(node.status.allocatable)
    count = max(capacity[_CARDS], allocatable[_CARDS]) // UNIT
    # A name that the plugin has stopped using stays in the capacity for a while.
    if allocatable[_SHARES] and not allocatable[_CARDS]:
        return False
    return count > 0 and is_shared(node.metadata, count, allocatable[_SHARES] > 0)


def _devices(
    node: KubeNode, vendors: Sequence[str], taken: Mapping[str, int], held: Collection[int]
) -> Iterator[Device]:
    """Makes up a device for each GPU, since Kubernetes only counts them.

    The unhealthy and the foreign ones are chosen among those that dibs has not given out, so that
    the number of free ones is right.
    """
    capacity, allocatable = _amounts(node.status.capacity), _amounts(node.status.allocatable)
    name, first = node.metadata.name, 0
    for vendor in vendors:
        resource, kind = gpu_resource(vendor), gpu_kind(node.metadata.labels, vendor)
        count = min(max(capacity[resource], allocatable[resource]) // UNIT, _MOST_GPUS)
        indices = range(first, first + count)
        spare = sorted(indices, key=lambda index: (index in held, -index))
        unhealthy = max(0, count - allocatable[resource] // UNIT)
        faulty, foreign = spare[:unhealthy], spare[unhealthy:][: taken.get(resource, 0) // UNIT]
        for index in indices:
            yield Device(
                uuid=f"{name}/{index}",
                index=index,
                name=kind.name,
                memory=kind.memory,
                vendor=vendor,
                mig=kind.mig,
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
            value = f"={taint.value}" if taint.value else ""
            return f"tainted {taint.key}{value}:{taint.effect}"
    return None


def _covers(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.key in (None, taint.key)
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


def tolerations_in(spec: Manifest) -> Iterator[Toleration]:
    for stated in spec.get("tolerations", ()):
        value = None if stated.get("operator") == "Exists" else stated.get("value", "")
        yield Toleration(stated.get("key") or None, value, stated.get("effect") or None)


def required_terms(spec: Manifest) -> list[Manifest]:
    """The terms of a spec's required node affinity, of which a Node must match one."""
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    return list(required.get("nodeSelectorTerms", ()))


def why_left_out(node: Metadata, spec: Manifest) -> str | None:
    """Returns why the spec's node selector or node affinity excludes a Node, if it does."""
    for key, value in spec.get("nodeSelector", {}).items():
        if node.labels.get(key) != value:
            return f"the Pod template selects {key}={value}"
    terms = required_terms(spec)
    if terms and not any(_matches(term, node) for term in terms):
        return "the Pod template's node affinity leaves it out"
    return None


def _matches(term: Manifest, node: Metadata) -> bool:
    results = [_holds(rule, node.labels) for rule in term.get("matchExpressions", ())]
    results += [_holds(rule, {"metadata.name": node.name}) for rule in term.get("matchFields", ())]
    return bool(results) and all(results)  # an empty term matches no Node


def _holds(rule: Mapping[str, Any], facts: Mapping[str, str]) -> bool:
    found, operator, values = facts.get(rule["key"]), str(rule["operator"]), rule.get("values", ())
    if operator in ("In", "NotIn"):
        return (found in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (found is not None) == (operator == "Exists")
    try:
        (bound,) = map(int, values)
        number = int(found or "")
    except ValueError:
        return False
    return number > bound if operator == "Gt" else number < bound
