"""A job's terminal, driven through a real one, on the server's machine and on a distant worker."""

import os
import shutil
import signal
import sys
import termios

import httpx
import psutil
import pytest

from tests.support.lab import eventually, is_alive, read_pid
from tests.support.network import Network
from tests.support.terminals import DETACH, UserTerminal
from tests.support.workers import join

PYTHON = [sys.executable, "-S"]
DEBUGGED = "answer = 6 * 7\nbreakpoint()\nraise SystemExit(answer)\n"
# It draws its frame only when its size changes, and asks its terminal a question at the start.
FULL_SCREEN = r"""
import curses, os
def main(screen):
    os.write(1, b"\x1b[6n\x1b[?1000h")
    keys, key = "", curses.KEY_RESIZE
    while key != ord("q"):
        if key == curses.KEY_RESIZE:
            rows, columns = screen.getmaxyx()
            screen.clear()
            screen.addstr(rows - 2, columns - 20, f"corner {rows}x{columns}")
        elif key == ord("!"):
            os.write(1, b"\x1b[m" * 800_000)
        else:
            keys += chr(key)
        screen.addstr(2, 0, f"keys [{keys}]")
        key = screen.getch()
curses.wrapper(main)
"""
BUSY = f"{sys.executable} -Sc 'import time\nwhile sum(range(500_000)): time.sleep(0.1)'"


def job_named(lab, name):
    return lab.get("/api/v1/lookup", job=name)["job_id"]


@pytest.fixture(params=["local", "worker"])
def site(request, idle_team, needs):
    """A server that can be revived, and flags that put a job here, or in another namespace."""
    lab = idle_team
    if request.param == "local":
        lab.start()
        lab.revive = lab.restart
        lab.flags = ["--target", "local"]
        yield lab
        return
    needs(os.geteuid() == 0 and shutil.which("ip"), "root and ip")
    with Network("server", "far") as (hub, far):
        lab.start(program=hub.dibs).post("/api/v1/users", {"name": "ada"})
        lab.revive = lambda: lab.restart("--host", "0.0.0.0", program=hub.dibs)
        url = f"https://{hub.address}:{httpx.URL(lab.revive().url).port}"
        lab.env["DIBS_FINGERPRINT"] = lab.get("/api/v1/server")["fingerprint"]
        join(lab, "far", url=url, program=far.dibs)
        lab.flags = ["--target", "worker"]
        yield lab


def test_a_debugger_and_a_full_screen_program_come_through_a_kill_of_the_server(site):
    (site.work / "bug.py").write_text(DEBUGGED)
    run = ("run", "-i", "-g", 1, *site.flags)
    pdb = UserTerminal(site, *run, "-n", "pdb", "--", *PYTHON, "bug.py")
    screen = UserTerminal(site, *run, "-n", "screen", "--", *PYTHON, "-c", FULL_SCREEN)
    pdb.shows("Ctrl-\\ and then d detaches", "(Pdb)").type("p answer + 100\r").shows("142")
    screen.shows("corner 24x100").type("a").shows("keys [a]").resize(30, 90)
    screen.shows("corner 30x90")
    assert b"\x1b[6n" in screen.raw
    screen.type(DETACH).ends().shows("detached from", "unless it is idle for 2h")
    assert screen.raw.rindex(b"\x1b[?1049l") > screen.raw.rindex(b"corner")
    assert b"\x1b[?1000l" in screen.raw

    site.kill()
    pdb.shows("the server is away").type("p answer + 200\r")
    site.revive()
    pdb.shows("connected again", "242")
    assert (pdb.raw.count(b"142"), pdb.raw.count(b"242")) == (1, 1)
    pdb.type("c\r").ends(42)

    screen = UserTerminal(site, "attach", "screen", size=(30, 90))
    screen.shows("corner 30x90", "keys [a]")
    assert (b"\x1b[6n" in screen.raw, b"\x1b[?1000h" in screen.raw) == (False, True)
    # Now its drawing is pushed out of all that the keeper has kept.
    screen.type("!b").shows("keys [ab]").type(DETACH).ends()
    screen = UserTerminal(site, "attach", "screen", size=(30, 90))
    screen.shows("corner 30x90", "keys [ab]")
    assert b"\x1b[?1049h" in screen.raw
    screen.type("q").ends()
    assert b"(Pdb) " in site.log(job_named(site, "pdb"))

    booked = UserTerminal(site, "book", "--for", "1h", "--enter", "--devices", 1, *site.flags)
    booked.shows("GPU 1").type("echo $TERM-$CUDA_VISIBLE_DEVICES; exit\r")
    booked.shows("xterm-256color-1").ends()
    assert (b"you are back on" in booked.raw) == ("worker" in site.flags)
    eventually(lambda: not site.get("/api/v1/jobs", status="running")["jobs"])


def test_a_shell_controls_its_jobs_keeps_passwords_out_of_files_and_stops_at_once(shared):
    shell = UserTerminal(shared, "run", "-i", "-g", 1, "--grace", "10m", size=(40, 100))
    shell.shows("attached").type("echo $TERM $(stty size) $0\r").shows("256color 40 100 /bin/bash")
    shell.type("sh -c 'echo $$ > a; exec sleep 600'\r")
    first = read_pid(shared.work / "a")
    shell.type("\x1a").shows("Stopped").type("sh -c 'echo $$ > b; exec sleep 600'\r")
    second = read_pid(shared.work / "b")
    shell.type("\x03")
    eventually(lambda: not is_alive(second))
    shell.type("read -sp word$((1+1)) w; echo got ${#w}\r").shows("word2").type("hunter22\r")
    shell.shows("got 8")
    saver = "import signal as s, sys; s.signal(15, lambda *_: sys.exit('SAVED'.lower())); "
    saver += "print(9**3); s.pause()"
    shell.type(f'{sys.executable} -Sc "{saver}"\r').shows("729")

    shared.cancel(job := job_named(shared, "shell"))
    shell.ends(129).shows("saved", "was cancelled")
    assert not is_alive(first)
    assert b"got 8" in shared.log(job)
    files = [path for path in shared.folder.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter22" in path.read_bytes()] == []
    assert not list(shared.home.glob("run/*.sock"))


def test_a_stalled_attacher_holds_up_neither_the_job_nor_another(shared):
    script = "read _; head -c 12000000 /dev/zero | tr '\\0' '\\r'; echo done; read _"
    job = shared.shell(script, interactive=True, terminal=[24, 80])
    stalled, other = (UserTerminal(shared, "attach", job) for _ in range(2))
    stalled.shows("attached").is_reading.clear()
    other.shows("attached").type("\r").shows("done")
    stalled.is_reading.set()
    stalled.shows("done")
    assert b"bytes of output were skipped" in stalled.raw

    other.process.send_signal(signal.SIGTERM)
    other.ends(143).shows("goes on")
    stalled.type("\r").ends()
    assert len(shared.log(job)) > 12_000_000


def test_a_job_that_ends_at_once_is_shown_and_one_that_waits_is_cancelled_by_ctrl_c(shared):
    line = r"test -t 1 && printf '\033[?1049h\033[6nhi\n'; exit 3"
    quick = UserTerminal(shared, "run", "-i", "-n", "quick", "--", "sh", "-c", line)
    waiting = UserTerminal(shared, "run", "-i", "--at", "+1h", "-n", "later")
    waiting.shows("waits")
    left = UserTerminal(shared, "attach", "later").shows("waits")
    left.type(DETACH).ends().shows("stays in the queue")
    assert quick.ends(3).raw.count(b"hi\r") == 1
    logs = UserTerminal(shared, "logs", job_named(shared, "quick")).ends()
    assert (b"\x1b[?1049hhi\r" in logs.raw, b"\x1b[?1049l" in logs.raw) == (True, True)
    waiting.type("\x03").ends(130)
    assert shared.status(job_named(shared, "later")) == "cancelled"


def test_ctrl_c_cancels_a_job_that_counts_as_running_but_cannot_be_reached_yet(shared):
    (worker := join(shared, "frozen")).agent.send_signal(signal.SIGSTOP)
    early = UserTerminal(shared, "run", "-i", "-t", "worker")
    eventually(lambda: termios.tcgetattr(early.slave) != early.modes)
    early.type("\x03").shows("cancelling")
    worker.agent.send_signal(signal.SIGCONT)
    early.ends(130)
    worker.kill()


def test_a_dead_keeper_ends_the_job_for_good_and_its_last_words_are_logged(shared):
    script = "trap 'echo bye; exit' TERM; echo $PPID > keeper; while :; do sleep 0.1; done"
    shell = UserTerminal(shared, "run", "-i", "--", "sh", "-c", script).shows("attached")
    keeper = psutil.Process(read_pid(shared.work / "keeper"))
    shared.wait(shared.submit("true"))  # which leaves a spare keeper
    spawner = keeper.parent()
    spawner.suspend()  # so that the server's clean-up comes first, and the spawner's second
    try:
        keeper.kill()
        eventually(lambda: "its keeper is gone" in shared.server_output)
    finally:
        spawner.resume()
    shell.ends(1).shows("bye", "its keeper was killed", "not started again")


def test_its_user_is_warned_before_an_eviction_and_before_the_time_limit(lab):
    lab.limits(preemption=True, cpu_job_max_concurrent=None, detached_idle_timeout="1.5s")
    idle, busy, printing = (
        lab.shell(script, interactive=True, terminal=[24, 80])
        for script in ("read _", BUSY, "while sleep 0.2; do echo; done")
    )
    shell = UserTerminal(lab, "run", "-i", "-g", 4, "--grace", "3s", "--time-limit", "4m")
    shell.shows("reaches its time limit in 3m")
    assert "after 1.5s detached and idle" in lab.wait(idle, "cancelled")["error_message"]
    urgent = lab.submit("true", gpus=4, priority=50)
    shell.shows("will be stopped in 3s").type("echo still $((1+1))\r").shows("still 2")
    shell.ends(129).shows("was evicted", "not started again")
    assert lab.wait(urgent)["status"] == "completed"
    assert (lab.status(busy), lab.status(printing)) == ("running", "running")
