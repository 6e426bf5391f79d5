"""Which messages a turn puts in the outbox, and what becomes of them there."""

import pytest

from dibs.control.drafting.spec import draft_retry
from dibs.control.jobs import actions, admission, approvals, roll_forward
from dibs.control.people import users
from dibs.control.services import notifications
from dibs.control.state.bulk import steps
from dibs.control.state.outbox import KEPT, MOST_WAITING
from dibs.model.backend_messages import ErrorLine
from dibs.model.errors import Unavailable
from dibs.model.notifications import Delivery, Destination, LogRef, Topic
from dibs.model.states import Status
from dibs.model.submission import JobOptions
from dibs.notify.messages import Result, Verdict
from tests.support.rig import ALICE, BOB, Rig

URL = "json://127.0.0.1/own"
DOWN = Result(Verdict.TROUBLE, "connection refused")


@pytest.fixture
def rig(tmp_path):
    limits = {"cpu_job_max_concurrent": None}
    return Rig(tmp_path, "a100:3", cancel_settle_seconds=0, preemption=True, **limits)


def stand(rig, user, url=None, topics=tuple(Topic)):
    to = Destination(url=url or user.name, shown="json", user_id=user.id, topics=topics)
    rig.do(lambda state: state.outbox.destinations.put(state.next_id("destination"), to))


def outbox(rig):
    return rig.state.outbox.of(None)[::-1]


def news(rig):
    return [(message.to.url, message.notice.title) for message in outbox(rig)]


def note(rig, message, result):
    return rig.do(lambda state: state.outbox.note(message, result, state.now(), 0))


def test_only_the_last_attempt_is_told_and_each_destination_hears_once(rig):
    stand(rig, ALICE, URL)
    stand(rig, ALICE, "failures", (Topic.FAILED,))
    stand(rig, BOB)
    job, other = rig.submit(notify=URL, retries=1), rig.submit()
    rig.end(job, exit_code=1)
    assert news(rig) == []
    rig.end(job, exit_code=2)
    rig.end(other)
    failed = f"Job {job} (true) failed"
    assert sorted(news(rig)[:2]) == [("failures", failed), (URL, failed)]
    assert news(rig)[2:] == [(URL, f"Job {other} (true) completed")]
    assert [message.notice.log for message in outbox(rig)[1:]] == [LogRef(job, 2, 0), None]


@pytest.mark.both_databases
@pytest.mark.parametrize("was_made", [False, True])
def test_a_message_is_committed_with_the_end_that_it_tells_of(rig, monkeypatch, was_made):
    job, commit = rig.submit(notify=URL), rig.store.commit

    def failing(changes):
        if was_made:
            commit(changes)
        raise Unavailable("the database is away")

    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "commit", failing)
        rig.end(job)
    assert (rig.job(job).ended, len(news(rig))) == (was_made, was_made)
    rig.wait(1)
    rig.restart()
    assert news(rig) == [(URL, f"Job {job} (true) completed")]


def test_a_request_goes_to_its_owner_and_to_those_who_can_answer_it(rig):
    ada, lead, gone = rig.add_user("ada"), rig.add_user("lee", "lead"), rig.add_user("x", "lead")
    for user in (ada, lead, gone, rig.add_user("colleague"), BOB):
        stand(rig, user)
    rig.run(users.change_user, gone.name, users.UserChange(disabled=True))
    job = rig.submit(ada, requires_approval=True)
    assert sorted(url for url, _ in news(rig)) == ["ada", "bob", "lee"]
    assert "dibs approval approve 1" in outbox(rig)[0].notice.text
    rig.run(approvals.reject, 1, "too dear", caller=lead)
    assert news(rig)[3:] == [("ada", f"Job {job} (true) failed")]
    assert "rejected by lee: too dear" in outbox(rig)[3].notice.text

    rig.submit(ada, requires_approval=True, notify="none")
    assert sorted(url for url, _ in news(rig)[4:]) == ["bob", "lee"]


def test_an_eviction_is_told_but_only_the_first_of_a_sweep(rig):
    single = rig.submit(notify=URL)
    group, ids = rig.sweep(array="0-1", gpus=1, notify=URL)
    for victim in (*ids[::-1], single):
        rig.submit(priority=50)
        rig.end(victim, signal=15)
        rig.restart()
    assert news(rig) == [
        (URL, f"Sweep {group} (true) had a job evicted"),
        (URL, f"Job {single} (true) was evicted"),
    ]


@pytest.mark.both_databases
def test_a_sweep_asks_once_and_sends_one_summary_and_its_retry_another(rig):
    stand(rig, BOB)
    group, ids = rig.sweep(array="0-9", notify=URL, requires_approval=True, name="lr")
    asked = f"Sweep {group} (lr) needs approval for 10 jobs"
    assert sorted(news(rig)) == [("bob", asked), (URL, asked)]
    for job in ids:
        rig.run(approvals.approve, rig.job(job).approval_id, None)
    for nth, job in enumerate(ids[:-1]):
        rig.end(job, exit_code=nth * (nth > 2))
    rig.restart()
    assert len(news(rig)) == 2
    rig.end(ids[-1])
    (summary,) = [message.notice for message in outbox(rig)[2:]]
    assert summary.title == f"Sweep {group} (lr) has ended: 4 completed, 6 failed"
    assert f"Job {ids[3]} (index=3) failed: exit code 3\n" in summary.text
    assert "1 more failed" in summary.text
    assert (summary.topic, summary.log) == (Topic.FAILED, LogRef(ids[3], 1, 0))

    failed, options = rig.job(ids[3]), JobOptions()
    draft = draft_retry(failed, rig.state.payload(failed), options, rig.context(options))
    rig.end(rig.run(admission.admit, [draft], None).jobs[0].id)
    assert news(rig)[3:] == [(URL, f"Sweep {group} (lr) has ended: 5 completed, 5 failed")]


def test_a_retrys_destination_gets_the_summary_whichever_job_ends_last(rig):
    group, (failing, slow) = rig.sweep(array="0-1")
    rig.end(failing, exit_code=1)
    failed, options = rig.job(failing), JobOptions(notify=URL)
    draft = draft_retry(failed, rig.state.payload(failed), options, rig.context(options))
    rig.end(rig.run(admission.admit, [draft], None).jobs[0].id)
    rig.end(slow)
    assert news(rig) == [(URL, f"Sweep {group} (true) has ended: 2 completed")]


def test_many_cancels_at_once_are_one_message(rig):
    stand(rig, ALICE)
    ids = rig.controller.turn([rig.submission(target="worker")] * 120)
    rig.do(lambda state: actions.cancel(state, ALICE, list(state.jobs.values())))
    (notice,) = [message.notice for message in outbox(rig)]
    assert notice.title == "120 jobs were cancelled"
    assert notice.text.splitlines()[99:] == [
        f"Job {ids[99]} (true) was cancelled",
        "and 20 more; `dibs list` shows them",
    ]


def test_a_backlog_is_bounded_and_so_is_the_history(rig):
    ids = rig.controller.turn([rig.submission(gpus=0, notify=URL)] * (MOST_WAITING + 3))
    for nth, job in enumerate(ids):
        rig.end(job, exit_code=nth % 2)
    last = outbox(rig)[-1].notice
    assert (len(outbox(rig)), last.title) == (MOST_WAITING + 1, "News of 3 jobs")
    assert [line.split()[1] for line in last.text.splitlines()] == ids[-3:]
    for message in outbox(rig):
        note(rig, message, Result(Verdict.DONE))
    rig.restart()
    assert [message.to.url for message in outbox(rig)] == [""] * KEPT[Delivery.SENT]
    assert rig.state.outbox.lanes == {}


def test_pauses_double_up_to_five_minutes_and_a_message_is_given_up_after_a_day(rig):
    rig.end(rig.submit(notify=URL))
    (message,), pauses = outbox(rig), []
    while message.status is Delivery.WAITING:
        before, message = message, note(rig, message, DOWN)
        pauses.append(message.due - rig.state.now())
        rig.clock.advance(pauses[-1] if len(pauses) < 11 else 43000)
    assert pauses == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 300, 300]
    assert note(rig, before, DOWN) is None
    assert rig.run(notifications.retry, None, False) == 1
    assert note(rig, outbox(rig)[0], DOWN).status is Delivery.WAITING


def test_a_server_that_was_off_for_days_does_not_give_up_at_its_first_try(rig):
    rig.end(rig.submit(notify=URL))
    rig.wait(3 * 86400)
    assert note(rig, outbox(rig)[0], DOWN).status is Delivery.WAITING


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("slice_jobs", "count"), [(2, 5), (2, 9), (8, 17), (40, 130)])
def test_a_cancel_in_slices_is_told_as_one_in_a_single_turn_would_be(
    rig, monkeypatch, slice_jobs, count, restarts
):
    stand(rig, ALICE, URL)
    ids = [rig.submit(hold=True) for _ in range(count)]
    monkeypatch.setattr(steps, "SLICE_JOBS", slice_jobs)
    waiting, lane = frozenset({Status.PENDING}), (ALICE.id, URL)
    rig.controller.turn([lambda state: actions.cancel_all(state, ALICE, waiting, ALICE.id)])
    rig.controller.turn([roll_forward.advance])
    assert rig.state.bulk.underway
    assert outbox(rig)
    assert rig.state.outbox.first_in(lane) is None
    if restarts:
        rig.restart()
    rig.finish_bulk_changes()
    assert rig.state.outbox.first_in(lane) == outbox(rig)[0]
    titles = [f"Job {each} (true) was cancelled" for each in ids]
    if count <= 5:
        assert news(rig) == [(URL, title) for title in titles]
        return
    (message,) = outbox(rig)
    assert message.notice.title == f"{count} jobs were cancelled"
    rest = ["and 30 more; `dibs list` shows them"] if count > 100 else []
    assert message.notice.text.split("\n") == titles[:100] + rest


def test_a_summary_names_a_failures_exit_code_once(rig):
    _, ids = rig.sweep(array="0-1", notify=URL)
    rig.end(ids[0], exit_code=7, error_line=ErrorLine("exit code 7, after: step 1"))
    rig.end(ids[1], exit_code=1, error_line=ErrorLine("KeyError: 'lr'"))
    (summary,) = outbox(rig)
    assert "failed: exit code 7, after: step 1\n" in summary.notice.text
    assert "failed: exit code 1: KeyError: 'lr'\n" in summary.notice.text


def test_cancels_that_keep_overlapping_hold_up_no_lane_for_long(rig, monkeypatch):
    stand(rig, ALICE, URL)
    own, lane = rig.submit(hold=True), (ALICE.id, URL)
    others = [rig.submit(BOB, hold=True) for _ in range(9)]
    monkeypatch.setattr(steps, "SLICE_JOBS", 2)
    rig.controller.turn([lambda state: actions.cancel_named(state, BOB, others)])
    rig.controller.turn([lambda state: actions.cancel_named(state, ALICE, [own])])
    rig.clock.advance(30)
    rig.controller.turn([roll_forward.advance])
    assert rig.state.bulk.is_cancelling()
    assert rig.state.outbox.first_in(lane).notice.title == f"Job {own} (true) was cancelled"
