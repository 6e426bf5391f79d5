"""Ranges in a sweep, and times in the past, as people type them."""

import time
from datetime import datetime

import pytest

from dibs.cli.common import in_own_zone
from dibs.model.errors import Invalid
from dibs.model.sweep_text import expand, read_axes


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("1..5", "1 2 3 4 5"),
        ("3..3", "3"),
        ("1..3 42", "1 2 3 42"),
        ("0..25..10", "0 10 20"),
        ("2..-1", "2 1 0 -1"),
        ("08..10", "08 09 10"),
        ("../data a..b 1.5 v1..v2 [1..3]", "../data a..b 1.5 v1..v2 [1..3]"),
        (r"1\..5 a\..b", r"1..5 a\..b"),
    ],
)
def test_a_range_has_both_its_ends_and_other_values_stay(given, values):
    assert expand("seed", given.split()) == values.split()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *(
            (text, "not a range of whole")
            for text in ("0.1..0.5", "1...5", "1..", "1..9:2", "1e-4..1")
        ),
        ("1..5..0", "a step of 0"),
        ("1..999999999999999999", "over 100,000 values"),
    ],
)
def test_a_mistyped_range_is_refused(given, cause):
    with pytest.raises(Invalid, match=cause):
        expand("seed", [given])


def test_many_long_ranges_are_refused_before_they_are_spelled_out():
    assert len(read_axes(["a=1..100000", "b=x"])["a"]) == 100_000
    with pytest.raises(Invalid, match="over 100,000 jobs"):
        read_axes(f"a{n}=1..99999" for n in range(10**6))


def test_a_time_of_day_is_the_latest_that_has_passed():
    def ago(words):
        return time.time() - datetime.fromisoformat(in_own_zone(None, None, words)).timestamp()

    assert all(0 <= ago(words) < 25 * 3600 for words in ("today", "0:00", "12:00", "23:59"))
    assert 23 * 3600 <= ago("Yesterday 00:00") - ago("today") <= 25 * 3600
    assert in_own_zone(None, None, "12h") == "12h"
