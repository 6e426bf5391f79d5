"""A scheduler's state as a scenario, for a bug report."""

from collections import Counter
from functools import cache, partial
from itertools import combinations
from typing import Any

from dibs.manifests.spec import write_spec
from dibs.model.gpu_models import model_of
from dibs.model.node import Device, Node
from dibs.model.resources import NVIDIA, Request, Target, gpu_resource
from dibs.model.units import UNIT, format_quantity
from dibs.scheduler import messages
from dibs.scheduler.messages import Change, Placement, SchedJob
from dibs.sim.windows import write_windows


def write_scenario(history: list[Change]) -> dict[str, Any]:
    """Returns the state as a scenario, which cannot hold GPUs out of use or caps."""
    scenario: dict[str, Any] = {"policy": {}, "nodes": [], "queues": [], "jobs": []}
    nodes = {c.node.name: c.node for c in history if isinstance(c, messages.SetNode)}
    only_local = all(node.local for node in nodes.values())
    jobs: list[tuple[SchedJob, Placement]] = []
    held: set[str] = set()
    for change in history:
        match change:
            case messages.SetSettings(s):
                scenario["policy"] = {"quota_mode": s.quota_mode.value, "preemption": s.preemption}
            case messages.SetQueues(tree):
                scenario["queues"] = [
                    {"name": queue.name, "state": queue.state.value, "spec": write_spec(queue)}
                    for queue in tree.values()
                ]
            case messages.Enqueue(job) if _could_start(job, only_local):
                jobs.append((job, ()))
            case messages.Occupy(job, placement) if placement:
                jobs.append((job, placement))
                held.update(uuid for slot in placement for uuid in slot.gpus)
    index_of: dict[str, int] = {}  # a scenario numbers a node's cards model by model
    for node in nodes.values():
        counted = [d for d in node.devices if d.uuid in held or (d.usable and not node.closed)]
        counted.sort(key=_resource_of)
        index_of |= {device.uuid: index for index, device in enumerate(counted)}
        amounts = {name: format_quantity(amount) for name, amount in node.resources.items()}
        resources = amounts | Counter(map(_resource_of, counted))
        written: dict[str, Any] = {"name": node.name, "resources": resources, "labels": node.labels}
        pairs = (pair for pair in combinations(counted, 2) if pair[1].uuid in pair[0].linked)
        if links := [[index_of[device.uuid] for device in pair] for pair in pairs]:
            written["nvlinks"] = links
        scenario["nodes"].append(written)
    for change in history:
        if isinstance(change, messages.SetBlackouts):
            scenario["windows"] = write_windows(change, nodes, index_of)
    gpus_of = cache(partial(_gpus_of, nodes=nodes))
    has_local_node = any(node.local for node in nodes.values())
    for job, placement in sorted(jobs, key=lambda pair: pair[0].order):
        written = _write_job(job, placement, gpus_of(job.request, placement), has_local_node)
        if job.gpus and placement and all(u in index_of for s in placement for u in s.gpus):
            written["running_gpus"] = [[index_of[uuid] for uuid in s.gpus] for s in placement]
        if "windows" in scenario and not placement:  # only a window makes these matter
            times = {"time_limit": job.time_limit, "grace": job.least_grace}
            written |= {name: f"{seconds:.3f}s" for name, seconds in times.items() if seconds}
        scenario["jobs"].append(written)
    return scenario


def _could_start(job: SchedJob, only_local: bool) -> bool:
    return (
        job.waiting_since is not None
        and not job.in_cloud
        and (job.request.target is not Target.WORKER or not only_local)
    )


def _resource_of(device: Device) -> str:
    return gpu_resource(device.vendor, model_of(device.name) or "gpu")


def _gpus_of(request: Request, placement: Placement, nodes: dict[str, Node]) -> dict[str, object]:
    """Returns the GPUs that a job holds or asks for, as a scenario's resources."""
    if not request.gpus:
        return {}
    held = {uuid for slot in placement for uuid in slot.gpus}
    looked_at = [nodes[s.node] for s in placement if s.node in nodes] if held else nodes.values()
    devices = [device for node in looked_at for device in node.devices]
    could_be = [d for d in devices if (d.uuid in held if held else d.suits(request))]
    names = {_resource_of(device) for device in could_be}
    specific = len(names) == 1 and (held or len(could_be) < len(devices))
    vendor = could_be[0].vendor if could_be else NVIDIA
    # A scenario's cards have no size, so an amount of memory becomes a fraction.
    each = min((request.amount_of(d.memory) for d in could_be), default=request.amount_of(None))
    amount = format_quantity(each) if each < UNIT else request.gpus
    return {names.pop() if specific else gpu_resource(vendor): amount}


def _write_job(
    job: SchedJob, placement: Placement, gpus: dict[str, object], has_local_node: bool
) -> dict[str, Any]:
    request = job.request
    resources: dict[str, object] = {name: format_quantity(a) for name, a in request.resources}
    return {
        "id": job.id,
        "queue": job.queue,
        "priority": job.priority,
        "replicas": job.replicas,
        "resources": resources | gpus,
        "preemptible": job.preemptible,
        "node_labels": {} if has_local_node else dict(request.labels),
        **({"running_on": [slot.node for slot in placement]} if placement else {}),
    }
