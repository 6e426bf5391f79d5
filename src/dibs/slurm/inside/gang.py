"""How the runners of a job on several nodes find each other. The others all dial the first.

Each keeps one connection for as long as the job runs, and makes another for each step and for each
`srun` on its own node. So output that is not being read holds up only its own step.
"""

import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from itertools import count

from dibs.model.errors import Unavailable
from dibs.model.runners import RunnerFacts
from dibs.model.text import listing
from dibs.slurm.inside import host_names, network
from dibs.slurm.inside.link import VERSION, StepLink, in_background
from dibs.slurm.inside.tasks import NodeTasks
from dibs.slurm.inside.variables import NodeFacts

# A node may first have to fetch the job's files.
_GATHER_SECONDS, _REMARK_AFTER_SECONDS = 600.0, 30.0
_ANSWER_SECONDS = 120.0
_STOP_LAG_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0


class FirstNode:
    """The first node's end: it gathers the others, and then reaches their tasks."""

    def __init__(
        self,
        facts: RunnerFacts,
        serve_srun: Callable[[StepLink, int], None],
        note_stop: Callable[[], None],
    ) -> None:
        self._facts, self._serve_srun, self._note_stop = facts, serve_srun, note_stop
        self._joined: dict[int, tuple[StepLink, NodeFacts, list[str], list[str]]] = {}
        self._all_joined = threading.Event()
        self._awaited: dict[int, tuple[int, queue.SimpleQueue[StepLink | None]]] = {}
        self._numbers = count()
        self._stopping: set[int] = set()  # the ranks whose keepers have begun a stop

    def gather(self, own: NodeFacts, say: Callable[[str], None]) -> list[NodeFacts]:
        """Waits for the other nodes, and returns all of them."""
        facts, names = self._facts, self._facts["nodes"]
        try:
            listener = network.listen(facts["address"], facts["port"])
        except OSError as error:
            raise Unavailable(
                f"cannot listen for the job's other nodes on port {facts['port']}: {error.strerror}"
            ) from None
        in_background(network.Admission(listener, facts["secret"], self._serve).run)
        answers = host_names.look_up(names[1:])
        if not self._all_joined.wait(_REMARK_AFTER_SECONDS):
            say(f"waiting for {self._describe_missing()}")
            if not self._all_joined.wait(_GATHER_SECONDS - _REMARK_AFTER_SECONDS):
                raise Unavailable(f"gave up waiting for {self._describe_missing()}")
        others = [self._joined[rank] for rank in range(1, len(names))]
        of_first = [found for *_, found in others]
        addresses = host_names.own_addresses()
        host = host_names.name_among_others(own.name, 0, facts["address"], addresses, of_first)
        nodes = [own._replace(host=host)]
        for rank, (_, node, addresses, _) in enumerate(others, 1):
            # Several of a job's nodes may be one of dibs's, and each needs a name of its own.
            found = [[] if node.name in names[:rank] else answers[node.name]]
            host = host_names.name_among_others(node.name, rank, node.host, addresses, found)
            nodes.append(node._replace(host=host))
        return nodes

    def connect(self, rank: int) -> StepLink | None:
        """Returns a new link to a node's tasks, or None if that node is gone."""
        answer: queue.SimpleQueue[StepLink | None] = queue.SimpleQueue()
        self._awaited[number := next(self._numbers)] = rank, answer
        try:
            is_asked = self._joined[rank][0].send({"channel": number})
            return answer.get(timeout=_ANSWER_SECONDS) if is_asked else None
        except queue.Empty:
            return None
        finally:
            del self._awaited[number]

    def spread_stop(self) -> None:
        """Dismisses the nodes that the stop of this one does not reach, as when memory runs short.

        Their runners then exit, so their keepers stop their tasks, while those here can still save.
        """
        time.sleep(_STOP_LAG_SECONDS)
        for rank, (link, *_) in list(self._joined.items()):
            if rank not in self._stopping:
                link.hang_up()

    def _describe_missing(self) -> str:
        facts = self._facts
        missing = [name for n, name in enumerate(facts["nodes"]) if n and n not in self._joined]
        return (
            f"{listing(missing)} to reach this node at {facts['address']}, port {facts['port']}; "
            "a firewall may be in the way, or a worker may need --address"
        )

    def _serve(self, link: StepLink) -> None:
        hello = (link.receive() or ({}, b""))[0]
        if hello.get("version") != VERSION:
            link.close()
        elif hello["kind"] == "srun":
            self._serve_srun(link, hello["rank"])
        elif hello["kind"] == "join":
            address = link.socket.getpeername()[0].removeprefix("::ffff:")
            node = NodeFacts(**hello["node"])._replace(host=address)
            self._joined[hello["rank"]] = link, node, hello["addresses"], hello["first"]
            if len(self._joined) == len(self._facts["nodes"]) - 1:
                self._all_joined.set()
            self._attend(link, hello["rank"])
        elif awaited := self._awaited.get(hello["channel"]):
            awaited[1].put(link)
        else:
            link.close()

    def _attend(self, link: StepLink, rank: int) -> None:
        while link.receive():  # all that a node says here is that it is being stopped
            self._stopping.add(rank)
            self._note_stop()
        link.close()
        for asked, answer in list(self._awaited.values()):
            if asked == rank:
                answer.put(None)


class OtherNode:
    """The end of a node other than the first."""

    def __init__(self, facts: RunnerFacts, tasks: NodeTasks) -> None:
        self._facts, self._tasks = facts, tasks
        self._link: StepLink | None = None

    def take_part(self, own: NodeFacts) -> None:
        """Joins the first node, and runs what that sends until it hangs up."""
        first = self._facts["nodes"][0]
        found, addresses = host_names.look_up([first])[first], host_names.own_addresses()
        hello = {"node": own._asdict(), "addresses": addresses, "first": found}
        self._link = link = self._dial("join", hello, _GATHER_SECONDS)
        while received := link.receive():
            in_background(self._run_step, received[0]["channel"])

    def announce_stop(self) -> None:
        if self._link:
            self._link.send({})

    def serve_srun(self, srun: StepLink) -> None:
        """Joins an `srun` on this node to the first node."""
        try:
            first = self._dial("srun", {}, 0)
        except Unavailable:
            srun.close()
            return
        in_background(_pass_on, first, srun)
        _pass_on(srun, first)

    def _run_step(self, channel: int) -> None:
        self._tasks.serve(self._dial("channel", {"channel": channel}, _ANSWER_SECONDS))

    def _dial(self, kind: str, hello: Mapping[str, object], seconds: float) -> StepLink:
        facts, deadline, pause = self._facts, time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
        while True:
            try:
                link = network.dial(facts["address"], facts["port"], facts["secret"])
            except OSError as error:
                if time.monotonic() >= deadline:
                    cause = "no answer" if isinstance(error, socket.timeout) else error
                    raise Unavailable(
                        f"cannot reach the job's first node at {facts['address']}, port "
                        f"{facts['port']}: {cause}"
                    ) from None
                time.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            else:
                link.send({"version": VERSION, "kind": kind, "rank": facts["rank"], **hello})
                return link


def _pass_on(source: StepLink, target: StepLink) -> None:
    while received := source.receive():
        target.send(*received)
    target.hang_up()
    source.close()
