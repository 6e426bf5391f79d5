"""The allow-list and the end of a log, on paper: nothing here connects to anything."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dibs.model.errors import Invalid
from dibs.notify.allowlist import ConnectionTarget, covers, is_public, read_allowlist_entry
from dibs.notify.log_tail import last_lines


def web(host, port=None, path="/", protocol="https"):
    return ConnectionTarget(protocol, host, port, path)


@pytest.mark.parametrize(
    ("pattern", "target", "covered"),
    [
        ("json://Hooks.Lab.Test.", web("hooks.lab.test"), True),
        ("json://hooks.lab.test", web("hooks.lab.test.evil.test"), False),
        ("json://hooks.lab.test", web("evilhooks.lab.test"), False),
        ("json://hooks.lab.test", web("xn--hoks-65d.lab.test"), False),
        ("json://*.lab.test", web("a.b.lab.test"), True),
        ("json://*.lab.test", web("evillab.test"), False),
        ("json://lab.test", web("lab.test", 443), True),
        ("json://lab.test", web("lab.test", 6379), False),
        ("json://lab.test:443", web("lab.test"), True),
        ("json://lab.test:8080", web("lab.test"), False),
        ("json://[::1]:*", web("::1", 8080), True),
        ("json", web("anywhere.test"), True),
        ("json://", web("anywhere.test", 25), False),
        ("form://", web("anywhere.test"), False),
        ("https://lab.test", web("lab.test", protocol="http"), False),
        ("http://lab.test", web("lab.test"), True),
        ("http://lab.test:*", ConnectionTarget("smtp", "lab.test", 25), False),
        ("https://lab.test/a/*", web("lab.test", path="/a/b"), True),
        ("https://lab.test/a", web("lab.test", path="/ab"), False),
        ("https://lab.test/a", web("lab.test", path="/a/%252e%252e/b"), False),
        ("https://lab.test/a", web("lab.test", path="/a/x%5c..%5c..%5cb"), False),
    ],
)
def test_what_an_entry_covers(pattern, target, covered):
    assert covers(read_allowlist_entry(pattern), {"json"}, target) == covered


@pytest.mark.parametrize(
    "rest",
    ["u:secret@lab.test", "lab.test?secret", "*secret.test", "secret:0", "h/secret*", "h/.."],
)
def test_a_bad_entry_is_refused_without_being_repeated(rest):
    with pytest.raises(Invalid) as refusal:
        read_allowlist_entry(f"json://{rest}")
    assert "secret" not in str(refusal.value)


def test_an_inner_address_is_not_public_in_any_spelling():
    inner = ["127.0.0.1", "10.0.0.1", "100.64.0.1", "0.0.0.0", "::1", "fe80::1%lo", "fd00::1"]
    inner += ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "224.0.1.1"]
    assert [address for address in inner if is_public(address)] == []
    assert is_public("11.0.0.1")


def test_a_host_that_is_itself_a_secret_is_not_shown():
    assert str(web("eo4x9k2m7q1zp0a.m.hooks.test", 8443)) == "***.m.hooks.test:8443"


@pytest.mark.parametrize(
    ("log", "lines"),
    [
        ("a\r\nb\r\n", ["a", "b"]),
        ("\r 1%| |\r50%|#|\r\nboom", ["50%|#|", "boom"]),
        ("start\n\r50%|#|\r\x1b[K\nboom", ["start", "boom"]),
        ("\r1%| | 1\n\r5%| | a\x1b[A\n\r9%| | b\x1b[A\r2%| | 2\n\nboom", ["9%| | b", "boom"]),
        ("start\n" + "".join(f"{n}%|#|\n" for n in range(99)), ["start", "98%|#|"]),
        ("\x1b]0;title\x07\x1b[1;31mred\x1b[0m\x00\x07\u202e\x1b(B", ["red"]),
        ("one\x1b[1Gtwo\ttab", ["two tab"]),
        ("x" * 500 + "end", ["x" * 200 + " ... " + "x" * 197 + "end"]),
        ("".join(f"{n}\n" for n in range(100)), [str(n) for n in range(70, 100)]),
    ],
    ids=range(9),
)
def test_a_log_ends_as_a_terminal_would_leave_it(log, lines):
    assert last_lines(log.encode(), False, []) == lines


def test_the_values_of_variables_give_way_to_their_names():
    variables = {"HOME": "/home/ada", "OUT": "/home/ada/out", "API_KEY": "k3y!", "N": "1"}
    variables["PEM"] = "-----BEGIN\nfirst line of it"
    log = b"e/ada\n/home/ada/out/1 /home/ada\nk3\x1b[0my! first line of it"
    assert last_lines(log, True, variables.items()) == ["$OUT/1 $HOME", "$API_KEY $PEM"]


@settings(max_examples=50)
@given(
    st.lists(st.binary() | st.sampled_from([b"\x1b[", b"\x1b]", b"9A", b"\n", b"\r", b"y" * 999]))
)
def test_any_bytes_give_a_short_and_printable_end(pieces):
    text = "".join(last_lines(b"".join(pieces) * 9, False, []))
    assert text.isprintable()
    assert len(text) <= 3000
