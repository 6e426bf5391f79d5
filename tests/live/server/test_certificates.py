"""A server that is open to the network, and how others come to trust it."""

import os
import pty
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import pytest

from dibs import Client, DibsError
from dibs.client.connection import Connection
from dibs.client.endpoint import parse_url
from dibs.client.streams.stream import open_stream
from dibs.home import Home
from dibs.model.frames import Channel
from dibs.server.certificate import keep_own_certificate, read_certificate
from tests.live.programs.test_simpletuner_client import CLIENT
from tests.support.lab import eventually
from tests.support.network import Network
from tests.support.team import team_lab
from tests.support.workers import Worker


def opened(lab, *flags, **options):
    lab.start(**options).post("/api/v1/users", {"name": "first"})
    return lab.restart("--host", "0.0.0.0", *flags, **options)


def local_url(lab):
    return lab.url.replace("0.0.0.0", "127.0.0.1")


def pin_of(lab):
    return lab.json("server", "status")["fingerprint"]


@pytest.fixture(scope="module")
def lab(new_shared_database):
    with team_lab(new_shared_database()) as lab:
        opened(lab)
        lab.url, lab.pin, lab.token = local_url(lab), pin_of(lab), lab.new_token()
        yield lab


@pytest.fixture
def laptop(tmp_path):
    return {"DIBS_HOME": tmp_path / "laptop"}


@pytest.fixture
def stand_in(tmp_path):
    """Another machine at a server's address, with another certificate. It keeps what it is sent."""

    class Listening(BaseHTTPRequestHandler):
        def handle(self):
            server.heard.append(self.rfile.readline())

    path = keep_own_certificate(Home(str(tmp_path)), [])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Listening) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.heard, server.url = [], f"https://127.0.0.1:{server.server_port}"
        server.pin = read_certificate(path)[1]
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_what_a_client_sent_on_a_stream_before_it_hung_up_reaches_a_slow_job(lab):
    counts = (
        "import socket, sys, time; s = socket.create_server(('127.0.0.1', int(sys.argv[1])))\n"
        "s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16); print(flush=True)\n"
        "c, count = s.accept()[0], 0\n"
        "while piece := c.recv(2**16): count += len(piece); time.sleep(0.005)\n"
        "print(count)"
    )
    job = lab.submit(sys.executable, "-Sc", counts, "{port}", port=True)
    eventually(lambda: lab.log(job))
    endpoint = parse_url(lab.url, "the URL")._replace(token=lab.token, fingerprints=(lab.pin,))
    connection = Connection([endpoint], print, may_start=False)
    with open_stream(connection, {"kind": "forward"}, job) as stream:
        stream.receive()
        for _ in range(100):
            stream.send(Channel.INPUT, bytes(100_000))
    assert int(lab.output(job)) == 10_000_000


def test_the_printed_lines_sign_in_and_join_from_another_machine(idle_team, needs, laptop):
    needs(os.geteuid() == 0 and shutil.which("ip"), "root and ip")
    with Network("server", "other") as (hub, other):

        def words_of(line):  # these hosts share one name
            return shlex.split(line.replace(f"//{socket.gethostname()}:", f"//{hub.address}:"))[1:]

        lab = opened(idle_team, "--no-local-jobs", program=hub.dibs)
        added = lab.dibs("user", "add", "ada")
        (login,) = re.findall("dibs login https://.* --fingerprint sha256:.*", added.stderr)
        assert login in lab.server_output
        there = {"program": other.dibs, "env": laptop}
        lab.dibs(*words_of(login), input=added.stdout.split()[-1], **there)

        lab.dibs("node", "add", "box")
        joining = words_of(lab.dibs("node", "rotate-token", "box").stdout)
        unit = lab.dibs(*joining, "--shared-fs", "--unit", **there).stdout
        command = shlex.split(re.search("ExecStart=(.*)", unit)[1])
        lab.spawn([*other.enter, *command], laptop, stderr=subprocess.DEVNULL)
        assert lab.dibs("run", "--", "echo", "hi", **there).stdout == "hi\n"

        lab.restart("--host", "0.0.0.0", "--no-local-jobs", program=hub.dibs)
        assert lab.dibs("run", "--", "echo", "again", **there).stdout == "again\n"

        (lab.home / "tls-key.pem").unlink()
        lab.restart("--host", "0.0.0.0", program=hub.dibs)
        refusal = lab.dibs("list", code=1, **there).stderr
        assert ("has changed" in refusal, pin_of(lab) in refusal) == (True, True)


def test_nothing_is_sent_to_a_server_with_another_certificate(lab, stand_in, laptop, monkeypatch):
    login = ("login", stand_in.url, "--token", lab.token)
    assert "has changed" in lab.dibs(*login, "--fingerprint", lab.pin, env=laptop, code=1).stderr
    assert "pin it with --fingerprint" in lab.dibs(*login, env=laptop, code=1).stderr
    script = laptop | {"DIBS_URL": stand_in.url, "DIBS_TOKEN": lab.token}
    report = lab.dibs("doctor", env=script | {"DIBS_FINGERPRINT": lab.pin}, code=1).stdout
    assert "has changed" in " ".join(report.split())
    monkeypatch.setenv("DIBS_HOME", str(laptop["DIBS_HOME"]))
    with pytest.raises(DibsError, match="has changed"):
        Client(stand_in.url, token=lab.token, fingerprint=lab.pin).jobs()
    worker = Worker(lab, "misled", "--fingerprint", lab.pin, url=stand_in.url).start(wait=False)
    eventually(lambda: "has changed" in worker.output)
    worker.kill()
    assert set(stand_in.heard) == {b""}

    # Of several, the trusted one is used. And the stand-in does hear whoever trusts it.
    both = Client(f"{stand_in.url},{lab.url}", token=lab.token, fingerprint=lab.pin)
    assert len(both.jobs()) == lab.get("/api/v1/jobs")["total"]
    with pytest.raises(DibsError, match="cannot reach"):
        Client(stand_in.url, token=lab.token, fingerprint=stand_in.pin).jobs()
    assert stand_in.heard[-1].startswith(b"GET /api/v1/jobs")


def test_without_a_fingerprint_a_terminal_is_asked_once(lab, laptop):
    def answering(answer, code):
        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
            keys.write(answer)
            return lab.dibs(*login, env=laptop, stdin=stdin, code=code).stderr

    login = ("login", lab.url, "--token", lab.token)
    assert "no token was sent" in answering(b"\n", 1)
    assert not laptop["DIBS_HOME"].exists()
    assert lab.pin in answering(b"y\n", 0)
    lab.dibs(*login, env=laptop)  # as when a script replaces the token
    shown = lab.dibs("open", "--no-browser", env=laptop)
    assert shown.stdout.startswith(f"{lab.url}/#/?ticket=")
    assert lab.pin.removeprefix("sha256:") in shown.stderr


@pytest.mark.timeout(900)  # the first use installs SimpleTuner's client
def test_curl_and_simpletuners_client_trust_the_printed_certificate(lab, needs):
    needs(shutil.which("curl") and shutil.which("openssl"), "curl and openssl")
    pem, port = lab.work / "dibs.pem", httpx.URL(lab.url).port
    pem.write_text(lab.dibs("server", "certificate").stdout)
    assert "PRIVATE" not in pem.read_text() + str(lab.get("/api/v1/server"))
    assert (lab.home / "tls-key.pem").stat().st_mode & 0o777 == 0o600
    stated = lab.dibs("x509", "-in", pem, "-noout", "-fingerprint", "-sha256", program=["openssl"])
    script = {"DIBS_URL": lab.url, "DIBS_TOKEN": lab.token}
    lab.dibs("whoami", env=script | {"DIBS_FINGERPRINT": stated.stdout.partition("=")[2]})

    curl = ["curl", "--noproxy", "*", "-fs", "--oauth2-bearer", lab.token]
    url = f"https://{socket.gethostname()}:{port}/api/v1/me"
    to_loopback = ("--connect-to", "::127.0.0.1:")
    lab.dibs(*to_loopback, url, program=curl, code=60)
    assert '"owner":true' in lab.dibs("--cacert", pem, *to_loopback, url, program=curl).stdout
    env = {"SIMPLETUNER_PORT": port, "SIMPLETUNER_API_KEY": lab.token}
    env |= {"SIMPLETUNER_SSL_ENABLED": "true", "SSL_CERT_FILE": pem}
    assert "Running" in lab.dibs("status", program=CLIENT, env=env).stdout


def test_plain_http_beyond_loopback_takes_a_flag_at_both_ends(idle_team, needs, laptop):
    needs(os.geteuid() == 0 and shutil.which("ip"), "root and ip")
    with Network("server", "other") as (hub, other):
        url = f"http://{hub.address}:{idle_team.env['DIBS_PORT']}"
        lab = opened(idle_team, "--plain-http", "--public-url", url, program=hub.dibs)
        assert "unencrypted" in lab.server_output
        added, there = lab.post("/api/v1/users", {"name": "ada"}), {"program": other.dibs}
        login = shlex.split(added["login_command"])[1:]
        joining = shlex.split(lab.dibs("node", "add", "box").stdout)[1:]
        script = laptop | {"DIBS_URL": url, "DIBS_TOKEN": added["token"]}
        for words in (login, joining, ["whoami"]):
            unflagged = [word for word in words if word != "--plain-http"]
            assert "is plain HTTP" in lab.dibs(*unflagged, env=script, code=1, **there).stderr
        lab.dibs("whoami", env=script | {"DIBS_PLAIN_HTTP": "true"}, **there)
        lab.dibs(*login, input=added["token"], env=laptop, **there)
        lab.popen(*joining, env=laptop, **there)
        assert (
            lab.dibs("run", "-t", "worker", "--", "echo", "hi", env=laptop, **there).stdout
            == "hi\n"
        )


@pytest.mark.postgres_only
def test_a_login_and_a_worker_pin_a_standby_too(idle_team, laptop):
    flags = ("--no-local-jobs", "--log-dir", idle_team.folder / "logs")
    lab = opened(idle_team, *flags)
    second = lab.beside().start("--host", "0.0.0.0", *flags)
    urls, pins = f"{local_url(lab)},{local_url(second)}", f"{pin_of(lab)},{pin_of(second)}"
    login = ("login", urls, "--token", lab.new_token(), "--fingerprint")
    assert local_url(second) in lab.dibs(*login, pin_of(lab), env=laptop, code=1).stderr
    lab.dibs(*login, pins, env=laptop)
    Worker(lab, "box", "--persistent", "--shared-fs", "--fingerprint", pins, url=urls).start()
    lab.kill()
    assert lab.dibs("run", "--", "echo", "hi", env=laptop).stdout == "hi\n"
