"""The Python SDK, against real servers."""

import os
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest

import dibs
from dibs import Client, Status
from dibs.client import sdk
from dibs.client.sdk.job import LONGEST_LINE, lines_of
from dibs.model.errors import error_from_wire
from dibs.model.submission import JobOptions
from tests.support.lab import GATED, ROOT

PAGE = (ROOT / "docs/guides/sdk.md").read_text()
OPTIONS = (ROOT / "docs/reference/options.md").read_text()


@pytest.fixture
def enter(monkeypatch):
    """Gives this process a lab's environment and directory."""

    def enter(lab):
        os.environ.clear()
        os.environ.update(lab.env)
        monkeypatch.chdir(lab.work)
        return Client()

    with patch.dict(os.environ):
        yield enter


@pytest.fixture
def client(shared, enter):
    return enter(shared)


def python(lab, program):
    return lab.dibs("-c", program, program=[sys.executable]).stdout


def test_the_examples_on_the_page_run(shared):
    shown = python(shared, "".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)))
    assert "loss 0.25\n{'lr': '0.1'} exit code 1\n" in shown


def test_every_public_name_exists_and_is_on_the_page():
    assert dibs.__all__ == [*sdk.__all__, "__version__"]
    assert all(getattr(dibs, name) is getattr(sdk, name) for name in sdk.__all__)
    assert not hasattr(dibs, "Connection")
    members = [n for kind in (Client, dibs.Job, dibs.Group) for n in dir(kind) if n[0] != "_"]
    names = [*sdk.__all__, *members, *dibs.Why.__annotations__]
    assert [name for name in names if not re.search(rf"`{name}[`(]", PAGE)] == []
    assert [name for name in dibs.SubmitOptions.__annotations__ if f"`{name}`" not in OPTIONS] == []
    assert dibs.SubmitOptions.__annotations__.keys() <= set(JobOptions.__struct_fields__)


def test_importing_loads_nothing_and_the_sdk_loads_no_server_code(idle):
    show = "print(*{'.'.join(name.split('.')[:2]) for name in sys.modules})"
    program = f"import sys, dibs; {show}; dibs.Client(); {show}"
    before, after = (set(line.split()) for line in python(idle, program).splitlines())
    assert {name for name in before if name.startswith("dibs")} == {"dibs"}
    ours = {name for name in after if name.startswith("dibs.")}
    assert ours == {"dibs.client", "dibs.home", "dibs.model"}
    assert not after & {"click", "msgspec", "sqlalchemy", "litestar", "httpx"}
    assert not idle.home.exists()


def test_a_job_gets_the_callers_surroundings_and_its_options(client, shared):
    (shared.work / "sub").mkdir()
    os.environ["INHERITED"] = "caf\udce9"
    script = 'echo "$INHERITED $SET $CUDA_VISIBLE_DEVICES $0"; pwd; umask'
    before = os.umask(0o027)
    try:
        job = client.submit(
            ["sh", "-c", script, shared.work / "a b"],
            gpus="v100:2",
            name="all options",
            cwd="sub",
            env={"SET": "1"},
            time_limit=timedelta(hours=2),
            stop_signal=signal.SIGINT,
            queue=None,
        )
    finally:
        os.umask(before)
    assert (job.wait(check=True).status, job.exit_code, job.error) == ("completed", 0, None)
    first = f"caf\ufffd 1 2,3 {shared.work}/a b\n"
    assert list(job.logs()) == [first, f"{shared.work}/sub\n", "0027\n"]
    assert shared.log(job.id).startswith(b"caf\xe9")
    assert list(job.logs(tail=1)) == ["0027\n"]
    stored = shared.job(job.id)
    assert (stored["time_limit"], stored["stop_signal"]) == (7200, "SIGINT")
    assert client.job("all options") == client.job(job.id[:7]) == job


def test_a_waiting_job_says_why_times_out_and_is_cancelled(client, shared):
    holder = client.submit(["sh", "-c", GATED, "holder", "0"], gpus=4)
    job = client.submit(["true"], gpus=1, name="waits")
    why = job.why()
    assert (job.status, job.done, job.name) == (Status.PENDING, False, "waits")
    assert (why.reason, why.position, why.blockers) == (shared.reason(job.id), 1, (holder.id,))
    assert client.jobs(status=[Status.PENDING, "running"]) == [job, holder]
    assert client.jobs(limit=1) == client.jobs(status="pending") == [job]
    with pytest.raises(dibs.WaitTimeout, match="it is pending"):
        job.wait(0)
    with pytest.raises(dibs.Rejected):
        client.submit(["true"], gpus=1, no_wait=True)
    with pytest.raises(dibs.WrongState):
        holder.retry()
    job.cancel()
    job.cancel()
    with pytest.raises(dibs.JobFailed, match="cancelled"):
        job.wait(check=True)
    shared.open_gate("holder")
    holder.wait().cancel()
    assert (holder.status, holder.why().reason) == ("completed", None)


def test_following_covers_every_attempt_and_a_failure_can_be_retried(client, shared):
    script = 'echo "attempt $DIBS_ATTEMPT"; until [ -e seen ]; do sleep .02; done; exit ${CODE:-3}'
    job = client.submit(script, shell=True, retries=1)
    lines = job.logs(follow=True)
    assert next(lines) == "attempt 1\n"
    shared.open_gate("seen")
    assert list(lines) == ["attempt 2\n"]
    assert (job.wait().status, job.exit_code, job.error) == ("failed", 3, "exit code 3")
    assert list(job.logs(attempt=1, follow=True)) == ["attempt 1\n"]
    again = job.retry(env={"CODE": "0"})
    assert (again != job, again.wait("1m").status) == (True, "completed")


def test_a_sweep_is_waited_for_followed_and_its_failures_retried(client, shared):
    script = 'echo {lr} {index}; test {lr} = 0.001 -o -n "$MENDED"'
    scan = client.sweep(
        script, {"lr": [1e-3, "a 'b"]}, array=range(0, 6, 5), shell=True, name="scan"
    )
    strict, lenient = (client.submit(["true"], **{how: scan}) for how in ("after", "after_any"))
    with pytest.raises(dibs.JobFailed, match="2 completed, 2 failed"):
        scan.wait(check=True)
    assert (scan.name, scan.done, scan.counts[Status.FAILED]) == ("scan", True, 2)
    assert (strict.wait().status, lenient.wait().status) == ("cancelled", "completed")
    first = scan.jobs()
    assert [next(job.logs()) for job in first] == ["0.001 0\n", "0.001 5\n", "a 'b 0\n", "a 'b 5\n"]
    assert scan.jobs(status="failed") == first[2:]
    assert first[3].values == {"lr": "a 'b", "index": "5"}

    for _ in range(2):
        scan.retry(failed=True, env={"MENDED": "1"}, idempotency_key="once")
    now = client.group("scan").wait(check=True).jobs()
    assert (len(now), set(now) & set(first)) == (4, set(first[:2]))
    with pytest.raises(dibs.WrongState):
        scan.retry()
    with pytest.raises(dibs.NotFound, match="is a job"):
        client.group(strict.id)


def test_a_group_that_waits_for_its_hour_times_out_and_is_cancelled(client, shared):
    noon = (datetime.now(UTC) + timedelta(days=9)).replace(hour=12, minute=0, second=0)
    noon = noon.replace(microsecond=0)
    group = client.sweep(["true"], array=[3, 1], at=noon, window="22:00-07:00", timezone="+09:00")
    naive = client.submit(["true"], at=noon.replace(tzinfo=None), timezone="Asia/Tokyo")
    later = client.submit(["true"], at=timedelta(hours=1), after=[group, naive.id])
    stored = [shared.job(job.id) for job in (group.jobs()[0], naive, later)]
    starts = [datetime.fromisoformat(job["not_before"]) for job in stored]
    assert starts[:2] == [noon, noon - timedelta(hours=9)]
    assert timedelta(minutes=50) < starts[2] - datetime.now(UTC) < timedelta(minutes=61)
    assert (stored[0]["window"], stored[2]["after"]) == ("22:00-07:00", [group.id, naive.id])
    free = client.submit(["true"], after="none", at="none", window="none")
    assert free.wait().status == "completed"
    with pytest.raises(dibs.WaitTimeout, match=f"group {group.id} after 0s: it is pending"):
        group.wait(0)
    for handle in (group, group, naive):
        handle.cancel()
    assert (group.status, later.wait().status) == ("cancelled", "cancelled")
    with pytest.raises(dibs.WrongState):
        group.retry(failed=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs values"),
        ({"values": [1, 2]}, "needs values"),
        ({"values": {"lr": "0.1"}}, "must be a list"),
        ({"values": {"lr": []}}, "no values"),
        ({"values": {"rl": [1]}}, "nowhere in the command"),
        ({"array": 5}, "like range"),
        ({"array": range(0)}, "like range"),
        ({"array": range(10**9)}, "may hold"),
    ],
)
def test_a_bad_sweep_names_its_cause(client, options, cause):
    with pytest.raises(dibs.Invalid, match=cause):
        client.sweep(["echo", "{lr}"], **options)


@pytest.mark.parametrize(
    ("command", "options", "error", "cause"),
    [
        ("python train.py", {}, dibs.Invalid, "list of words"),
        (["a", "b"], {"shell": True}, dibs.Invalid, "one string"),
        ([], {}, dibs.Invalid, "empty"),
        (["sleep", 1], {}, dibs.Invalid, r"command\[1\]"),
        (["echo", "\ud800"], {}, dibs.Invalid, "command holds text"),
        (["true"], {"gpu": 1}, dibs.Invalid, "did you mean 'gpus'"),
        (["true"], {"gpus": 1.5}, dibs.Invalid, "gpus"),
        (["true"], {"devices": {0}}, dibs.Invalid, "devices cannot take a value of type set"),
        (["true"], {"time_limit": float("nan")}, dibs.Invalid, "time_limit must be a finite"),
        (["true"], {"env": {"BIG": "x" * 2**20}}, dibs.Invalid, "1 MiB"),
        (["true"], {"idempotency_key": "a\r\nb"}, dibs.Invalid, "idempotency_key"),
        (["true"], {"gpus": 64}, dibs.Rejected, "64"),
    ],
)
def test_a_bad_submission_names_its_cause_and_leaves_no_job(client, command, options, error, cause):
    before = client.jobs()
    with pytest.raises(error, match=cause):
        client.submit(command, **options)
    assert client.jobs() == before


def test_other_mistakes_have_their_types(client):
    with pytest.raises(dibs.NotFound):
        client.job("no/such job")
    with pytest.raises(dibs.Invalid, match="no status 'done'"):
        client.jobs(status="done")
    with pytest.raises(dibs.Invalid, match="the URL must look like"):
        Client("lab:8000")
    with pytest.raises(dibs.Unavailable, match="cannot reach"):
        Client(f"unix://{os.getcwd()}/nobody.sock").jobs()
    assert type(error_from_wire("error", "a fault")) is dibs.DibsError


def test_a_submission_whose_reply_is_lost_is_one_job(client, shared):
    keys, path = [], str(shared.folder / "lossy.sock")

    def relay(listener):
        for passes_reply in (False, True):
            with listener.accept()[0] as caller, socket.socket(socket.AF_UNIX) as server:
                stream = caller.makefile("rb")
                request = b"".join(iter(stream.readline, b"\r\n")) + b"\r\n"
                request += stream.read(int(re.search(rb"Content-Length: (\d+)", request)[1]))
                stream.close()
                keys.append(re.search(rb"Idempotency-Key: (\w+)", request)[1])
                server.connect(str(shared.home / "dibs.sock"))
                server.sendall(request.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
                reply = b"".join(iter(lambda: server.recv(2**16), b""))
                caller.sendall(reply * passes_reply)

    before = client.jobs()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        job = Client(f"unix://{path}").submit(["true"])
    assert client.jobs() == [job, *before]
    assert keys == [keys[0]] * 2
    client.job(job.id).wait()


def test_threads_that_share_a_client_and_a_key_make_one_job(client):
    with ThreadPoolExecutor(4) as pool:
        (job,) = set(pool.map(lambda _: client.submit(["true"], idempotency_key="k"), range(8)))
    with pytest.raises(dibs.Invalid, match="Idempotency-Key"):
        client.submit(["false"], idempotency_key="k")
    job.wait()


def test_it_starts_a_personal_server_and_follows_across_its_restart(idle, enter, caplog):
    client = enter(idle)
    job = client.submit("echo one; until [ -e go ]; do sleep .02; done; echo two", shell=True)
    assert "started a personal server" in caplog.text
    lines = job.logs(follow=True)
    assert next(lines) == "one\n"
    idle.dibs("server", "stop")
    with pytest.raises(dibs.WaitTimeout, match="the server is away"):
        job.wait(0)
    idle.open_gate("go")
    assert client.jobs() == [job]
    assert (list(lines), job.wait().status) == (["two\n"], "completed")


def test_tokens_go_only_to_their_servers_and_roles_hold(team, enter):
    ada, guest = team.add_user("ada"), team.add_user("guest", "viewer")
    job = enter(ada).submit(["true"])
    assert Client(team.url).jobs() == [job]
    with pytest.raises(dibs.Unauthenticated, match="needs a token"):
        Client(team.url.replace("127.0.0.1", "localhost")).jobs()
    visitor = Client(team.url, token=guest.token)
    assert (visitor.jobs(), guest.token in repr(visitor)) == ([], False)
    with pytest.raises(dibs.Forbidden):
        visitor.job(job.id)


def test_lines_are_whole_across_chunks_and_bounded():
    chunks = [b"caf\xc3", b"\xa9\r\n1%\r2", b"%\r\n\n", b"end\xff"]
    assert list(lines_of(chunks)) == ["café\r\n", "1%\r", "2%\r\n", "\n", "end\ufffd"]
    pieces = list(lines_of([b"x" * 2**18] * 12))
    assert (sum(map(len, pieces)), max(map(len, pieces)) < 2 * LONGEST_LINE) == (3 * 2**20, True)
