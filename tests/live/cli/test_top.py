"""`dibs top`, on a pseudo-terminal whose screen pyte keeps."""

import fcntl
import os
import select
import signal
import struct
import termios

import psutil
import pyte
import pytest

from dibs.cli.top import layout
from dibs.cli.top.data import fetch_data
from tests.support.fakes.nvml import FakeNvml, card
from tests.support.lab import Lab, eventually

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b\n漢字"
GIVEN_BACK = b"\x1b[?25h\x1b[?1049l"


class Top:
    def __init__(self, lab, *flags, columns=100, lines=30):
        self._near, self._far = os.openpty()
        self.screen, self.written = pyte.Screen(columns, lines), b""
        self._stream, self._modes = pyte.ByteStream(self.screen), termios.tcgetattr(self._far)
        self._set_size(columns, lines)
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self._far)
        how = {"env": {"TERM": "xterm", "PYTHONUTF8": 1}, "process_group": 0}
        self.process = lab.popen("top", "--interval", "0.1", *flags, **how, **ends)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self._near)
        os.close(self._far)

    def shows(self, *words, without=None):
        def shown():
            self._read()
            text = "\n".join(self.screen.display)
            return all(w in text for w in words) and not (without and without in text) and text

        try:
            return eventually(shown)
        except AssertionError:
            pytest.fail("\n".join([f"no {words} on:", *self.screen.display]))

    def press(self, keys):
        os.write(self._near, keys.encode())

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        self._set_size(columns, lines)
        self.process.send_signal(signal.SIGWINCH)

    def has_given_back(self):
        self._read()
        return self.written.endswith(GIVEN_BACK) and termios.tcgetattr(self._far) == self._modes

    def _read(self):
        while select.select([self._near], [], [], 0)[0]:
            self.written += (data := os.read(self._near, 2**16))
            self._stream.feed(data)

    def _set_size(self, columns, lines):
        fcntl.ioctl(self._far, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))


@pytest.fixture(scope="module")
def busy(tmp_path_factory, new_shared_database):
    """Of 24 GPUs one works, one is held and idle, and one is lost; 30 jobs wait."""
    lab = Lab(tmp_path_factory.mktemp("busy"), db=new_shared_database())
    nvml = FakeNvml(lab.folder / "nvml.json")
    cards = [card(bus=bus, busy=87 * (bus == 0)) for bus in range(24)]
    nvml.set(*cards[:23], cards[23] | {"error": "GPU_IS_LOST"})
    try:
        lab.start(gpus=None, program=nvml.program, env={"FAKE_NVML_SECONDS": 0.5})
        lab.limits(local_job_max_concurrent=2, cancel_settle_seconds=0)
        lab.works = lab.submit("sleep", 600, devices=[0], name="works")
        lab.idles = lab.submit("sleep", 600, devices=[1], name=HOSTILE)
        eventually(lambda: lab.job(lab.idles)["gpu_use"][0]["idle_seconds"], "an idle GPU")
        filled = [each | {"used": 40 * 2**30} for each in cards[:2]]
        nvml.set(*filled, *cards[2:23], cards[23] | {"error": "GPU_IS_LOST"})
        waiting = [{"command": ["true"], "gpus": 1, "name": f"waits-{n}"} for n in range(30)]
        lab.post("/api/v1/batches", {"jobs": waiting})
        eventually(lambda: lab.job(lab.idles)["gpu_use"][0]["memory_used"], "its memory")
        yield lab
    finally:
        lab.close()


def test_a_pipe_gets_everything_once_and_no_escape(busy):
    shown = busy.dibs("top", "--idle-after", "0.1").stdout
    assert shown.startswith("1 GPU held but idle, 1 GPU faulty, 21 of 24 GPUs free, 2 running, 30")
    rows = {line.split()[0]: " ".join(line.split()) for line in shown.splitlines() if line}
    assert rows["0"].startswith(f"0 running {busy.works}")
    assert "works 87% 40/80Gi H100" in rows["0"]
    assert rows["1"].startswith(f"1 IDLE {busy.idles}")
    assert ("waits-29" in shown, "at most 2 GPU jobs at a time" in shown) == (True, True)
    assert shown.replace("\n", "").isprintable()
    looked = busy.json("top", "--idle-after", "1h")
    assert (len(looked["waiting"]), [gpu["idle"] for gpu in looked["gpus"]]) == (30, [False] * 24)


def test_every_page_fits_every_size_and_accounts_for_every_row(busy, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    snapshot = fetch_data(busy.get, 0.1)
    for width in (9, 30, 60, 80, 200):
        for height in (0, 1, 3, 7, 12, 22, 70):
            pages = [layout.page(snapshot, name, 5, width, height)[0] for name in layout.PAGES]
            for lines in (overview := layout.overview(snapshot, width, height), *pages):
                assert len(lines) <= max(height, 2 * (lines is not overview))
                assert all(
                    len(line) + line.count("漢") + line.count("字") <= width for line in lines
                )
            if width >= 60 and height >= 12:
                text = "\n".join(overview)
                left = 30 - text.count("waits-")
                assert "waits-0" in text
                assert (f"and {left} more waiting job" in text) == bool(left)


@pytest.mark.parametrize("size", [5, 400])
def test_a_sweep_is_one_row_and_hides_no_job_behind_it(busy, size):
    sweep = {"command": ["true"], "gpus": 1, "array": f"1-{size}"}
    group = busy.post("/api/v1/jobs", sweep)["group_id"]
    behind = busy.submit("true", gpus=1)
    *_, folded, last = layout.whole(fetch_data(busy.get, 60))
    busy.post("/api/v1/cancel", {"jobs": [group, behind]})
    assert (folded.split()[:2], last.split()[0]) == ([group, f"x{size}"], behind)


def test_on_a_terminal_it_scrolls_follows_the_size_and_gives_the_terminal_back(busy):
    with Top(busy, "--idle-after", "0.1") as top:
        top.shows("1 GPU held but idle", "1# 1! 21. 1x", "at most 2 GPU jobs", "q: quit")
        top.press("\t")
        top.shows("works", "IDLE", r"\x1b]0;title", without="WAITING")
        top.press("\t\t\t\x1b[F")
        top.shows("waits-29", without="waits-0 ")
        top.press("\t")
        top.resize(120, 70)
        top.shows("waits-0 ", "waits-29", "87% ████·", "GPU is lost")
        assert (top.screen.title, top.screen.display[-1][:7]) == ("", "q: quit")

        top.process.send_signal(signal.SIGTSTP)
        eventually(lambda: psutil.Process(top.process.pid).status() == psutil.STATUS_STOPPED)
        assert top.has_given_back()
        top.process.send_signal(signal.SIGCONT)
        eventually(lambda: not top.has_given_back())
        top.press("q")
        eventually(top.has_given_back)
        assert top.process.wait(30) == 0


def test_it_outlasts_its_server_and_a_signal_ends_it_in_good_order(lab):
    with Top(lab) as top:
        top.shows("4 of 4 GPUs free (simulated)", "No jobs run or wait")
        job_id = lab.submit("sleep", 600, gpus=1)
        top.shows("3 of 4 GPUs free", job_id)
        lab.stop()
        top.shows("The server is away", job_id)
        lab.start()
        top.shows(job_id, without="The server is away")
        lab.server.send_signal(signal.SIGSTOP)
        top.process.terminate()
        eventually(top.has_given_back)
        assert top.process.wait(30) == 128 + signal.SIGTERM
