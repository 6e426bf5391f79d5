import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.errors import Invalid
from dibs.model.gpu_models import is_model
from dibs.model.size_limits import check_json_nesting
from dibs.model.text import bytes_to_wire, printable, wire_to_bytes
from dibs.model.units import (
    format_duration,
    format_quantity,
    parse_duration,
    parse_quantity,
    parse_size,
)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("45m", 2700),
        ("2h30m", 9000),
        ("1d", 86400),
        ("02:30:00", 9000),
        ("2-00:00:00", 172800),
        ("36:00:00", 129600),
        ("1.5h", 5400),
        (" 1H 5M ", 3900),
        ("90", 90),
        (0.25, 0.25),
    ],
)
def test_durations_are_read(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "h", "-5m", "30m2h", "1w", "30:00", "1:61:00", "nan", "9" * 400, "٣s", -1, 1e300]
)
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(Invalid, match="not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.42, "0.4s"), (45, "45s"), (60, "1m"), (9000, "2h30m"), (3605, "1h"), (273600, "3d4h")],
)
def test_durations_show_their_two_largest_units(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize(
    ("text", "thousandths"),
    [
        ("500m", 500),
        ("1.5", 1500),
        (0.1, 100),
        ("1e3", 10**6),
        ("1E3", 10**6),
        ("1E", 10**21),
        ("16Gi", 16 * 2**30 * 1000),
        ("16GiB", 16 * 2**30 * 1000),
        ("16G", 16 * 10**12),
        ("16GB", 16 * 10**12),
        ("16 gb", 16 * 10**12),
        ("1k", 10**6),
        ("1u", 1),
        ("9007199254740993", 9007199254740993000),
    ],
)
def test_quantities_are_exact(text, thousandths):
    assert parse_quantity(text) == thousandths


@pytest.mark.parametrize("text", ["", "Gi", "-1", "1,5", "1e999", "inf", "4 GPUs", "0x10", "1Zi"])
def test_what_is_not_a_quantity_is_refused(text):
    with pytest.raises(Invalid):
        parse_quantity(text)


def test_a_size_in_thousandths_of_a_byte_is_taken_for_a_slip():
    with pytest.raises(Invalid, match="write 512M or 512Mi"):
        parse_size("512m")


@given(st.integers(0, 2**62) | st.integers(0, 2**20).map(lambda n: n * 2**30 * 1000))
def test_a_written_quantity_reads_back(amount):
    assert parse_quantity(format_quantity(amount)) == amount


@given(st.lists(st.binary() | st.text().map(str.encode) | st.just("\U0010ffe9".encode())))
def test_any_bytes_survive_json(parts):
    raw = b"".join(parts)
    assert wire_to_bytes(bytes_to_wire(raw).encode().decode()) == raw


def test_terminal_controls_are_spelled_out():
    assert printable("é\x1b[2J\r\x9b\u202e") == "é\\x1b[2J\\r\\x9b\\u202e"


@pytest.mark.parametrize(
    ("name", "model", "matches"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100", True),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB", True),
        ("NVIDIA A100-SXM4-40GB", "a100-80gb", False),
        ("NVIDIA A100-SXM4-80GB", "a10", False),
        ("NVIDIA L40S", "l4", False),
        ("NVIDIA GeForce RTX 4090", "rtx4090", True),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "1g.5gb", True),
        ("NVIDIA L4", "--", False),
    ],
)
def test_a_model_matches_whole_tokens(name, model, matches):
    assert is_model(name, model) is matches


def test_nesting_counts_brackets_outside_strings_only():
    check_json_nesting(b"[" * 64 + b'"\\"' + b"[" * 99 + b'"' + b"]" * 64, "it")
    with pytest.raises(Invalid, match="64 levels"):
        check_json_nesting(b'["\\\\",' + b"[" * 64 + b"]" * 65, "it")
