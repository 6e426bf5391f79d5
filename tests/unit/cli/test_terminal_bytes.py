"""What the command line does with the bytes of a terminal: keys, modes, and old output."""

import os
import termios
from itertools import pairwise

import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.cli import screen as screen_module
from dibs.cli.jobs.interactive.keys import DetachKeys
from dibs.cli.screen import Screen, log_without_queries, without_queries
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
    log = drawing + query + drawing
    assert b"".join(log_without_queries(bytes([byte]) for byte in log)) == drawing * 2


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


WARNING = "a3f9 reaches its time limit in 1m; `dibs edit a3f9 --time-limit DURATION` extends it"


@pytest.mark.parametrize(
    ("before", "after", "times"),
    [
        (b"\x1b[?1049h", [], 1),
        (b"\x1b[?1049h", [b"\x1b[2J\x1b[3", b"1m\xc3", b"\xa9"], 1),
        (b"", [b"\x1b[", b"Htop", b"\x1b[J"], 1),
        (b"$ ", [b"l", b"s\r\n"], 1),
        (b"", [b"step\r\n" * 30], 1),
        (b"", [None, b"\x1b[H\x1b[J"], 0),
    ],
)
def test_a_warning_rings_and_stays_whole_in_view_for_a_while(monkeypatch, before, after, times):
    now, sent, (master, slave) = [0.0], bytearray(), os.openpty()
    termios.tcsetwinsize(slave, (24, 60))
    with monkeypatch.context() as patch:
        patch.setattr(screen_module.time, "monotonic", lambda: now[0])
        patch.setattr(screen_module, "write_all", lambda _, output: sent.extend(output))
        screen = Screen(slave)
        screen.show(before)
        screen.warn(WARNING)
        for output in after:
            now[0] += 2.5 if output else 60
            screen.show(output or b"")
    os.close(master)
    os.close(slave)
    pyte.ByteStream(seen := pyte.Screen(60, 24)).feed(bytes(sent))
    text = "".join(seen.display).replace(" ", "")
    assert (text.count(WARNING.replace(" ", "")), sent.count(b"\x07")) == (times, 1)
    rest = text.replace(f"dibs:{WARNING}".replace(" ", ""), "").strip("step")
    assert rest in (
        "",
        "é",
        "o",
        "$l",
    )
