"""Reading a job's result, and the table of a sweep's."""

import csv
import io
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.errors import Invalid
from dibs.model.job_results import flattened, parse_result
from dibs.model.sweep_table import TableRow, columns_of, sort_keys, sorted_rows, table_csv


@pytest.mark.parametrize(
    ("written", "kept", "trouble"),
    [
        (b'{"a": {"b": [1, null]}}\n', {"a": {"b": [1, None]}}, None),
        ('\ufeff{"ü": 1}\r\n'.encode(), {"ü": 1}, None),
        ('{"ü": 1}'.encode("utf-16"), {"ü": 1}, None),
        (b'{"n": %d}' % 10**40, {"n": 10**40}, None),
        (rb'{"s": "\ud800 \u0000"}', {"s": "? \0"}, None),
        (b'{"loss": NaN, "step": 7}', {"loss": None, "step": 7}, "kept as null: 'loss' is NaN"),
        (b'{"a": {"b": [-Infinity]}}', {"a": {"b": [None]}}, "'a.b[]' is infinite"),
        (b'{"a": 1e999, "b": %s}' % (b"9" * 5000), {"a": None, "b": None}, "'b' is infinite"),
        (b'{"%s": {"%s": 1}}' % (b"a" * 200, b"b" * 56), None, "longer than 256 characters"),
        (b" \n", None, "the file is empty"),
        (b"0.25", None, "it is a number, and must be an object"),
        (b"{'loss': 1}", None, "it is not valid JSON: Expecting property name"),
        (b'{"a": 1}\n{"a": 2}\n', None, "Extra data: line 2"),
        (b'{"a": "\xff"}', None, "not UTF-8"),
        (b'{"a":' * 9000, None, "nested deeper"),
        (('{"a":' * 2000 + "1" + "}" * 2000).encode("utf-16"), None, "nested deeper"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_as_much_of_a_result_is_kept_as_can_be(written, kept, trouble):
    result, said = parse_result(written)
    assert result == kept
    assert said is None if trouble is None else trouble in said


ANY_JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("a.'"), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.text("a.'"), ANY_JSON))
def test_whatever_python_dumps_can_be_stored_and_loses_no_value_in_a_table(value):
    def leaves(item):
        return sum(map(leaves, item.values())) if isinstance(item, dict) else 1

    result, _ = parse_result(json.dumps(value).encode())
    assert msgspec.json.decode(msgspec.json.encode(result)) == result
    assert len(flattened(result)) == leaves(result)


def row(job_id, result, status="completed", **values):
    return TableRow(job_id, None, status, 1.0, 0, None, None, values, flattened(result))


def order(rows, sort):
    return [each.job_id for each in sorted_rows(rows, sort_keys(columns_of(rows), sort))]


def test_numbers_come_before_text_and_failed_or_missing_results_last_either_way():
    rows = [
        row("none", {}),
        row("failed", {"loss": -9}, "failed"),
        row("text", {"loss": "n/a"}),
        row("null", {"loss": None}),
        row("huge", {"loss": 10**40 + 1}),
        row("large", {"loss": 10**40}),
        row("spelt", {"loss": "2e-1"}),
        row("low", {"loss": -0.5}),
    ]
    last = ["text", "failed", "none", "null"]
    assert order(rows, "loss") == ["low", "spelt", "large", "huge", *last]
    assert order(rows, "-loss") == ["huge", "large", "spelt", "low", *last]


def test_a_long_text_of_digits_is_not_tried_as_a_number_in_every_way():
    """With a pattern that backtracks, this would take hours."""
    rows = [row("text", {"n": "1" * 10**6 + "x"}), row("number", {"n": "1" * 300})]
    assert order(rows, "-n") == ["number", "text"]


def test_values_sort_as_numbers_and_later_keys_break_ties():
    rows = [
        row("a", {"val": {"acc": 1}}, lr="10"),
        row("b", {"val": {"acc": 1}}, lr="9"),
        row("c", {"val": {"acc": 2}}, lr="9"),
        row("d", {}, "failed", lr="1e-3"),
    ]
    assert order(rows, "lr,-val.acc") == ["d", "c", "b", "a"]
    with pytest.raises(Invalid, match=r"no value or result 'val.ac' .* did you mean 'val.acc'"):
        order(rows, "val.ac")
    with pytest.raises(Invalid, match="no job has a result"):
        order(rows[3:], "loss")


def test_a_key_that_clashes_gets_its_kind_before_it():
    rows = [
        row("a", {"lr": 2, "status": "z", "-x": 1, "a,b": 2}, lr="1", name="n"),
        row("b", {"lr": 1, "status": "y", "-x": 2, "a,b": 1}, lr="2", name="m"),
    ]
    names = ["lr", "values.name", "result.lr", "result.status", "result.-x", "a,b"]
    assert [column.name for column in columns_of(rows)] == names
    assert order(rows, "lr") == order(rows, "status") == order(rows, "result.-x") == ["a", "b"]
    assert (
        order(rows, "result.lr") == order(rows, "result.status") == order(rows, "a,b") == ["b", "a"]
    )


def read_csv(rows):
    text = table_csv(columns_of(rows), rows)
    return list(csv.DictReader(io.StringIO(text.encode().decode("utf-8-sig"), newline="")))


def test_in_csv_text_stays_text_and_negative_numbers_stay_numbers():
    result = {"=key": "=1+1", "n": -0.5, "t": "-2+3", "l": [1, "a"], "s": 'ü, "q"\r\n@x\x1b\ry'}
    (cells,) = read_csv([row("a", result, lr="-1e-3", tag="@SUM(A1)")])
    assert {name: cells[name] for name in ("'=key", "n", "t", "l", "s", "lr", "tag")} == {
        "'=key": "'=1+1",
        "n": "-0.5",
        "t": "'-2+3",
        "l": '[1,"a"]',
        "s": 'ü, "q"\n\'@x\\x1b\\ry',
        "lr": "-1e-3",
        "tag": "'@SUM(A1)",
    }


def test_keys_that_differ_in_every_job_do_not_make_a_square_table():
    table = read_csv([row(str(n), {f"key{n}": n, "loss": 1}) for n in range(600)])
    assert len(table[0]) < 510
    assert (table[0]["key0"], table[-1]["other_results"]) == ("0", '{"key599":599}')
