"""Jobs that name the nodes on which they may run, or may not."""

from tests.simulation.features.feature import Feature

# Each leaves a node that stays, and has room for any job.
_CHOICES = [{"node": names} for names in (["w1"], ["server"], ["server", "w2"])]
_CHOICES += [{"exclude_node": names} for names in (["w1"], ["server"], ["server", "w2"])]


class ChosenNodes(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._asked = {}  # by the annotation that marks the job, and its retries

    def shape(self, options):
        if self._chance.random() < 0.7:
            mark = self._world.token_hex(3)
            self._asked[mark] = choice = self._chance.choice(_CHOICES)
            options |= choice | {"target": "auto", "annotations": {"nodes": mark}}

    def run_began(self, run):
        marks = self._judge.jobs[run.job_id].asked("annotations") or {}
        if asked := self._asked.get(marks.get("nodes")):
            self._seen["run on a chosen node"] += 1
            name = run.machine.name
            if name not in asked.get("node", [name]) or name in asked.get("exclude_node", ()):
                self._fail(f"{run} is on a node that it may not use: it asked for {asked}")
