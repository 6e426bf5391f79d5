"""What the command line does with the bytes of a terminal: keys, modes, and old output."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.cli.jobs.interactive.keys import DetachKeys
from dibs.cli.jobs.interactive.screen import without_queries
from dibs.terminal_modes import TerminalModes

EDITOR = b"\x1b[?1049h\x1b[?1;2004h\x1b=\x1b[?25l\x1b[>4;2m\x1b[1;23rtext\x1b[?1000h\x1b[?1000l"


@pytest.mark.parametrize(
    ("pieces", "passed", "detaches"),
    [
        ([b"ls\r\x1cdmore"], b"ls\r", True),
        ([b"\x1c", b"d"], b"", True),
        ([b"\x1c", b"\x0e", b"d"], b"\x1c\x0ed", False),
        ([b"\x1c\x1cd"], b"\x1cd", False),
        ([b"\x1b[27;5;92~", b"d"], b"", True),
        ([b"\x1b[92;5u", b"\x1b[92;5:3u", b"d"], b"", True),
        ([b"\x1b[92;5u", b"x"], b"\x1b[92;5ux", False),
    ],
)
def test_only_the_keys_that_detach_are_kept_from_the_job(pieces, passed, detaches):
    keys = DetachKeys()
    assert (b"".join(map(keys.filter, pieces)), keys.were_typed) == (passed, detaches)


@pytest.mark.parametrize(
    "query",
    [
        *(b"\x1b[c", b"\x1b[>0c", b"\x1b[6n", b"\x1b[?6n", b"\x1b[?2026$p", b"\x1b[>q"),
        *(b"\x1b[18t", b"\x1b[?u", b"\x1b[?4m", b"\x1b]11;?\x07", b"\x1b]4;1;?\x1b\\"),
        *(b"\x1b]52;c;aGk=\x07", b"\x1bP+q544e\x1b\\", b"\x1bP$qm\x1b\\", b"\x1b[?1004h", b"\x07"),
    ],
)
def test_old_output_asks_the_terminal_nothing_and_is_otherwise_whole(query):
    drawing = b"\x1b]0;title\x07\x1b[1;31m\x1b[2J\x1b[?25l\x1b[3 qcnt"
    assert without_queries(drawing + query + drawing) == drawing * 2


@given(st.lists(st.integers(0, len(EDITOR))))
def test_modes_are_followed_wherever_the_output_is_cut(cuts):
    modes, edges = TerminalModes(), [0, *sorted(cuts), len(EDITOR)]
    for start, end in pairwise(edges):
        modes.follow(EDITOR[start:end])
    assert modes.to_set() == b"\x1b[?1h\x1b[?25l\x1b[?1049h\x1b[?2004h\x1b=\x1b[>4;2m\x1b[1;23r"
    assert modes.to_undo() == (
        b"\x1b[m\x1b>\x1b[>4m\x1b7\x1b[r\x1b8\x1b[?1l\x1b[?25h\x1b[?1049l\x1b[?2004l"
    )


def test_nothing_is_undone_that_the_program_has_undone_itself():
    modes = TerminalModes()
    modes.follow(b"\x1b[?47h\x1b[?25l\x1b[?25h\x1b[?1049l")
    assert (modes.to_undo(), modes.is_full_screen) == (b"\x1b[m", False)
