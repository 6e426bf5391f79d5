"""Sweeps of short jobs without GPUs, whose keepers start the successors by themselves."""

import asyncio
import math

from dibs.control.jobs import actions
from dibs.control.policy import server_settings
from dibs.model.submission import Submission
from tests.simulation.features.feature import Feature

URGENT = 45  # above any other job's rank
BLOWS = "power cut", "kill", "freeze", "keeper"
BLOW_CHANCE = 0.012  # at each step of a hand-over
_CHANGE_CHANCE = 0.2  # that someone makes a request just as a permit is taken


class HandOvers(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._slots, self._queue = self._chance.choice((1, 2, 2, 3)), self._chance.choice("ab")
        self._cpus = self._chance.choice((None, None, 80 // self._slots / 10))
        # The jobs whose permits have been taken, or whose wait has earned less of a boost.
        self._out_of_line = set()
        self._completed = set()  # the handles of the attempts that a successor has followed
        self._offered, self._claimed = set(), set()  # the handles of successors
        self._changes_left = 4
        self._taken = []  # the handles of the permits that keepers have read, in that order
        self._limits = {}  # the highest `max_parallel` that each group has had

    def errands(self):
        return [(self._sweep, 0.3), (self._sweep, 0.7)]

    async def _sweep(self):
        chance, owner = self._chance, self._people.users[0]
        slots = {"cpu_job_max_concurrent": self._slots}
        await self._people.ask(
            f"set {slots}", lambda s: s.do(server_settings.change_settings, owner, slots)
        )
        most = chance.choice((None, None, 1, 2))
        traits = chance.choice(([], [], ["reports"]))
        await self._submit(["job", "0.03", "0", *traits], array="1-16", max_parallel=most)

    async def _submit(self, command, **options):
        key = self._world.token_hex(3)
        options |= {"queue": self._queue, "gpus": 0, "cpus": self._cpus, "target": "local"}
        job = Submission(command=command, cwd="/", grace=1, **options)
        await self._people.submit(f"submit {key} {options}", job, key)

    def _one_that_is_next(self):
        offered = [self._judge.jobs[job_id] for job_id in self._judge.successors()]
        return self._chance.choice(offered[:3] or [None])

    async def _cancel(self):
        if job := self._one_that_is_next():
            self._judge.may_be_cancelled.add(job.id)
            owner = self._people.owner_of(job)
            cancelling = self._people.ask(
                f"cancel {job.id}", lambda s: s.do(actions.cancel_named, owner, [job.id])
            )
            for cancelled in await cancelling or ():
                self._judge.cancel_acknowledged(cancelled.id)

    async def _hold(self):
        if job := self._one_that_is_next():
            owner = self._people.owner_of(job)
            for held in (True, False):
                await self._people.ask(
                    f"set {job.id} held: {held}",
                    lambda s, held=held: s.do(actions.set_held, owner, job.id, held),
                )
                await asyncio.sleep(0.3)

    async def _cut_in(self):
        code, priority = self._chance.choice("01"), self._chance.choice((URGENT, URGENT, None))
        await self._submit(["job", "0.03", code], priority=priority, array="1-3")

    async def _follow(self):
        if job := self._one_that_is_next():
            await self._submit(["job", "0", "0"], priority=URGENT, after=[job.id])

    def committed(self, before, added):
        offered = set(self._judge.successors().values())
        for handle in self._offered - offered - self._claimed:
            if self._judge.has_attempt(handle):
                self._fail(f"{handle} is stored as an attempt, and no keeper claimed it")
        self._offered = offered
        jobs = self._judge.jobs.values()
        self._out_of_line.update(job.id for job in jobs if job.held or job.status != "pending")

    def permit_taken(self, job, predecessor):
        """No job that is stored as ahead of the successor is passed over."""
        self._out_of_line.add(job.id)
        self._taken.append(self._judge.successors()[job.id])
        if (predecessor.cause, predecessor.result) != ("itself", {"exit_code": 0}):
            self._fail(f"a successor follows {predecessor}, which did not complete")
        if predecessor.handle in self._judge.to_be_stopped:
            self._fail(f"a successor follows {predecessor}, which was to be stopped")
        for other in self._judge.jobs.values():
            if self._is_ready(other) and _is_ahead(other, job):
                self._fail(f"the successor {job.id} has passed {other.id}")
        self._maybe_strike()
        if self._changes_left and self._chance.random() < _CHANGE_CHANCE:
            self._changes_left -= 1
            change = self._chance.choice((self._cancel, self._hold, self._cut_in, self._follow))
            self._people.begin(change())

    def _is_ready(self, job):
        """Whether a job of these sweeps waits for nothing but room."""
        is_ours = job.asked("command")[1] == "0.03" or job.priority == URGENT
        if not is_ours or job.status != "pending" or job.id in self._out_of_line:
            return False
        followed = [self._judge.jobs.get(each["on"]) for each in job.asked("after") or ()]
        is_free = all(each and each.id in self._completed_jobs() for each in followed)
        is_edited = job.asked("queue") != self._queue or job.gpus or job.moved_to
        return is_free and not (is_edited or job.asked("window") or job.asked("not_before"))

    def _completed_jobs(self):
        return {self._judge.runs[handle].job_id for handle in self._completed}

    def successor_locked(self, handle):
        self._claimed.add(handle)
        self._maybe_strike()

    def successor_withdrawn(self, handle):
        self._seen["successor withdrawn at the last moment"] += 1
        if later := self._claimed.intersection(self._taken[self._taken.index(handle) :]):
            self._fail(f"{handle} was recalled, and {min(later)} behind it was not")

    def successor_claimed(self, predecessor):
        self._seen["hand-over"] += 1
        self._completed.add(predecessor.handle)
        self._maybe_strike()

    def _maybe_strike(self):
        if not self._world.is_calm and self._chance.random() < BLOW_CHANCE:
            self._world.fate.call_later(self._chance.choice((0, 0, 0.01)), self._strike)

    def _strike(self):
        world, blow = self._world, self._chance.choice(BLOWS)
        self._seen[f"{blow} in a hand-over"] += 1
        if blow == "power cut":
            world.reboot(world.server)
        elif blow == "kill":
            world.crash(world.server, "in a hand-over")
        elif blow == "freeze":
            world.freeze(world.server)
        elif keepers := list(world.server.keepers.values()):
            world.kill_keeper(self._chance.choice(keepers))

    def run_began(self, run):
        here = [self._judge.jobs[each.job_id] for each in self._world.server.runs.values()]
        ours = [job for job in here if job.asked("command")[1] == "0.03" and not job.gpus]
        group = self._judge.jobs[run.job_id].group_id
        if members := [job for job in ours if group and job.group_id == group]:
            most = members[0].asked("point").get("max_parallel")
            self._limits[group] = max(self._limits.get(group, 0), most or math.inf)
            if len(members) > self._limits[group]:
                self._fail(f"{group} runs {len(members)} jobs, past its max_parallel")
        if len(ours) > self._slots:
            self._fail(f"{len(ours)} short jobs run in {self._slots} slots")

    def check_attempt(self, job, attempt, runs):
        handle = attempt.parts[0]["handle"]
        if handle in self._completed and attempt.outcome not in ("completed", "cancelled", "error"):
            self._fail(f"{job.id} is stored as {attempt.outcome}, though a successor followed it")


def _is_ahead(job, other):
    if job.group_id and job.group_id == other.group_id:
        return job.number < other.number and job.priority >= other.priority
    return job.priority == URGENT > other.priority
