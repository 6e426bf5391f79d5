"""Lists of hosts. The expected values are what Slurm 22.05's `scontrol show` gives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.errors import Invalid
from dibs.slurm.hostlist import compress_hosts, expand_hosts, sorted_hosts


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[1-3,07-10],x", "n1 n2 n3 n07 n08 n09 n10 x"),
        ("a[1-2]b[3-4]", "a1b3 a1b4 a2b3 a2b4"),
        ("n1 n2,,n1", "n1 n2 n1"),
        ("10.0.0.[1-2]", "10.0.0.1 10.0.0.2"),
        ("n[08-9]", "n08 n09"),
        ("", ""),
    ],
)
def test_a_list_is_written_out(text, hosts):
    assert expand_hosts(text) == hosts.split()


@pytest.mark.parametrize(
    ("hosts", "kept", "in_order"),
    [
        ("n3,n1,n2,n5", "n[3,1-2,5]", "n[1-3,5]"),
        ("n09,n10,n11,n9", "n[09-11,9]", "n[9,09-11]"),
        ("n10,n9", "n[10,9]", "n[9-10]"),
        ("n1,x,n2", "n1,x,n2", "n[1-2],x"),
        ("a1b1,a1b2,a2b1", "a1b[1-2],a2b1", "a1b[1-2],a2b1"),
        ("n1,n02,n3", "n[1,02,3]", "n[1,3,02]"),
        ("n,n1,n1", "n,n[1,1]", "n,n[1,1]"),
    ],
)
def test_names_are_written_short(hosts, kept, in_order):
    assert compress_hosts(hosts.split(",")) == kept
    assert compress_hosts(sorted_hosts(hosts.split(","))) == in_order


@pytest.mark.parametrize("text", ["n[3-1]", "n[1-", "n1]", "n[]", "n[a-b]", "n[1-999]x[1-999]"])
def test_a_bad_list_is_refused(text):
    with pytest.raises(Invalid, match="Invalid hostlist"):
        expand_hosts(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[1-60000]" * 10_000, "over 65,536 hosts"), ("n" * 100_000 + "[1-60000]", "a name has over")],
    ids=["many ranges", "a long name"],
)
def test_a_huge_list_is_refused_before_it_is_written_out(text, cause):
    with pytest.raises(Invalid, match=cause):
        expand_hosts(text)


@given(st.lists(st.from_regex(r"(n|n-|a1b)?(0?9|0?1[01]|099|100|x)", fullmatch=True)))
def test_the_short_form_gives_the_same_names_back(hosts):
    assert expand_hosts(compress_hosts(hosts)) == hosts
