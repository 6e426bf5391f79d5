"""Input that is piped into `dibs run`."""

import os
import random
import signal
import subprocess

import pytest

from tests.support.lab import eventually, read_pid
from tests.support.terminals import UserTerminal
from tests.support.workers import join

BYTES = random.Random(1).randbytes(9 * 2**20)
PIPED = {"stdin": subprocess.PIPE, "text": False}


def job_named(lab, name):
    def found():
        return lab.get("/api/v1/lookup", expect=(200, 404), job=name).get("job_id")

    return eventually(found)


def test_bytes_come_through_unchanged_a_wait_and_kills_of_the_server_and_the_agent(team):
    worker, first = join(team, "w"), team.gated()
    (team.work / "in").write_bytes(BYTES)
    # It takes a part, and then no more, so that input is on its way at each hop when that is cut.
    part = "dd bs=1000 count=1500 iflag=fullblock status=none"
    script = f"for g in a b; do {part}; until [ -e $g ]; do sleep 0.1; done; done; cat"
    with open(team.work / "in") as source, open(team.work / "out", "wb") as sink:
        options = ("-i", "-n", "cat", "-t", "worker", "--after", first, "--shell", script)
        run = team.popen("run", *options, stdin=source, stdout=sink)
        assert any("waits" in line for line in run.stderr)
        team.open_gate()
        eventually(lambda: (team.work / "out").stat().st_size == 1_500_000)
        assert source.buffer.raw.tell() < len(BYTES)  # it reads no faster than the job does
        team.restart().open_gate("a")
        eventually(lambda: (team.work / "out").stat().st_size == 3_000_000)
        worker.kill()
        worker.start()
        team.open_gate("b")
        assert run.wait() == 0
    assert (team.work / "out").read_bytes() == BYTES


@pytest.mark.parametrize("victim", ["client", "terminated client", "keeper"])
def test_a_death_in_mid_input_is_no_end_of_file(shared, victim):
    folder = shared.work / victim
    folder.mkdir()
    script = "trap '' TERM; echo $PPID > keeper; cat; touch whole"
    options = ("-i", "-n", victim, "--grace", "0.5s", "--shell", script)
    run = shared.popen("run", *options, cwd=folder, **PIPED)
    os.write(run.stdin.fileno(), b"half\n")
    assert run.stdout.readline() == b"half\n"
    job = job_named(shared, victim)
    if victim == "keeper":
        os.kill(read_pid(folder / "keeper"), signal.SIGKILL)
    elif victim == "client":
        run.kill()
        assert "from another command" in shared.dibs("attach", job, input="x", code=1).stderr
        assert shared.status(job) == "running"
        shared.cancel(job)
    else:
        run.terminate()
    assert shared.wait(job)["status"] == ("failed" if victim == "keeper" else "cancelled")
    assert not (folder / "whole").exists()


def test_a_terminal_whose_output_goes_to_a_pipe_gives_lines_and_changes_no_byte(shared):
    mixed = UserTerminal(shared, "run", "-i", "--", "cat", stdout=subprocess.PIPE)
    mixed.type("one\r\x04").ends()
    assert mixed.process.stdout.read() == b"one\n"


def test_input_that_would_be_ignored_earns_a_remark_and_is_left_alone(shared):
    read_end, write_end = os.pipe()
    assert "piped" not in shared.dibs("submit", "--", "true", stdin=read_end).stderr
    os.write(write_end, b"data")
    for command in ("run", "submit"):
        assert shared.dibs(command, "--", "cat", stdin=read_end).stderr.count("piped in") == 1
    assert "run -i" in shared.dibs("submit", "-i", "--", "cat", stdin=read_end, code=2).stderr
    assert os.read(read_end, 9) == b"data"
    for end in (read_end, write_end):
        os.close(end)


def test_only_rank_0_of_a_gang_gets_the_input(shared):
    options = ("--nodes", 2, "-g", "1", "-n", "gang")
    join(shared, "second")
    assert shared.dibs("run", "-i", *options, "--", "wc", "-c", input="abc").stdout == "3\n"
    assert shared.log(job_named(shared, "gang"), rank=1) == b"0\n"
