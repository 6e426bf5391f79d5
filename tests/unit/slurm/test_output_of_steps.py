"""How the output of tasks is labelled, named and kept apart."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.slurm.file_symbols import fill_letters, is_opened_on_nodes
from dibs.slurm.inside.output import Lines
from dibs.slurm.inside.terminal import ERRORS_BEGIN, ERRORS_END, MarkedLog


def test_a_line_is_held_until_it_ends_and_is_labelled_once():
    lines = Lines("3: ", is_unbuffered=False)
    pieces = [lines.take(piece) for piece in (b"a", b"b\nc\n1%", b"\r2%\r", b"done", b"")]
    assert pieces == [b"", b"3: ab\n3: c\n", b"3: 1%\r2%\r", b"", b"done\n"]


@given(st.lists(st.binary(min_size=1)), st.booleans())
def test_output_without_a_label_comes_through_unchanged(pieces, is_unbuffered):
    lines = Lines("", is_unbuffered)
    assert b"".join(map(lines.take, [*pieces, b""])) == b"".join(pieces)


@pytest.mark.parametrize(
    ("pattern", "path", "is_on_nodes"),
    [
        ("%j-%3t.%x", "7-002.a/b", True),
        ("%00003j.%5x", "007.a/b", False),
        ("%3J%%t%q", "007.1%t%q", False),
        (r"a\%t", "a%t", False),
    ],
)
def test_a_pattern_names_a_file(pattern, path, is_on_nodes):
    assert fill_letters(pattern, {"j": "7", "J": "7.1", "t": "2", "x": "a/b"}) == path
    assert is_opened_on_nodes(pattern) is is_on_nodes


@pytest.mark.parametrize("size", [1, 5, 100])
def test_errors_are_taken_out_of_a_log_however_it_is_cut(size):
    whole = b"out\x1b[1m" + ERRORS_BEGIN + b"err\x1b" + ERRORS_END + b"more\x1b[10"
    log, streams = MarkedLog(), {1: b"", 2: b""}
    for chunk in [*(whole[at : at + size] for at in range(0, len(whole), size)), b""]:
        for stream, piece in log.split(chunk):
            streams[stream] += piece
    assert streams == {1: b"out\x1b[1mmore\x1b[10", 2: b"err\x1b"}
