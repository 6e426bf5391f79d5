"""Terminals, piped input, `exec` and ports in Pods, through the real API server."""

import asyncio
import hashlib
import os
import socket
import threading
from contextlib import contextmanager

import psutil
import pytest
import uvloop

from dibs.backends.kubernetes.api import Api
from dibs.backends.kubernetes.streams.channels import STATUS, open_channels
from dibs.client.connection import Connection
from dibs.client.endpoint import parse_url
from dibs.client.streams.stream import open_stream
from dibs.model import errors
from dibs.model.frames import Channel
from tests.support.fakes.kubelets import IMAGE
from tests.support.lab import ROOT, eventually, is_alive
from tests.support.listeners import echoes, forward_stream, listening_job, output_of
from tests.support.programs.control_plane import NAMESPACE

needs_root = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="its containers need mounts of their own"
)
ROLE = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}/roles/dibs"
AWAITS_RESIZE = b"""until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; echo re''sized"""
SHELL = ("bash", "--norc")


def stream_to(lab, job, kind, rank=0, **request):
    connection = Connection([parse_url(lab.url, "the URL")], print, may_start=False)
    return open_stream(connection, {"kind": kind, **request}, job, rank)


def attach(lab, job, **request):
    return stream_to(lab, job, "attach", **{"source": "test", **request})


def execute(lab, job, *command, feed=None, **request):
    """Returns a command's output, its errors and its result."""
    with stream_to(lab, job, "exec", command=command, input=feed is not None, **request) as stream:
        if feed is not None:
            threading.Thread(target=send_all, args=(stream, feed)).start()
        frames = list(stream)
    output, complaints = (
        b"".join(frame.data for frame in frames if frame.channel is channel)
        for channel in (Channel.OUTPUT, Channel.STDERR)
    )
    return output, complaints, frames[-1].json()


def send_all(stream, data, end=True):
    for at in range(0, len(data), 100_000):
        stream.send(Channel.INPUT, data[at : at + 100_000])
    if end:
        stream.send(Channel.EOF)


def read_until(stream, wanted):
    seen = b""
    while wanted not in seen:
        frame = stream.receive(timeout=60)
        assert frame, seen
        seen += frame.data if frame.channel is Channel.OUTPUT else b""
    return seen


def type_in(stream, line, wanted):
    stream.send(Channel.INPUT, line + b"\r")
    return read_until(stream, wanted)


def begin_input(lab, job, stream):
    stream.send(Channel.INPUT, b"half")
    name = lab.running_pod(job)["metadata"]["name"]
    eventually(lambda: lab.kubelets.pods[name].attached)


@contextmanager
def role_of_the_last_release(plane):
    rules = plane.call("GET", ROLE)["rules"]
    plane.call("PATCH", ROLE, {"rules": [r for r in rules if "pods/exec" not in r["resources"]]})
    try:
        yield
    finally:
        plane.kubectl("apply", "-f", ROOT / "deploy" / "rbac.yaml")


def test_exec_runs_in_the_container_of_a_rank_and_ends_with_its_client_or_its_job(kube):
    for name in "ab":
        kube.kubelets.add_node(name)
    kube.start()
    job = kube.submit("sleep", 600, image=IMAGE, nodes=2, gpus=1, env={"A": "the job's"})
    script = 'echo "$NODE_RANK $A $B $PWD $1"; echo oh >&2; exit 7'
    ran = execute(kube, job, "sh", "-c", script, "", "a &b=%20", rank=1, env={"B": "it's $mine"})
    output = f"1 the job's it's $mine {kube.work} a &b=%20\n".encode()
    assert ran == (output, b"oh\n", {"exit_code": 7})
    data = os.urandom(3_000_000)
    assert execute(kube, job, "cat", feed=data) == (data, b"", {"exit_code": 0})
    assert execute(kube, job, "no-such-program")[2] == {"exit_code": 127}
    assert execute(kube, job, "sh", "-c", "echo $BASH_VERSION", shell=True)[0].strip()
    for request, cause in (
        ({"command": ["echo", "\udcff"]}, "not UTF-8|not understood"),
        ({"command": ["echo", "x" * 20_000]}, "at most 16,384 bytes"),
        ({"command": ["env"], "env": {"A B": "1"}}, "refuses 'A B'"),
    ):
        with pytest.raises(errors.DibsError, match=cause):
            list(stream_to(kube, job, "exec", **request))

    with stream_to(kube, job, "exec", command=SHELL, size=[30, 100]) as shell:
        type_in(shell, b"stty size", b"30 100")
        shell.send_json([40, 120], Channel.RESIZE)
        type_in(shell, AWAITS_RESIZE, b"resized")

    async def read_slowly(pod):
        query = [("stdout", "true"), *(("command", w) for w in ("head", "-c2000000", "/dev/zero"))]
        api, size = Api(str(kube.plane.kubeconfig), NAMESPACE), 0
        async with open_channels(api, pod, "exec", query) as channels:
            while (message := await channels.receive()) and message[0] != STATUS:
                size += len(message[1])
                await asyncio.sleep(0.01)
        return size

    assert uvloop.run(read_slowly(kube.running_pod(job)["metadata"]["name"])) == 2_000_000

    # Kubernetes would leave it running, and give it an end of file that its client never sent.
    stubborn = "trap '' HUP TERM; echo $$; cat; touch false-end"
    with stream_to(kube, job, "exec", command=["sh", "-c", stubborn], input=True) as stream:
        pid = int(read_until(stream, b"\n"))
    eventually(lambda: not is_alive(pid), "the command to be ended")
    assert not (kube.work / "false-end").exists()

    with stream_to(kube, job, "exec", command=["sh", "-c", "echo up; sleep 600"]) as stream:
        read_until(stream, b"up")
        kube.cancel(job)
        assert list(stream)[-1].json() == {"signal": 9, "error": "the job has ended"}


@needs_root
def test_a_terminal_misses_no_output_and_outlives_its_client_the_server_and_the_api(kube):
    kube.kubelets.add_node("a")
    kube.start()
    asks = 'stty size; printf "name? "; read -r name; PS1="$name> " exec bash --norc'
    job = kube.submit(
        "sh", "-c", asks, image=IMAGE, interactive=True, terminal=[30, 100], grace=600
    )
    eventually(lambda: kube.log(job))  # nobody is attached yet, and no log has the question
    with attach(kube, job, offset=0) as stream:
        assert read_until(stream, b"name? ") == b"30 100\r\nname? "
        type_in(stream, b"ada", b"ada> ")
        stream.send_json([40, 120], Channel.RESIZE)
        type_in(stream, AWAITS_RESIZE, b"resized")
        type_in(stream, b"kept=$((6 * 7)); (echo ea''rlier; exec cat)", b"earlier")
        stream.send(Channel.INPUT, b"\x03")
        read_until(stream, b"ada> ")
    with attach(kube, job) as stream:
        assert b"earlier\r\n" in read_until(stream, b"^C")

    kube.kill()
    kube.start()
    fed = kube.submit("cat", image=IMAGE, interactive=True)
    with attach(kube, job, size=[24, 80]) as stream, attach(kube, fed) as feeding:
        begin_input(kube, fed, feeding)
        assert b"30 100\r\n" in read_until(stream, b"earlier\r\n")
        type_in(stream, b"echo $kept", b"42\r\n")
        kube.plane.kill_api()
        read_until(stream, b"cannot reach the job's Pod")
        with pytest.raises(errors.Unavailable, match="cannot reach into the job's Pod: no answer"):
            execute(kube, job, "true")
        kube.plane.start_api()
        type_in(stream, b"echo $((kept + 1))", b"43\r\n")
        # The shell ignores its stop signal, and yet takes none of its long grace.
        saves = (
            b"trap 'sleep 0.2; echo sa\\ved; exit' TERM; echo u\\p; while :; do sleep 0.05; done"
        )
        type_in(stream, b'sh -c "' + saves + b'"', b"up\r\n")
        kube.cancel(job)
        assert b"saved\r\n" in output_of(stream)
    kube.wait(job, "cancelled")
    assert "its input was cut short" in kube.wait(fed, "failed")["attempts"][0]["detail"]
    assert kube.log(job).startswith(b"30 100\nname? ada\n")
    assert kube.log(job).count(b"earlier\n") == 1


@needs_root
def test_piped_input_arrives_whole_or_its_job_fails(kube):
    kube.kubelets.add_node("a")
    kube.start()
    whole, cut, later = (kube.submit("sha256sum", image=IMAGE, interactive=True) for _ in range(3))
    data = os.urandom(3_000_000) + b"\r\n\x04\x03"
    with attach(kube, whole) as stream:  # a client that loses its link goes on where it was
        send_all(stream, data[:1_000_000], end=False)
        eventually(lambda: "input_taken" in stream.receive().json())
    with pytest.raises(errors.Rejected, match="comes from another command"):
        attach(kube, whole, source="another").receive()
    with attach(kube, whole) as stream:
        send_all(stream, data[stream.receive().json()["input_offset"] :])
        assert list(stream)[-1].json() == {"input_ended": True}
    assert kube.wait(whole)["status"] == "completed"
    assert kube.log(whole).split()[0].decode() == hashlib.sha256(data).hexdigest()

    early = kube.submit("head", "-n1", image=IMAGE, interactive=True)
    with attach(kube, early) as stream:
        stream.send(Channel.INPUT, b"one\ntwo\n")
        assert (kube.wait(early)["status"], kube.log(early)) == ("completed", b"one\n")

    with attach(kube, cut) as stream:
        begin_input(kube, cut, stream)
        kube.kill()
    eventually(lambda: kube.pods(cut)[0]["status"]["phase"] == "Succeeded")
    kube.start()
    ended = kube.wait(cut)
    assert ended["status"] == "failed"
    assert "its input was cut short, since the server stopped" in ended["attempts"][0]["detail"]
    with attach(kube, later) as stream:  # its input had not begun
        send_all(stream, b"")
        assert kube.wait(later)["status"] == "completed"
    eventually(lambda: {path.suffix for path in (kube.home / "logs").iterdir()} == {".log"})


@needs_root
def test_a_detached_terminal_ends_when_it_is_idle_and_not_while_it_computes_or_is_watched(kube):
    kube.kubelets.add_node("a")
    kube.start()
    kube.limits(detached_idle_timeout="2s", cpu_job_max_concurrent=None)

    def submit(*command):
        return kube.submit(*command, image=IMAGE, interactive=True, terminal=[24, 80])

    watched = submit(*SHELL)
    with attach(kube, watched):
        works = "while sleep 0.1; do i=0; until [ $((i += 1)) = 30000 ]; do :; done; done"
        busy = submit("sh", "-c", works)
        kube.running_pod(busy)
        ended = kube.wait(submit(*SHELL), "cancelled")
        assert "stopped after 2s detached and idle" in ended["attempts"][0]["detail"]
        assert [kube.job(job)["status"] for job in (watched, busy)] == ["running", "running"]
        assert all("deletionTimestamp" not in kube.pods(j)[0]["metadata"] for j in (watched, busy))


def test_an_image_without_a_shell_still_has_exec_and_ports(kube):
    kube.kubelets.add_node("a")
    kube.start()
    job = listening_job(kube, image=IMAGE, env={"PATH": "/nowhere"})
    assert execute(kube, job, "/bin/echo", "hi") == (b"hi\n", b"", {"exit_code": 0})
    assert execute(kube, job, "echo")[2] == {"exit_code": 127, "error": "command not found: echo"}
    with forward_stream(kube, job) as stream:
        assert echoes(stream)


def test_a_forward_carries_bytes_both_ways_and_holds_back_a_flood(kube):
    kube.kubelets.add_node("a")
    kube.start()
    job = listening_job(kube, image=IMAGE)
    assert output_of(forward_stream(kube, job, probe=True)) == b""
    data = os.urandom(3_000_000)
    with forward_stream(kube, job) as stream:
        threading.Thread(target=send_all, args=(stream, data)).start()
        assert output_of(stream) == data  # the job's last word would need a half-closed connection
    frames = list(forward_stream(kube, job, b"where"))
    assert frames == [(Channel.OUTPUT, b"127.0.0.1"), (Channel.EOF, b"")]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(errors.NotListening, match="of its Pod's localhost"):
            forward_stream(kube, job, port=unused.getsockname()[1])

    server = psutil.Process(kube.server.pid)
    before = server.memory_info().rss
    with forward_stream(kube, job, b"flood"), forward_stream(kube, job) as other:
        assert all(echoes(other) for _ in range(300))
        assert server.memory_info().rss - before < 20 * 2**20


@needs_root
def test_on_the_nodes_network_a_forward_reaches_only_the_jobs_own_ports(kube, tmp_path):
    kube.kubelets.add_node("a")
    (template := tmp_path / "template.yaml").write_text("spec: {hostNetwork: true}")
    flags = ("--pod-template", template)
    path, label = f"/api/v1/namespaces/{NAMESPACE}", "pod-security.kubernetes.io/enforce"
    kube.plane.call("PATCH", path, {"metadata": {"labels": {label: "privileged"}}})
    try:
        kube.start(*flags)
        job = listening_job(kube, image=IMAGE)
    finally:
        kube.plane.call("PATCH", path, {"metadata": {"labels": {label: "baseline"}}})
    with forward_stream(kube, job) as stream:
        assert echoes(stream)
    refusal = pytest.raises(errors.Forbidden, match="a process that is not the job's")
    with socket.create_server(("127.0.0.1", 0)) as foreign, refusal:
        forward_stream(kube, job, port=foreign.getsockname()[1])


@needs_root
def test_a_role_without_the_optional_rights_runs_jobs_and_says_what_it_lacks(kube):
    kube.kubelets.add_node("a")
    remedy = "cannot get resource .pods/{}.*applying deploy/rbac.yaml again"
    with role_of_the_last_release(kube.plane):
        kube.start()
        assert "may not get and create pods/attach, pods/exec, pods/port" in kube.server_output
        job = listening_job(kube, image=IMAGE)
        with pytest.raises(errors.Rejected, match=remedy.format("exec")):
            execute(kube, job, "true")
        with pytest.raises(errors.Rejected, match=remedy.format("portforward")):
            forward_stream(kube, job)
        shell = kube.submit(*SHELL, image=IMAGE, interactive=True, terminal=[24, 80])
        (attempt,) = kube.wait(shell, "failed")["attempts"]
        assert attempt["outcome"] == "launch_failed"
        assert "deploy/rbac.yaml" in attempt["detail"]
