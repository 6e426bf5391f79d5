"""What /metrics and a structured log say of the real controller's work."""

import json
import logging
import re
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dibs.api.prometheus import expose
from dibs.control.jobs import actions
from dibs.control.queues import apply
from dibs.control.services.metrics import take_snapshot
from dibs.manifests.queues import read_manifests
from dibs.model.errors import Unavailable
from dibs.model.node import GpuUse
from dibs.server.logs import _Json, _Text
from tests.support.lab import ROOT
from tests.support.rig import Rig
from tests.support.sql import locked

GPU = "nvidia.com/gpu"
QUEUES = """
{kind: Queue, metadata: {name: lab}, spec: {deserved: {nvidia.com/gpu: 4}}}
---
{kind: Queue, metadata: {name: a}, spec: {parent: lab, deserved: {nvidia.com/gpu: 1}}}
---
{kind: Queue, metadata: {name: b}, spec: {parent: lab, deserved: {nvidia.com/gpu: 3}}}
"""


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, "a100:4", cancel_settle_seconds=0)
    rig.run(apply.apply, read_manifests(QUEUES, "the test"), False)
    return rig


def families(rig):
    body, _ = expose(take_snapshot(rig.state, rig.controller.counters), "")
    return list(text_string_to_metric_families(body.decode()))


def scrape(rig):
    samples = [sample for family in families(rig) for sample in family.samples]

    def value(name, **labels):
        (found,) = (s.value for s in samples if (s.name, s.labels) == (f"dibs_{name}", labels))
        return found

    return value


def test_borrowing_waiting_and_an_eviction_show_in_each_queue_and_its_parents(rig):
    borrower = rig.submit(gpus=4, queue="a")
    value = scrape(rig)
    assert value("queue_allocated", queue="a", resource=GPU) == 4
    assert value("queue_deserved", queue="a", resource=GPU) == 1
    assert value("queue_evictions_total", queue="a") == 0

    owner = rig.submit(gpus=3, queue="b")
    rig.wait(20)
    value = scrape(rig)
    tree = ("a", "b", "lab", "root", "default")
    assert [value("queue_evictions_total", queue=name) for name in tree] == [1, 0, 1, 1, 0]
    assert [value("queue_pending_jobs", queue=name) for name in tree] == [0, 1, 1, 1, 0]
    assert [value("queue_longest_wait_seconds", queue=name) for name in tree] == [0, 20, 20, 20, 0]

    rig.end(borrower)
    assert (scrape(rig)("gpus", state="held"), scrape(rig)("gpus", state="free")) == (3, 1)
    rig.end(owner, exit_code=1)
    value = scrape(rig)
    assert value("queue_running_jobs", queue="a") == 1
    assert value("queue_ended_jobs_total", queue="b", status="failed") == 1
    # The borrower's second start is no wait for a first.
    waits = [value("queue_wait_seconds_bucket", queue="lab", le=le) for le in ("10.0", "60.0")]
    assert (waits, value("queue_wait_seconds_sum", queue="lab")) == ([1, 2], 20)


def test_time_on_hold_is_no_wait_and_a_gpu_left_alone_for_a_minute_is_idle(rig):
    first, held = rig.submit(gpus=4, queue="b"), rig.submit(queue="b")
    rig.wait(5)
    rig.run(actions.set_held, held, True)
    rig.wait(500)
    uuids = rig.job(first).attempts[0].gpu_uuids
    rig.backend.gpu_use = {uuids[0]: GpuUse(0, 0, 60), uuids[1]: GpuUse(0, 0, 59)}
    value = scrape(rig)
    assert (value("gpus", state="idle"), value("gpus", state="held")) == (1, 3)
    assert value("queue_longest_wait_seconds", queue="b") == 0
    rig.end(first)
    rig.run(actions.set_held, held, False)
    assert scrape(rig)("queue_wait_seconds_sum", queue="b") == 5


def test_a_decision_is_timed_and_what_was_not_committed_is_not_counted(rig, monkeypatch):
    decide, before = rig.state.scheduler.decide, scrape(rig)
    monkeypatch.setattr(
        rig.state.scheduler, "decide", lambda now: rig.clock.advance(0.5) or decide(now)
    )
    rig.wait(0)
    after = scrape(rig)
    added = [after(n) - before(n) for n in ("decision_seconds_count", "decision_seconds_sum")]
    assert added == [1, 0.5]
    with locked(rig.db), pytest.raises(Unavailable):
        rig.submit()
    assert rig.controller.is_stuck
    rig.wait(1)
    assert not rig.controller.is_stuck
    assert scrape(rig)("queue_wait_seconds_count", queue="root") == 0


def test_the_page_names_every_metric(rig):
    page = (ROOT / "docs/admin/operations.md").read_text()
    names = {f.name + "_total" * (f.type == "counter") for f in families(rig)}
    assert {n for n in names if n.startswith("dibs_")} == set(re.findall(r"`(dibs_\w+)`", page))


def test_an_event_is_logged_with_its_own_attempt_though_the_next_has_begun(rig, caplog):
    caplog.set_level(logging.INFO, "dibs.events")
    rig.end(rig.submit(retries=1), exit_code=3)
    told = [
        (r.fields["event"], *map(r.fields.get, ("attempt", "exit_code"))) for r in caplog.records
    ]
    assert told[1:] == [("started", 1, None), ("requeued", 1, 3), ("started", 2, None)]


@pytest.mark.parametrize("formatter", [_Text(), _Json()])
def test_secrets_that_others_quote_are_blanked_out_of_messages_and_tracebacks(formatter):
    said = f"dibs_{'ab' * 32} dibsw_w1a2_{'cd' * 32} postgresql://me:hunter2@db/x http://db:80/a@b"
    try:
        raise ValueError(said)
    except ValueError:
        record = logging.LogRecord("x", logging.ERROR, "", 0, "a\n%s", (said,), sys.exc_info())
    written = formatter.format(record)
    assert written.count("*** *** postgresql://***@db/x http://db:80/a@b") == 2
    if isinstance(formatter, _Json):
        assert ("\n" in written, "Traceback" in json.loads(written)["exception"]) == (False, True)


def test_a_shared_card_is_partly_held_and_partly_free(rig):
    for gpus in (0.1, 0.2, 1):
        rig.submit(queue="a", gpus=gpus)
    value = scrape(rig)
    assert (value("gpus", state="held"), value("gpus", state="free")) == (1.3, 2.7)
