"""Which jobs are offered to keepers ahead of their start, and what takes an offer back."""

import pytest

from dibs.control.execution import successors
from dibs.control.jobs import actions
from dibs.model.backend_messages import AttemptEnded, Ending, SuccessorsWanted
from dibs.model.restores import SUCCESSORS
from dibs.model.states import Status
from tests.support.rig import Rig


class LineupByHand:
    """Stands for the keepers, which take a successor when the test says so."""

    def __init__(self, backend):
        self._backend, self._launches, self._ends = backend, {}, []
        self.started, self.out, self.recalls, self.made = {}, [], 0, 0

    @property
    def is_idle(self):
        return not (self._launches or self.started)

    @property
    def job_ids(self):
        return [self._launches[handle].ref.job_id for handle in self.out]

    def hand_over(self, job_id, at):
        ref = self._backend.launches[job_id].ref
        assert ref.handle in self.predecessors
        self._ends.append(AttemptEnded(ref=ref, ending=Ending.EXITED, exit_code=0, ended_at=at))
        self._backend.start(launch := self._launches.pop(self.out.pop(0)))
        self.started[launch.ref.handle] = at
        self.predecessors.append(launch.ref.handle)

    def recover(self, offered):
        self.out, self._launches = [], {}
        return [ref for ref in offered if ref.handle in self.started]

    def room(self):
        return 100

    def is_waiting(self, handle):
        return handle in self._launches

    def collect(self, recall):
        if recall:
            self.out, self.recalls = [], self.recalls + 1
        ends, self._ends = self._ends, []
        return ends

    def offer(self, order, launches, predecessors, deadline):
        self.extend(launches)
        self._launches = {handle: self._launches[handle] for handle in order}
        self.out, self.predecessors, self.deadline = [*order], [*predecessors], deadline

    def extend(self, launches):
        self.started, self.made = {}, self.made + len(launches)
        self._launches |= {launch.ref.handle: launch for launch in launches}
        self.out += [launch.ref.handle for launch in launches]


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, cpu_job_max_concurrent=1, cancel_settle_seconds=0)
    rig.lineup = LineupByHand(rig.backend)
    rig.restart()
    return rig


def rush(rig, size=12, seconds=0.01, **options):
    """Returns a sweep's id and its jobs but the first three, which have completed."""
    group, ids = rig.sweep(array=f"1-{size}", **{"gpus": 0} | options)
    for job_id in ids[:3]:
        rig.clock.advance(seconds)
        rig.end(job_id)
    return group, ids[3:]


def stored(rig):
    with rig.store.read() as reader:
        return list(reader.meta().get(SUCCESSORS) or ())


@pytest.mark.parametrize("options", [{}, {"max_parallel": 1}, {"time_limit": 60}])
def test_short_jobs_get_successors_which_are_stored_and_still_wait(rig, options):
    _, ids = rush(rig, **options)
    assert rig.lineup.job_ids == stored(rig) == ids[1:4]
    assert rig.statuses(*ids[:2]) == [Status.RUNNING, Status.PENDING]


@pytest.mark.parametrize(
    "options",
    [{"seconds": 1}, {"gpus": 1}, {"port": True}, {"window": "00:00-23:59", "timezone": "UTC"}],
)
def test_other_jobs_get_none(rig, options):
    rush(rig, **options)
    assert rig.lineup.made == 0


def test_one_turn_stores_several_hand_overs_and_recalls_nothing(rig):
    _, ids = rush(rig)
    recalls, at = rig.lineup.recalls, rig.clock.wall()
    rig.lineup.hand_over(ids[0], at)
    rig.lineup.hand_over(ids[1], at + 0.001)
    rig.clock.advance(0.02)
    rig.controller.turn([], [SuccessorsWanted()])
    assert rig.statuses(*ids[:4]) == [*[Status.COMPLETED] * 2, Status.RUNNING, Status.PENDING]
    assert rig.job(ids[2]).started_at == at + 0.001
    assert rig.lineup.job_ids == stored(rig) == ids[3:8]
    assert rig.lineup.recalls == recalls


def test_a_submission_that_changes_nothing_costs_no_new_launch(rig):
    _, ids = rush(rig)
    made = rig.lineup.made
    rig.submit(gpus=0)
    rig.submit(gpus=1)
    assert (rig.lineup.job_ids, rig.lineup.made) == (ids[1:4], made)


def test_a_cancel_that_comes_after_the_hand_over_stops_the_job(rig):
    _, ids = rush(rig)
    rig.lineup.hand_over(ids[0], rig.clock.wall())
    rig.run(actions.cancel_named, [ids[1]])
    assert rig.backend.stops == [ids[1]]
    assert not rig.lineup.out


def test_the_job_that_would_end_an_awaited_group_is_left_to_the_server(rig):
    group, ids = rush(rig, size=6)
    assert rig.lineup.job_ids == ids[1:]
    rig.submit(gpus=1, after=[group])
    assert rig.lineup.job_ids == ids[1:-1]


def test_keepers_stop_at_the_next_timer(rig):
    rig.submit(gpus=0, at="+5s")
    rig.clock.advance(4.7)
    rush(rig)
    assert rig.lineup.deadline - rig.clock.monotonic() == pytest.approx(0.27, abs=0.001)


def test_the_offers_end_when_a_job_turns_out_long_or_the_server_stops(rig):
    rush(rig)
    rig.wait(1.1)
    assert rig.lineup.out == stored(rig) == []
    for job in list(rig.state.jobs.values())[:3]:
        rig.end(job.id)
    assert stored(rig)
    rig.do(successors.stop)
    assert rig.lineup.out == stored(rig) == []


def test_a_restart_stores_the_successor_that_started_and_lets_the_others_wait(rig):
    _, ids = rush(rig)
    rig.lineup.hand_over(ids[0], rig.clock.wall())
    rig.restart()
    assert rig.backend.adopted == ids[:2]
    assert rig.statuses(*ids[:3]) == [Status.COMPLETED, Status.RUNNING, Status.PENDING]
    assert stored(rig) == []
