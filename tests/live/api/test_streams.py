"""Streams through a real server and a real worker, with a forward as their kind."""

import json
import os
import random
import re
import socket
import threading
from contextlib import suppress
from itertools import count

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from dibs.client.streams.stream import open_stream
from dibs.control.services.streams.service import MOST_STREAMS_PER_USER
from dibs.model import errors
from dibs.model.frames import MAX_FRAME_BYTES, STREAM_PATH, Channel
from tests.support.lab import AS_DAEMON, eventually
from tests.support.listeners import (
    PYTHON,
    connection_of,
    echoes,
    forward_stream,
    listening_job,
    output_of,
)
from tests.support.ports import spare_port
from tests.support.team import team_lab
from tests.support.workers import Worker, join

TARGETS = ("local", "worker")
_numbers = count()


@pytest.fixture(scope="module")
def lab(new_shared_database):
    """A team's server with a worker, and a listening job of ada's on each."""
    with team_lab(new_shared_database()) as lab:
        lab.start()
        lab.ada, lab.worker = lab.add_user("ada"), join(lab, "w", "--shared-fs", "--label", "is=w")
        lab.jobs = {target: listening_job(lab.ada, target=target) for target in TARGETS}
        yield lab


def someone(lab, role="researcher"):
    return lab.add_user(f"{role}{next(_numbers)}", role)


def dial(lab, **headers):
    url = lab.url.replace("http", "ws") + STREAM_PATH
    return connect(url, additional_headers=headers, proxy=None, max_size=None)


@pytest.mark.parametrize("target", TARGETS)
def test_bytes_pass_both_ways_in_order_and_each_way_ends_by_itself(lab, target):
    data = random.Random(1).randbytes(MAX_FRAME_BYTES)
    stream = forward_stream(lab.ada, lab.jobs[target])

    def send():
        for size in range(0, MAX_FRAME_BYTES + 1, 4096):
            stream.send(Channel.INPUT, data[:size])
        stream.send(Channel.EOF)

    threading.Thread(target=send).start()
    sent = b"".join(data[:size] for size in range(0, MAX_FRAME_BYTES + 1, 4096))
    assert output_of(stream) == sent + b"."


def test_a_refusal_names_its_cause(lab):
    ada, job = lab.ada, lab.jobs["worker"]
    waiting, ended = ada.submit("true", at="+1h"), ada.wait(ada.submit("true"))["job_id"]
    without_port = ada.gated()
    for who, asked, kind, words in [
        (ada, {"job": "nothing"}, errors.NotFound, "no job"),
        (ada, {"job": None}, errors.Invalid, "needs a job"),
        (ada, {"job": waiting}, errors.WrongState, "it is pending"),
        (ada, {"job": ended}, errors.WrongState, "it is completed"),
        (ada, {"job": job, "rank": 1}, errors.NotFound, "no rank 1"),
        (ada, {"job": job, "rank": -1}, errors.NotFound, "no rank -1"),
        (ada, {"job": job, "port": 0}, errors.Malformed, "port"),
        (ada, {"job": job, "kind": "other"}, errors.Malformed, "other"),
        (ada, {"job": job, "session": "s" * 2**20}, errors.TooLarge, "larger than"),
        (ada, {"job": job, "port": spare_port()}, errors.NotListening, "does not listen"),
        (ada, {"job": without_port}, errors.Invalid, "--port"),
        (someone(lab), {"job": job}, errors.Forbidden, "its owner or an admin"),
        (someone(lab, "lead"), {"job": job}, errors.Forbidden, "its owner or an admin"),
        (lab.holding("dibs_unknown"), {"job": job}, errors.Unauthenticated, "does not know"),
        (lab.holding(lab.worker.token), {"job": job}, errors.Unauthenticated, "a worker's token"),
        (lab.holding(None), {"job": job}, errors.Unauthenticated, "needs a token"),
    ]:
        with pytest.raises(kind, match=words):
            forward_stream(who, **asked)
    ada.cancel(waiting), ada.cancel(without_port)


def test_a_page_that_has_only_a_sessions_cookie_opens_none(lab):
    reply = lab.holding(lab.ada.token).http.post("/api/v1/session")
    cookie = reply.headers["set-cookie"].partition(";")[0]
    with pytest.raises(InvalidStatus, match="401"):
        dial(lab, Cookie=cookie, Origin="http://localhost:6006").__enter__()
    with dial(lab, **{"Cookie": cookie, "X-CSRF-Token": reply.json()["csrf_token"]}) as websocket:
        assert websocket.response.status_code == 101


@pytest.mark.parametrize(
    "message", [b"", bytes([Channel.ERROR]) + b"{}", b"\x63", bytes(MAX_FRAME_BYTES + 2)], ids=len
)
def test_what_is_no_frame_ends_the_stream_with_an_error(lab, message):
    with dial(lab, Authorization=f"Bearer {lab.ada.token}") as websocket:
        websocket.send(json.dumps({"job": lab.jobs["worker"], "request": {"kind": "forward"}}))
        assert [websocket.recv()[0] for _ in range(2)] == [Channel.OPENED, Channel.CONTROL]
        websocket.send(message)
        (last,) = websocket
    assert json.loads(last[1:])["code"] in ("malformed", "too_large")


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_jobs_own_listeners_are_reached(lab, target):
    ada, job = lab.ada, lab.jobs[target]
    neighbour = listening_job(ada, "::1", target=target)
    for port in (int(lab.url.rpartition(":")[2]), ada.job(neighbour)["port"]):
        for probe in (False, True):
            with pytest.raises(errors.Forbidden, match="not the job's"):
                forward_stream(ada, job, port=port, probe=probe)
    # Another process listens on the same port, at the address that one would try first.
    with socket.create_server(("127.0.0.1", ada.job(neighbour)["port"])) as rival:
        assert output_of(forward_stream(ada, neighbour, b"where")) == b"::1"
        rival.setblocking(False)
        with pytest.raises(BlockingIOError):
            rival.accept()
    ada.cancel(neighbour)


def test_a_listener_on_any_address_or_on_one_is_reached(lab):
    for address, reached in [("0.0.0.0", "127.0.0.1"), ("::", "::1"), ("127.0.0.9", "127.0.0.9")]:
        job = listening_job(lab.ada, address, target="local")
        assert output_of(forward_stream(lab.ada, job, b"where")).decode() == reached
        lab.ada.cancel(job)


def test_each_rank_has_a_port_of_its_own(lab):
    job = listening_job(lab.ada, nodes=2)
    ports = [int(re.search(rb":(\d+)/", lab.log(job, rank=rank))[1]) for rank in (0, 1)]
    for rank in (0, 1):
        assert output_of(forward_stream(lab.ada, job, b"where", rank)) == b"127.0.0.1"
        with pytest.raises(errors.Forbidden, match="not the job's"):
            forward_stream(lab.ada, job, rank=rank, port=ports[1 - rank])
    lab.ada.cancel(job)


def test_a_forward_is_audited_once_and_a_refusal_is_no_use(lab):
    admin, job = someone(lab, "admin"), lab.jobs["worker"]
    for session in ("one", "one", "one", "two", None, None):
        forward_stream(admin, job, session=session).close()
    with pytest.raises(errors.NotFound):
        forward_stream(admin, job, rank=5)
    entries = lab.get("/api/v1/audit", actor=admin.name)["entries"]
    detail = f"of ada: port {lab.job(job)['port']} on w"
    found = [(each["action"], each["target"], each["detail"]) for each in entries]
    assert found == [("job.forward", f"job {job}", detail)] * 4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("change", ["revoked", {"disabled": True}, {"role": "lead"}], ids=str)
def test_a_stream_ends_with_the_rights_that_opened_it(lab, target, change):
    admin, job = someone(lab, "admin"), lab.jobs[target]
    with forward_stream(admin, job) as stream, forward_stream(lab.ada, job) as other:
        assert echoes(stream)
        if change == "revoked":
            (token,) = (t for t in admin.get("/api/v1/tokens")["tokens"] if t["user"] == admin.name)
            lab.call("DELETE", f"/api/v1/tokens/{token['id']}")
        else:
            lab.call("PATCH", f"/api/v1/users/{admin.name}", change)
        with pytest.raises(errors.Unauthenticated, match="the stream was ended"):
            echoes(stream)
        assert echoes(other)


def test_a_silent_stream_ends_when_its_token_expires(lab):
    brief = lab.holding(lab.ada.post("/api/v1/tokens", {"expires_in": "3s"})["token"])
    with pytest.raises(errors.Unauthenticated, match="expired"):
        output_of(forward_stream(brief, lab.jobs["local"]))


def test_an_owner_who_may_no_longer_submit_may_not_enter(lab):
    person = someone(lab)
    job = listening_job(person, target="local")
    lab.call("PATCH", f"/api/v1/users/{person.name}", {"role": "viewer"})
    with pytest.raises(errors.Forbidden, match="viewer"):
        forward_stream(person, job)
    lab.cancel(job)


def test_the_port_and_the_commands_are_shown_to_those_who_may_use_them(lab):
    job = lab.jobs["worker"]
    for person in (lab.ada, someone(lab, "admin")):
        shown = person.job(job)
        assert f":{shown['port']}/".encode() in lab.log(job)
        lines = {"exec": f"dibs exec -i {job}", "forward": f"dibs forward {job}"}
        assert shown["commands"] == lines
    assert f"dibs forward {job}" in lab.ada.dibs("show", job).stdout
    shown = someone(lab, "lead").job(job)
    assert (shown["port"], shown["commands"]) == (None, {})


@pytest.mark.parametrize("target", TARGETS)
def test_stalled_streams_cost_little_memory_and_hold_up_nothing_else(lab, target):
    ada, job = lab.ada, lab.jobs[target]
    hops = [psutil.Process(each.pid) for each in (lab.server, lab.worker.agent)]
    assert output_of(forward_stream(ada, job, b"where"))
    before = [hop.memory_info().rss for hop in hops]
    unread, unheard = forward_stream(ada, job, b"flood"), forward_stream(ada, job, b"stall")
    other, sent = forward_stream(ada, job), []
    assert echoes(other)

    def push():
        with suppress(errors.DibsError):
            while len(sent) < 1000 and unheard.opened:
                sent.append(unheard.send(Channel.INPUT, bytes(MAX_FRAME_BYTES)))

    threading.Thread(target=push, daemon=True).start()
    for _ in range(20):
        assert ada.output(ada.submit("echo", "on", target=target)) == "on\n"
        assert echoes(other)
    grown = [hop.memory_info().rss - rss for hop, rss in zip(hops, before, strict=True)]
    assert max(grown) < 24 * 2**20
    assert len(sent) < 200  # the kernel's buffers take most of these
    assert sum(len(unread.receive().data) for _ in range(100)) > 2**20
    unheard.opened.clear()
    for stream in (unread, unheard, other):
        stream.close()


def test_connections_that_a_job_does_not_take_hold_up_nobody(lab):
    never_accepts = (
        "import socket, sys, time; at = '127.0.0.1', int(sys.argv[1]); "
        "s = socket.create_server(at, backlog=0); c = socket.create_connection(at); "
        "print('full', flush=True); time.sleep(600)"
    )
    job = lab.ada.submit(PYTHON, "-Sc", never_accepts, "{port}", port=True, target="local")
    eventually(lambda: lab.log(job))
    # More than the server has threads.
    waiting = [open_stream(connection_of(lab.ada), {"kind": "forward"}, job) for _ in range(33)]
    assert lab.log(job) == b"full\n"
    assert output_of(forward_stream(lab.ada, lab.jobs["local"], b"where"))
    for stream in waiting:
        with stream, pytest.raises(TimeoutError):
            stream.receive(0)
    lab.ada.cancel(job)


def test_an_owner_starts_nothing_new_as_an_account_that_is_no_longer_theirs(lab, needs):
    needs(os.geteuid() == 0, "root, to become another account")
    lab.folder.chmod(0o777)
    person = lab.add_user("fay", unix_user="bin")
    job = listening_job(person, target="local")
    request = {"kind": "exec", "command": ["true"]}
    open_stream(connection_of(person), request, job).close()
    lab.call("PATCH", "/api/v1/users/fay", {"unix_user": "sys"})
    with pytest.raises(errors.Forbidden, match="runs as bin, which is no longer"):
        open_stream(connection_of(person), request, job)
    lab.cancel(job)


def test_one_user_can_hold_only_so_many(lab):
    person = someone(lab)
    handshake = (
        f"GET {STREAM_PATH} HTTP/1.1\r\nHost: h\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        f"Sec-WebSocket-Key: {'A' * 22}==\r\nSec-WebSocket-Version: 13\r\n"
        f"Authorization: Bearer {person.token}\r\n\r\n"
    )
    address = "127.0.0.1", int(lab.url.rpartition(":")[2])
    held = [socket.create_connection(address) for _ in range(MOST_STREAMS_PER_USER)]
    for each in held:
        each.sendall(handshake.encode())
        assert b" 101 " in each.recv(1000)
    with pytest.raises(errors.TooManyTries):
        forward_stream(person, "nothing")
    forward_stream(lab.ada, lab.jobs["local"]).close()

    def has_room():
        with pytest.raises((errors.TooManyTries, errors.NotFound)) as raised:
            forward_stream(person, "nothing")
        return raised.type is errors.NotFound

    for each in held:
        each.close()
    eventually(has_room)


def test_an_admin_gains_no_account_that_distrusts_them_and_a_lost_worker_is_named(lab, needs):
    needs(os.geteuid() == 0, "root, to become another account")
    lab.folder.chmod(0o777)
    dan, eve = lab.add_user("dan", unix_user="daemon"), someone(lab, "admin")
    at_home = listening_job(dan, target="local")
    stream = forward_stream(eve, at_home)
    flags = "--persistent", "--shared-fs", "--label", "is=d"
    worker = Worker(lab, "d", *flags, program=AS_DAEMON, gpus=None).start()
    job = listening_job(dan, target="worker", label={"is": "d"})
    # With dan's account on the server's machine, she could submit to that worker as him.
    with pytest.raises(errors.Forbidden, match=f"does not trust {eve.name}"):
        output_of(stream)
    for each in (job, at_home):
        with pytest.raises(errors.Forbidden, match=f"does not trust {eve.name}"):
            forward_stream(eve, each)
        assert eve.job(each)["commands"] == {}
    forward_stream(eve, lab.jobs["local"]).close()
    stream = forward_stream(dan, job)
    assert echoes(stream)
    worker.kill()
    with pytest.raises(errors.Unavailable, match="the worker d was lost"):
        output_of(stream)
    with pytest.raises(errors.Unavailable, match="the worker d is not connected"):
        forward_stream(dan, job)
    lab.call("DELETE", f"/api/v1/workers/{worker.id}", params={"force": True})
