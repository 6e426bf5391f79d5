"""What each process of a job is for, as far as /proc tells: a wrapper, a rank, a loader, a filter.

A process may end, or belong to another account, at any time. A fact that cannot be read is false.
"""

import os
import signal
import stat
from contextlib import suppress
from functools import cached_property

from dibs.node.keeper.processes import Process, descriptors, read_file, read_link

_SHELLS = frozenset(
    {"sh", "bash", "dash", "zsh", "ksh", "ksh93", "mksh", "fish", "tcsh", "busybox"}
)
# These programs run another and wait for it. Many of them catch a signal only to pass it on.
_WRAPPERS = frozenset(
    {"uv", "uvx", "conda", "mamba", "micromamba", "pixi", "poetry", "pdm", "hatch"}
    | {"timeout", "time", "flock", "script", "sudo", "su", "runuser", "tini", "dumb-init"}
    | {"make", "xargs"}
)
_CATCHING_FILTERS = frozenset({"sort", "gzip", "pigz", "bzip2", "xz", "zstd", "pv"})
_RANK_VARIABLES = (b"LOCAL_RANK=", b"OMPI_COMM_WORLD_RANK=", b"PMI_RANK=")
# torch.distributed names its threads, and a forked child has none of them.
_RANK_THREADS = (b"pt_gloo", b"pt_nccl", b"gloo_tcp")
# PyTorch's loader workers have handlers for these signals, and for no other crash.
_LOADER_CATCHES = (signal.SIGBUS, signal.SIGSEGV, signal.SIGFPE)
# Parts of the names of the kernel functions in which a process waits for something to read.
_WAITS_FOR_INPUT = (b"pipe_read", b"poll", b"select")
_LONGEST_NAME = 40


class Member:
    """One process in a job's tree. Facts about it are read from /proc only when asked for."""

    def __init__(self, process: Process) -> None:
        self.process, self.key = process, (process.pid, process.started)
        self.parent: Member | None = None
        self.children: list[Member] = []

    def ancestors(self) -> list["Member"]:
        found, above = [], self.parent
        while above:
            found.append(above)
            above = above.parent
        return found

    def descendants(self) -> list["Member"]:
        found = list(self.children)
        for member in found:
            found += member.children
        return found

    def catches(self, number: int) -> bool:
        return self._in_mask(b"SigCgt", number)

    def ignores(self, number: int) -> bool:
        return self._in_mask(b"SigIgn", number)

    @property
    def is_shell(self) -> bool:
        return not _SHELLS.isdisjoint(self.names)

    @property
    def is_interactive_shell(self) -> bool:
        """Whether it is a shell that controls jobs on a terminal, and so takes no stop signal."""
        return self.ignores(signal.SIGTTOU) and self.is_shell

    @property
    def is_wrapper(self) -> bool:
        """Whether it is a shell, or a program that is known to do no work of its own."""
        return self.is_shell or not _WRAPPERS.isdisjoint(self.names)

    @property
    def is_filter(self) -> bool:
        """Whether it is a known filter that catches a signal only to throw its work away."""
        return not _CATCHING_FILTERS.isdisjoint(self.names)

    @property
    def passes_signals_on(self) -> bool:
        """Whether it only runs or launches its children, so that the signal is meant for them."""
        return not self.trains and (
            self.is_wrapper
            or self.launches_ranks
            or self.awaits_a_child
            or self._awaits_a_scripts_output
            # The parent of `mp.spawn`'s ranks may tell them to stop in a way of its own.
            or any(below.trains and not below.is_spawned for below in self.descendants())
        )

    @property
    def is_script(self) -> bool:
        """Whether it is Python or a wrapper, and not a helper such as ffmpeg or wandb's service."""
        return self.is_wrapper or any(name.startswith("python") for name in self.names)

    @property
    def cpu_seconds(self) -> float:
        ticks = self._read("stat").rpartition(b")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    @property
    def is_in_background(self) -> bool:
        """Whether a script started it with `&`, which makes it ignore SIGINT and SIGQUIT."""
        if self.parent and self.parent.ignores(signal.SIGINT):
            return False
        if self.is_shell:  # bash always ignores SIGQUIT
            return self.ignores(signal.SIGINT)
        # A caller of system(3) ignores both while it waits.
        return self.ignores(signal.SIGQUIT) and not self.awaits_a_child

    @property
    def awaits_a_child(self) -> bool:
        return self._read("wchan") == b"do_wait"

    @property
    def _awaits_a_scripts_output(self) -> bool:
        waits_in = self._read("wchan")
        return any(wait in waits_in for wait in _WAITS_FOR_INPUT) and any(
            child.is_script and self.read_ends(child.output_pipes) for child in self.children
        )

    @property
    def is_loader(self) -> bool:
        """Whether it is a worker of PyTorch's DataLoader, which catches SIGTERM only to die."""
        return "pt_data_worker" in self.names or (
            all(map(self.catches, _LOADER_CATCHES)) and not self.catches(signal.SIGILL)
        )

    @cached_property
    def trains(self) -> bool:
        """Whether it has loader workers, or belongs to a process group of torch.distributed."""
        threads: list[str] = []
        with suppress(OSError):
            threads = os.listdir(f"/proc/{self.process.pid}/task")
        return any(child.is_loader for child in self.children) or any(
            self._read(f"task/{thread}/comm").startswith(_RANK_THREADS) for thread in threads
        )

    @property
    def is_given_a_rank(self) -> bool:
        """Whether its parent launched it as a rank, as torchrun, Lightning and mpirun do."""
        return bool(self.parent and self._rank and self._rank != self.parent._rank)

    @property
    def launches_ranks(self) -> bool:
        return any(child.is_given_a_rank for child in self.children)

    @property
    def is_spawned(self) -> bool:
        """Whether `multiprocessing` started it as a new interpreter, as `mp.spawn` does."""
        return b"--multiprocessing-fork" in self._read("cmdline")

    @cached_property
    def names(self) -> tuple[str, str]:
        """The process's name, which for a script is the script's, and its executable's name."""
        executable = read_link(f"/proc/{self.process.pid}/exe").removesuffix(" (deleted)")
        return self._read("comm").decode(errors="replace").strip(), os.path.basename(executable)

    @property
    def title(self) -> str:
        """The process's program and script, without other arguments, which may hold secrets."""
        words = [word.decode(errors="replace") for word in self._read("cmdline").split(b"\0")[:2]]
        program, *rest = (os.path.basename(word) for word in words)
        scripts = [word for word in rest if word == self.names[0] or word.endswith((".py", ".sh"))]
        return " ".join([program or self.names[0], *scripts])[:_LONGEST_NAME]

    @cached_property
    def output_pipes(self) -> set[str]:
        return self._pipes_at(1, 2)

    @cached_property
    def input_pipes(self) -> set[str]:
        return self._pipes_at(0)

    def read_ends(self, pipes: set[str]) -> list[str]:
        """Returns the paths in /proc of its descriptors that read from any of the pipes."""
        if not pipes:
            return []
        found = []
        for path, target in self._descriptors.items():
            with suppress(OSError):
                if target in pipes and os.lstat(path).st_mode & stat.S_IRUSR:
                    found.append(path)
        return found

    @property
    def needs_to_run(self) -> bool:
        """Whether suspending it would stall a pseudo-terminal, whose relay stops with its child."""
        relays = (each for each in (self, self.parent) if each)
        return any(path.endswith("/ptmx") for each in relays for path in each._descriptors.values())

    def _pipes_at(self, *fds: int) -> set[str]:
        found = set()
        for path in (f"/proc/{self.process.pid}/fd/{fd}" for fd in fds):
            with suppress(OSError):
                if stat.S_ISFIFO(os.stat(path).st_mode):
                    found.add(os.readlink(path))
        return found

    @cached_property
    def _descriptors(self) -> dict[str, str]:
        return descriptors(self.process.pid)

    @cached_property
    def _rank(self) -> list[bytes]:
        entries = self._read("environ").split(b"\0")
        return sorted(entry for entry in entries if entry.startswith(_RANK_VARIABLES))

    @cached_property
    def _masks(self) -> dict[bytes, int]:
        rows = (row.partition(b":") for row in self._read("status").splitlines())
        return {name: int(mask, 16) for name, _, mask in rows if name in (b"SigCgt", b"SigIgn")}

    def _in_mask(self, name: bytes, number: int) -> bool:
        return bool(self._masks.get(name, 0) >> (number - 1) & 1)

    def _read(self, name: str) -> bytes:
        return read_file(self.process.pid, name)


def as_tree(processes: list[Process]) -> list[Member]:
    """Links the living processes into a tree, and returns them with parents before children."""
    by_pid = {process.pid: Member(process) for process in processes if not process.dead}
    for member in by_pid.values():
        if parent := by_pid.get(member.process.parent):
            member.parent = parent
            parent.children.append(member)
    ordered = [member for member in by_pid.values() if member.parent is None]
    for member in ordered:
        ordered += member.children
    return ordered
