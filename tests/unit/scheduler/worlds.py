"""Random trees, nodes and jobs, and a second, naive reckoning of the rules to judge them by."""

import math
import random
from collections import Counter
from itertools import combinations

from msgspec.structs import replace

from dibs.model.queue import NODE_GROUP_LABEL, Affinity, lineage
from dibs.model.resources import VGPU_MEMORY, VGPU_NUMBER
from dibs.model.settings import ONE_CONFIG, QuotaMode
from dibs.scheduler.messages import Blackout, Enqueue, Expect, SetBlackouts, SetSettings, Slot
from tests.support.paper import A100, GPU, HOUR, V100, Paper, node, queue

SCALES = {GPU: 8, A100: 4, V100: 4, "cpu": 16, "memory": 120}
VGPU_SCALES = {VGPU_NUMBER: 12, VGPU_MEMORY: 400}
MIB = 2**20
MEMORY_OF = {"A100": 80 * MIB, "V100": 32 * MIB}
PARTS = [{}, *({"gpu_share": n * MIB} for n in (8, 40))]
PARTS += [{"gpu_fraction": n} for n in (250, 500, 700)]


def taken_of(device, request):
    if request.gpu_share:
        return math.ceil(1000 * request.gpu_share / device.memory)
    return request.gpu_fraction or 1000


class World(Paper):
    def __init__(self, seed, shuffle=None):
        self.chance = chance = random.Random(seed)
        # In a world with a negative seed, most jobs ask for a part of a GPU.
        self.parts = random.Random(seed) if seed < 0 else None
        self.has_vgpu_quotas = seed < 0 and seed % 8 == 1
        things = [self._node(n) for n in range(chance.randint(1, 4))]
        for n in range(chance.randint(1, 5)):
            parents = ["root", "root", *(t.name for t in things if t.name.startswith("q"))]
            things.append(self._queue(f"q{n}", chance.choice(parents)))
        if shuffle is not None:
            random.Random(shuffle).shuffle(things)
        super().__init__(
            *things,
            quota_mode=chance.choice([*QuotaMode, QuotaMode.AUTO]),
            preemption=chance.random() < 0.3,
            local_job_max_concurrent=chance.choice([None, None, 2]),
        )
        if seed % 4 == 3 and self.settings.local_job_max_concurrent is None:
            self.settings = replace(self.settings, local_job_max_concurrent=ONE_CONFIG)
            self.scheduler.apply(SetSettings(self.settings))
        self.leaves = sorted(self.tree.keys() - {q.parent for q in self.tree.values()})

    def _node(self, n):
        chance = self.chance
        models = [chance.choice(["A100", "V100"])] * chance.choice([0, 2, 4, 4])
        # The scheduler does not mix models just to keep a job within a quota of vGPU memory.
        models += ["V100"] * (chance.random() < 0.15 and not self.has_vgpu_quotas)
        labels = {NODE_GROUP_LABEL: chance.choice("xy")}
        # No two are alike, so that nothing is left to a tie between nodes.
        sizes = {f"gpu{nth}": {"memory": MEMORY_OF[model]} for nth, model in enumerate(models)}
        return node(f"n{n}-", *models, cpus=8 + n / 100, labels=labels, local=n == 0, **sizes)

    def _queue(self, name, parent):
        chance, quotas = self.chance, {"guarantee": {}, "deserved": {}, "capability": {}}
        for resource, scale in SCALES.items():
            amounts = sorted(chance.randint(0, scale) for _ in quotas)
            odds = (0.15, 0.6, 0.2) if resource == GPU else (0.04, 0.2, 0.08)
            for quota, amount, likely in zip(quotas.values(), amounts, odds, strict=True):
                if chance.random() < likely:
                    quota[resource] = amount
        for resource, scale in VGPU_SCALES.items() if self.has_vgpu_quotas else ():
            amounts = sorted(chance.randint(0, scale) for _ in range(2))
            for kind, amount in zip(("deserved", "capability"), amounts, strict=True):
                if chance.random() < 0.4:
                    quotas[kind][resource] = amount
        return queue(
            name,
            parent=parent,
            weight=chance.randint(1, 3),
            priority=chance.choice([0, 0, 1]),
            reclaimable=chance.random() < 0.9,
            affinity=chance.choice(
                [None] * 8 + [Affinity(required=("x",)), Affinity(preferred=("y",))]
            ),
            **quotas,
        )

    def something_happens(self):
        chance = self.chance
        if chance.random() < 0.6:
            leaf = chance.choice(self.leaves)
            for _ in range(chance.randint(1, 4)):
                gpus = chance.choice([0, 1, 1, 1, 2, 4])
                part = self.parts.choice(PARTS) if self.parts and gpus else {}
                self.add(
                    f"j{len(self.tickets)}",
                    leaf,
                    gpus=1 if part else gpus,
                    cpus=chance.choice([0, 0, 1, 4]),
                    memory=chance.choice([0, 0, 8, 40]),
                    request={
                        "gpu_model": chance.choice([None, None, "a100", "v100"]) if gpus else None,
                        "from_config": len(self.tickets) % 3 == 0,
                        **part,
                    },
                    replicas=chance.choice([1, 1, 1, 1, 2, 3]),
                    priority=chance.choice([0, 0, 10, 40]),
                    preemptible=chance.random() < 0.9,
                    time_limit=chance.choice([None, 600, 2 * HOUR]),
                )
        pool = sorted(self.leaving if chance.random() < 0.6 else self.running)
        if pool:
            self.end(chance.choice(pool))
        self.now += chance.choice([0, 1, 300, HOUR])

    # The naive reckoning. `placed` maps jobs to their placements.

    def charge(self, job_id, placement):
        request, charge = self.tickets[job_id].request, Counter()
        for slot in placement:
            charge.update(dict(request.resources))
            for device in self.nodes[slot.node].devices:
                if device.uuid in slot.gpus:
                    taken = taken_of(device, request)
                    charge.update({GPU: taken, f"nvidia.com/{device.name.lower()}": taken})
                    size = 1000 * request.gpu_share if request.gpu_share else taken * device.memory
                    charge.update({VGPU_NUMBER: 1000, VGPU_MEMORY: size // MIB})
        return charge

    def use(self, placed, name):
        below = (
            j
            for j in placed
            if any(q.name == name for q in lineage(self.tree, self.tickets[j].queue))
        )
        return sum((self.charge(job_id, placed[job_id]) for job_id in below), Counter())

    def held(self, placed, name):
        children = [q.name for q in self.tree.values() if q.parent == name]
        inner = (
            sum((self.held(placed, c) for c in children), Counter())
            if children
            else self.use(placed, name)
        )
        return inner | Counter(self.tree[name].guarantee)

    def capability(self, name):
        if name != "root":
            return self.tree[name].capability
        total = Counter(dict.fromkeys(SCALES, 0))
        for each in self.nodes.values():
            total.update(each.resources)
            for device in each.devices:
                total.update({GPU: 1000, f"nvidia.com/{device.name.lower()}": 1000})
        return total

    def overfull(self, placed):
        slots = [(job_id, slot) for job_id, placement in placed.items() for slot in placement]
        for each in self.nodes.values():
            here = [(job_id, slot) for job_id, slot in slots if slot.node == each.name]
            used = sum((self.charge(job_id, [slot]) for job_id, slot in here), Counter())
            cap = self.settings.local_job_max_concurrent if each.local else None
            counted = {job_id for job_id, slot in here if slot.gpus}
            if cap == ONE_CONFIG:
                cap, counted = 1, {j for j in counted if self.tickets[j].request.from_config}
            if cap and len(counted) > cap:
                return True
            if any(used[name] > amount for name, amount in each.resources.items()):
                return True
        return False

    def overpromised(self, placed):
        """Whether a card is promised past 1, or twice to one job."""
        devices = {d.uuid: d for each in self.nodes.values() for d in each.devices}
        grants = [(job, uuid) for job, at in placed.items() for slot in at for uuid in slot.gpus]
        promised = Counter()
        for job_id, uuid in grants:
            promised[uuid] += taken_of(devices[uuid], self.tickets[job_id].request)
        return len(grants) > len(set(grants)) or max(promised.values(), default=0) > 1000

    def over_capability(self, placed):
        uses = {name: self.use(placed, name) for name in self.tree}
        return any(uses[n][r] > most for n in self.tree for r, most in self.capability(n).items())

    def eats_a_guarantee(self, placed):
        """Guarantees that add up to too much are past the capability from the start."""
        return any(
            held[resource] > max(most, at_rest[resource])
            for name in self.tree
            for held, at_rest in [(self.held(placed, name), self.held({}, name))]
            for resource, most in self.capability(name).items()
        )

    def allowed(self, placed):
        return not (
            self.overfull(placed)
            or self.overpromised(placed)
            or self.over_capability(placed)
            or self.eats_a_guarantee(placed)
        )

    def pinned_past_promises(self, placed):
        """The resources of which jobs that cannot be evicted leave less than top queues state."""
        pinned = {job: at for job, at in placed.items() if not self.tickets[job].preemptible}
        tops = [q for q in self.tree.values() if q.parent == "root"]
        numbers = self.scheduler.queue_numbers()
        for resource in SCALES if self.settings.quota_mode is not QuotaMode.PROPORTION else ():
            promised = {
                q.name: min(q.deserved.get(resource, 0), numbers[q.name].ceiling.get(resource, 0))
                for q in tops
            }
            # What a queue is promised in other words is its own, even if promises then overlap.
            uses = {name: self.use(pinned, name)[resource] for name in promised}
            past = {name for name in promised if uses[name] > self.all_promised(name, resource)}
            held = sum(uses[name] if name in past else n for name, n in promised.items())
            total = self.capability("root")[resource]
            if sum(promised.values()) <= total < held:
                yield resource

    def all_promised(self, name, resource):
        """At least as much as the queue and those below it are promised, by model too."""
        own, names = self.tree[name], (GPU, A100, V100) if resource == GPU else (resource,)
        stated = sum(max(own.deserved.get(n, 0), own.guarantee.get(n, 0)) for n in names)
        children = (q.name for q in self.tree.values() if q.parent == name)
        return max(stated, sum(self.all_promised(child, resource) for child in children))

    def something_is_expected(self):
        """A held job is about to be ready, and one that was is now."""
        for job_id, ticket in self.tickets.items():
            if ticket.waiting_since is None and self.chance.random() < 0.5:
                self.tickets[job_id] = replace(ticket, waiting_since=self.now)
                self.scheduler.apply(Enqueue(self.tickets[job_id]))
        job_id, leaf = f"j{len(self.tickets)}", self.chance.choice(self.leaves)
        self.add(job_id, leaf, gpus=self.chance.choice([1, 2]), waiting_since=None)
        self.scheduler.apply(Expect(job_id, self.now + 5))

    def openings(self, job_id, placed):
        """Every place for a job of one replica."""
        ticket = self.tickets[job_id]
        affinity = next(
            (q.affinity for q in lineage(self.tree, ticket.queue) if q.affinity), Affinity()
        )
        whole = (at for job, at in placed.items() if not self.tickets[job].request.shares_gpu)
        taken = {uuid for placement in whole for slot in placement for uuid in slot.gpus}
        for each in self.nodes.values():
            free = [d.uuid for d in each.devices if d.uuid not in taken and d.suits(ticket.request)]
            if affinity.allows(each.labels[NODE_GROUP_LABEL]):
                for gpus in combinations(free, ticket.request.gpus):
                    if self.allowed(placed | {job_id: (Slot(each.name, gpus),)}):
                        yield Slot(each.name, gpus)


class WindowedWorld(World):
    """A world in which maintenance windows are announced and called off."""

    def __init__(self, seed):
        self.windows, self.planner = [], random.Random(f"windows {seed}")
        super().__init__(seed)

    def add(self, *args, **fields):
        return super().add(*args, grace=self.planner.choice([0, 30, 400]), **fields)

    def something_happens(self):
        """Whatever the scheduler says must stop has stopped by the time of the next decision."""
        planner, before = self.planner, list(self.windows)
        if planner.random() < 0.3:
            where = planner.choice([*self.nodes.values(), None])
            cards = [each.uuid for each in where.devices] if where else []
            gpus = tuple(planner.sample(cards, min(len(cards), planner.choice([0, 1, 2]))))
            starts = self.now + planner.choice([0, 500, 1000, HOUR, 3 * HOUR])
            ends, name = starts + planner.choice([300, 2 * HOUR]), where and where.name
            self.windows.append(
                Blackout(
                    what=f"window {len(self.tickets)}",
                    node=name,
                    gpus=gpus,
                    starts=starts,
                    ends=ends,
                )
            )
        elif self.windows and planner.random() < 0.05:
            self.windows.remove(planner.choice(self.windows))
        if self.windows != before:
            self.scheduler.apply(SetBlackouts(tuple(self.windows), self.now))
        super().something_happens()
        for job_id in list(self.running):
            stop = self.scheduler.interruption(self.tickets[job_id])
            if stop and stop.at <= self.now:
                self.leaving[job_id] = "a window"
                self.end(job_id)

    def windows_over(self, placement):
        return [
            each
            for each in self.windows
            for slot in placement
            if each.ends > self.now and each.node in (None, slot.node)
            if not each.gpus or {*each.gpus} & {*slot.gpus}
        ]

    def is_too_late(self, job_id, placement, delay=0):
        """Whether the job may not start there after that delay."""
        job = self.tickets[job_id]
        runs = job.time_limit or (0 if job.preemptible else math.inf)
        gone_at = self.now + delay + runs + job.grace
        return any(gone_at > w.starts or self.now >= w.starts for w in self.windows_over(placement))
