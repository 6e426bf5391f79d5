"""The local end of a forward: its port, whom it admits, and the URL that it prints."""

import os
import socket

import pytest

from dibs.client.streams import forward, loopback
from dibs.client.streams.job_url import url_in
from dibs.model.errors import Invalid, NotListening, WrongState
from tests.support.ports import spare_port


@pytest.mark.parametrize(
    ("output", "url"),
    [
        ("http://gpu-1:2000/lab?token=ab\nhttp://127.0.0.1:2000/lab?token=cd", "/lab?token=ab"),
        ("at http://localhost:2000/ and http://[::1]:2000/?key=1.", "/?key=1"),
        ("Serving HTTP on 0.0.0.0 port 2000 (http://0.0.0.0:2000/) ...", "/"),
        ("http://localhost:2000/lab?token=...", "/lab"),
        ("\x1b[1mhttp://localhost:2000/x\x1b[0m", "/x"),
        ("http://localhost:2000@elsewhere/", "/"),
        ("http://localhost:20001/lab http://localhost:200/", None),
    ],
)
def test_the_url_in_a_log_becomes_a_local_one(output, url):
    assert url_in(output.encode(), 2000, 9) == (url and f"http://localhost:9{url}")


def port_near(port, of_dashboard=()):
    listeners = loopback.listen_near(port, of_dashboard)
    ((address, got), *_) = found = [each.getsockname()[:2] for each in listeners]
    for each in listeners:
        each.close()
    assert found == [(address, got), ("::1", got)]
    assert address == "127.0.0.1"
    return got


def test_the_same_number_is_taken_unless_it_is_the_dashboards_or_half_in_use():
    port = spare_port()
    assert port_near(port) == port
    assert port_near(port, {port}) != port
    with socket.create_server(("::1", port), family=socket.AF_INET6):
        assert port_near(port) != port


def test_a_peer_that_has_closed_its_socket_is_not_taken_for_root():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as accepted:
            peer.shutdown(socket.SHUT_WR)
            assert loopback.peer_account(accepted) == os.geteuid()
            peer.close()
            assert loopback.peer_account(accepted) is None


def test_a_system_that_does_not_tell_a_peers_account_gets_no_forward(monkeypatch, tmp_path):
    loopback.require_peer_accounts()
    monkeypatch.setattr(loopback, "TABLES", (str(tmp_path / "tcp"),))
    with pytest.raises(Invalid, match="only your own account"):
        loopback.require_peer_accounts()


def test_a_job_that_runs_and_does_not_listen_on_its_port_earns_one_remark(monkeypatch):
    refusals, told = [WrongState("it waits"), *[NotListening("it does not listen")] * 3], []
    forwarder = forward.Forwarder(None, "a3f9", 0, forward.PortPair(), (), told.append)

    def refuse(*_):
        if len(refusals) == 1:
            forwarder.close()
        raise refusals.pop(0)

    monkeypatch.setattr(forward, "open_stream", refuse)
    monkeypatch.setattr(forward, "_SILENT_SECONDS", 0)
    assert forwarder.await_job() is None
    assert [("not listen yet" in each, "dibs forward a3f9" in each) for each in told] == [(1, 1)]
