"""The check against a real Slurm fails on each difference that the page does not list."""

import pytest

from tests.checks.real_slurm import faults
from tests.support.slurm_cases import Answer


@pytest.mark.parametrize(
    ("words", "own", "fault"),
    [
        ("", "same", None),
        ("", "other", "+other"),
        ("is cut short", "other", None),
        ("is cut short", "same", "does not"),
        ("is missing", "other", "does not say: is missing"),
    ],
)
def test_only_a_documented_difference_passes(words, own, fault):
    real, page = Answer("squeue", words, "same"), "A list is\ncut short."
    found = list(faults([real], [real._replace(output=own)], page))
    assert [fault in each for each in found] == ([True] if fault else [])
