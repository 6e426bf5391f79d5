"""What control does about a node's findings: warnings, stops, and idle time in the usage."""

import pytest
from msgspec.structs import replace

from dibs.control.drafting.spec import draft_submission
from dibs.control.execution import interventions
from dibs.control.jobs import admission
from dibs.control.queues import apply
from dibs.control.state.usage import Grouping, add_up, usage_so_far
from dibs.manifests.queues import read_manifests
from dibs.model.backend_messages import GpuFinding, Overuse
from dibs.model.errors import Invalid
from dibs.model.job import ref_to
from dibs.model.notifications import Destination
from dibs.model.states import Outcome
from dibs.model.submission import Submission
from tests.support.rig import ALICE, Rig

GIB = 2**30
STRICT = """
kind: Queue
metadata: {name: strict, annotations: {dibs/idle-timeout: 10m}}
---
kind: Queue
metadata: {name: lab}
spec: {parent: strict}
"""


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, "a100:2", cancel_settle_seconds=0, local_job_max_concurrent=None)
    rig.run(apply.apply, read_manifests(STRICT, "f"), False)
    return rig


def find(rig, job, **facts):
    ref = rig.backend.launches[job].ref
    rig.controller.turn([], [GpuFinding(ref=ref, **facts)])


def idle(rig, job, seconds, cards=None, **facts):
    rig.clock.advance(5)
    uuids = rig.job(job).attempts[-1].gpu_uuids[:cards]
    find(rig, job, idle=dict.fromkeys(uuids, seconds), **facts)


def warnings(rig, job):
    with rig.store.read() as reader:
        return [e.cause for e in reader.events(rig.job(job)) if e.kind == "warning"]


def test_an_overuser_is_warned_once_even_across_a_restart_and_stopped_with_both_figures(rig):
    job = rig.submit(gpus=0.25)
    for held in (30, 31):
        find(rig, job, overuse=Overuse(held * GIB, 20 * GIB))
        rig.restart()
    (warning,) = warnings(rig, job)
    assert warning.startswith("it held 30Gi of GPU 0, where its part is 20Gi")
    assert rig.backend.stops == []
    find(rig, job, overuse=Overuse(50 * GIB, 20 * GIB, must_go=True))
    assert rig.backend.stops == [job]
    rig.end(job)
    assert rig.job(job).attempts[0].outcome is Outcome.STOPPED
    assert rig.job(job).error.startswith("it held 50Gi of GPU 0, where its part is 20Gi")


def test_an_owner_is_told_once_of_a_gpu_that_has_idled_for_an_hour(rig):
    job, _waiting = rig.submit(gpus=2), rig.submit()
    idle(rig, job, 3599, cards=1)
    assert warnings(rig, job) == []
    idle(rig, job, 3600, cards=1), idle(rig, job, 99999)
    assert (warnings(rig, job), rig.backend.stops) == (["it left GPU 0 idle for 1h"], [])


@pytest.mark.parametrize("no_preempt", [True, False])
def test_an_idle_job_is_stopped_once_another_waits_and_its_retry_comes_after(rig, no_preempt):
    job = rig.submit(gpus=2, queue="lab", retries=1, no_preempt=no_preempt)
    idle(rig, job, 300)
    assert "idled for 10m, it is stopped if another job waits" in warnings(rig, job)[0]
    idle(rig, job, 700)
    assert rig.backend.stops == []
    waiting = rig.submit(gpus=2, queue="lab")
    idle(rig, job, 705)
    assert rig.backend.stops == [job]
    rig.end(job, signal=15)
    assert "the idle_timeout of queue lab is 10m" in rig.job(job).attempts[0].detail
    assert rig.statuses(job, waiting) == ["pending", "running"]


def test_an_idle_job_that_goes_back_in_the_queue_stays_ahead_of_its_namesakes(rig):
    job = rig.submit(gpus=2, queue="lab", retries=1, name="x", one_at_a_time=True)
    rig.submit(queue="lab", name="x", after_any=[job])
    waiting = rig.submit(gpus=2, queue="lab")
    idle(rig, job, 999)
    rig.end(job, signal=15)
    rig.end(waiting)
    assert rig.statuses(job) == ["running"]


@pytest.mark.parametrize("facts", [{"seconds": 599}, {"cards": 1}, {"trespassed": ("GPU-x",)}])
def test_a_job_that_has_lately_worked_on_any_gpu_is_not_stopped(rig, facts):
    job, _waiting = rig.submit(gpus=2, queue="lab"), rig.submit(queue="lab")
    idle(rig, job, **{"seconds": 999} | facts)
    assert rig.backend.stops == []


@pytest.mark.parametrize("waiting", [{"gpus": 2}, {"devices": [1]}, {"at": "+1h"}])
def test_an_idle_job_stays_if_the_waiting_job_would_not_get_its_gpu(rig, waiting):
    job, _busy = rig.submit(queue="lab", devices=[0]), rig.submit(queue="lab")
    rig.submit(queue="lab", **waiting)
    idle(rig, job, 999)
    assert rig.backend.stops == []


@pytest.mark.parametrize(("wanted", "stopped"), [(0.5, 1), (1, 2), (2, 4)])
def test_only_as_many_idle_jobs_are_stopped_as_the_waiting_job_needs(rig, wanted, stopped):
    jobs = [rig.submit(gpus=0.5, queue="lab", devices=[n // 2]) for n in range(4)]
    for nth, job in enumerate(jobs):
        idle(rig, job, 999 - nth)
    rig.submit(gpus=wanted, queue="lab")
    for nth, job in enumerate(jobs):
        idle(rig, job, 1019 - nth * 2)
    assert rig.backend.stops == jobs[:stopped]


def test_an_idle_part_stays_if_the_waiting_job_fits_beside_it(rig):
    rig.submit(devices=[1])
    jobs = [rig.submit(gpus=size, queue="lab") for size in (0.1, 0.9)]
    idle(rig, jobs[0], 999), idle(rig, jobs[1], 900)
    rig.submit(gpus=0.5)
    idle(rig, jobs[0], 1009)
    assert rig.backend.stops == jobs[1:]


def test_a_gang_is_stopped_only_when_every_replica_is_idle(rig):
    job, _waiting = rig.submit(nodes=2, queue="lab"), rig.submit(queue="lab")
    record = rig.job(job)
    for rank, replica in enumerate(record.attempts[0].parts):
        assert rig.backend.stops == []
        ref, cards = ref_to(record, record.attempts[0], rank), replica.gpu_uuids
        rig.controller.turn([], [GpuFinding(ref=ref, idle=dict.fromkeys(cards, 999))])
    assert rig.backend.stops == [job, job]


def test_an_idle_job_stays_for_a_job_that_may_not_start(rig):
    job, ada = rig.submit(gpus=2, queue="lab"), rig.add_user("ada")
    rig.submit(ada, queue="lab")
    rig.do(lambda state: state.directory.users.put(ada.id, replace(ada, disabled=True)))
    idle(rig, job, 999), idle(rig, job, 1004)
    assert rig.backend.stops == []


def test_an_old_finding_or_one_from_before_a_restart_stops_nobody(rig):
    old, other = rig.submit(queue="lab"), rig.submit(queue="lab")
    idle(rig, old, 999)
    rig.wait(200)
    rig.submit(queue="lab")
    idle(rig, other, 5)
    rig.restart()
    idle(rig, other, 5)
    assert rig.backend.stops == []


def test_a_booking_is_told_of_its_idleness_and_never_stopped(rig):
    form = Submission(booking=True, gpus=2, time_limit="4h", queue="lab")
    drafts = [draft_submission(form, rig.context(form))]
    job = rig.run(admission.admit, drafts, None).jobs[0].id
    rig.submit(queue="lab")
    idle(rig, job, 3600)
    assert (warnings(rig, job), rig.backend.stops) == (["it left GPU 0, 1 idle for 1h"], [])


def test_idle_time_is_in_the_usage_while_a_job_runs_and_is_seldom_written(rig):
    def hours(usage):
        (total,) = add_up(usage, Grouping.USER, 0, rig.clock.wall() + 1)
        return total.idle_gpu_hours

    job, writes = rig.submit(queue="lab"), 0
    for seconds in range(30, 7201, 30):
        rig.clock.advance(25)
        idle(rig, job, seconds, idle_gpu_seconds=seconds)
        writes += job in rig.controller.touched
    assert writes < 30
    rig.restart()
    assert 11 / 6 <= hours(usage_so_far(rig.state.running_jobs(), rig.clock.wall())) <= 2
    rig.end(job, idle_gpu_seconds=7200)
    with rig.store.read() as reader:
        assert hours(reader.usage(0)) == 2


def test_a_sweep_sends_one_message_for_each_subject_and_each_job_keeps_its_warning(rig):
    to = Destination(url="json://127.0.0.1/x", shown="json", user_id=ALICE.id)
    rig.do(lambda state: state.outbox.destinations.put(1, to))
    group, jobs = rig.sweep(array="1-8", gpus=0.25)
    for job in jobs:
        idle(rig, job, 3600)
        rig.do(lambda state, job=job: interventions.warn(state, state.jobs[job], f"of {job}"))
        rig.restart()
    titles = [message.notice.title for message in rig.state.outbox.of(None)]
    assert titles == [f"Sweep {group} (true) has a warning"] * 2
    assert {len(warnings(rig, job)) for job in jobs} == {2}


def test_an_idle_timeout_of_nothing_is_refused():
    with pytest.raises(Invalid, match="must be longer than 0s"):
        read_manifests(STRICT.replace("10m", "0s"), "f")
