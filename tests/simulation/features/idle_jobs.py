"""Jobs that leave their GPUs idle, in queues that stop those while others wait."""

from tests.simulation.features.feature import Feature
from tests.simulation.people import IDLE_TIMEOUT_SECONDS


class IdleJobs(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._stopped = set()  # handles

    def shape(self, options):
        options["gpus"] = options["gpus"] if "nodes" in options else 2
        if self._chance.random() < 0.5:
            options["command"][1:2] = ["11"]
            options["command"] += ["idles"]

    def committed(self, before, added):
        for replica in self._judge.running():
            if replica.stopping == "stopped" and replica.handle not in self._stopped:
                self._stopped.add(replica.handle)
                self._check_stop(replica.job, self._judge.runs.get(replica.handle), before)

    def _check_stop(self, job, run, before):
        self._seen["stop of an idle job"] += 1
        idled = self._world.timeline.now - run.began if run and "idles" in run.traits else 0
        if idled < IDLE_TIMEOUT_SECONDS or job.asked("queue") == "default":
            self._fail(f"{job.id} was stopped, and had not idled for its queue's timeout")
        # The job that waited may have been submitted, started or cancelled in the same turn.
        jobs = (*before.values(), *self._judge.jobs.values())
        if not any(each.status == "pending" and each.gpus and not each.held for each in jobs):
            self._fail(f"{job.id} was stopped for idling, and nobody waited for its GPUs")
