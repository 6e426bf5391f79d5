"""A scheduler's state as a scenario, for a bug report."""

from collections import Counter
from typing import Any

from dibs.manifests.spec import write_spec
from dibs.model.node import Device, Node, model_of
from dibs.model.resources import NVIDIA, Target, gpu_resource
from dibs.model.units import format_quantity
from dibs.scheduler import messages
from dibs.scheduler.messages import Change, Placement, SchedJob


def write_scenario(history: list[Change]) -> dict[str, Any]:
    """Returns the state as a scenario, which cannot hold GPUs out of use, caps or times."""
    scenario: dict[str, Any] = {"policy": {}, "nodes": [], "queues": [], "jobs": []}
    nodes = {c.node.name: c.node for c in history if isinstance(c, messages.SetNode)}
    only_local = all(node.local for node in nodes.values())
    jobs: list[tuple[int, dict[str, Any]]] = []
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
                jobs.append((job.order, _write_job(job, (), nodes)))
            case messages.Occupy(job, placement) if placement:
                jobs.append((job.order, _write_job(job, placement, nodes)))
                held.update(uuid for slot in placement for uuid in slot.gpus)
    for node in nodes.values():
        counted = (d for d in node.devices if d.uuid in held or (d.usable and not node.closed))
        amounts = {name: format_quantity(amount) for name, amount in node.resources.items()}
        resources = amounts | Counter(map(_resource_of, counted))
        scenario["nodes"].append({"name": node.name, "resources": resources, "labels": node.labels})
    scenario["jobs"] = [job for _, job in sorted(jobs, key=lambda pair: pair[0])]
    return scenario


def _could_start(job: SchedJob, only_local: bool) -> bool:
    return (
        job.waiting_since is not None
        and not job.in_cloud
        and (job.request.target is not Target.WORKER or not only_local)
    )


def _resource_of(device: Device) -> str:
    return gpu_resource(device.vendor, model_of(device.name) or "gpu")


def _write_job(job: SchedJob, placement: Placement, nodes: dict[str, Node]) -> dict[str, Any]:
    request = job.request
    resources: dict[str, object] = {name: format_quantity(a) for name, a in request.resources}
    if request.gpus:
        devices = [device for node in nodes.values() for device in node.devices]
        held = {uuid for slot in placement for uuid in slot.gpus}
        could_be = [d for d in devices if (d.uuid in held if held else d.suits(request))]
        names = {_resource_of(device) for device in could_be}
        specific = len(names) == 1 and (held or len(could_be) < len(devices))
        vendor = could_be[0].vendor if could_be else NVIDIA
        resources[names.pop() if specific else gpu_resource(vendor)] = request.gpus
    return {
        "id": job.id,
        "queue": job.queue,
        "priority": job.priority,
        "replicas": job.replicas,
        "resources": resources,
        "preemptible": job.preemptible,
        "node_labels": {} if any(node.local for node in nodes.values()) else dict(request.labels),
        **({"running_on": [slot.node for slot in placement]} if placement else {}),
    }
