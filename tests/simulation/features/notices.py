"""Jobs with a terminal, which get a notice before an eviction stops them, and run only once."""

from tests.simulation.features.feature import Feature

_ROUNDING_SECONDS = 0.001


class Notices(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._given = {}  # by handle: when its notice runs out, and the disturbances until it began

    def shape(self, options):
        """Those with a terminal borrow, and the others then reclaim."""
        if "array" in options or "nodes" in options:
            return
        if self._world.timeline.now < 2.5:
            options |= {"interactive": True, "terminal": [24, 80], "retries": 0, "priority": None}
            options |= {"queue": "a", "gpus": 2, "time_limit": None}
            options["command"][1] = "11"
        else:
            options |= {"queue": self._chance.choice(("b", "default")), "gpus": 2}

    def committed(self, before, added):
        for replica in self._judge.running():
            is_due = replica.stopping == "evicted" and replica.job.asked("terminal")
            if is_due and replica.handle not in self._given:
                self._seen["notice of an eviction"] += 1
                until = self._world.timeline.now + replica.job.asked("grace")
                self._given[replica.handle] = until, self._disturbances()

    def stop_arrived(self, run):
        """A restart, a reconnection, a window or a booking may cut a notice short."""
        until, disturbances = self._given.get(run.handle, (0, None))
        is_early = self._world.timeline.now < until - _ROUNDING_SECONDS
        replica = next((each for each in self._judge.running() if each.handle == run.handle), None)
        if is_early and replica and replica.stopping == "evicted":
            has_deadline = self._judge.records("drain") or self._judge.records("set_aside")
            if disturbances == self._disturbances() and not has_deadline:
                self._fail(f"{run} was stopped before its notice ran out")

    def check_attempt(self, job, attempt, runs):
        if job.runs_once and attempt.number > 1:
            self._fail(f"{job.id} is interactive, and was started again")

    def _disturbances(self):
        return self._world.faults.total() + self._judge.welcomes
