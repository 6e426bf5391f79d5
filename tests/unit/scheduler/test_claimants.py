"""Claimants are placed before other jobs, in the order of their claims."""

import pytest

from dibs.scheduler.messages import Claim
from tests.support.paper import Paper, box


@pytest.mark.parametrize(("is_first", "starts"), [(False, "earlier"), (True, "booking")])
def test_a_booking_that_is_due_goes_before_an_earlier_claimant(is_first, starts):
    paper = Paper(box(1)).add("other earlier booking")
    paper.scheduler.apply(Claim("earlier", None))
    paper.scheduler.apply(Claim("booking", None, is_first))
    assert paper.decide() == (starts, "")
