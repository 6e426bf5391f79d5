"""Lines as a terminal shows them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.terminal_lines import TerminalRows, plain_text, shown_lines
from dibs.node.log_tails import start_of_last

BAR = b"".join(b"\r%d/20000" % n for n in range(1, 20_001))
# tqdm goes down to an inner bar and up again, and rich draws all of its rows anew.
NESTED = b"\router" + b"".join(b"\n\rinner %d\x1b[A" % n for n in range(1, 30_001)) + b"\n\n"
LIVE = b"a\nb" + b"".join(b"\r\x1b[2K\x1b[1A\x1b[2Ka %d\nb %d" % (n, n) for n in range(20_001))


def tail(log, lines, reach=2**24, redrawn_reach=0):
    start = start_of_last(lambda at, n: log[at : at + n], len(log), lines, reach, redrawn_reach)
    return [plain_text(line) for line in shown_lines([log[start:]])]


@pytest.mark.parametrize(
    ("bar", "shown"),
    [
        (BAR + b"\n", ["20000/20000"]),
        (BAR + b"\r\x1b[0m\r\n", ["20000/20000"]),
        (NESTED, ["outer", "inner 30000"]),
        (LIVE + b"\n", ["a 20000", "b 20000"]),
        (b"1/2" + b"\b" * 9 + b"2/2\n", ["2/2"]),
    ],
    ids=["plain", "ended", "nested", "live", "backspaces"],
)
def test_a_progress_bar_counts_as_the_lines_that_it_takes(bar, shown):
    log = b"earlier\nbefore\n" + bar + b"after\n"
    assert tail(log, len(shown) + 2) == ["before", *shown, "after"]


def test_a_tail_reaches_further_back_through_a_progress_bar_than_through_other_output():
    assert tail(b"before\n" + BAR * 9, 2, reach=2**18, redrawn_reach=2**30)[0] == "before"
    assert len(tail(b"before\n" + b"x" * 2**20, 2, reach=2**18, redrawn_reach=2**30)) == 1


TOKENS = [b"a", b"bc", b"\n", b"\r", b"\r\n", b"\x1b[A", b"\x1b[2A", b"\x1b[K", b"\x1b[31m"]
OUTPUT = st.lists(st.sampled_from(TOKENS), max_size=25).map(b"".join)


def texts(*chunks):
    return "\n".join(plain_text(line) for line in shown_lines(chunks)).rstrip("\n")


@given(OUTPUT, st.integers(0, 60))
def test_where_output_is_cut_or_condensed_changes_nothing_of_what_is_shown(output, cut):
    rows = TerminalRows()
    assert rows.feed(output[:cut]) == []
    assert texts(output[:cut], output[cut:]) == texts(output)
    assert texts(rows.rest() + rows.cursor() + output[cut:]) == texts(output)


def test_long_rows_are_handed_on_and_do_not_pile_up():
    rows, line = TerminalRows(), b"x" * 600_000
    assert [len(rows.feed(line + b"\n")) for _ in range(4)] == [0, 1, 1, 1]
    assert rows.rest() == line + b"\n"
