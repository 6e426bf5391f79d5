import os
import socket

import httpx
import pytest

NOBODY = 65534


def status_as(uid, address, family=socket.AF_INET):
    """The kernel gives a socket to whoever made and connected it."""
    os.seteuid(uid)
    try:
        connection = socket.socket(family)
        connection.connect(address)
    finally:
        os.seteuid(0)
    with connection:
        connection.sendall(b"GET /api/queue HTTP/1.1\r\nHost: localhost\r\nX-API-Key: k\r\n\r\n")
        return int(connection.recv(4096).split()[1])


def test_only_the_servers_own_account_gets_in(shared, needs):
    needs(os.geteuid() == 0, "root, to act as another account")
    address = "127.0.0.1", httpx.URL(shared.url).port
    assert (status_as(0, address), status_as(NOBODY, address)) == (200, 401)
    with pytest.raises(PermissionError):
        status_as(NOBODY, str(shared.home / "dibs.sock"), socket.AF_UNIX)


def test_another_account_that_could_reach_the_socket_is_still_refused(lab, needs):
    needs(os.geteuid() == 0, "root, to act as another account")
    (lab.home / "dibs.sock").chmod(0o666)
    opened = os.open(lab.home / "dibs.sock", os.O_PATH)
    try:
        assert status_as(NOBODY, f"/proc/self/fd/{opened}", socket.AF_UNIX) == 401
    finally:
        os.close(opened)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example:8000"},
        {"Host": "127.0.0.1.evil.example"},
        {"Origin": "http://evil.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"Forwarded": "for=127.0.0.1"},
        {"X-Real-IP": "127.0.0.1"},
        {"Via": "1.1 proxy"},
    ],
)
def test_a_web_page_or_a_proxy_cannot_borrow_the_owners_trust(shared, headers):
    refusal = shared.post("/api/queue/submit", {"command": ["true"]}, headers=headers, expect=403)
    assert "personal server refuses" in refusal["detail"]
    assert shared.get("/api/v1/jobs")["total"] == 0


def test_the_servers_own_origin_and_a_tunnels_port_are_fine(shared):
    for headers in ({"Origin": shared.url}, {"Host": "LOCALHOST:9999"}):
        assert shared.call("GET", "/api/queue", headers=headers)["entries"] == []


def test_require_token_turns_off_tcp_and_leaves_the_socket(idle):
    lab = idle.start(env={"DIBS_REQUIRE_TOKEN": "true"})
    assert "require_token" in lab.get("/api/queue", expect=401)["detail"]
    lab.dibs("limits", "set", "require_token=false")
    assert lab.get("/api/queue")["entries"] == []


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "queue.example"])
def test_a_personal_server_will_not_listen_beyond_loopback(idle, host):
    assert "only on loopback" in idle.dibs("server", "run", "--host", host, code=1).stderr
