"""`--at` and `--window`, on the nights when the clocks change."""

import time
from datetime import UTC, datetime

import pytest

from dibs.client.surroundings import local_zone
from dibs.model.errors import Invalid
from dibs.model.start_times import read_moment, read_window
from tests.support.rig import Rig

PARIS = "Europe/Paris"


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("window", "zone", "now", "changes"),
    [
        # An hour short in spring, and an hour long in autumn.
        ("22:00-07:00", PARIS, "2027-03-27 12:00", ["03-27 21:00", "03-28 05:00", "03-28 20:00"]),
        ("22:00-07:00", PARIS, "2027-10-30 12:00", ["10-30 20:00", "10-31 06:00", "10-31 21:00"]),
        # 02:30 never comes, so it opens as the clock jumps past.
        ("02:30-04:00", PARIS, "2027-03-27 12:00", ["03-28 01:00", "03-28 02:00", "03-29 00:30"]),
        ("02:10-02:20", PARIS, "2027-03-27 12:00", ["03-29 00:10", "03-29 00:20"]),
        ("02:10-02:20", PARIS, "2027-10-30 12:00", ["10-31 00:10", "10-31 00:20", "10-31 01:10"]),
        ("22-24", "Asia/Kathmandu", "2027-01-01 00:00", ["01-01 16:15", "01-01 18:15"]),
        ("1-3", "Australia/Lord_Howe", "2027-10-02 00:00", ["10-02 14:30", "10-02 16:00"]),
    ],
)
def test_a_window_follows_the_clock_on_the_wall(window, zone, now, changes):
    hours, at = read_window(window, zone), utc(now)
    for nth, expected in enumerate(changes):
        at = hours.next_change(at)
        assert (at, hours.is_open(at)) == (utc(f"2027-{expected}"), nth % 2 == 0)


@pytest.mark.parametrize(
    ("text", "now", "expected"),
    [
        ("22:00", "2027-01-10 12:00", "2027-01-10 21:00"),
        ("22:00", "2027-01-10 21:00:30", "2027-01-10 21:00"),
        ("08:00", "2027-03-27 12:00", "2027-03-28 06:00"),
        ("02:30", "2027-03-27 12:00", "2027-03-28 01:00"),
        ("02:30", "2027-10-30 12:00", "2027-10-31 00:30"),
        ("02:30", "2027-10-31 00:45", "2027-10-31 01:30"),
        ("2027-07-01 08:00", "2027-01-10 12:00", "2027-07-01 06:00"),
        ("2027-07-01T08:00-04:00", "2027-01-10 12:00", "2027-07-01 12:00"),
        ("6pm", "2027-01-10 12:00", "2027-01-10 17:00"),
        ("12:30 AM", "2027-01-10 12:00", "2027-01-10 23:30"),
        ("Fri 18:00", "2027-01-10 12:00", "2027-01-15 17:00"),
        ("sunday 9:00", "2027-01-10 12:00", "2027-01-17 08:00"),
        ("sunday 18:00", "2027-01-10 12:00", "2027-01-10 17:00"),
        ("tomorrow 18:00", "2027-01-10 12:00", "2027-01-11 17:00"),
        ("today 9:00", "2027-01-10 12:00", "2027-01-10 08:00"),
        ("now", "2027-01-10 12:00", "2027-01-10 12:00"),
        ("+2h", "2027-03-28 00:00", "2027-03-28 02:00"),
    ],
)
def test_a_time_is_the_next_at_which_the_clock_reads_it(text, now, expected):
    assert read_moment(text, PARIS, utc(now)).at == utc(expected)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"at": "25:00", "timezone": PARIS}, "at: '25:00' is not a time"),
        ({"at": "13pm", "timezone": PARIS}, "is not a time"),
        ({"at": "friday", "timezone": PARIS}, "'fri 18:00'"),
        ({"at": "tonight", "timezone": PARIS}, "write it like 22:00"),
        ({"at": "22:00"}, "needs a timezone"),
        ({"at": "9999-01-01 00:00", "timezone": "UTC"}, "ten years"),
        ({"window": "22:00", "timezone": PARIS}, "not a daily window"),
        ({"window": "0:00-24:00", "timezone": PARIS}, "same time of day"),
        ({"window": "22-7", "timezone": "../../etc/passwd"}, "no time zone"),
        ({"window": "22-7", "timezone": "Europe"}, "no time zone"),
    ],
)
def test_bad_hours_are_refused_with_the_cause(tmp_path, options, complaint):
    with pytest.raises(Invalid, match=complaint):
        Rig(tmp_path).submit(**options)


def test_jobs_start_only_while_their_window_is_open_and_run_on_after_it(tmp_path):
    rig = Rig(tmp_path)
    rig.clock.wall_time = utc("2027-03-27 20:59")
    first, second = (rig.submit(window="22:00-07:00", timezone=PARIS) for _ in range(2))
    assert rig.statuses(first, second) == ["pending", "pending"]
    rig.wait(45)
    assert rig.controller.seconds_to_next_turn(3600) == 15
    rig.wait(15)
    assert rig.statuses(first, second) == ["running", "pending"]
    rig.wait(8 * 3600)
    rig.restart()
    assert rig.backend.stops == []
    rig.end(first)
    reason = rig.state.prerequisites.blocker(rig.job(second))
    assert "opens on Sun 2027-03-28 22:00 CEST" in reason.message
    rig.wait(15 * 3600 - 1)
    assert rig.statuses(second) == ["pending"]
    rig.wait(1)
    assert rig.statuses(second) == ["running"]


def test_a_job_that_waits_for_its_hour_holds_nobody_up_and_earns_no_boost(tmp_path):
    rig = Rig(tmp_path)
    late, other = rig.submit(at="+10h"), rig.submit()
    assert rig.statuses(late, other) == ["pending", "running"]
    rig.restart()
    rig.wait(10 * 3600)
    assert rig.state.scheduler.rank(late) == rig.job(late).effective_priority
    rig.end(other)
    assert rig.statuses(late) == ["running"]


@pytest.mark.parametrize(
    ("setting", "zone"),
    [(PARIS, PARIS), (":Asia/Tokyo", "Asia/Tokyo"), ("XYZ-5:45", "+05:45")],
)
def test_the_client_names_its_zone_or_else_gives_its_offset(monkeypatch, setting, zone):
    import tzlocal

    with monkeypatch.context() as patch:
        patch.setenv("TZ", setting)
        patch.setattr(tzlocal.unix, "_cache_tz_name", None)
        time.tzset()
        found = local_zone()
    time.tzset()
    assert found == zone
