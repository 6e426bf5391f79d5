"""People delete jobs and groups, and purge their history, while others follow or retry those."""

import os

from dibs.control.jobs import actions
from dibs.model.job import JobFilter
from dibs.model.states import ENDED, Status
from tests.simulation.features.feature import Feature


class Deletions(Feature):
    def shape(self, options):
        options["command"][1] = self._chance.choice(("0", "0", "1", "3"))

    def errands(self):
        chosen = self._chance.choices((self._delete, self._delete_group, self._purge), k=3)
        return [(errand, 1) for errand in (self._delete, *chosen)]

    def leftovers(self):
        logs = self._world.server.home.logs
        names = [name for _, folders, files in os.walk(logs) for name in (*folders, *files)]
        return [name for name in names if any(job_id in name for job_id in self._judge.deleted)]

    async def _delete(self):
        """It may choose a job that has not ended, which is to be refused."""
        if jobs := [job for job in self._judge.jobs.values() if job.id not in self._judge.deleted]:
            job = self._chance.choice([job for job in jobs if job.has_ended] or jobs)
            self._judge.may_be_deleted.append(lambda each: each.id == job.id and each.has_ended)
            owner = self._people.owner_of(job)
            deleted = await self._people.ask(
                f"delete {job.id}", lambda s: s.do(actions.delete, owner, job.id)
            )
            if deleted and job.id not in self._judge.deleted:
                self._fail(f"the deletion of {job.id} was acknowledged, and it is still stored")

    async def _delete_group(self):
        if groups := self._people.groups:
            group, owner = self._chance.choice([*groups.items()])
            self._judge.may_be_deleted.append(lambda each: each.group_id == group)
            await self._people.ask(
                f"delete {group}", lambda s: s.delete_group(owner, self._people.find(owner, group))
            )

    async def _purge(self):
        user = self._chance.choice(self._people.users)
        statuses = self._chance.choice((ENDED, ENDED, frozenset({Status.PENDING})))
        has_ended = statuses == ENDED
        self._judge.may_be_deleted.append(
            lambda each: each.user_id == user.id and (each.has_ended or not has_ended)
        )
        wanted = JobFilter(statuses=statuses, user_id=user.id)
        await self._people.ask(
            f"purge {user.name}'s {sorted(map(str, statuses))}", lambda s: s.purge(user, wanted)
        )
