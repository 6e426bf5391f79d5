"""GPUs that break for a while, and GPUs that are rested because jobs keep failing on them."""

import asyncio
import math

from dibs.control.policy import server_settings
from tests.simulation.features.feature import Feature
from tests.simulation.machines import SLOWEST_KEEPER_SECONDS


class GpuFaults(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._broken_at = {}  # by machine and index
        self._rested = set()  # UUIDs

    def shape(self, options):
        if self._chance.random() < 0.5:
            options["command"][1:3] = [self._chance.choice("01"), "1"]
            options |= {"gpus": 1, "retries": 1}

    def errands(self):
        return [(self._rest_sooner, 0.01), (self._break_gpu, 0.3), (self._break_gpu, 0.6)]

    def committed(self, before, added):
        rested = {uuid for uuid, health in self._judge.records("gpu").items() if health.get("rest")}
        self._seen["rested GPU"] += len(rested - self._rested)
        self._rested = rested
        for replica in added:
            if rested.intersection(replica.uuids):
                self._fail(f"{replica.job.id} was started on a GPU that is rested")

    def run_began(self, run):
        for gpu in run.gpus:
            broken_at = self._broken_at.get((run.machine, gpu), math.inf)
            if run.began > broken_at + SLOWEST_KEEPER_SECONDS:
                self._fail(f"{run} began on a GPU that is broken")

    async def _rest_sooner(self):
        admin, change = self._people.users[0], {"drain_after_launch_failures": 1}
        await self._people.ask(
            f"set {change}", lambda s: s.do(server_settings.change_settings, admin, change)
        )

    async def _break_gpu(self):
        machine = self._chance.choice(self._world.machines)
        if (card := (machine, self._chance.randrange(machine.gpus))) in self._broken_at:
            return
        self._world.note("broken GPU", f"{card[1]} of {machine.name}")
        self._broken_at[card] = self._world.timeline.now
        machine.set_gpu_fault(card[1], "GPU is lost")
        await asyncio.sleep(self._chance.uniform(1, 8))
        del self._broken_at[card]
        machine.set_gpu_fault(card[1], None)
