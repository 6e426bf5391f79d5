"""When a keeper sends a job's warning signal."""

import math

from dibs.node.keeper.stopping.warning import LimitWarning


def sent_at(limits):
    """Returns the seconds at which a warning of 10 s goes, with the limit that each second has."""
    warning = LimitWarning({"warn_signal": 10, "warn_before": 10})
    return [ran for ran, limit in enumerate(limits) if warning.take_if_due(ran, limit)]


def test_it_is_sent_once_ahead_of_the_limit_as_that_now_is():
    assert sent_at([30] * 30) == [20]
    assert sent_at([30] * 5 + [50] * 45) == [40]
    assert sent_at([100] * 25 + [30] * 5) == [25]
    assert sent_at([math.inf] * 30) == []


def test_only_a_limit_that_moves_out_of_the_warnings_reach_earns_another():
    assert sent_at([30] * 25 + [33] * 8) == [20]
    assert sent_at([30] * 25 + [60] * 35) == [20, 50]


def test_a_job_with_a_shorter_limit_is_warned_halfway():
    assert sent_at([8] * 8) == [4]
