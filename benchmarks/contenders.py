"""Each queue that `peers.py` measures, with two slots, in a private folder."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from harness import DIBS, Server, private_server

import dibs

Command = list[str]

TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dibs-tools"
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def install() -> None:
    needed = ("tsp", "slurmctld", "slurmd", "sbatch", "munged", "tmux", "ip")
    if not all(map(shutil.which, needed)):
        sys.exit(
            "first, on a machine whose policy-rc.d keeps services from starting: apt-get install "
            "--no-install-recommends task-spooler slurmctld slurmd slurm-client munge tmux iproute2"
        )
    if not (TOOLS / "pueue").exists():
        if not shutil.which("micromamba"):
            sys.exit(
                "pueue is installed with micromamba, which is not on the PATH (sudo resets it)"
            )
        conda = ["micromamba", "create", "-yq", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*conda, "-p", TOOLS / "pueue", "pueue=4.0.3"], check=True)
    for name, package in (("hyperqueue", "hyperqueue==0.27.0"), ("gflow", "runqd==0.4.18")):
        if not (TOOLS / name).exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", TOOLS / name]
            subprocess.run([*pip, package], check=True)


class Contender:
    """Its fastest way in is its command line, unless it overrides `submit_all`."""

    name = ""
    # Each has a method in place of one or both of the first two.
    submit_by_cli: Callable[..., None] | None = None
    submit_by_api: Callable[..., None] | None = None
    run_all: Callable[[Command, int], None] | None = None  # submits so many, and awaits their ends
    run_in_turn: Callable[[Command, int], None] | None = None  # for one that has no slots to hold
    slowness = 1  # a slow one gets this many times fewer jobs

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self.stack, self.env = folder, stack, dict(os.environ)
        self.start()

    @property
    def is_slow(self) -> bool:
        """Whether it is so far behind that one round and a few samples tell."""
        return self.slowness > 10

    def start(self) -> None:
        pass

    def submit_all(self, command: Command, count: int, then: Command) -> None:
        """`then` comes last."""
        assert self.submit_by_cli is not None
        for each in [*[command] * count, then]:
            self.submit_by_cli(each)

    def tidy(self) -> None:
        """Forgets ended jobs, where they would slow the next round."""

    def run(self, *command: object) -> bytes:
        words = list(map(str, command))
        return subprocess.check_output(
            words, env=self.env, cwd=self.folder, stdin=subprocess.DEVNULL
        )

    def daemon(self, *command: object) -> None:
        process = subprocess.Popen(list(map(str, command)), env=self.env, cwd=self.folder, **QUIET)
        self.stack.callback(process.wait)
        self.stack.callback(process.terminate)

    def await_success(self, *command: object, saying: bytes = b"") -> None:
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            done = subprocess.run(list(map(str, command)), env=self.env, capture_output=True)
            if done.returncode == 0 and saying in done.stdout:
                return
            time.sleep(0.1)
        sys.exit(f"{self.name} did not start: {done.stdout!r} {done.stderr!r}")


class Dibs(Contender):
    name = "dibs"
    server: Server

    def start(self) -> None:
        self.server = self.stack.enter_context(private_server("a100:1"))
        self.server.connection.call("PATCH", "/api/v1/settings", {"cpu_job_max_concurrent": 2})
        self.env = self.server.env
        self.client = dibs.Client(self.server.connection.endpoint.url)

    def submit_by_cli(self, command: Command) -> None:
        self.run(DIBS, "submit", "--gpus", 0, "--", *command)

    def submit_by_api(self, command: Command) -> None:
        self.client.submit(command, gpus=0, cwd=self.folder)

    def submit_all(self, command: Command, count: int, then: Command) -> None:
        array = {"command": command, "array": f"1-{count}", "cwd": str(self.folder)}
        self.server.connection.call("POST", "/api/v1/jobs", array | {"inherited_env": self.env})
        self.submit_by_api(then)

    def run_all(self, command: Command, count: int) -> None:
        options = ("--parsable", "--gpus=0", f"--array=1-{count}")
        self.run(DIBS, "wait", self.run(DIBS, "submit", *options, "--", *command).decode().strip())


class SbatchContender(Contender):
    def submit_by_cli(self, command: Command, *options: str) -> None:
        self.run("sbatch", "-o", "/dev/null", *options, "--wrap", shlex.join(command))

    def submit_all(self, command: Command, count: int, then: Command) -> None:
        self.submit_by_cli(command, f"--array=1-{count}")
        self.submit_by_cli(then)


class DibsAsSlurm(SbatchContender):
    """dibs through its `sbatch`, given the same words as Slurm."""

    name, slowness = "dibs, sbatch", 10

    def start(self) -> None:
        server = self.stack.enter_context(private_server("a100:1", "--resources=cpu=2"))
        self.env = server.env | {"PATH": f"{self.folder}/bin:{server.env['PATH']}"}
        self.run(DIBS, "slurm", "install", self.folder / "bin")


class Xargs(Contender):
    """No queue at all: the floor."""

    name = "xargs -P"

    def submit_all(self, command: Command, count: int, then: Command) -> None:
        self.feed([*[command] * count, then], slots=2)

    def run_in_turn(self, command: Command, count: int) -> None:
        self.feed([command] * count, slots=1)

    def feed(self, commands: list[Command], slots: int) -> None:
        program = commands[0][0]
        same = [shlex.join(command[1:]) or "-" for command in commands if command[0] == program]
        xargs = ["xargs", f"-P{slots}", "-L1", program]
        subprocess.run(xargs, input="\n".join(same).encode(), check=True)
        for command in commands[len(same) :]:
            self.run(*command)


class TaskSpooler(Contender):
    name = "task-spooler"

    def start(self) -> None:
        self.env |= {"TS_SOCKET": f"{self.folder}/s", "TMPDIR": str(self.folder)}
        subprocess.run(["tsp", "-S", "2"], env=self.env, check=True, **QUIET)
        self.stack.callback(self.run, "tsp", "-K")

    def submit_by_cli(self, command: Command) -> None:
        subprocess.run(["tsp", "-n", *command], env=self.env, check=True, **QUIET)

    def submit_all(self, command: Command, count: int, then: Command) -> None:
        self._submit_many(command, count)
        self.submit_by_cli(then)

    def run_all(self, command: Command, count: int) -> None:
        self._submit_many(command, count)
        self.run("tsp", "-w")

    def _submit_many(self, command: Command, count: int) -> None:
        loop = f"for i in $(seq {count}); do tsp -n {shlex.join(command)}; done"
        subprocess.run(["sh", "-c", loop], env=self.env, check=True, **QUIET)

    def tidy(self) -> None:
        self.run("tsp", "-C")


class Pueue(Contender):
    name, slowness = "pueue", 40

    def start(self) -> None:
        places = {"pueue_directory": "", "runtime_directory": "", "unix_socket_path": "/s"}
        shared = {key: f"{self.folder}{name}" for key, name in places.items()}
        (self.folder / "pueue.yml").write_text(json.dumps({"shared": shared}))
        self.env["PUEUE_CONFIG_PATH"] = f"{self.folder}/pueue.yml"
        self.env["PATH"] = f"{TOOLS}/pueue/bin:{self.env['PATH']}"
        self.daemon("pueued")
        self.await_success("pueue", "parallel", 2)

    def submit_by_cli(self, command: Command) -> None:
        self.run("pueue", "add", "--", shlex.join(command))

    def tidy(self) -> None:
        self.run("pueue", "clean")


class Gflow(Contender):
    """It counts only GPUs, so each array states how many of its jobs may run at once."""

    name, slowness = "gflow", 200

    def start(self) -> None:
        # These would lead it to the caller's own tmux, systemd and files.
        outer = ("TMUX", "XDG_", "DBUS_", "GFLOW_")
        self.env = {name: text for name, text in self.env.items() if not name.startswith(outer)}
        self.env |= dict.fromkeys(("HOME", "TMUX_TMPDIR", "XDG_RUNTIME_DIR"), str(self.folder))
        self.env["PATH"] = f"{TOOLS}/gflow/bin:{self.env['PATH']}"
        for name in (".profile", ".bashrc"):  # each job has a login shell, which must find gflow
            (self.folder / name).write_text(f"export PATH={shlex.quote(self.env['PATH'])}\n")
        self.run("gflowd", "start")
        self.stack.callback(subprocess.run, ["tmux", "kill-server"], env=self.env, **QUIET)
        self.stack.callback(self.run, "gflowd", "stop")
        self.await_success("gqueue")

    def submit_by_cli(self, command: Command, *options: str) -> None:
        self.run("gbatch", "--auto-close", *options, *command)

    def run_all(self, command: Command, count: int, slots: int = 2) -> None:
        self.submit_by_cli(command, f"--array=1-{count}", f"--max-concurrent={slots}")
        deadline = time.monotonic() + 300
        while b"gjob-" in self.run("gqueue", "--states=Queued,Running"):  # its jobs' names
            assert time.monotonic() < deadline, "the jobs did not end"
            time.sleep(0.1)

    def run_in_turn(self, command: Command, count: int) -> None:
        self.run_all(command, count, slots=1)


class HyperQueue(Contender):
    """Through its Python API, which has no journal, in a process of its own."""

    name = "HyperQueue"

    def start(self) -> None:
        self.host = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("hyperqueue_host.py"), self.folder],
            env=self.env | {"PYTHONPATH": str(TOOLS / "hyperqueue")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.stack.callback(self.host.wait)
        self.stack.callback(self.host.kill)
        self.submit_by_api(["true"])

    def submit_by_api(self, command: Command) -> None:
        self.submit_all(command, 0, command)

    def submit_all(self, command: Command, count: int, then: Command) -> None:
        assert self.host.stdin is not None
        assert self.host.stdout is not None
        print(json.dumps([command, count, then]), file=self.host.stdin, flush=True)
        assert self.host.stdout.readline()


class Slurm(SbatchContender):
    """Tuned to schedule at once, which triples its rate."""

    name, slowness = "Slurm, tuned", 100

    def start(self) -> None:
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        settings = {
            "ClusterName": "bench",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "AuthInfo": f"socket={folder}/m.sock",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool",
            "SlurmctldPidFile": folder / "c.pid",
            "SlurmdPidFile": folder / "d.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
            "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2",
            "PartitionName": "p Nodes=ALL Default=YES",
        }
        (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        self.env["SLURM_CONF"] = f"{folder}/slurm.conf"
        for name in ("state", "spool"):
            (folder / name).mkdir()
        self.run("mungekey", "-c", "-k", folder / "m.key")
        files = [f"--{kind}-file={folder}/m.{kind}" for kind in ("key", "pid", "seed")]
        self.daemon("munged", "-F", "-S", folder / "m.sock", *files)
        self.await_success("munge", "-n", "-S", folder / "m.sock")
        self.daemon("slurmctld", "-D")
        self.daemon("slurmd", "-D")
        self.await_success("sinfo", saying=b"idle")
