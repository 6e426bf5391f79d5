import os
import sys

import psutil
import pytest

from dibs.node.keeper.logs.log import BEGUN_ANEW
from tests.support.disks import counted_to
from tests.support.lab import eventually
from tests.support.workers import join

GIB = 2**30


def test_any_bytes_come_back_as_they_were_written(shared):
    written = bytes(range(256)) * 4000 + b"10%\r20%\r"
    (shared.work / "bytes").write_bytes(written)
    job_id = shared.shell("head -c 999 bytes; tail -c +1000 bytes >&2")
    assert shared.dibs("logs", "-f", job_id, text=False).stdout == written
    assert shared.dibs("logs", job_id, text=False).stdout == written


@pytest.mark.parametrize(
    ("written", "lines", "tail"),
    [
        ("a\\nb\\nc\\n", 2, b"b\nc\n"),
        ("a\\nb\\nc", 2, b"b\nc"),
        ("a\\nb\\n", 9, b"a\nb\n"),
        ("a\\n\\n\\n", 2, b"\n\n"),
        ("a\\n", 0, b""),
        ("", 3, b""),
    ],
)
def test_a_tail_is_the_last_lines(shared, written, lines, tail):
    job_id = shared.wait(shared.submit("printf", written))["job_id"]
    assert shared.log(job_id, tail=lines) == tail


def test_a_tail_is_right_across_blocks(shared):
    job_id = shared.wait(shared.submit("seq", 300_000))["job_id"]
    assert shared.log(job_id, tail=123_456).split() == [b"%d" % n for n in range(176_545, 300_001)]


def test_a_five_gigabyte_log_is_tailed_and_streamed_in_constant_memory(lab):
    hole = f"truncate -s 5G {lab.home}/logs/$DIBS_JOB_ID.1.log"
    job_id = lab.shell(f"{hole}; printf '\\nthe\\nend\\n'")
    lab.wait(job_id)
    server = psutil.Process(lab.server.pid)
    read_before, memory_before = server.io_counters().read_chars, server.memory_info().rss
    assert lab.dibs("logs", "--tail", "2", job_id).stdout == "the\nend\n"
    assert lab.log(job_id, tail=3).endswith(b"\0\nthe\nend\n")
    text = lab.get(f"/api/cloud/jobs/{job_id}/logs")
    assert (text["truncated"], text["logs"][-4:]) == (True, "end\n")
    assert server.io_counters().read_chars - read_before < GIB / 10

    for route in (f"/api/v1/jobs/{job_id}/logs", f"/api/cloud/jobs/{job_id}/logs/stream"):
        with lab.http.stream("GET", route) as reply:
            received = 0
            for chunk in reply.iter_bytes():
                if (received := received + len(chunk)) > GIB / 2:
                    break
            assert server.memory_info().rss - memory_before < GIB / 8
    assert lab.dibs("logs", "--tail", "1", job_id).stdout == "end\n"


def test_following_waits_for_the_start_and_outlives_a_restart_without_a_gap_or_a_repeat(lab):
    lab.gated("first", gpus=4)
    job_id = lab.shell("echo one; until [ -e gate ]; do sleep 0.1; done; echo two", gpus=1)
    follower = lab.popen("logs", "-f", job_id)
    assert "waits at position 1" in follower.stderr.readline()
    lab.open_gate("first")
    assert follower.stdout.readline() == "one\n"
    lab.kill()
    lab.open_gate()
    eventually(lambda: "away" in follower.stderr.readline())
    lab.start()
    assert (follower.stdout.read(), follower.wait(30)) == ("two\n", 0)


def test_the_event_stream_keeps_the_clients_rules(shared):
    job_id = shared.submit("printf", "a\\n\\n10%%\\r20%%\\r\\nsaw event: done\\n\\377é")
    reply = shared.http.get(f"/api/cloud/jobs/{job_id}/logs/stream")
    assert reply.headers["content-type"].startswith("text/event-stream")
    lines = ["a", "", "10%", "20%", "saw event:\tdone", "\ufffdé"]
    assert (
        reply.text == "".join(f"data: {x}\n\n" for x in lines) + "event: done\ndata: completed\n\n"
    )


@pytest.mark.parametrize(
    "warn",
    [
        "echo warn > /dev/stderr",
        "echo warn > /dev/stdout",
        "echo warn > /proc/self/fd/1",
        "echo warn | tee /dev/stderr > /dev/null",
        "truncate -s 0 /dev/stdout 2> /dev/null; echo warn",
        "echo warn 1<> /dev/stdout",
        "exec 3>&1 >&- 2>&-; exec >&3; echo warn",
    ],
)
def test_nothing_that_a_job_does_to_its_streams_harms_its_log(shared, warn):
    job_id = shared.shell(f"seq 1000; {warn}; echo done")
    whole = counted_to(1000) + b"warn\ndone\n"
    assert shared.log(job_id, follow=True) == whole
    assert shared.log(job_id) == whole


def test_a_job_that_makes_its_output_non_blocking_does_not_break_its_next_step(shared):
    first = "import os; os.set_blocking(1, False); print('first')"
    script = f'{sys.executable} -c "{first}"; until [ -e seen ]; do sleep 0.1; done; seq 500000'
    job_id = shared.shell(script)
    eventually(lambda: shared.log(job_id))
    shared.open_gate("seen")
    assert shared.output(job_id).encode() == b"first\n" + counted_to(500_000)


def test_a_job_that_floods_its_log_is_stopped_at_its_time_limit(shared):
    job = shared.wait(shared.submit("yes", time_limit=0.05))
    assert job["attempts"][0]["outcome"] == "timed_out"
    shared.call("DELETE", f"/api/v1/jobs/{job['job_id']}")


def test_following_goes_on_after_someone_has_emptied_the_log(shared):
    job_id = shared.shell("seq 99; until [ -e emptied ]; do sleep 0.1; done; echo more")
    follower = shared.popen("logs", "-f", job_id)
    eventually(lambda: follower.stdout.readline() == "99\n")
    (shared.home / "logs" / f"{job_id}.1.log").write_bytes(b"")
    shared.open_gate("emptied")
    assert follower.stdout.read() == BEGUN_ANEW.decode() + "more\n"


def test_a_log_that_is_missing_is_an_error_and_an_empty_one_is_not(lab):
    join(lab, "w")
    for target in ("local", "worker"):
        loud, silent = (lab.submit(*words, target=target) for words in (["echo", "x"], ["true"]))
        assert (lab.output(loud), lab.output(silent)) == ("x\n", "")
        (path := lab.home / "logs" / f"{loud}.1.log").unlink()
        for flags in ((), ("-f",)):
            assert str(path) in lab.dibs("logs", *flags, loud, code=1).stderr
        for route in (f"/api/cloud/jobs/{loud}/logs", f"/api/cloud/jobs/{loud}/logs/stream"):
            assert "is missing" in lab.get(route, expect=404)["detail"]


def test_nothing_stays_of_a_deleted_job(shared):
    ran = shared.wait(shared.submit("echo", "x", nodes=2))["job_id"]
    never_ran = shared.cancel(shared.submit("true", at="+1h"))["job_id"]
    logs = shared.home / "logs"
    # As a restore, a Pod and a launch that was taken back leave them.
    for name in (f"{ran}.1.log.old", f"{ran}.1.log.mark", f"{ran}.2.log", f"{never_ran}.1.log"):
        (logs / name).write_text("secret")
    shared.dibs("delete", ran, never_ran)
    eventually(lambda: not [*logs.glob(f"{ran}*"), *logs.glob(f"{never_ran}*")])


def test_a_worker_that_returns_with_a_shorter_log_does_not_shorten_the_servers(lab):
    worker = join(lab, "w")
    job_id = lab.shell("seq 5000; until [ -e gate ]; do sleep 0.1; done", target="worker")
    eventually(lambda: lab.log(job_id) == counted_to(5000))
    worker.kill()
    (log,) = worker.home.glob("workers/*/logs/*.log")
    os.truncate(log, 4096)
    lab.open_gate()
    worker.start()
    assert lab.output(job_id).encode() == counted_to(5000)


@pytest.mark.parametrize("agent_is_up", [True, False])
def test_the_servers_log_goes_on_after_someone_has_emptied_the_workers(lab, agent_is_up):
    worker = join(lab, "w")
    job_id = lab.shell(
        "seq 5000; until [ -e gate ]; do sleep 0.1; done; echo more", target="worker"
    )
    eventually(lambda: lab.log(job_id) == counted_to(5000))
    (log,) = worker.home.glob("workers/*/logs/*.log")
    if not agent_is_up:
        worker.kill()
    os.truncate(log, 0)
    lab.open_gate()
    if not agent_is_up:
        worker.start()
    assert lab.output(job_id).encode() == counted_to(5000) + BEGUN_ANEW + b"more\n"
