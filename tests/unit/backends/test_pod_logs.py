"""A Pod's output reaches its file once, however its streams are cut."""

from datetime import datetime

from hypothesis import given
from hypothesis import strategies as st

from dibs.backends.kubernetes.pods.pod_log import LogFile

Lines = st.lists(
    # Stamps repeat, and go back a little.
    st.tuples(st.sampled_from([0, 0, 1, -2, 4, 40]), st.binary(max_size=50)),
    max_size=12,
)


def stamp(tenths):
    minutes, rest = divmod(tenths, 600)
    return f"2026-01-01T12:{minutes:02d}:{rest // 10:02d}.{rest % 10}00000000+02:00"


def served(lines, since):
    """As the kubelet answers."""
    start = datetime.fromisoformat(since or "2000-01-01T00:00:00Z")
    kept = (line for line in lines if datetime.fromisoformat(stamp(line[0])) >= start)
    return b"".join(f"{stamp(at)} ".encode() + text for at, text in kept)


@given(Lines, st.lists(st.tuples(st.integers(0, 600), st.booleans())), st.integers(1, 90))
def test_cut_streams_and_crashes_lose_and_repeat_nothing(tmp_path_factory, steps, cuts, size):
    at, lines = 100, []
    for step, text in steps:
        lines.append((at := at + step, text.replace(b"\n", b"") + b"\n"))
    path = tmp_path_factory.mktemp("log") / "log"
    path.touch()
    LogFile(str(path)).begin()
    mark = path.with_suffix(".mark")
    for cut, dies_before_marking in [*cuts, (None, False)]:
        file, earlier = LogFile(str(path)), mark.read_bytes()
        stream = served(lines, file.rewind())[:cut]
        for start in range(0, len(stream), size):
            file.take(stream[start : start + size])
        if dies_before_marking:
            mark.write_bytes(earlier)
    assert path.read_bytes() == b"".join(text for _, text in lines)


def test_output_that_was_rotated_away_is_said_to_be_missing(tmp_path):
    file = LogFile(str(tmp_path / "log"))
    for lines in ([(1, b"a\n")], [(90, b"y\n")], [(90, b"y\n"), (91, b"z\n")]):
        file.take(served(lines, file.rewind()))
    first, notice, *rest = (tmp_path / "log").read_text().splitlines()
    assert (first, rest) == ("a", ["y", "z"])
    assert "may be missing" in notice


def test_the_kubelets_own_complaints_are_not_output(tmp_path):
    file = LogFile(str(tmp_path / "log"))
    file.take(served([(1, b"a\n")], file.rewind()) + b"unable to retrieve container logs for x" * 2)
    assert (tmp_path / "log").read_bytes() == b"a\n"
