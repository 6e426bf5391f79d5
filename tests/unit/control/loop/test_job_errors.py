"""Whatever raises for one job fails that job alone. tests/simulation injects errors at random."""

import errno
import hashlib

import pytest
from msgspec import json
from msgspec.structs import replace

from dibs.control.execution import dependencies, dispatch, gpu_failures
from dibs.control.jobs import actions, admission
from dibs.control.notifications import templates
from dibs.control.policy import budgets
from dibs.control.services.logs import Logs
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.errors import NotFound, Unavailable
from dibs.model.job import Payload, ref_to
from tests.support.rig import BOB, Rig
from tests.support.sql import sql


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, cancel_settle_seconds=0)


def break_for(monkeypatch, owner, name, job_id, error=None):
    """Makes a function raise whenever it is given that job, or a replica of it."""
    function = getattr(owner, name)

    def broken(*args):
        named = (getattr(arg, "ref", arg) for arg in args)
        if job_id in (getattr(each, "job_id", getattr(each, "id", None)) for each in named):
            raise error or KeyError("a secret")
        return function(*args)

    monkeypatch.setattr(owner, name, broken)


def assert_failed_alone(rig, job_id, doing):
    job = rig.job(job_id)
    assert (job.status, f"dibs could not {doing} job {job_id}: " in job.error) == ("failed", True)
    assert "a secret" not in job.error
    assert not rig.controller.is_stuck


def admit_unlaunchable(rig, count):
    """As a release did that did not check a config again once its keys were filled in."""
    files = {"config.json": '{"command": ["true"]}'}
    (draft,) = rig.drafts(config_name="c", config_files=files, retries=5)
    files = {"config.json": '{"command": ["true"], "num_processes": "auto"}'}
    payload = json.encode(Payload(config_files=files))
    draft = replace(draft, payload=payload, payload_digest=hashlib.sha256(payload).hexdigest())
    return [job.id for job in rig.run(admission.admit, [draft] * count, None).jobs]


def test_stored_jobs_that_cannot_be_launched_fail_in_one_turn_and_the_next_starts(rig):
    running, bad = rig.submit(), admit_unlaunchable(rig, 50)
    follower, good = rig.submit(after=[bad[-1]]), rig.submit(BOB)
    rig.restart()
    state = rig.state
    rig.end(running)
    for job_id in bad:
        assert_failed_alone(rig, job_id, "launch")
    assert "num_processes" in rig.job(bad[0]).error
    assert rig.statuses(running, follower, good) == ["completed", "cancelled", "running"]
    assert rig.state is state, "the state was loaded again"


@pytest.mark.parametrize("error", [Unavailable("away"), OSError(errno.EMFILE, "no files")])
def test_an_outage_during_a_launch_fails_no_job(rig, monkeypatch, error):
    running, waiting = rig.submit(), rig.submit()
    with monkeypatch.context() as patch:
        break_for(patch, dispatch, "launch_for", waiting, error)
        rig.end(running)
        assert rig.controller.is_stuck
    rig.wait(1)
    assert rig.statuses(running, waiting) == ["completed", "running"]


@pytest.mark.parametrize("no_wait", [False, True])
def test_a_start_check_that_raises_fails_a_new_job_and_not_its_turn(rig, monkeypatch, no_wait):
    bad = rig.state.job_id_for(1)
    break_for(monkeypatch, budgets, "start_blocker", bad)
    first, good = rig.controller.turn([rig.submission(no_wait=no_wait), rig.submission()])
    assert_failed_alone(rig, first, "start")
    assert rig.statuses(good) == ["running"]


def test_an_end_that_raises_fails_its_job_frees_its_gpu_and_is_billed(rig, monkeypatch):
    bad, good = rig.submit(retries=1), rig.submit()
    break_for(monkeypatch, gpu_failures, "after_attempt", bad)
    rig.end(bad)
    assert_failed_alone(rig, bad, "handle a report on")
    assert (rig.statuses(good), rig.backend.released) == (["running"], [bad])
    assert sql(rig.db, "SELECT job_id FROM usage") == [(bad,)]


def test_an_end_that_cannot_be_stored_fails_its_job_and_no_request(rig):
    bad, good = rig.submit(), rig.submit()
    report = replace(rig.end(bad, Ending.UNSTARTED), ending=Ending.EXITED, exit_code=2**70)
    report = replace(report, ref=rig.backend.launches[bad].ref)
    (later,) = rig.controller.turn([rig.submission()], [report])
    assert_failed_alone(rig, bad, "handle a report on")
    assert rig.statuses(good, later) == ["running", "pending"]


def test_a_follower_that_raises_leaves_what_it_follows_alone(rig, monkeypatch):
    first = rig.submit()
    bad, other = rig.submit(after=[first]), rig.submit(after=[first])
    break_for(monkeypatch, dependencies, "give_up", bad)
    rig.end(first, exit_code=3)
    assert_failed_alone(rig, bad, "handle")
    assert (rig.job(first).error, rig.statuses(other)) == ("exit code 3", ["cancelled"])


def test_a_message_that_raises_is_noted_and_changes_no_outcome(rig, monkeypatch):
    bad, good = (rig.submit(gpus=0, notify="json://127.0.0.1/own") for _ in range(2))
    break_for(monkeypatch, templates, "of_job", bad)
    for job_id in (bad, good):
        rig.end(job_id)
    assert rig.statuses(bad, good) == ["completed", "completed"]
    assert [good in message.notice.title for message in rig.state.outbox.of(None)] == [True]
    with rig.store.read() as reader:
        assert f"message about job {bad}" in reader.events(rig.job(bad))[-1].cause


def test_a_start_that_raises_keeps_its_gpu_until_the_back_end_reports_the_end(rig, monkeypatch):
    bad = rig.state.job_id_for(1)
    start = rig.backend.start

    def start_and_raise(launch):
        start(launch)
        if launch.ref.job_id == bad:
            raise KeyError("a secret")

    monkeypatch.setattr(rig.backend, "start", start_and_raise)
    submissions = [rig.submission(), rig.submission(gpus=0), rig.submission()]
    _, beside, behind = rig.controller.turn(submissions)
    assert rig.controller.seconds_to_next_turn(5) <= 1
    rig.wait(1)
    assert (rig.backend.stops, list(rig.backend.launches)) == ([bad], [bad, beside])
    rig.end(bad, signal=15)
    assert_failed_alone(rig, bad, "launch")
    assert rig.statuses(beside, behind) == ["running", "running"]


def test_a_start_that_raised_before_any_log_was_made_has_no_missing_log(rig, monkeypatch):
    bad = rig.state.job_id_for(1)
    break_for(monkeypatch, rig.backend, "start", bad)
    rig.submit()
    ref = ref_to(job := rig.job(bad), job.attempts[0])
    rig.controller.turn([], [AttemptEnded(ref=ref, ending=Ending.UNSTARTED)])
    assert_failed_alone(rig, bad, "launch")
    logs = Logs(None, rig.backend.files)
    logs.require_file(rig.job(bad), 1)
    rig.end(ran := rig.submit())
    with pytest.raises(NotFound, match="is missing"):
        logs.require_file(rig.job(ran), 1)


def test_a_stop_that_raises_is_sent_again_and_the_cancel_holds(rig, monkeypatch):
    bad, other = rig.submit(), rig.submit(gpus=0)
    with monkeypatch.context() as patch:
        break_for(patch, rig.backend, "stop", bad)
        rig.run(actions.cancel_named, [bad, other])
    rig.wait(1)
    assert rig.backend.stops == [other, bad]
    rig.end(bad, signal=15)
    assert rig.statuses(bad) == ["cancelled"]


@pytest.mark.parametrize(
    "spec", ["'{\"command\": 1'", "replace(spec, '\"default\"', '\"a queue that is gone\"')"]
)
def test_stored_jobs_that_cannot_be_loaded_fail_and_the_server_starts(rig, spec):
    running, (_, waiting), good = rig.submit(), rig.sweep(array="1-2", gpus=1), rig.submit()
    sql(rig.db, f"UPDATE jobs SET spec = {spec} WHERE id != '{good}'")
    rig.restart()
    for job_id in waiting:
        assert_failed_alone(rig, job_id, "load")
    assert (rig.backend.stops, rig.statuses(running, good)) == ([running], ["running", "pending"])
    rig.restart()
    rig.end(running, signal=15)
    assert_failed_alone(rig, running, "load")
    assert rig.statuses(good) == ["running"]
