"""The status of nodes, their GPUs and workers, as one caller may see it."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.execution import attempts
from dibs.control.execution.silence import way_out
from dibs.control.permissions import may_see
from dibs.control.policy.redaction import Redactor
from dibs.control.state.closures import in_order
from dibs.control.state.view import StateView
from dibs.model.errors import Invalid
from dibs.model.job import JobRecord, Replica
from dibs.model.machines import machine_id
from dibs.model.maintenance import Drain, SetAside
from dibs.model.node import API_AWAY, NOT_READY, Device, GpuUse, Node, Place
from dibs.model.people import User
from dibs.model.text import quote
from dibs.model.units import Amount, format_duration
from dibs.model.workers import Presence, Worker, WorkerStatus


class GpuHolder(Struct, frozen=True):
    job_id: str | None  # if the caller may see the job
    amount: Amount


class Gpu(Struct, frozen=True):
    """A GPU, with the jobs that hold it or a part of it, and its present use."""

    device: Device
    holders: list[GpuHolder]
    use: GpuUse
    trespassers: list[str | None]  # the jobs that compute on it unbidden; None if one is hidden

    @property
    def held(self) -> bool:
        return bool(self.holders)

    @property
    def promised(self) -> int:
        """The thousandths of it that jobs hold."""
        return sum(holder.amount for holder in self.holders)

    def is_held_by(self, job_id: str) -> bool:
        return any(holder.job_id == job_id for holder in self.holders)


class NodeOverview(Struct, frozen=True):
    """A node as one caller may see it: its status, GPUs and jobs, and its worker if it has one."""

    node: Node
    status: WorkerStatus
    gpus: list[Gpu]
    running: int
    job_ids: list[str]  # of the running jobs that the caller may see
    worker: Worker | None = None
    presence: Presence | None = None
    machine_id: str | None = None
    drains: list[Drain] = []
    booked: list[SetAside] = []


def all_nodes(state: StateView, caller: User) -> list[NodeOverview]:
    """Returns every node, the server's own first, including workers that have yet to join."""
    others = (node for node in state.scheduler.nodes.values() if node.place is not Place.WORKER)
    found = [_report(state, caller, node, None) for node in others]
    return sorted([*found, *workers(state, caller, None)], key=lambda each: not each.node.local)


def workers(state: StateView, caller: User, status: str | None) -> list[NodeOverview]:
    if status and status not in list(WorkerStatus):
        raise Invalid(f"there is no status {quote(status)}; use {', '.join(WorkerStatus)}")
    known = sorted((w for w in state.workers.values() if not w.removed), key=lambda w: w.created_at)
    found = (of_worker(state, caller, worker) for worker in known)
    return [each for each in found if not status or each.status == status]


def of_worker(state: StateView, caller: User, worker: Worker) -> NodeOverview:
    unjoined = Node(name=worker.name, labels=worker.labels, shared_fs=False)
    return _report(state, caller, state.scheduler.nodes.get(worker.name, unjoined), worker)


def named(state: StateView, caller: User, name: str | None) -> NodeOverview | None:
    """Returns the node of that name, unless there is none just now."""
    if name and (worker := state.fleet.worker_named(name)):
        return of_worker(state, caller, worker)
    node = state.scheduler.nodes.get(name or "")
    return _report(state, caller, node, None) if node else None


def all_drains(state: StateView, _: User) -> list[Drain]:
    return in_order(state.closures.drains.values())


def standing_of(state: StateView, _: User, drain: Drain) -> tuple[str | None, bool]:
    """Returns the name of a drain's node, or None for every node, and whether it is in force."""
    return state.closures.node_of(drain), drain.is_in_force(state.clock.wall())


def booked_on(state: StateView, _: User, name: str) -> list[SetAside]:
    """Returns the node's cards that are set aside for bookings, the earliest first."""
    key = state.closures.key_of(name)
    here = (each for each in state.closures.set_aside.values() if each.node == key)
    return sorted(here, key=lambda each: each.starts)


def allocated_on(state: StateView, _: User, name: str) -> Counter[str]:
    """Returns the thousandths of each resource, GPUs aside, that a node's jobs hold."""
    held = Counter[str]()
    for job in (state.jobs[job_id] for job_id in state.scheduler.jobs_on(name)):
        for replica in job.attempts[-1].parts:
            node = state.fleet.local.name if replica.place is Place.LOCAL else replica.node
            if node == name and not replica.vacated:
                held.update(dict(job.spec.request.resources))
    return held


def count_nodes(state: StateView) -> Counter[WorkerStatus]:
    """Counts the nodes of `all_nodes` by status."""
    others = (node for node in state.scheduler.nodes.values() if node.place is not Place.WORKER)
    statuses = Counter(_status(state, node.name, None) for node in others)
    return statuses + count_workers(state, state.directory.owner)


def count_workers(state: StateView, _: User) -> Counter[WorkerStatus]:
    return Counter(_status(state, w.name, w) for w in state.workers.values() if not w.removed)


def local_gpus(state: StateView, caller: User) -> list[Gpu]:
    local = state.fleet.local
    return _gpus(state, caller, state.scheduler.nodes.get(local.name, local))


def gpus_of(state: StateView, caller: User, job: JobRecord) -> list[Gpu]:
    """Returns the GPUs of the job's latest attempt, as far as their nodes still have them.

    The use of a card that it shares is its own, and not the whole card's.
    """
    found: list[Gpu] = []
    for replica in job.attempts[-1].parts:
        name = state.fleet.local.name if replica.place is Place.LOCAL else replica.node
        if replica.gpu_uuids and (node := state.scheduler.nodes.get(name)):
            gpus = (g for g in _gpus(state, caller, node) if g.device.uuid in replica.gpu_uuids)
            own = gpu_samples(state, node).get(replica.handle)
            found += (replace(gpu, use=own) if own else gpu for gpu in gpus)
    return found


def describe_first(state: StateView, _: User, nodes: tuple[str, ...]) -> tuple[str | None, bool]:
    """Returns the id of the first node's worker, if any, and whether its GPUs are simulated."""
    name = nodes[0] if nodes else state.fleet.local.name
    worker, node = state.fleet.worker_named(name), state.scheduler.nodes.get(name)
    devices = node.devices if node else ()
    return worker.id if worker else None, any(device.simulated for device in devices)


def why_job_unreachable(state: StateView, job: JobRecord) -> str | None:
    """Returns why a running job's log and end cannot reach the server now, if they cannot."""
    if (attempt := job.running_attempt) is None:
        return None
    for replica in attempt.parts:
        if cause := not replica.end and why_unreachable(state, replica):
            return f"{cause}; {way_out(job)}" if state.is_unreachable(replica) else cause
    return None


def why_unreachable(state: StateView, replica: Replica) -> str | None:
    """Returns why the server cannot reach a replica now, if it cannot."""
    if place := state.foreign_attempts.get(replica.handle):
        return f"only the server on {place['host']} that started it can see it, once that is active"
    if replica.place is Place.KUBERNETES:
        closed = state.scheduler.nodes[replica.node].closed or ""
        if closed == NOT_READY:
            remedy = f"if it is off for good: kubectl delete node {replica.node}"
            return f"{replica.node} is not ready; {remedy}"
        return API_AWAY if closed.startswith(API_AWAY) else None
    worker = replica.place is Place.WORKER and state.fleet.worker_named(replica.node)
    if worker and not state.backends.workers.presence(worker.id).connected:
        timeout = format_duration(state.settings.worker_timeout_seconds)
        if replica.lease:
            return f"{worker.name} is not connected, and is given up after {timeout} of silence"
        return f"{worker.name} is not connected, and the job may still run there"
    if replica.silent:
        return f"{replica.node} has been silent, and the job may still run there"
    return None


def _report(state: StateView, caller: User, node: Node, worker: Worker | None) -> NodeOverview:
    jobs, redactor = state.scheduler.jobs_on(node.name), Redactor(state, caller)
    return NodeOverview(
        replace(node, closed=redactor.text(node.closed)),
        _status(state, node.name, worker),
        _gpus(state, caller, node),
        len(jobs),
        [job_id for job_id in jobs if _is_visible(state, caller, job_id)],
        replace(worker, draining=redactor.text(worker.draining)) if worker else None,
        state.backends.workers.presence(worker.id) if worker else None,
        _machine_id(state, node, worker),
        state.closures.drains_of(node.name),
        booked_on(state, caller, node.name),
    )


def _machine_id(state: StateView, node: Node, worker: Worker | None) -> str | None:
    if node.local:
        return machine_id(state.clock.boot, state.backends.local.node.name)
    if worker and worker.facts and worker.node:
        return machine_id(worker.facts.boot, worker.node.name)
    return None


def _status(state: StateView, name: str, worker: Worker | None) -> WorkerStatus:
    busy = bool(state.scheduler.jobs_on(name))
    wall = state.clock.wall()
    drained = any(d.is_in_force(wall) and not d.card for d in state.closures.drains_of(name))
    if worker is None and state.scheduler.nodes[name].closed:
        return WorkerStatus.DRAINING if busy or drained else WorkerStatus.OFFLINE
    if worker and not (presence := state.backends.workers.presence(worker.id)).ready:
        # A worker with attempts counts as connecting until it has been silent for the timeout.
        attempts = (state.jobs[job_id].attempts[-1] for job_id in state.scheduler.jobs_on(name))
        busy = busy and not any(p.silent and p.node == name for a in attempts for p in a.parts)
        awaited = presence.connected or busy or (worker.node is None and not worker.draining)
        unjoined = WorkerStatus.DRAINING if worker.node is None else WorkerStatus.OFFLINE
        return WorkerStatus.CONNECTING if awaited else unjoined
    if worker and (drained or worker.fully_drained or (worker.draining and not busy)):
        return WorkerStatus.DRAINING
    return WorkerStatus.BUSY if busy else WorkerStatus.IDLE


def _gpus(state: StateView, caller: User, node: Node) -> list[Gpu]:
    holders, samples = state.scheduler.gpu_holders(node.name), gpu_samples(state, node)
    shown = {
        uuid: [GpuHolder(j if _is_visible(state, caller, j) else None, n) for j, n in jobs.items()]
        for uuid, jobs in holders.items()
    }
    redact = Redactor(state, caller).text
    devices = [replace(d, fault=redact(d.fault)) if d.fault else d for d in node.devices]
    intruding = _trespassers(state, caller)
    return [
        Gpu(d, shown.get(d.uuid, []), samples.get(d.uuid, GpuUse()), intruding.get(d.uuid, []))
        for d in devices
    ]


def gpu_samples(state: StateView, node: Node) -> Mapping[str, GpuUse]:
    """Returns the latest use of a node's cards by UUID, and of their sharers by handle."""
    if node.local:
        return state.backends.local.gpu_use
    worker = state.fleet.worker_named(node.name)
    return state.backends.workers.presence(worker.id).use if worker else {}


def _trespassers(state: StateView, caller: User) -> dict[str, list[str | None]]:
    found: dict[str, list[str | None]] = {}
    for finding in state.gpu_findings.trespasses.values():
        if attempts.running(state, finding.ref):
            job_id = finding.ref.job_id
            for uuid in finding.trespassed:
                shown = job_id if _is_visible(state, caller, job_id) else None
                found.setdefault(uuid, []).append(shown)
    return found


def _is_visible(state: StateView, caller: User, job_id: str) -> bool:
    return may_see(caller, state.jobs[job_id], state.settings)
