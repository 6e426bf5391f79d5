"""Random histories of jobs, bookings and windows, in which each promise of a time is kept."""

import os
import random
from contextlib import suppress

import pytest

from dibs.control.jobs import actions
from dibs.model.errors import Invalid, NotFound, Rejected, WrongState
from dibs.model.states import Outcome
from tests.support.rig import ALICE, BOB, Rig
from tests.unit.control.execution.test_advance_bookings import GPU, book, set_queues
from tests.unit.control.execution.test_maintenance import drain, resume, story, why
from tests.unit.control.jobs.test_edits import edit

HISTORIES, STEPS = int(os.environ.get("DIBS_TEST_HISTORIES", "4")), 40
SIZES = [{"gpus": n} for n in (0.25, 0.5, 0.75, 1, 1, 2)] + [{"gpus": None, "gpu_share": "10Gi"}]
QUEUES = [
    {"a": {}, "b": {}},
    {"a": {"deserved": {GPU: 2}}, "b": {"deserved": {GPU: 1}}},
    {"a": {"capability": {GPU: 2}}, "b": {"capability": {"volcano.sh/vgpu-number": 3}}},
]


class History:
    """Jobs end at their limits, and use all of their grace when they are stopped."""

    def __init__(self, folder, seed):
        self.chance = random.Random(seed)
        self.rig = Rig(folder, "a100:3", cancel_settle_seconds=0, min_runtime_seconds=0)
        set_queues(self.rig, **QUEUES[seed % len(QUEUES)])
        self.jobs, self.told_at, self.promised = [], {}, {}

    def something_happens(self):
        chance, rig = self.chance, self.rig
        who = {"caller": chance.choice([ALICE, BOB]), "queue": chance.choice("ab")}
        size, at = chance.choice(SIZES), f"+{chance.choice([1, 3, 5, 10])}m"
        length, job = chance.choice(["1m", "4m", "20m"]), chance.choice(self.jobs or ["none"])
        match chance.randrange(12):
            case 0 | 1 | 2 | 3:
                limit, pinned = chance.choice([None, length]), chance.random() < 0.1
                self.jobs.append(rig.submit(time_limit=limit, no_preempt=pinned, **who, **size))
            case 4 | 5 | 6:
                self.jobs.append(book(rig, at, time_limit=length, **who, **size))
            case 7:
                drain(rig, gpu=chance.choice([None, 0, 1]), at=at, duration=length)
            case 8:
                resume(rig)
            case 9:
                rig.run(actions.cancel_named, [job])
            case 10 if job in rig.state.jobs:
                edit(rig, job, time_limit=length)
            case 11:
                rig.restart()

    def pass_time(self, seconds):
        rig = self.rig
        until = rig.state.now() + seconds
        while True:
            self.end_what_is_due()
            now, turn = rig.state.now(), rig.controller.seconds_to_next_turn(1e9)
            if turn is None or turn > 0:
                self.check()
                if now >= until:
                    return
            ends = [self.end_of(job) - now for job in rig.state.running_jobs()]
            rig.wait(max(0.01, min([until - now, 1e9 if turn is None else turn, *ends])))

    def end_of(self, job):
        attempt, grace = job.attempts[-1], 0 if job.spec.booking else job.grace
        if attempt.stopping:
            return self.told_at.setdefault(attempt.handle, self.rig.state.now()) + grace
        return attempt.started_steady + (job.spec.time_limit or 1e9)

    def end_what_is_due(self):
        rig = self.rig
        while due := [j for j in rig.state.running_jobs() if self.end_of(j) <= rig.state.now()]:
            rig.end(due[0].id, signal=15, timed_out=not due[0].attempts[-1].stopping)

    def check(self):
        state, wall = self.rig.state, self.rig.clock.wall()
        held = state.scheduler.gpu_holders("box")
        assert all(sum(parts.values()) <= 1000 for parts in held.values())
        for window in (
            d for d in state.closures.drains.values() if d.starts + 2 < wall < d.ends - 1
        ):
            assert not (window.card.uuid in held if window.card else held)
        for job_id in state.scheduler.waiting:
            assert why(self.rig, job_id).code != "starting"
        self.promised |= {job_id: each.starts for job_id, each in state.closures.set_aside.items()}

    def broken_promises(self):
        """Yields each booking that was later than a grace, though nothing was said of trouble."""
        for job_id, starts in self.promised.items():
            job = self.rig.job(job_id)
            started = job.started_at or job.completed_at or self.rig.clock.wall()
            if started > starts + 32 and not story(self.rig, job_id, "warning"):
                yield job_id


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_bookings_start_on_time_and_nothing_runs_in_a_window(tmp_path, seed):
    history = History(tmp_path, seed)
    for _ in range(STEPS):
        with suppress(Invalid, NotFound, Rejected, WrongState):
            history.something_happens()
        history.pass_time(history.chance.choice([0, 5, 45, 120]))
    assert history.promised
    assert list(history.broken_promises()) == []
    attempts = (a for job_id in history.jobs for a in history.rig.job(job_id).attempts)
    assert {a.outcome for a in attempts}.isdisjoint({Outcome.FAILED, Outcome.LAUNCH_FAILED})
