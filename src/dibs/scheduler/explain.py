"""Puts what holds a job back into numbers and words."""

from collections import Counter
from collections.abc import Iterable, Sequence

from dibs.model.node import Node
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import MEMORY, Request, Target, describe_amount
from dibs.model.settings import Settings
from dibs.model.text import listing, plural
from dibs.model.units import UNIT, format_size
from dibs.scheduler.caps import Cap, cap_in_the_way
from dibs.scheduler.machine import Machine, choose_gpus

_MOST_BLOCKERS = 20


def held(job_id: str) -> Reason:
    return Reason(ReasonCode.HELD, "it is held", remedy=f"dibs release {job_id}")


def settling(settings: Settings) -> Reason:
    seconds = settings.cancel_settle_seconds
    if seconds is None:
        return Reason(
            ReasonCode.CANCEL_SETTLE,
            "its owner cancelled a running job, and cancel_settle_seconds is none",
            remedy="submit a job, or: dibs limits set cancel_settle_seconds=2",
        )
    return Reason(
        ReasonCode.CANCEL_SETTLE,
        f"its owner just cancelled a job, and their others wait {seconds:g}s in case more follow",
        {"cancel_settle_seconds": seconds},
    )


def no_node(request: Request, machines: Sequence[Machine]) -> Reason:
    """Why none of the machines that accept the job could ever hold it."""
    if not machines:
        if request.target is Target.WORKER:
            return Reason(ReasonCode.NO_WORKER, "no matching worker has joined")
        return Reason(ReasonCode.NO_NODE_FITS, "no node matches its target and labels")
    node = max((machine.node for machine in machines), key=lambda node: len(node.devices))
    if choose_gpus(node.devices, request) is None:
        return Reason(
            ReasonCode.NO_NODE_FITS,
            f"it needs {request.describe_gpus()}, and {node.name} has {_inventory(node)}",
            {"needed": request.gpus, "total": len(node.devices)},
            remedy="--any-gpu ignores the indices"
            if 0 < len(request.devices) <= len(node.devices)
            else None,
        )
    name, amount = next(
        (name, amount) for name, amount in request.resources if amount > node.resources.get(name, 0)
    )
    total = node.resources.get(name, 0)
    return Reason(
        ReasonCode.NO_NODE_FITS,
        f"it needs {describe_amount(name, amount)} {name}, and {node.name} has "
        f"{describe_amount(name, total) if total else 'none'}",
        {"needed": amount / UNIT, "total": total / UNIT},
    )


def no_room(settings: Settings, machine: Machine, request: Request) -> Reason:
    """Room comes before caps, so that a cap is blamed only when lifting it would help."""
    if choose_gpus(machine.free_devices(), request) is None:
        return _short_of_gpus(machine, request)
    for name, amount in request.resources:
        if amount > machine.free(name):
            return _short_of(name, amount, machine)
    cap = cap_in_the_way(settings, machine, request)
    assert cap is not None
    return _capped(cap, machine, request)


def _inventory(node: Node) -> str:
    kinds = Counter((device.name, device.memory) for device in node.devices)
    described = ", ".join(
        f"{count} {name} of {format_size(memory) if memory else 'unknown memory'}"
        for (name, memory), count in kinds.items()
    )
    if node.devices:
        described += f", as GPU {listing([device.index for device in node.devices], most=16)}"
    return (described or "no GPUs") + (f" ({node.gpu_note})" if node.gpu_note else "")


def _blockers(job_ids: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(job_ids))[:_MOST_BLOCKERS]


def _naming(job_ids: Sequence[str]) -> str:
    return f"{'job' if len(job_ids) == 1 else 'jobs'} {listing(job_ids)}"


def _short_of_gpus(machine: Machine, request: Request) -> Reason:
    suitable = [device for device in machine.node.devices if device.suits(request)]
    free = [device for device in machine.free_devices() if device.suits(request)]
    holders = _blockers(machine.holders[d.uuid] for d in suitable if d.uuid in machine.holders)
    causes = [f"held by {_naming(holders)}"] if holders else []
    causes += [
        f"GPU {device.index}: {device.fault or f'in use by {device.outsider}'}"
        for device in suitable
        if not device.usable
    ]
    if len(free) >= request.gpus:
        causes.append("the free ones cannot work together")
    # Waiting for the jobs in the way would not be enough.
    unavailable = choose_gpus((d for d in suitable if d.usable), request) is None
    return Reason(
        ReasonCode.GPUS_UNAVAILABLE if unavailable else ReasonCode.GPUS_BUSY,
        f"it needs {request.describe_gpus()}, and {len(free)} of {len(suitable)} "
        f"{'is' if len(free) == 1 else 'are'} free ({'; '.join(causes)})",
        {"needed": request.gpus, "free": len(free), "total": len(suitable)},
        holders,
        _other_gpus(machine, request),
    )


def _other_gpus(machine: Machine, request: Request) -> str | None:
    free = machine.free_devices()
    others = choose_gpus(free, Request(gpus=request.gpus, gpu_memory=request.gpu_memory))
    if others is None:
        return None
    option = "--any-gpu" if request.devices else f"--gpus {request.gpus}"
    return f"submit it with {option}, since GPU {listing([d.index for d in others])} is free now"


def _short_of(name: str, amount: int, machine: Machine) -> Reason:
    free, total = max(0, machine.free(name)), machine.node.resources[name]
    users = _blockers(job for job, asked in machine.jobs.items() if name in dict(asked.resources))
    return Reason(
        ReasonCode.RESOURCES_BUSY,
        f"it needs {describe_amount(name, amount)} {'of ' if name == MEMORY else ''}{name}, and "
        f"{describe_amount(name, free)} of {describe_amount(name, total)} is free "
        f"(held by {_naming(users)})",
        {"needed": amount / UNIT, "free": free / UNIT, "total": total / UNIT},
        users,
    )


def _capped(cap: Cap, machine: Machine, request: Request) -> Reason:
    jobs, free = _blockers(cap.jobs), len(machine.free_devices())
    whose = f" ({_naming(jobs)})" if jobs else ""
    if cap.code is ReasonCode.LOCAL_JOB_LIMIT:
        message = f"this machine runs at most {plural(cap.limit, 'GPU job')} at a time{whose}"
    elif cap.code is ReasonCode.LOCAL_GPU_LIMIT:
        message = (
            f"it needs {plural(request.gpus, 'GPU')}, and jobs may hold {cap.limit} here "
            f"and hold {cap.used}{whose}"
        )
    else:
        message = (
            f"{machine.node.name} runs at most {plural(cap.limit, 'job')} without GPUs or --cpus "
            f"at a time{whose}"
        )
    numbers: dict[str, float] = {"limit": cap.limit, "used": cap.used}
    if request.gpus:
        message += f", though {plural(free, 'GPU')} {'is' if free == 1 else 'are'} free"
        numbers["free"] = free
    return Reason(cap.code, message, numbers, jobs, f"dibs limits set {cap.setting}=none")
