"""One node, and the room that is left on it."""

import math
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct

from dibs.model.node import Device, Node, Place
from dibs.model.queue import NODE_GROUP_LABEL
from dibs.model.reasons import ReasonCode
from dibs.model.resources import Grant, Request, Target
from dibs.model.settings import CORES, ONE_CONFIG, Settings
from dibs.model.units import UNIT
from dibs.scheduler.messages import Slot
from dibs.scheduler.placement.cards import Cards
from dibs.scheduler.placement.gpu_choice import GpuQuota, choose_gpus, suitable_gpus
from dibs.scheduler.placement.packing import Losses, Packing
from dibs.scheduler.placement.topology import Topology

# Stands for GPUs of any kind among the names of what a job lacks.
GPUS = "GPUs"


class NodeAllocation(Struct, frozen=True, gc=False):
    """What one job's replicas hold on one machine."""

    request: Request
    gpus: tuple[Grant, ...]
    ends_by: float


class Cap(NamedTuple):
    """A setting that limits how much one machine takes."""

    code: ReasonCode
    setting: str
    limit: int
    used: int


class Readiness(NamedTuple):
    """When a machine will have room for a request. The soonest sorts first."""

    at: float  # infinite if that depends on a job without a time limit
    jobs_to_end: int


class Machine:
    def __init__(self, node: Node, settings: Settings, number: int, packing: Packing) -> None:
        self.number = number  # in the order of joining, which breaks ties
        self.jobs: dict[str, NodeAllocation] = {}
        self.cards, self._packing = Cards(), packing
        self._losses: Losses | None = None
        self._used: defaultdict[str, int] = defaultdict(int)
        self._gpu_jobs = self._config_jobs = self._plain_jobs = 0
        self.timed_jobs = 0  # how many jobs have a time limit
        self.update(node, settings)

    def update(self, node: Node, settings: Settings) -> None:
        self.node, self.name, self._settings = node, node.name, settings
        self.group = node.labels.get(NODE_GROUP_LABEL)
        self._local = node.local
        self.caps_only_configs = node.local and settings.local_job_max_concurrent == ONE_CONFIG
        limit = settings.cpu_job_max_concurrent
        self._plain_limit = node.cores if limit == CORES else limit
        self.devices = {device.uuid: device for device in node.devices}
        self.cards.set_node(node)
        self.topology = Topology.of(node.devices)
        self.has_slices = any(device.mig for device in node.devices)
        # Machines with equal hardware could hold the same jobs. As text, it is hashed only once.
        self.hardware = sys.intern(self.cards.kinds + repr(node.resources))
        self._refresh()

    def add_job(self, job_id: str, held: NodeAllocation) -> None:
        self.jobs[job_id] = held
        self.cards.add(job_id, held.gpus)
        self._count(held, +1)

    def remove_job(self, job_id: str) -> None:
        held = self.jobs.pop(job_id)
        self.cards.remove(job_id, held.gpus)
        self._count(held, -1)

    def free(self, resource: str) -> int:
        return self.node.resources.get(resource, 0) - self._used[resource]

    @property
    def losses(self) -> Losses:
        """What each request would cost it in fragmentation, as it is now."""
        if self._losses is None or self._losses.mix is not self._packing.mix:
            free = {name: self.free(name) for name in self.node.resources}
            self._losses = self._packing.losses_on(self.cards, free)
        return self._losses

    @property
    def takes_jobs(self) -> bool:
        return not (self.node.closed or (self.node.single_use and self.jobs))

    def accepts(self, request: Request) -> bool:
        """Whether the job may run here at all. Labels do not bind the server's machine."""
        if not self.node.trusts(request.authors):
            return False
        if request.only and self.name not in request.only:
            return False
        if request.nodes and self.name not in request.nodes:
            return False
        if self.name in request.excluded_nodes:
            return False
        if self.node.local:
            return request.target in (Target.AUTO, Target.LOCAL)
        if self.name in request.avoid or request.run_options & self.node.unknown_options:
            return False
        if self.node.place is Place.KUBERNETES:
            wanted = request.target is Target.KUBERNETES and not request.shares_gpu
        else:
            is_chosen = bool(request.labels or request.nodes)
            has_files = self.node.shared_fs or request.portable or is_chosen
            has_files = has_files or self.name == request.preferred_node or bool(request.only)
            wanted = has_files if request.target is Target.AUTO else request.target is Target.WORKER
        labels = self.node.labels
        return wanted and all(
            key in labels and fnmatchcase(labels[key].lower(), glob.lower())
            for key, glob in request.labels
        )

    def has_whole_card_for(self, request: Request) -> bool:
        """Whether a GPU that is no MIG slice suits the request, be it free or not."""
        return any(not device.mig for device in suitable_gpus(self.node.devices, request))

    def offered(self, devices: Sequence[Device], request: Request) -> Sequence[Device]:
        """Returns those of its `devices` that are on offer: MIG slices only if no card suits."""
        if request.off_limits:
            devices = [device for device in devices if device.uuid not in request.off_limits]
        if self.has_slices and self.has_whole_card_for(request):
            return [device for device in devices if not device.mig]
        return devices

    def open_to(self, request: Request) -> Sequence[Device]:
        """Returns the cards on offer that have room for the request."""
        return self.offered(self.cards.with_room(request), request)

    def has_free_gpus_for(self, request: Request) -> bool:
        return choose_gpus(self.open_to(request), request) is not None

    def splits_links(self, request: Request) -> bool:
        """Whether its free cards would give the request fewer NVLinks than it could at best."""
        if not (self.topology and request.gpus > 1) or request.devices:
            return False
        now, at_best = (
            self.topology.links_within(self.topology.best_set(cards, request.gpus))
            if len(cards := suitable_gpus(devices, request)) >= request.gpus
            else 0
            for devices in (self.cards.free, self.cards.usable)
        )
        return now < at_best

    def needs_suspect_gpu(self, request: Request) -> bool:
        """Whether the request would get a GPU that jobs keep failing on."""
        chosen = choose_gpus(self.open_to(request), request) or ()
        return any(device.uuid in self.node.suspect_gpus for device in chosen)

    def capacity(self, request: Request, most: int) -> int:
        """Returns how many replicas it could hold, up to `most`, if it were empty and healthy."""
        devices = self.offered(self.node.devices, request)
        if choose_gpus(devices, request) is None:
            return 0
        counts = [self.node.resources.get(name, 0) // amount for name, amount in request.resources]
        if request.gpus:
            counts.append(len(suitable_gpus(devices, request)) // request.gpus)
        return min([most, request.most_per_node or most, *counts])

    def slots(
        self,
        request: Request,
        most: int,
        gpu_quota: GpuQuota | None = None,
        reserved: Request | None = None,
        avoid: Collection[str] = (),
    ) -> list[Slot]:
        """Returns a slot for up to `most` replicas that fit now beside the `reserved` room."""
        free = self._unreserved(request, reserved, avoid) if request.gpus else []
        if len(free) < request.gpus or not self.takes_jobs:
            return []
        most = min(most, request.most_per_node or most)
        reserved_amounts = dict(reserved.resources) if reserved else {}
        for name, amount in request.resources:
            most = min(most, (self.free(name) - reserved_amounts.get(name, 0)) // amount)
        found: list[Slot] = []
        while len(found) < most and not self.cap_on(request.times(len(found) + 1), reserved):
            devices = choose_gpus(free, request, gpu_quota)
            if devices is None:
                break
            if self.topology and devices and not (request.devices or request.shares_gpu):
                devices = self._best_connected(self.topology, devices, free, request)
            amount = request.amount_of(devices[0].memory) if devices else UNIT
            found.append(Slot(self.name, tuple([device.uuid for device in devices]), amount))
            if len(found) < most:
                free = [device for device in free if device.uuid not in found[-1].gpus]
        return found

    def lacks(self, request: Request, gpu_quota: GpuQuota | None = None) -> set[str]:
        """Returns the resources that the request lacks. A cap on GPU jobs counts as GPUs."""
        short = {name for name, amount in request.resources if amount > self.free(name)}
        chosen = choose_gpus(self.open_to(request), request, gpu_quota and gpu_quota.copy())
        if chosen is None or (request.gpus and self.cap_on(request)):
            short.add(GPUS)
        return short

    def cap_on(self, request: Request, reserved: Request | None = None) -> Cap | None:
        if request.gpus and not self._local:
            return None
        if request.gpus:
            jobs, gpus = self._counted_jobs(), len(self.cards.holders)
            if reserved:
                jobs, gpus = jobs + self.counts_as_job(reserved), gpus + self._new_cards(reserved)
            return self._gpu_cap(request, jobs, gpus, self._new_cards(request))
        limit = self._plain_limit if request.is_plain else None
        if limit is not None and self._plain_jobs >= limit:
            return Cap(ReasonCode.CPU_JOB_LIMIT, "cpu_job_max_concurrent", limit, self._plain_jobs)
        return None

    def counts_as_job(self, request: Request) -> bool:
        """Whether `local_job_max_concurrent` counts such a job, and can hold it back."""
        return bool(request.gpus) and (request.from_config or not self.caps_only_configs)

    def counts_under(self, cap: Cap, request: Request) -> bool:
        """Whether a running job uses up some of the cap."""
        if cap.code is ReasonCode.LOCAL_JOB_LIMIT:
            return self.counts_as_job(request)
        return bool(request.gpus) if cap.code is ReasonCode.LOCAL_GPU_LIMIT else request.is_plain

    def readiness(self, request: Request) -> Readiness | None:
        """Returns when, by time limits, the request will fit; None if it never would."""
        if request not in self._readiness:
            self._readiness[request] = self._work_out_readiness(request)
        return self._readiness[request]

    def _work_out_readiness(self, request: Request) -> Readiness | None:
        if not self.takes_jobs or request.crowds_node:
            return None
        suitable = suitable_gpus(self.offered(self.cards.usable, request), request)
        # The most that others may hold of each card. Memory that is overdrawn is taken to be freed.
        bearable = {device.uuid: UNIT - request.amount_of(device.memory) for device in suitable}
        promised = dict(self.cards.promised)
        missing = {name: amount - self.free(name) for name, amount in request.resources}
        jobs, at = self._counted_jobs(), -math.inf
        staying = sorted(self.jobs.values(), key=self._last_to_help)
        while True:
            fitting = [uuid for uuid, most in bearable.items() if promised.get(uuid, 0) <= most]
            if len(fitting) >= request.gpus and all(amount <= 0 for amount in missing.values()):
                more = max(0, request.gpus - sum(uuid in promised for uuid in fitting))
                is_capped = request.gpus and self._local
                if not (is_capped and self._gpu_cap(request, jobs, len(promised), more)):
                    return Readiness(at, len(self.jobs) - len(staying))
            if not staying:
                return None
            held = staying.pop()
            at, jobs = held.ends_by, jobs - self.counts_as_job(held.request)
            for uuid, granted in held.gpus:
                promised[uuid] -= granted
                if not promised[uuid]:
                    del promised[uuid]
            for name, amount in held.request.resources:
                missing[name] = missing.get(name, 0) - amount

    def _last_to_help(self, held: NodeAllocation) -> tuple[float, float]:
        """Sorts jobs by their end, last first. Of equals, the one that frees most cards is last."""
        if not self.cards.shared:
            return -held.ends_by, len(held.gpus)
        return -held.ends_by, sum([1 / len(self.cards.holders[uuid]) for uuid, _ in held.gpus])

    def _counted_jobs(self) -> int:
        return self._config_jobs if self.caps_only_configs else self._gpu_jobs

    def _new_cards(self, request: Request) -> int:
        """Returns how many cards that nobody holds the request needs."""
        if not request.shares_gpu:
            return request.gpus
        fitting = suitable_gpus(self.open_to(request), request)
        return max(0, request.gpus - sum(d.uuid in self.cards.holders for d in fitting))

    def _gpu_cap(self, request: Request, jobs: int, gpus: int, more: int) -> Cap | None:
        limit = 1 if self.caps_only_configs else self._settings.local_job_max_concurrent
        if limit is not None and jobs >= limit and self.counts_as_job(request):
            return Cap(ReasonCode.LOCAL_JOB_LIMIT, "local_job_max_concurrent", limit, jobs)
        limit = self._settings.local_gpu_max_concurrent
        if limit is not None and gpus + more > limit:
            return Cap(ReasonCode.LOCAL_GPU_LIMIT, "local_gpu_max_concurrent", limit, gpus)
        return None

    def _best_connected(
        self, topology: Topology, chosen: list[Device], free: Sequence[Device], request: Request
    ) -> list[Device]:
        """Returns the best set among the free cards that could stand in for the chosen ones."""
        suspects = self.node.suspect_gpus
        if any(device.name != chosen[0].name or device.uuid in suspects for device in chosen):
            return chosen
        alike = [d for d in free if d.name == chosen[0].name and d.uuid not in suspects]
        return topology.best_set(suitable_gpus(alike, request), request.gpus)

    def _unreserved(
        self, request: Request, reserved: Request | None, avoid: Collection[str]
    ) -> Sequence[Device]:
        """Returns the cards with room beside the reserved room, the best for the request first."""
        free = self.open_to(request)
        if reserved and reserved.gpus and free:
            kept = {d.uuid: reserved.amount_of(d.memory) for d in self._kept_for(reserved)}
            free = [
                d
                for d in free
                if d.uuid not in kept
                or self.cards.left_on(d) - kept[d.uuid] >= request.amount_of(d.memory)
            ]
        if avoid:
            free = [device for device in free if device.uuid not in avoid]
        return self._least_loss_first(free, request, reserved) if request.shares_gpu else free

    def _least_loss_first(
        self, free: Sequence[Device], request: Request, reserved: Request | None
    ) -> list[Device]:
        cards, suitable = self.cards, suitable_gpus(free, request)
        ordered = self.losses.best_first(request, cards, suitable)
        if suspects := self.node.suspect_gpus:
            ordered.sort(key=lambda device: device.uuid in suspects)
        if self._local and (limit := self._settings.local_gpu_max_concurrent) is not None:
            spare = limit - len(cards.holders) - (self._new_cards(reserved) if reserved else 0)
            too_many = [d for d in ordered if d.uuid not in cards.holders][max(0, spare) :]
            ordered = [device for device in ordered if device not in too_many]
        return ordered

    def _kept_for(self, reserved: Request) -> list[Device]:
        """Returns the cards that a reservation keeps: those that will have room for it soonest."""
        cards, count = self.cards, self._gpus_to_keep(reserved)
        if not (cards.shared or reserved.shares_gpu):
            return suitable_gpus(self.offered(cards.free, reserved), reserved)[:count]
        ends = {job_id: held.ends_by for job_id, held in self.jobs.items()}
        suitable = suitable_gpus(self.offered(cards.usable, reserved), reserved)
        # Of equals, keeping the fullest card holds back the fewest other jobs.
        suitable.sort(key=lambda d: (cards.wait_for(d, reserved, ends), cards.left_on(d)))
        return suitable[:count]

    def _gpus_to_keep(self, reserved: Request) -> int:
        """Returns how many free GPUs a reservation needs.

        A job from a training config starts only after the running one ends, and gets its GPUs too.
        """
        if not (self.caps_only_configs and reserved.from_config):
            return reserved.gpus
        configs = (held for held in self.jobs.values() if held.request.from_config)
        config_gpus = {uuid for held in configs for uuid, _ in held.gpus}
        inherited = suitable_gpus((d for d in self.cards.usable if d.uuid in config_gpus), reserved)
        return max(0, reserved.gpus - len(inherited))

    def _count(self, held: NodeAllocation, sign: int) -> None:
        request = held.request
        if held.ends_by < math.inf:
            self.timed_jobs += sign
        for name, amount in request.resources:
            self._used[name] += sign * amount
        if request.gpus:
            self._gpu_jobs += sign
            if request.from_config:
                self._config_jobs += sign
        elif request.is_plain:
            self._plain_jobs += sign
        self._refresh()

    def _refresh(self) -> None:
        self._losses = None
        self._readiness: dict[Request, Readiness | None] = {}
