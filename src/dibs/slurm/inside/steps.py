"""The first node's part in `srun`: it gives each step its share, and joins it to its nodes."""

import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from dibs.model.errors import Invalid
from dibs.slurm.file_symbols import fill_letters, is_opened_on_nodes
from dibs.slurm.inside import variables
from dibs.slurm.inside.layout import Layout, Room, Share, StepShape
from dibs.slurm.inside.link import VERSION, Message, StepLink, in_background
from dibs.slurm.inside.tasks import STEP_MARK, StepOrder, TaskOrder
from dibs.slurm.inside.variables import NodeFacts

# A stop reaches a job's nodes at slightly different times. A step that it has ended on one is kept
# from `srun` for so long, or the script would go on to its next line before the stop reached it.
_STOP_SKEW_SECONDS = 15.0


class StepCall(NamedTuple):
    """What `srun` sends, beside its step's shape."""

    command: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    umask: int
    rlimits: dict[str, int]
    preserves_env: bool
    is_labelled: bool
    unbuffered: bool
    appends: bool
    input: str | int | bool  # a pattern; the one task that gets `srun`'s; or whether all do
    files: Sequence[str | None]  # the patterns for output and errors
    size: list[int] | None  # of the first task's terminal


class Steps:
    def __init__(
        self,
        nodes: Sequence[NodeFacts],
        job: Mapping[str, str],
        connect: Callable[[int], StepLink | None],
        signal_script: Callable[[int, bool], None],
        is_short_of_cpus: bool,
    ) -> None:
        """`job` has the job's variables, and `connect` opens a link to a node's tasks.

        A job that `is_short_of_cpus` got fewer than it asked for, so no step is refused for that.
        """
        self._is_short_of_cpus = is_short_of_cpus
        self._nodes, self._job = nodes, job
        self._connect, self._signal_script = connect, signal_script
        self._whole = [Room((n.host, n.name), n.cpus, range(len(n.gpus))) for n in nodes]
        self._free = list(self._whole)
        self._changed = threading.Condition()
        self._numbers = count()
        self._running: dict[int, Sequence[StepLink]] = {}
        self._is_stopping = False

    @property
    def is_idle(self) -> bool:
        return not self._running

    def note_stop(self) -> None:
        """Notes that the job is being stopped, on whichever node, so that no step starts."""
        self._is_stopping = True

    def serve(self, link: StepLink, origin: int) -> None:
        """Serves one `srun`, which runs on the node of that rank."""
        link.send({"version": VERSION, "job": self._job, "env": self._nodes[origin].env})
        try:
            if (received := link.receive()) and received[0]["kind"] == "signal":
                self._signal(link, received[0])
            elif received:
                self._run(_Caller(link, self._changed), received[0], self._nodes[origin])
        except Invalid as error:
            link.send({"kind": "refused", "text": str(error)})
        finally:  # or `srun` would wait for ever
            link.close()

    def signal_tasks(self, number: int, step: int | None = None) -> int:
        """Signals the tasks of one step or of all, and returns how many steps those were."""
        chosen = [links for n, links in list(self._running.items()) if step in (n, None)]
        for node in (node for links in chosen for node in links):
            node.send({"kind": "signal", "number": number})
        return len(chosen)

    def _signal(self, link: StepLink, message: Message) -> None:
        """Signals the script or the tasks, for `scancel`."""
        if message["to_script"]:
            self._signal_script(message["number"], message["to_steps"])
        found = message["to_steps"] and self.signal_tasks(message["number"], message["step"])
        link.send({"found": found})

    def _run(self, caller: "_Caller", message: Message, origin: NodeFacts) -> None:
        shape, call = StepShape(**message["shape"]), StepCall(**message["call"])
        if self._is_short_of_cpus:
            shape = shape._replace(overcommits=True)
        layout = Layout(shape, self._whole, self._job["SLURM_JOB_ID"], caller.warn)
        if (shares := self._take(layout, shape, caller)) is None:
            return
        links: list[StepLink] = []
        self._running[number := next(self._numbers)] = ()
        try:
            hosts = [[self._nodes[share.node].host, share.ranks] for share in shares]
            letters = variables.file_letters(self._job, number)
            orders = self._orders(number, call, shape, shares, origin, letters)
            reached = [self._connect(share.node) for share in shares]
            links += filter(None, reached)
            if None in reached:
                host = hosts[reached.index(None)][0]
                raise Invalid(f"Unable to start the step: the node {host} cannot be reached")
            caller.link.send({"kind": "started", "hosts": hosts, "letters": letters})
            if not caller.await_readiness():
                return
            relays = []
            for nth, (link, order) in enumerate(zip(links, orders, strict=True)):
                link.send({"order": order})
                relays.append(in_background(_relay, link, caller.link, nth))
            self._running[number] = links  # only now, since a node reads its order first
            caller.pass_on_to(links)
            for relay in relays:
                relay.join()
            if self._is_stopping:
                caller.was_stopped.wait(_STOP_SKEW_SECONDS)
        finally:
            for link in links:
                link.close()
            self._give_back(shape, shares)
            del self._running[number]
        caller.link.send({"kind": "ended"})

    def _take(self, layout: Layout, shape: StepShape, caller: "_Caller") -> list[Share] | None:
        """Waits for room, and takes it. Returns None if `srun` leaves first."""
        with self._changed:
            for tries in count():
                if caller.has_left:
                    break
                if not self._is_stopping and (shares := layout.place(self._free)):
                    for share in [] if shape.overlaps else shares:
                        names, cpus, gpus = self._free[share.node]
                        left = [gpu for gpu in gpus if gpu not in share.gpus]
                        self._free[share.node] = Room(names, cpus - share.cpus, left)
                    return shares
                if not tries:
                    caller.link.send({"kind": "waiting"})
                self._changed.wait()
        return None

    def _give_back(self, shape: StepShape, shares: Sequence[Share]) -> None:
        if shape.overlaps:
            return
        with self._changed:
            for share in shares:
                names, cpus, gpus = self._free[share.node]
                self._free[share.node] = Room(
                    names, cpus + share.cpus, sorted([*gpus, *share.gpus])
                )
            self._changed.notify_all()

    def _orders(
        self,
        number: int,
        call: StepCall,
        shape: StepShape,
        shares: Sequence[Share],
        origin: NodeFacts,
        letters: Mapping[str, str],
    ) -> list[StepOrder]:
        shared = variables.step_variables(number, shares, self._nodes, call.preserves_env)
        tasks = int(shared["SLURM_STEP_NUM_TASKS"])
        shared |= {
            "SLURM_DISTRIBUTION": "cyclic" if shape.is_cyclic or tasks <= len(shares) else "block",
            "SLURM_UMASK": f"{call.umask:04o}",
        }
        orders: list[StepOrder] = []
        for nth, share in enumerate(shares):
            node = self._nodes[share.node]
            cwd = call.cwd
            if (cwd + "/").startswith(origin.cwd + "/"):  # each node may have its own copy
                cwd = node.cwd + cwd.removeprefix(origin.cwd)
            env = variables.on_node(call.env, origin, node, share, nth) | shared
            env |= {"PWD": cwd, STEP_MARK: os.urandom(8).hex()}
            of_node = {**letters, "n": str(nth), "N": node.host}
            of_tasks = [
                variables.task_variables(node, share, local)
                | variables.for_torchrun(node, rank, env)
                for local, rank in enumerate(share.ranks)
            ]
            orders.append(
                {
                    "node": node.host,
                    "command": list(call.command),
                    "cwd": cwd,
                    "env": env,
                    "umask": call.umask,
                    "rlimits": call.rlimits,
                    "unbuffered": call.unbuffered or tasks == 1 or bool(call.size),
                    "appends": call.appends,
                    "tasks": [
                        _task_order(call, rank, tasks, cwd, of_node, own)
                        for rank, own in zip(share.ranks, of_tasks, strict=True)
                    ],
                }
            )
        return orders


def _task_order(
    call: StepCall, rank: int, tasks: int, cwd: str, letters: Mapping[str, str], env: dict[str, str]
) -> TaskOrder:
    def path(pattern: str | None) -> str | None:
        if pattern is None or not is_opened_on_nodes(pattern):
            return None
        return os.path.join(cwd, fill_letters(pattern, {**letters, "t": str(rank)}))

    if isinstance(call.input, str):
        given: str | bool = path(call.input) or True
    else:
        given = call.input if isinstance(call.input, bool) else call.input == rank
    return {
        "rank": rank,
        "env": env,
        "label": f"{rank:{len(str(tasks - 1))}}: " if call.is_labelled else "",
        "input": given,
        "files": [path(pattern) for pattern in call.files],
        "is_logged": [pattern not in (None, os.devnull) for pattern in call.files],
        "size": call.size if rank == 0 else None,
    }


def _relay(node: StepLink, caller: StepLink, nth: int) -> None:
    """Passes on what a step's `nth` node says of it, and then whether that saw it to its end."""
    is_done = False
    while not is_done and (received := node.receive()):
        is_done = received[0]["kind"] == "done"
        if not is_done:
            caller.send(received[0] | {"node": nth}, received[1])
    caller.send({"kind": "left", "node": nth, "is_lost": not is_done})


class _Caller:
    """Listens to one `srun`, and kills its tasks if it goes."""

    def __init__(self, link: StepLink, changed: threading.Condition) -> None:
        self.link, self._changed = link, changed
        self.has_left = False
        self.was_stopped = threading.Event()  # by its keeper, or by anything that ended it
        self._nodes: Sequence[StepLink] = ()
        self._is_ready, self._has_nodes = threading.Event(), threading.Event()
        in_background(self._listen)

    def warn(self, text: str) -> None:
        self.link.send({"kind": "warning", "text": f"Warning: {text}"})

    def await_readiness(self) -> bool:
        """Waits until `srun` has opened its files. Returns False if it has left instead."""
        self._is_ready.wait()
        return not self.has_left

    def pass_on_to(self, nodes: Sequence[StepLink]) -> None:
        self._nodes = nodes
        self._has_nodes.set()
        if self.has_left:
            self._tell_nodes({"kind": "signal", "number": signal.SIGKILL}, b"")

    def _listen(self) -> None:
        while received := self.link.receive():
            if received[0]["kind"] == "stopped":
                self.was_stopped.set()
            elif received[0]["kind"] == "ready":
                self._is_ready.set()
            elif self._has_nodes.wait():
                self._tell_nodes(*received)
        with self._changed:
            self.has_left = True
            self._changed.notify_all()
        self._is_ready.set()
        self.was_stopped.set()
        self._tell_nodes({"kind": "signal", "number": signal.SIGKILL}, b"")

    def _tell_nodes(self, message: Message, data: bytes) -> None:
        for node in self._nodes:
            node.send(message, data)
