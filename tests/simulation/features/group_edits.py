"""Edits of a whole group, each of which leaves its own annotation on the jobs that it changes."""

from dibs.model.submission import Edit
from tests.simulation.features.feature import Feature
from tests.simulation.features.slices import jobs_in_slices


class GroupEdits(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._asked = {}  # the group of each edit, by its annotation's key
        self._stored = set()  # those keys that a job has

    def shape(self, options):
        if not options.keys() & {"nodes", "interactive"} and self._chance.random() < 0.5:
            options |= {"array": "1-3", "max_parallel": 1}

    def errands(self):
        return [(self._edit, 0.6)] * 3

    def committed(self, before, added):
        """An edit reaches, in one commit, every job that waits before and after that.

        Of a bulk change, that commit stores the slices of those that it has yet to reach.
        """
        for key, group in self._asked.items():
            members = [job for job in self._judge.jobs.values() if job.group_id == group]
            edited = {job.id for job in members if key in (job.asked("annotations") or ())}
            if key in self._stored and not edited:
                self._fail(f"the edit {key} of {group} was undone")
            if key in self._stored or not edited:
                continue
            self._stored.add(key)
            self._seen["edit of a whole group"] += 1
            edited |= jobs_in_slices(self._judge)
            for job in members:
                waits = job.id in before and job.status == before[job.id].status == "pending"
                if waits and job.id not in edited:
                    self._fail(f"the edit {key} reached only a part of {group}: not {job.id}")

    async def _edit(self):
        chance, key = self._chance, f"edit-{self._world.token_hex(3)}"
        if not self._people.groups:
            return
        group, owner = chance.choice([*self._people.groups.items()])
        stated = chance.choice(({"env": {"A": key}}, {"gpus": 1}, {"max_parallel": 2}, {}))
        self._asked[key], edit = group, Edit(annotations={key: "yes"}, **stated)
        answer = await self._people.ask(
            f"edit {group} {key} {stated}",
            lambda s: s.editing.edit(owner, self._people.find(owner, group), edit),
        )
        is_whole = answer is not None and "its running jobs stay as they are" not in answer
        if is_whole and key not in self._stored:
            self._fail(f"the edit {key} of {group} was acknowledged, and is not stored")
