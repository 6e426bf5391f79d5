"""A keystroke, a forward, a snapshot and a fetch, on loopback through a server and a worker.

.venv/bin/python benchmarks/interactive.py [--tls] [echo] [forward] [stall] [snapshot] [fetch]

`forward` needs ssh and sshd, and `fetch` needs 10 GB in TMPDIR.
"""

import os
import pty
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import psutil
from harness import DIBS, Figure, Server, private_server, report

from dibs.home import Home
from dibs.server.certificate import keep_own_certificate

KEYSTROKES, GAPS, RUNS = 500, 150, 3
FORWARD_SECONDS, FETCHED_BYTES, FILES = 2, 5 * 10**9, 10_000
STALLED_READERS = 4
SLACK = 1.25  # two measures of a hand-over on a quiet machine can differ by so much
MIB = 2**20

# After a "d" it sends without end. Otherwise it takes all that comes, and then answers.
SOURCE_AND_SINK = """
import socket, sys, threading
def serve(connection, block=bytearray(2**20)):
    with connection:
        if connection.recv(1) == b"d":
            while True: connection.sendall(block)
        while connection.recv_into(bytearray(2**18)): pass
        connection.sendall(b".")
threading.excepthook = lambda _: None
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(f"http://localhost:{sys.argv[1]}/", flush=True)
while True: threading.Thread(target=serve, args=(listener.accept()[0],)).start()
"""
# No two of its blocks are alike, so nothing can be saved by storing them by content.
WRITE_CHECKPOINT = """
import os, sys
block = os.urandom(10**6 - 8)
with open("checkpoint", "wb") as file:
    for n in range(int(sys.argv[1]) // 10**6): file.write(n.to_bytes(8) + block)
"""


class Site:
    """A server, its worker, and a client that comes in over TCP with a token."""

    def __init__(self, server: Server) -> None:
        self.server, self.call = server, server.connection.call
        info, token = self.call("GET", "/api/v1/server"), self.call("POST", "/api/v1/tokens")
        self.env = server.env | {
            "DIBS_URL": info["url"],
            "DIBS_TOKEN": token["token"],
            "DIBS_FINGERPRINT": info["fingerprint"] or "",
            "DIBS_HOME": f"{server.folder}/client",
            "XDG_CACHE_HOME": f"{server.folder}/cache",
        }

    def dibs(self, *words: str, cwd: Path) -> str:
        done = subprocess.run([DIBS, *words], env=self.env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def git_tree(self, name: str, files: int) -> Path:
        for number in range(files):
            path = self.server.folder / name / f"package{number // 100}" / f"module{number}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"NUMBER = {number}\n" * 200)
        for words in (["init", "-q"], ["add", "."]):
            subprocess.run(["git", *words], cwd=self.server.folder / name, check=True)
        return self.server.folder / name

    def memory(self) -> float:
        return psutil.Process(self.server.pid).memory_info().rss / MIB

    def hand_over_gap(self) -> float:
        """Returns the median ms from one short job's start to the next, on the worker's one GPU."""
        return median(later - earlier for earlier, later in pairwise(self._times("{stamp}"))) * 1000

    def lone_hand_over(self) -> float:
        """Returns the median ms from a job's end to the next one's start, if each runs a while.

        A transfer that pauses for hand-overs is then at full speed when each one begins.
        """
        gaps = list(pairwise(self._times("{stamp}; sleep 0.06; {stamp}")))[1::2]
        return median(start - end for end, start in gaps) * 1000

    def _times(self, line: str) -> list[float]:
        """Runs many jobs of a shell's line in turn, and returns the time of each `{stamp}`."""
        descriptor, stamps = tempfile.mkstemp(dir=self.server.folder)
        os.close(descriptor)
        command = ["bash", "-c", line.format(stamp=f"echo $EPOCHREALTIME >>{stamps}")]
        jobs = [{"command": command, "gpus": 1, "target": "worker"}] * GAPS
        last = self.call("POST", "/api/v1/batches", {"jobs": jobs})["job_ids"][-1]
        assert self.server.connection.get(f"/api/v1/jobs/{last}/wait")["status"] == "completed"
        return list(map(float, Path(stamps).read_text().split()))


@contextmanager
def running(command: list[str], **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def site_with_worker(tls: bool) -> Iterator[Site]:
    with tempfile.TemporaryDirectory() as folder:
        pem = keep_own_certificate(Home(folder), ["127.0.0.1"])
        flags = [f"--tls-cert={pem}", f"--tls-key={pem}"] if tls else []
        with private_server("a100:1", *flags) as server:
            site, form = Site(server), {"name": "w", "worker_type": "persistent"}
            joining = shlex.split(site.call("POST", "/api/v1/workers", form)["connection_command"])
            command = [DIBS, *joining[1:], "--persistent", "--simulate-gpus=a100:1"]
            env = site.env | {"DIBS_HOME": f"{server.folder}/worker"}
            with running(command, env=env, stderr=subprocess.DEVNULL) as agent:
                while not site.call("GET", "/api/v1/workers", query={"status": "idle"})["workers"]:
                    assert agent.poll() is None, "the worker has exited"
                    time.sleep(0.05)
                try:
                    yield site
                finally:
                    site.call("POST", "/api/v1/cancel", {"all": True})


@contextmanager
def forwarded(site: Site) -> Iterator[tuple[int, int]]:
    """Gives the port of a job on the worker, and the local port of `dibs forward` to it."""
    command = [sys.executable, "-c", SOURCE_AND_SINK, "{port}"]
    body = {"command": command, "port": True, "target": "worker"}
    job = site.call("POST", "/api/v1/jobs", body)["job_id"]
    with running([DIBS, "forward", job], env=site.env, stdout=subprocess.PIPE) as forward:
        local, remote = re.search(rb":(\d+)/.* port (\d+)", forward.stdout.readline()).groups()
        yield int(remote), int(local)
    site.call("POST", f"/api/v1/jobs/{job}/cancel")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return trial.getsockname()[1]


def await_listener(process: subprocess.Popen, port: int) -> None:
    while not any(c.laddr.port == port for c in psutil.Process(process.pid).net_connections()):
        assert process.poll() is None, f"{process.args[0]} has exited"
        time.sleep(0.05)


@contextmanager
def ssh_tunnel(folder: Path, remote: int) -> Iterator[int]:
    """Gives the local port of `ssh -L`, through an sshd that knows only a key made here."""
    key, port, local = folder / "key", free_port(), free_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "known").write_text(f"[127.0.0.1]:{port} {key.with_suffix('.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\n"
        "AuthenticationMethods publickey\nStrictModes no\nPidFile none\nLogLevel ERROR\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # sshd's service would make it
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "this needs sshd, of the package openssh-server"
    with running([program, "-De", "-f", f"{folder}/sshd_config"]) as sshd:
        await_listener(sshd, port)
        options = ["-F", "none", "-i", str(key), "-o", f"UserKnownHostsFile={folder}/known"]
        tunnel = ["-NL", f"127.0.0.1:{local}:127.0.0.1:{remote}", "-p", str(port), "127.0.0.1"]
        with running(["ssh", "-o", "IdentityAgent=none", *options, *tunnel]) as ssh:
            await_listener(ssh, local)
            yield local


def download(port: int) -> float:
    """Returns MB/s."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"d")
        connection.recv(1)
        began, total, block = time.perf_counter(), 0, bytearray(MIB)
        while (took := time.perf_counter() - began) < FORWARD_SECONDS:
            size = connection.recv_into(block)
            assert size, "the download was cut short"
            total += size
    return total / 1e6 / took


def upload(port: int) -> float:
    """Returns MB/s, up to the job's answer that it has all of it."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        began, total, block = time.perf_counter(), 0, bytes(MIB)
        while time.perf_counter() - began < FORWARD_SECONDS:
            connection.sendall(block)
            total += MIB
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b"."
    return total / 1e6 / (time.perf_counter() - began)


def seconds_of(work: Callable[..., object], *arguments: object, **options: object) -> float:
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def keystroke_delays(site: Site) -> list[float]:
    """Returns the ms from each key on the terminal of `dibs run -i` to the job's echo of it."""
    terminal, far = pty.openpty()
    line = "stty raw -echo; echo ready; exec cat"
    command = [DIBS, "run", "-i", "-t", "worker", "-n", "echo", "--cwd=/", "--shell", line]
    with running(command, env=site.env, stdin=far, stdout=far, stderr=far):
        os.close(far)
        shown, delays = b"", []
        while b"ready" not in shown:
            shown += os.read(terminal, 4096)
        for _ in range(KEYSTROKES):
            time.sleep(0.005)
            began = time.perf_counter()
            os.write(terminal, b"x")
            while b"x" not in os.read(terminal, 4096):
                pass
            delays.append((time.perf_counter() - began) * 1000)
        site.call("POST", "/api/v1/cancel", {"all": True})
    os.close(terminal)
    return delays


def echo(site: Site) -> list[Figure]:
    delays = keystroke_delays(site)
    return [
        Figure("a keystroke's echo, median", median(delays), "ms", at_most=5),
        Figure("a keystroke's echo, 99th percentile", quantiles(delays, n=100)[-1], "ms"),
    ]


def forward(site: Site) -> list[Figure]:
    figures = []
    with forwarded(site) as (remote, local), ssh_tunnel(site.server.folder, remote) as by_ssh:
        for name, carry in (("from the job", download), ("to the job", upload)):
            runs = [(carry(local), carry(by_ssh)) for _ in range(RUNS)]
            ours, theirs = map(median, zip(*runs, strict=True))
            figures += [
                Figure(f"a forward, {name}", ours, "MB/s"),
                Figure(f"ssh -L, {name}", theirs, "MB/s"),
                Figure(f"a forward against ssh -L, {name}", ours / theirs, "times", at_least=0.25),
            ]
    return figures


def stall(site: Site) -> list[Figure]:
    with forwarded(site) as (_, local):
        site.hand_over_gap()  # the first jobs make the server load and cache what it needs
        quiet, before = site.hand_over_gap(), site.memory()
        readers = [socket.create_connection(("127.0.0.1", local)) for _ in range(STALLED_READERS)]
        for reader in readers:
            reader.sendall(b"d")
        time.sleep(5)
        grown, gap = site.memory() - before, site.hand_over_gap()
        for reader in readers:
            reader.close()
    return [
        Figure("the hand-over gap on the worker, with no stream", quiet, "ms"),
        Figure(f"that, with {STALLED_READERS} stalled readers", gap, "ms", at_most=SLACK * quiet),
        Figure("the server's memory grows for each of them by", grown / len(readers), "MiB", 4),
    ]


def snapshot(site: Site) -> list[Figure]:
    tree = site.git_tree("tree", FILES)
    time.sleep(3)  # a file that has only just been written cannot be known unchanged by its time
    submit = ["submit", "--snapshot", "-t", "worker", "--at", "+1h", "--", "true"]
    first, *later = (seconds_of(site.dibs, *submit, cwd=tree) for _ in range(1 + RUNS))
    site.call("POST", "/api/v1/cancel", {"all": True})
    return [
        Figure(f"submitting a tree of {FILES:,} files", first, "s"),
        Figure("submitting it again, unchanged", median(later), "s", at_most=1),
    ]


def fetch(site: Site) -> list[Figure]:
    tree = site.git_tree("training", 1)
    command = [sys.executable, "-c", WRITE_CHECKPOINT, str(FETCHED_BYTES)]
    site.dibs("run", "--snapshot", "-t", "worker", "-n", "training", "--", *command, cwd=tree)
    os.sync()
    site.hand_over_gap()
    quiet, lone_quiet, before = site.hand_over_gap(), site.lone_hand_over(), site.memory()
    took: list[float] = []
    fetching = threading.Thread(
        target=lambda: took.append(seconds_of(site.dibs, "fetch", "training", cwd=tree))
    )
    fetching.start()
    time.sleep(2)
    peak, gap, lone = site.memory(), site.hand_over_gap(), site.lone_hand_over()
    assert fetching.is_alive(), "the fetch ended before the hand-overs did"
    while fetching.is_alive():
        peak = max(peak, site.memory())
        fetching.join(0.1)
    assert (tree / "checkpoint").stat().st_size == FETCHED_BYTES
    return [
        Figure(f"fetching {FETCHED_BYTES / 1e9:g} GB", FETCHED_BYTES / 1e6 / took[0], "MB/s"),
        Figure("the server's memory grows meanwhile by at most", peak - before, "MiB", at_most=10),
        Figure("the hand-over gap on the worker, before the fetch", quiet, "ms"),
        Figure("that, during the fetch", gap, "ms", at_most=SLACK * quiet),
        Figure("a hand-over between longer jobs, before the fetch", lone_quiet, "ms"),
        Figure("that, during the fetch", lone, "ms", at_most=SLACK * lone_quiet),
    ]


def main() -> int:
    parts = {part.__name__: part for part in (echo, forward, stall, snapshot, fetch)}
    chosen = [word for word in sys.argv[1:] if word != "--tls"] or list(parts)
    if not parts.keys() >= set(chosen):
        sys.exit(__doc__)
    with site_with_worker("--tls" in sys.argv) as site:
        return max([report(parts[name](site)) for name in chosen])


if __name__ == "__main__":
    sys.exit(main())
