"""Reasons that lie in the nodes: none could hold the job, or none has room now."""

from collections import Counter

from msgspec.structs import replace

from dibs.model.gpu_models import model_of
from dibs.model.node import Device, Node, Place
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import MEMORY, Request, Target, describe_amount
from dibs.model.text import listing, plural, printable, quote
from dibs.model.units import UNIT, as_number, format_size
from dibs.scheduler import fitting
from dibs.scheduler.allocations import Allocations
from dibs.scheduler.explain.passed_over import how_to_trust
from dibs.scheduler.explain.phrases import blockers, in_brackets, is_or_are, naming
from dibs.scheduler.fitting import nothing_reserved
from dibs.scheduler.messages import SchedJob
from dibs.scheduler.placement.gpu_choice import choose_gpus, suitable_gpus
from dibs.scheduler.placement.machine import Cap, Machine

_TO_ANY_WORKER = "--target worker, or --label, sends it to a worker without --shared-fs"
_TO_THE_CLUSTER = "--image runs it in a container on the cluster"
_ONE_SLICE = "a process can use only one MIG slice; ask for one, with --nodes for more replicas"


def no_node(allocations: Allocations, job: SchedJob) -> Reason | None:
    """Returns why the machines could not hold the job even if they were empty, if so."""
    request, cluster, usage = job.request, allocations.cluster, allocations.usage_of(job)
    if cluster.could_ever_hold(request, job.replicas, usage.affinity):
        return None
    if reason := _untrusted(allocations, job):
        return reason
    # Being trusted would not help the job, so give the reason that anyone's job would meet.
    request = replace(request, authors=frozenset())
    plain = replace(request, run_options=frozenset())
    if request.run_options and cluster.could_ever_hold(plain, job.replicas, usage.affinity):
        names = listing(sorted(request.run_options))
        message = f"the workers that could hold it run a release of dibs that would ignore {names}"
        return Reason(ReasonCode.NO_WORKER, message, remedy="upgrade dibs on one of them")
    if cluster.could_ever_hold(replace(request, avoid=()), job.replicas, usage.affinity):
        return Reason(
            ReasonCode.NODES_CLOSED,
            f"jobs with its program and directory could not start on {listing(request.avoid)}",
            {"closed": len(request.avoid)},
            remedy="`dibs show` on one that failed says why; submit it anew with that mended, or "
            f"an admin mends the node and runs: dibs node resume {request.avoid[0]}",
        )
    if cluster.could_ever_hold(request, job.replicas, None):
        message = f"the node-group affinity of queue {usage.name} leaves no node that could hold it"
        return Reason(ReasonCode.AFFINITY, message)
    if feasible := cluster.candidates(request, None)[-1].values():
        most = sum(machine.capacity(request, job.replicas) for machine in feasible)
        message = f"it needs {job.replicas} replicas at once, and the nodes could hold {most}"
        return Reason(ReasonCode.NO_NODE_FITS, message, {"needed": job.replicas, "total": most})
    nodes = [machine.node for machine in cluster.machines.values() if machine.accepts(request)]
    if nodes:
        largest = max(nodes, key=lambda node: len(suitable_gpus(node.devices, request)))
        reason = _too_large(request, largest)
        anywhere = replace(request, portable=True)
        if request.target is Target.AUTO and cluster.candidates(anywhere, None)[-1]:
            return replace(reason, remedy=_TO_ANY_WORKER)
        return reason
    if request.target is Target.WORKER:
        message = "no matching worker has joined" + _unmatched_label(allocations, request)
        return Reason(ReasonCode.NO_WORKER, message)
    if request.target is Target.AUTO and not (request.portable or request.labels):
        message = "a command needs its files, and no node that runs jobs has them"
        has_pods = any(m.node.place is Place.KUBERNETES for m in cluster.machines.values())
        remedy = _TO_THE_CLUSTER if has_pods else _TO_ANY_WORKER
        return Reason(ReasonCode.NO_WORKER, message, remedy=remedy)
    message = "no node matches its target and labels" + _unmatched_label(allocations, request)
    return Reason(ReasonCode.NO_NODE_FITS, message)


def _untrusted(allocations: Allocations, job: SchedJob) -> Reason | None:
    """Returns the reason of a job that only nodes which do not trust its authors could hold."""
    request, cluster = job.request, allocations.cluster
    affinity = allocations.usage_of(job).affinity
    anyones = replace(request, authors=frozenset())
    if not (request.authors and cluster.could_ever_hold(anyones, job.replicas, affinity)):
        return None
    feasible = (machine.node for machine in cluster.candidates(anyones, affinity)[-1].values())
    refusing = [node for node in feasible if not node.trusts(request.authors)]
    if not refusing:
        return None
    node = min(refusing, key=lambda node: (bool(node.closed), not node.local))
    strangers = sorted(request.authors.difference(node.trusted or ()))
    account = printable(node.account or "its agent's account")
    names = listing(strangers)
    message = f"{node.name} runs every job as {account}, who has not chosen to trust {names}"
    if others := [other.name for other in refusing if other is not node]:
        message += f"; nor may it run on {listing(others)}"
    return Reason(ReasonCode.UNTRUSTED, message, remedy=how_to_trust(node, strangers))


def _unmatched_label(allocations: Allocations, request: Request) -> str:
    """Describes what nodes have in place of the first label that none matches, to show a typo."""
    target = Target.WORKER if request.target is Target.AUTO else request.target
    plain = Request(target=target)
    machines = [m for m in allocations.cluster.machines.values() if m.accepts(plain)]
    if not machines:
        return ""
    for key, glob in request.labels:
        if not any(m.accepts(replace(plain, labels=((key, glob),))) for m in machines):
            values = sorted({m.node.labels[key] for m in machines if key in m.node.labels})
            if values:
                return f": it asks for {key}={printable(glob)}, and they have {listing(values)}"
            keys = {name for machine in machines for name in machine.node.labels}
            return f": none has the label {quote(key)}; they have {listing(sorted(keys)) or 'none'}"
    return ""


def all_closed(allocations: Allocations, job: SchedJob) -> Reason | None:
    """Returns a reason if the open nodes could not hold the job, even if they were empty."""
    machines, room = allocations.machines_for(job).values(), 0
    for machine in machines:
        room += machine.takes_jobs and machine.capacity(job.request, job.replicas)
        if room >= job.replicas:
            return None
    shut = (machine for machine in machines if not machine.takes_jobs)
    closed = [f"{m.name} ({m.node.closed or 'it has had its one job'})" for m in shut]
    message = f"it needs a node that takes no jobs now: {listing(closed)}"
    return Reason(ReasonCode.NODES_CLOSED, message, {"closed": len(closed)})


def no_room(allocations: Allocations, job: SchedJob) -> Reason:
    if job.replicas > 1:
        return _gang_does_not_fit(allocations, job)
    request = job.request
    machines = [machine for machine in allocations.machines_for(job).values() if machine.takes_jobs]
    machine = max(machines, key=lambda m: len(_suitable_free(m, request)))
    where = "" if machine.node.local else f" on {machine.name}"
    where = f" on {machine.name}, which has the most room" if len(machines) > 1 else where
    if choose_gpus(_suitable_free(machine, request), request) is None:
        return _short_of_gpus(allocations, job, machine, where)
    for name, amount in request.resources:
        if amount > machine.free(name):
            return _short_of(name, amount, machine, where)
    cap = machine.cap_on(request)
    assert cap is not None
    return _capped(cap, machine, request)


def another_model(allocations: Allocations, job: SchedJob) -> str | None:
    """Returns a remedy: another way of asking for as many GPUs, with which the job could start."""
    request = job.request
    if not (request.devices or request.gpu_model):
        return None
    other = replace(job, request=replace(request, gpu_model=None, devices=()))
    placement = fitting.fit(allocations, other, nothing_reserved, allocations.may_borrow(job))
    if placement is None:
        return None
    machines = allocations.cluster.machines
    devices = [machines[slot.node].devices[uuid] for slot in placement for uuid in slot.gpus]
    if request.devices:
        indices = [device.index for device in devices]
        return f"--any-gpu, since GPU {listing(indices)} {is_or_are(len(indices))} free now"
    if any(device.mig for device in devices):
        return None  # a slice is no stand-in for a card
    first, *rest = {model_of(device.name) for device in devices}
    count = as_number(request.gpu_fraction or request.gpus * UNIT)
    return f"--gpus {f'{first}:' if first and not rest else ''}{count} is free now"


def _too_large(request: Request, node: Node) -> Reason:
    if choose_gpus(node.devices, request) is None:
        remedy, one = None, replace(request, gpus=1)
        if request.gpus > 1 and any(device.mig and device.suits(one) for device in node.devices):
            remedy = _ONE_SLICE
        elif request.shares_gpu and not all(device.shareable for device in node.devices):
            remedy = "a card in an exclusive compute mode cannot be shared; ask for a whole one"
        elif 0 < len(request.devices) <= len(node.devices):
            remedy = "--any-gpu ignores the indices"
        return Reason(
            ReasonCode.NO_NODE_FITS,
            f"it needs {request.describe_gpus()}, and {node.name} has {_inventory(node)}",
            {"needed": request.gpus, "total": len(node.devices)},
            remedy=remedy,
        )
    name, amount = next((n, a) for n, a in request.resources if a > node.resources.get(n, 0))
    total = node.resources.get(name, 0)
    return Reason(
        ReasonCode.NO_NODE_FITS,
        f"it needs {describe_amount(name, amount)} {name}, and {node.name} has "
        f"{describe_amount(name, total) if total else 'none'}",
        {"needed": amount / UNIT, "total": total / UNIT},
    )


def _inventory(node: Node) -> str:
    kinds = Counter((device.name, device.memory) for device in node.devices)
    described = ", ".join(
        f"{count} x {name} with {format_size(memory) if memory else 'unknown memory'}"
        for (name, memory), count in kinds.items()
    )
    if node.devices:
        described += f"; their indices are {listing([d.index for d in node.devices], most=16)}"
    return (described or "no GPUs") + (f" ({node.gpu_note})" if node.gpu_note else "")


def _gang_does_not_fit(allocations: Allocations, job: SchedJob) -> Reason:
    machines = allocations.machines_for(job)
    room = len(fitting.slots_for(allocations, job, machines))
    jobs = blockers(other.job.id for other in allocations.running_on(machines))
    return Reason(
        ReasonCode.GPUS_BUSY if job.gpus else ReasonCode.RESOURCES_BUSY,
        f"it needs {job.replicas} replicas at once, and there is room for {room}"
        + in_brackets(jobs)
        + _why_not_reclaim(allocations, job),
        {"needed": job.replicas, "free": room},
        jobs,
    )


def _suitable_free(machine: Machine, request: Request) -> list[Device]:
    return suitable_gpus(machine.open_to(request), request)


def _short_of_gpus(allocations: Allocations, job: SchedJob, machine: Machine, where: str) -> Reason:
    request = job.request
    suitable = suitable_gpus(machine.offered(machine.node.devices, request), request)
    free = _suitable_free(machine, request)
    cards = machine.cards
    holders = blockers(job_id for d in suitable for job_id in cards.holders.get(d.uuid, ()))
    causes = [f"held by {naming(holders)}"] if holders else []
    causes += _parts_left(machine, [d for d in suitable if d.usable and d not in free], request)
    causes += [
        f"GPU {device.index}: {device.fault or device.drained or f'in use by {device.outsider}'}"
        for device in suitable
        if not device.usable
    ]
    if len(free) >= request.gpus:
        causes.append("the free ones cannot work together")
    if slices := [d for d in suitable_gpus(cards.with_room(request), request) if d not in free]:
        causes.append(f"a MIG slice is free for --gpus {slices[0].name.split()[-1]}:1")
    # The GPUs are unavailable if waiting for the jobs in the way would not be enough.
    unavailable = choose_gpus((device for device in suitable if device.usable), request) is None
    have = f"{is_or_are(len(free))} free"
    if request.shares_gpu:
        have = "has that much left" if len(free) == 1 else "have that much left"
    return Reason(
        ReasonCode.GPUS_UNAVAILABLE if unavailable else ReasonCode.GPUS_BUSY,
        f"it needs {request.describe_gpus()}, and {len(free)} of {len(suitable)} "
        f"{have}{where} ({'; '.join(causes)})" + _why_not_reclaim(allocations, job),
        {"needed": _gpu_number(allocations, job), "free": len(free), "total": len(suitable)},
        holders,
        another_model(allocations, job),
    )


def _parts_left(machine: Machine, too_full: list[Device], request: Request) -> list[str]:
    """Describes what is left of the cards that have too little, where that is not plain."""
    cards, causes = machine.cards, []
    if most := max(map(cards.left_on, too_full), default=0):
        card = next(device for device in too_full if cards.left_on(device) == most)
        sized = request.gpu_share and card.memory
        left = format_size(sized * most // UNIT) if sized else as_number(most)
        causes.append(f"the most that is left of a shared one is {left}, on GPU {card.index}")
    if request.shares_gpu:
        causes += [
            f"{as_number(overdrawn)} of GPU {d.index} is in use beyond what was promised"
            for d in too_full
            if (overdrawn := cards.overdrawn_on(d))
        ]
    return causes


def _gpu_number(allocations: Allocations, job: SchedJob) -> float:
    """Returns the GPUs that the job asks for, as a whole number if it is one."""
    return as_number(job.gpus * allocations.least_each(job))


def _why_not_reclaim(allocations: Allocations, job: SchedJob) -> str:
    """Says why the job evicts nobody, but only if other queues hold GPUs, as users then wonder."""
    usage, root = allocations.usage_of(job), allocations.quota_tree.root
    names = sorted(allocations.judged_names(usage, job.request)) if job.gpus else []
    if not any(root.used[name] > usage.used[name] for name in names):
        return ""
    name = max(names, key=usage.spare)
    used, deserved = (describe_amount(name, a.get(name, 0)) for a in (usage.used, usage.deserved))
    standing = f"; queue {usage.name} uses {used} of the {deserved} {name} that it deserves"
    if allocations.would_borrow(job):
        more = _gpu_number(allocations, job)
        return f"{standing}, so with {more} more it would borrow, and cannot reclaim"
    return f"{standing}, but {_what_shields_borrowers(allocations, job)}"


def _what_shields_borrowers(allocations: Allocations, job: SchedJob) -> str:
    others = allocations.running_on(allocations.machines_for(job))
    borrowers = [a for a in others if a.job.queue != job.queue and a.holds_borrowed_gpus]
    if pinned := blockers(a.job.id for a in borrowers if not a.job.preemptible):
        return f"{naming(pinned)} may not be evicted (--no-preempt)"
    if closed := sorted({a.job.queue for a in borrowers if not a.usage.queue.reclaimable}):
        return f"queue {listing(closed)} is not reclaimable"
    if borrowers and allocations.cluster.settings.min_runtime_seconds:
        return "min_runtime_seconds shields young jobs, and evicting the rest would not make room"
    if borrowers:
        return "evicting what is borrowed would not make room"
    if any(machine.cards.shared for machine in allocations.machines_for(job).values()):
        return "nothing there is borrowed; `dibs requeue` of a job on a shared card may free it"
    return "nothing there is borrowed"


def _short_of(name: str, amount: int, machine: Machine, where: str) -> Reason:
    free, total = max(0, machine.free(name)), machine.node.resources[name]
    users = blockers(j for j, held in machine.jobs.items() if name in dict(held.request.resources))
    return Reason(
        ReasonCode.RESOURCES_BUSY,
        f"it needs {describe_amount(name, amount)} {'of ' if name == MEMORY else ''}{name}, and "
        f"{describe_amount(name, free)} of {describe_amount(name, total)} is free{where} "
        f"(held by {naming(users)})",
        {"needed": amount / UNIT, "free": free / UNIT, "total": total / UNIT},
        users,
    )


def _capped(cap: Cap, machine: Machine, request: Request) -> Reason:
    free, jobs = len(machine.cards.with_room(request)), machine.jobs.items()
    counted = blockers(job_id for job_id, held in jobs if machine.counts_under(cap, held.request))
    if cap.code is ReasonCode.LOCAL_JOB_LIMIT:
        which = " from a training config" if machine.caps_only_configs else ""
        message = f"this machine runs at most {plural(cap.limit, 'GPU job')}{which} at a time"
    elif cap.code is ReasonCode.LOCAL_GPU_LIMIT:
        message = f"it needs {plural(request.gpus, 'GPU')}, and jobs may hold {cap.limit} here"
        message += f" and hold {cap.used}"
    else:
        message = f"{machine.name} runs at most {plural(cap.limit, 'job')} without GPUs or --cpus"
        message += " at a time"
    message += in_brackets(counted)
    numbers: dict[str, float] = {"limit": cap.limit, "used": cap.used}
    if request.gpus:
        message += f", though {plural(free, 'GPU')} {is_or_are(free)} free"
        numbers["free"] = free
    return Reason(cap.code, message, numbers, counted, f"dibs limits set {cap.setting}=none")
