"""One request to real apprise in a fork, as the helper runs it. Every service is on loopback."""

import os
import socket
import ssl
import subprocess

import pytest
from msgspec import json

from dibs.model.notifications import Topic
from dibs.notify import apprise_send
from dibs.notify.allowlist import read_allowlist_entry
from dibs.notify.guard import Guard
from dibs.notify.messages import MessageBody, Result, Send, Verdict
from tests.support.receivers import Hooks, Mail

LOG = ["in <module>", "a_b & <!here> @everyone"]
BODY = MessageBody(Topic.FAILED, "Job <1> failed", "Cause: my_fault", "Its log:", LOG)


def in_a_fork(request):
    ours, theirs = socket.socketpair()

    def finish(result):
        theirs.sendall(json.encode(result))
        os._exit(0)

    if (pid := os.fork()) == 0:
        try:
            request(finish)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    with ours, theirs:
        return json.decode(ours.recv(2**16), type=Result)


def send(url, *allowed):
    request = Send(url, [*map(read_allowlist_entry, allowed)] or None, BODY)
    return in_a_fork(lambda finish: apprise_send.run(request, finish))


def test_only_services_that_the_guard_can_see_are_used():
    local = ("dbus", "kde", "gnome", "glib", "macosx", "windows", "syslog", "blink1", "file")
    assert [scheme for scheme in local if not apprise_send.why_unfit(scheme)] == []
    usual = ("slack", "discord", "tgram", "mailtos", "ntfy", "workflows", "jsons", "matrixs")
    assert [scheme for scheme in usual if apprise_send.why_unfit(scheme)] == []


def test_slack_and_telegram_show_a_log_as_it_was_and_ring_nobody(hooks, monkeypatch):
    monkeypatch.setattr(apprise_send._SERVICES["slack"], "webhook_url", hooks.url("slack", "http"))
    monkeypatch.setattr(apprise_send._SERVICES["tgram"], "notify_url", hooks.url("bot", "http"))
    here = hooks.url(scheme="http")
    assert send("slack://T0/B0/C0", here) == Result(Verdict.DONE, None, f"slack ({hooks.address})")
    send("tgram://1:a/7", here)
    (slack,), telegram = hooks.one("slack/T0/B0/C0")["attachments"], hooks.one("bot1:a/sendMessage")
    log = ["in &lt;module&gt;", "a_b &amp; &lt;!here&gt; @\u200beveryone"]
    assert slack["text"].splitlines() == ["Cause: my_fault", "", "Its log:", *log]
    assert telegram["text"].replace("\xa0", " ").splitlines()[-2:] == log


def test_tls_is_checked_against_the_servers_authorities(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(cert, key)
    with Hooks(tls) as hooks, Mail(tls) as mail:
        urls = hooks.url("safe", "https"), mail.url("ada").replace("mailto", "mailtos")
        assert {send(url).cause for url in urls} == {"its certificate is not trusted"}
        assert send(mail.url("ada"), "mailtos://127.0.0.1:*").verdict is Verdict.FORBIDDEN
        for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
            monkeypatch.setenv(name, str(cert))
        allowed = hooks.url(), f"mailto://127.0.0.1:{mail.port}"
        assert {send(url, *allowed).verdict for url in urls} == {Verdict.DONE}
        assert (len(hooks.taken["safe"]), len(mail.taken)) == (1, 1)


def test_a_name_that_turns_inward_between_the_check_and_the_connection_is_stopped(
    hooks, monkeypatch
):
    resolve = socket.getaddrinfo

    def fickle(host, port, *rest):
        return resolve("127.0.0.1", port, *rest) if port else []

    monkeypatch.setattr(socket, "getaddrinfo", fickle)
    assert "not a public address" in send(f"json://localhost:{hooks.port}", "json://*:*").cause
    assert hooks.asked == []


@pytest.mark.parametrize("deed", ["read", "write", "run", "connect"])
def test_a_plugin_that_reaches_past_http_and_smtp_is_stopped(tmp_path, hooks, deed):
    there, made = tmp_path / "there", tmp_path / "made"
    there.touch()
    deeds = {
        "read": there.read_text,
        "write": lambda: made.write_text(""),
        "run": lambda: subprocess.run(["touch", made]),
        "connect": lambda: socket.create_connection(("127.0.0.1", hooks.port)),
    }

    def request(finish):
        guard = Guard(Send(hooks.url(), None, BODY), finish)
        guard.install()
        deeds[deed]()
        guard.end(Verdict.DONE)

    assert (in_a_fork(request).verdict, made.exists()) == (Verdict.FORBIDDEN, False)
