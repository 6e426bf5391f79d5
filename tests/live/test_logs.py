import psutil
import pytest

from tests.support.lab import eventually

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
    job_id = lab.shell("truncate -s 5G /proc/$$/fd/1; printf '\\nthe\\nend\\n'")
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
    job_id = lab.shell("echo one; until [ -e gate ]; do sleep 0.02; done; echo two", gpus=1)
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


def test_following_goes_on_after_a_job_has_emptied_its_own_log(shared):
    script = "seq 99; until [ -e emptied ]; do sleep 0.02; done; echo warning > /dev/stderr"
    follower = shared.popen("run", "--shell", script)
    eventually(lambda: follower.stdout.readline() == "99\n")
    shared.open_gate("emptied")
    assert follower.stdout.read() == "warning\n"
