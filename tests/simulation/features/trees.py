"""Jobs with a snapshot, whose trees on the machines hold what they wrote until it is given up."""

import asyncio
from collections import defaultdict

from dibs.control.jobs import results
from tests.simulation.features.feature import Feature

SNAPSHOT_SENT = {"digest": "0" * 64, "original": "/work", "copy": "/copy", "left_out": ""}
# Long enough for every job that can end without a discard to have ended.
_PATIENCE_SECONDS = 15


class Trees(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._written = defaultdict(list)  # the runs that wrote, by the first job of their retries
        self._discarded = set()  # likewise first jobs, whose files someone has asked to give up
        for machine in world.machines:
            machine.when_tree_removed = self._check_removal

    def shape(self, options):
        if self._chance.random() < 0.8:
            options |= {"snapshot_of": "/work", "snapshot_sent": SNAPSHOT_SENT, "cwd": "/copy"}
            options["command"] += ["writes"] if self._chance.random() < 0.7 else []
            options["command"][2] = self._chance.choice("001")

    def errands(self):
        return [(self._discard_one, 1)] * self._chance.choice((0, 1))

    async def tidy_up(self):
        while self._judge.unfinished() or self._people.may_yet_submit():
            await asyncio.sleep(1)
            if self._world.timeline.now > self._judge.last_change + _PATIENCE_SECONDS:
                await self._discard_all(lambda job: job.has_ended)
        await self._discard_all(lambda _: True)

    def run_began(self, run):
        """An attempt or a retry finds what the last one wrote."""
        if run.tree is None:
            return
        line = self._line_of(run.job_id)
        own = run.job_id, run.attempt
        earlier = [each for each in self._written[line] if (each.job_id, each.attempt) != own]
        is_single = self._judge.jobs[run.job_id].asked("replicas") == 1
        if earlier and is_single and self._is_kept(last := earlier[-1]):
            self._seen["run in an earlier attempt's tree"] += 1
            if last not in run.tree and run.handle not in self._judge.excused:
                self._fail(f"{run} does not find what {last} wrote")
        if "writes" in run.traits:
            run.tree.add(run)
            self._written[line].append(run)

    def committed(self, before, added):
        for job_id in self._judge.deleted:
            runs = self._written.get(self._line_of(job_id), ())
            if runs and runs[-1].job_id == job_id and self._is_kept(runs[-1]):
                self._fail(f"{job_id} was deleted, and what it wrote had not been given up")

    def leftovers(self):
        staying = (each for each in self._world.machines if each not in self._judge.removed)
        return [folder for machine in staying for folder in machine.trees]

    def _check_removal(self, machine, tree):
        self._seen["removal of a tree"] += 1
        for run in machine.runs.values():
            if run.tree is tree:
                self._fail(f"the tree of {run} was removed under it")
        for run in tree:
            is_own = run.tree is tree  # and not the copy that a later step starts with
            if is_own and self._is_kept(run):
                self._fail(f"what {run} wrote was removed, and nobody had given it up")

    def _is_kept(self, run):
        is_given_up = self._line_of(run.job_id) in self._discarded
        return not is_given_up and run.machine not in self._judge.removed

    def _line_of(self, job_id):
        while earlier := self._judge.jobs[job_id].retry_of:
            job_id = earlier
        return job_id

    def _jobs(self):
        jobs = (job for job in self._judge.jobs.values() if job.id not in self._judge.deleted)
        return [job for job in jobs if job.asked("snapshot")]

    async def _discard_one(self):
        if jobs := self._jobs():
            await self._discard(self._chance.choice(jobs))

    async def _discard_all(self, wanted):
        for job in filter(wanted, self._jobs()):
            await self._discard(job)

    async def _discard(self, job):
        owner = self._people.owner_of(job)
        self._discarded.add(self._line_of(job.id))
        await self._people.ask(
            f"discard {job.id}",
            lambda s: s.do(results.discard, owner, [self._people.find(owner, job.id)]),
        )
