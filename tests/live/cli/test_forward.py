"""`dibs forward` and `dibs run --port`, with real programs at both ends."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial

import httpx
import pytest

from tests.support.lab import ROOT
from tests.support.listeners import PYTHON, SERVER, listening_job
from tests.support.network import Network
from tests.support.ports import spare_port
from tests.support.team import team_lab
from tests.support.workers import join

# Does what JupyterLab's page does to run a cell, with a browser's Origin, and prints the result.
RUN_A_CELL = """
import json, sys, httpx
from websockets.sync.client import connect
url = httpx.URL(sys.argv[1]); origin = f"http://{url.netloc.decode()}"
http = httpx.Client(base_url=origin, trust_env=False, timeout=60, follow_redirects=True)
assert http.get("/api/kernels").status_code == 403
assert "JupyterLab" in http.get(url).text
kernel = http.post("/api/kernels", headers={"X-XSRFToken": http.cookies["_xsrf"], "Origin": origin})
cookie = "; ".join(f"{name}={value}" for name, value in http.cookies.items())
channels = f"ws{origin[4:]}/api/kernels/{kernel.json()['id']}/channels"
with connect(channels, origin=origin, additional_headers={"Cookie": cookie}, proxy=None) as ws:
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "version": "5.3"}
    content = {"code": sys.argv[2], "silent": False}
    ws.send(json.dumps({"header": header, "parent_header": {}, "metadata": {}, "content": content,
                        "channel": "shell"}))
    result = next(m for m in map(json.loads, ws) if m["msg_type"] in ("execute_result", "error"))
    print(result["content"]["data"]["text/plain"])
"""
# A socket that is only bound is in none of the kernel's tables.
BIND_EVEN_PORTS = """
import contextlib, resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (6000, 6000))
held = {port: socket.socket() for port in range(20000, 30000, 2)}
for port, each in held.items():
    with contextlib.suppress(OSError): each.bind(("127.0.0.1", port))
print(flush=True); time.sleep(600)
"""
SAY_HELLO = """
import socket, sys
c = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
try: c.sendall(b"hello"); print(c.recv(9).decode())
except ConnectionError: print("reset")
"""


@pytest.fixture(scope="module")
def lab(new_shared_database):
    with team_lab(new_shared_database()) as lab:
        yield lab.start()


def local_port(line):
    return int(re.search(r"http://localhost:(\d+)/", line)[1])


def ask(port, data, address="127.0.0.1"):
    """Sends the data, closes that way alone, and returns all that comes back."""
    with socket.create_connection((address, port)) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


@pytest.fixture(scope="module")
def site(needs, new_shared_database):
    """A server, a worker that takes no connection, and a laptop, each with a network of its own."""
    needs(os.geteuid() == 0 and shutil.which("nft") and shutil.which("ip"), "root, nft and ip")
    network = Network("hub", "gpu", "laptop")
    with network as (hub, gpu, laptop), team_lab(new_shared_database()) as lab:
        lab.start(program=hub.dibs).post("/api/v1/users", {"name": "ada"})
        port = httpx.URL(lab.restart("--host", "0.0.0.0", program=hub.dibs).url).port
        url = f"https://{hub.address}:{port}"
        lab.env["DIBS_FINGERPRINT"] = lab.get("/api/v1/server")["fingerprint"]
        refuse_all = "type filter hook input priority 0; iifname != lo tcp flags == syn drop;"
        gpu.run("nft -f -", f"table inet closed {{\nchain in {{ {refuse_all} }}\n}}")
        for host in (gpu, laptop):  # as in many containers
            host.run("ip address delete ::1/128 dev lo")
        join(lab, "gpu", "--shared-fs", url=url, program=gpu.dibs)
        signed_in = {"DIBS_URL": url, "DIBS_TOKEN": lab.new_token()}
        lab.forward = partial(lab.popen, "forward", program=laptop.dibs, env=signed_in)
        lab.gpu, lab.laptop = gpu, laptop
        yield lab


def test_jupyterlab_on_a_worker_with_no_open_port_runs_a_cell(site):
    folders = (f"JUPYTER_{name}_DIR" for name in ("CONFIG", "DATA", "RUNTIME"))
    env = dict.fromkeys([*folders, "IPYTHONDIR"], str(site.work / "jupyter"))
    env["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    jupyter = ROOT / "tests/tools/jupyter"
    subprocess.run([jupyter, "--help"], check=True, stdout=subprocess.DEVNULL)  # installs it
    command = jupyter, "lab", "--allow-root", "--no-browser", "--port", "{port}"
    forward = site.forward(job := site.submit(*command, port=True, target="worker", env=env))
    page = next(line for line in forward.stdout if "?token=" in line).split()[0]
    assert local_port(page) == site.job(job)["port"]
    cell = "import os; os.environ['DIBS_JOB_ID'], os.stat('/proc/self/ns/net').st_ino, 6 * 7"
    ran = site.dibs("-c", RUN_A_CELL, page, cell, program=[*site.laptop.enter, sys.executable])
    namespace = os.stat(f"/run/netns/{site.gpu.namespace}").st_ino
    assert ran.stdout.strip() == repr((job, namespace, 42))
    site.cancel(job)
    assert forward.wait() == 0


def test_without_ipv6_loopback_a_listener_is_reached_by_ipv4_only_if_the_job_accepts(site):
    both, only_six = (listening_job(site, at, target="worker") for at in ("both", "::"))
    rival = ["-Sc", SERVER, site.job(only_six)["port"], "127.0.0.1"]
    site.popen(*rival, program=[*site.gpu.enter, PYTHON]).stdout.readline()
    for job, answer in ((both, "hello\n"), (only_six, "reset\n")):
        forward = site.forward(job)
        hello = ["-Sc", SAY_HELLO, local_port(forward.stdout.readline())]
        assert site.dibs(*hello, program=[*site.laptop.enter, PYTHON]).stdout == answer
    assert "not the job's" in next(line for line in forward.stderr if "failed" in line)
    site.cancel(both), site.cancel(only_six)


def test_a_port_that_was_taken_unknown_to_the_server_is_replaced(site):
    holder = site.popen("-Sc", BIND_EVEN_PORTS, program=[*site.gpu.enter, PYTHON])
    holder.stdout.readline()
    body = {"command": ["echo", "{port}"], "port": True, "target": "worker", "array": "0-9"}
    for job in site.post("/api/v1/jobs", body)["job_ids"]:
        assert int(site.output(job)) % 2 == 1
        assert site.job(job)["attempt"] == 1
    holder.kill()


def test_run_prints_a_url_that_works_though_the_job_has_its_port_on_this_machine(lab):
    run = lab.popen("run", "--port", "--", PYTHON, "-Sc", SERVER, "{port}", "127.0.0.1")
    own = int(re.search(r":(\d+)/", run.stdout.readline())[1])
    line = next(line for line in run.stderr if "open" in line)
    assert line == f"dibs: open http://localhost:{local_port(line)}/page?token=secret\n"
    assert local_port(line) != own
    assert [ask(local_port(line), b"hi", at) for at in ("127.0.0.1", "::1")] == [b"hi."] * 2
    with suppress(ConnectionResetError):  # if the job's end is heard of first
        ask(local_port(line), b"exit")
    assert run.wait() == 0


def test_a_forward_waits_for_its_job_outlives_the_server_and_ends_with_the_job(lab):
    remote, chosen = spare_port(), spare_port()
    job = lab.submit(PYTHON, "-Sc", SERVER, remote, "127.0.0.1", at="+1h")
    forward = lab.popen("forward", job, remote, f"{chosen}:{remote}")
    assert f"waiting for {job}: job {job} is not running" in forward.stderr.readline()
    early = socket.create_connection(("127.0.0.1", chosen))
    early.sendall(b"where")
    lab.call("PATCH", f"/api/v1/jobs/{job}", {"at": "+0s"})
    assert early.recv(20) == b"127.0.0.1"
    ports = {local_port(forward.stdout.readline()) for _ in range(2)}
    assert chosen in ports
    assert [ask(port, b"hi") for port in ports] == [b"hi."] * 2
    audited = lab.get("/api/v1/audit", action="job.forward")["entries"]
    assert [each["target"] for each in audited].count(f"job {job}") == 2

    cut = socket.create_connection(("127.0.0.1", chosen))
    cut.sendall(b"hi")
    assert cut.recv(2) == b"hi"
    lab.kill()
    with pytest.raises(ConnectionResetError):  # and not an end that looks whole
        cut.recv(1)
    late = socket.create_connection(("127.0.0.1", chosen))
    late.sendall(b"where")
    lab.restart()
    assert late.recv(20) == b"127.0.0.1"
    lab.cancel(job)
    assert forward.wait() == 0
    assert f"{job} was cancelled" in forward.stderr.read()


def test_another_account_is_refused_at_the_forward(lab, needs):
    needs(os.geteuid() == 0, "root, to become another account")
    forward = lab.popen("forward", job := listening_job(lab))
    port = local_port(forward.stdout.readline())
    hello = ["-Sc", SAY_HELLO, port]
    assert lab.dibs(*hello, program=[PYTHON]).stdout == "hello\n"
    assert lab.dibs(*hello, program=[PYTHON], user=1, group=1).stdout == "reset\n"
    assert "another account, with the uid 1" in forward.stderr.readline()
    lab.cancel(job)


def test_bad_forwards_are_refused_with_their_cause(lab):
    job, server = lab.gated(), httpx.URL(lab.url).port
    with socket.create_server(("::1", taken := spare_port()), family=socket.AF_INET6):
        for words, code, cause in [
            ([], 1, "was not given a port"),
            (["70000"], 2, "is not like"),
            ([f"{server}:6006"], 1, "the dashboard's"),
            ([f"{taken}:6006"], 1, "already in use"),
            ([server], 1, "not the job's"),
        ]:
            assert cause in lab.dibs("forward", job, *words, code=code).stderr
    assert "takes no number" in lab.dibs("run", "--port", "8888", "--", "true", code=2).stderr
    lab.cancel(job)
