"""Which addresses lead to the machine that dials them."""

import pytest

from dibs.model.loopback import is_loopback


@pytest.mark.parametrize(
    "host",
    ["LocalHost.", "127.0.1.1", "::1", "0:0:0:0:0:0:0:1", "::ffff:127.0.0.1", "0.0.0.0", "::"],
)
def test_these_stay_on_the_machine(host):
    assert is_loopback(host)


@pytest.mark.parametrize(
    "host",
    ["", "127.lab.example", "localhost.example", "10.0.0.1", "::ffff:10.0.0.1", "::11", "1::"],
)
def test_these_may_leave_it(host):
    assert not is_loopback(host)
