"""Who gets into a personal server."""

import json
import os
import re
import shutil
import socket
import sys

import httpx
import pytest

from dibs import Client
from tests.support.lab import DIBS
from tests.support.relay import Relay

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


def over_tcp(url, method="GET", path="/api/queue", **options):
    return httpx.request(method, url + path, trust_env=False, verify=False, **options)


@pytest.fixture
def forwarded(shared):
    """The URL of a port that the owner's account forwards to the server's, as `ssh -L` does."""
    relay = Relay(httpx.URL(shared.url).port)
    yield f"http://127.0.0.1:{relay.port}"
    relay.close()


def test_a_forwarded_port_admits_nobody_without_a_token(shared, forwarded):
    before, job = shared.get("/api/v1/jobs")["total"], {"command": ["true"]}
    for url in (forwarded, shared.url):
        for path in ("/api/v1/jobs", "/api/queue/submit", "/api/v1/tokens"):
            for headers in ({}, {"X-API-Key": "any"}, {"Cookie": "dibs_session=a"}):
                assert over_tcp(url, "POST", path, json=job, headers=headers).status_code == 401
        assert over_tcp(url, path="/metrics").status_code == 401
        assert over_tcp(url, path="/api/v1/dashboard/signed-in").json() == {
            "signed_in": False,
            "why": None,
        }
        assert over_tcp(url, path="/readyz").status_code == 200
    assert shared.get("/api/v1/jobs")["total"] == before
    me = over_tcp(forwarded, path="/api/v1/me", headers={"X-API-Key": shared.new_token()})
    assert me.json()["owner"]


def test_the_refusal_gives_lines_that_work_as_they_stand(shared, needs):
    needs(shutil.which("curl"), "curl")
    for_curl, for_simpletuner = re.findall(r"`((?:curl|export) .*?)`", over_tcp(shared.url).text)
    script = f"""
        {for_curl.replace("URL", f"--noproxy '*' -fs {shared.url}/api/v1/me")}; echo
        {for_simpletuner}; printenv SIMPLETUNER_API_KEY"""
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    me, key = shared.dibs("-ec", script, program=["sh"], env=path).stdout.splitlines()
    assert json.loads(me)["owner"]
    assert over_tcp(shared.url, headers={"X-API-Key": key}).status_code == 200


def test_the_url_of_ones_own_server_needs_no_token_even_in_a_job(shared, monkeypatch):
    monkeypatch.setenv("DIBS_HOME", str(shared.folder / "elsewhere"))
    assert Client(shared.url).submit(["true"]).wait().status == "completed"
    by_name = {"DIBS_URL": shared.url.replace("127.0.0.1", "localhost")}
    asking = shared.submit(*DIBS, "whoami", "--format", "json", env=by_name)
    assert json.loads(shared.output(asking))["owner"]
    mistaken = by_name | {"DIBS_TOKEN": "dibs_old"}
    assert "does not know that token" in shared.dibs("list", env=mistaken, code=1).stderr


def test_a_forwarded_port_is_not_taken_for_the_server_that_has_that_home_here(shared, forwarded):
    assert "needs a token" in shared.dibs("list", env={"DIBS_URL": forwarded}, code=1).stderr


def test_on_a_teams_port_a_missing_token_does_not_make_a_script_the_admin(team):
    team.add_user("ada")
    assert "needs a token" in team.dibs("whoami", env={"DIBS_URL": team.url}, code=1).stderr


def test_another_account_cannot_reach_the_socket_and_would_be_refused_there(lab, needs):
    needs(os.geteuid() == 0, "root, to act as another account")
    with pytest.raises(PermissionError):
        status_as(NOBODY, str(lab.home / "dibs.sock"), socket.AF_UNIX)
    (lab.home / "dibs.sock").chmod(0o666)
    opened = os.open(lab.home / "dibs.sock", os.O_PATH)
    try:
        path = f"/proc/self/fd/{opened}"
        assert [status_as(uid, path, socket.AF_UNIX) for uid in (0, NOBODY)] == [200, 401]
    finally:
        os.close(opened)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost"},
        {"Sec-Fetch-Site": "same-origin"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"Forwarded": "for=127.0.0.1"},
        {"X-Real-IP": "127.0.0.1"},
        {"Via": "1.1 proxy"},
    ],
)
def test_a_browser_or_a_proxy_at_the_socket_does_not_borrow_the_owners_trust(shared, headers):
    refusal = shared.post("/api/queue/submit", {"command": ["true"]}, headers=headers, expect=401)
    assert "a forwarded request needs a token" in refusal["detail"]


@pytest.mark.both_databases
def test_require_token_of_an_earlier_release_neither_stops_a_server_nor_opens_it(lab):
    lab.limits(max_attempts=7)
    lab.stop()
    stored = '{"max_attempts": 7, "require_token": false}'
    lab.sql(f"UPDATE meta SET value = '{stored}' WHERE key = 'settings'")
    (lab.home / "config.toml").write_text("require_token = false")
    lab.start(env={"DIBS_REQUIRE_TOKEN": "false"})
    assert lab.get("/api/v1/settings")["max_attempts"] == 7
    assert over_tcp(lab.url).status_code == 401


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "queue.example"])
def test_a_personal_server_will_not_listen_beyond_loopback(idle, host):
    assert "only on loopback" in idle.dibs("server", "run", "--host", host, code=1).stderr
