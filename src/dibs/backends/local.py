"""Runs attempts on the server's own machine."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec import json
from msgspec.structs import replace

from dibs.backends.protocol import WITH_KEEPERS, HostBackend, RunningReplica
from dibs.home import Home, shared_snapshots_of
from dibs.model.backend_messages import (
    AttemptEnded,
    AttemptRef,
    Ending,
    FilesErased,
    Holding,
    Launch,
    Report,
    SuccessorsWanted,
    TreeCheck,
)
from dibs.model.errors import Unavailable
from dibs.model.node import GpuUse, Node
from dibs.model.resources import ResourceUse
from dibs.model.runners import SERVER_VARIABLE, ServerAddress
from dibs.model.streams import SnapshotTask, Stream, StreamClosed, StreamRequest
from dibs.node.git_changes import TreeChecker
from dibs.node.gpus.survey import Survey
from dibs.node.job_files import JobFiles
from dibs.node.lineup import Lineup
from dibs.node.monitor import Monitor, busy_ports, is_port_free
from dibs.node.runner import Runner
from dibs.node.streams.context import NodeContext
from dibs.node.streams.low_priority import NODES_PATIENCE, LowPriorityStream

if TYPE_CHECKING:
    from dibs.node.snapshots.tasks import SnapshotTasks

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class LocalBackend(HostBackend):
    capabilities = WITH_KEEPERS

    def __init__(
        self,
        home: Home,
        log_dir: str,
        installation: str,
        machine: Node,
        survey: Survey,
        report: Callable[[Report], None],
    ) -> None:
        self._report = report
        self._loop = asyncio.get_running_loop()
        self.files = JobFiles(
            log_dir, home.snapshots, shared_snapshots_of(installation), installation
        )
        self._runner = Runner(home.records_of(installation), self.files, self._ended)
        self._runner.results = home.results_of(installation)
        self._monitor = Monitor(machine, survey, report, self._runner.keeper_of)
        self._runner.when_out_of_permits = lambda: report(SuccessorsWanted())
        self.lineup = Lineup(
            home.records_of(installation),
            self._runner,
            lambda ref: self._monitor.hold(ref, Holding()),
            self._note_end,
        )
        self._context = NodeContext(home, installation, self.files, self._runner)
        self._last_end = -math.inf  # when an attempt last ended, by the event loop's clock
        self._trees = TreeChecker(report)
        # Says where a runner's job reaches the server, given its Unix account if that is another.
        self.server_for: Callable[[str | None], ServerAddress] | None = None
        self._not_handed_over: dict[AttemptRef, Launch] = {}
        self._preparing: dict[AttemptRef, asyncio.Task[Launch]] = {}  # those that await a tree

    @cached_property
    def _snapshots(self) -> "SnapshotTasks":
        # Imported late, to save memory on a server where no job has a snapshot.
        from dibs.node.snapshots.tasks import SnapshotTasks

        return SnapshotTasks(self.files)

    @property
    def node(self) -> Node:
        return self._monitor.node

    @property
    def gpu_use(self) -> Mapping[str, GpuUse]:
        return self._monitor.use

    def new_handle(self) -> str:
        return self._runner.new_handle()

    def busy_ports(self) -> frozenset[int]:
        return busy_ports()

    def start(self, launch: Launch) -> None:
        if launch.options.runner and self.server_for:
            address = json.encode(self.server_for(launch.account)).decode()
            launch = replace(launch, env=launch.env | {SERVER_VARIABLE: address})
        self._not_handed_over[launch.ref] = launch
        if launch.tree:
            self._preparing[launch.ref] = preparing = self._snapshots.prepare(launch)
            preparing.add_done_callback(partial(self._prepared, launch.ref))
        else:
            self._check_then_hand_over(launch)

    def stop(self, ref: AttemptRef) -> None:
        if ref in self._not_handed_over:
            self._withdraw(ref, "it was stopped before it started")
        else:
            self._monitor.note_stop(ref)
            self._runner.stop(ref)

    def retime(self, ref: AttemptRef, seconds: float) -> None:
        if launch := self._not_handed_over.get(ref):
            self._not_handed_over[ref] = launch.with_time_limit(seconds)
        else:
            self._runner.retime(ref, seconds)

    def resource_use(self, ref: AttemptRef) -> ResourceUse | None:
        return self._runner.resource_use(ref)

    async def serve_stream(self, ref: AttemptRef, request: StreamRequest, stream: Stream) -> None:
        # Imported late, to save memory on a server where nobody opens a stream.
        from dibs.node.streams.handlers import serve_on_node

        if isinstance(request, SnapshotTask):
            if request.do == "fetch":
                stream = LowPriorityStream(stream, lambda: self._last_end, NODES_PATIENCE)
            await self._snapshots.serve(ref, request, stream)
        else:
            await serve_on_node(self._context, ref, request, stream)

    def check_tree(self, check: TreeCheck) -> None:
        self._trees.check(check)

    def adopt(self, replicas: Sequence[RunningReplica]) -> None:
        self._runner.release_all_but([replica.ref for replica in replicas])
        for replica in replicas:
            self.take_up(replica.ref, replica.holding)

    def take_up(self, ref: AttemptRef, holding: Holding) -> None:
        self._monitor.hold(ref, holding)
        self._runner.adopt(ref)

    def release(self, ref: AttemptRef) -> None:
        self._runner.release(ref)
        self.lineup.release(ref)

    def erase(self, jobs: Sequence[tuple[str, int]]) -> None:
        def erase_all() -> None:
            for job_id, attempts in jobs:
                self.files.erase(job_id, attempts)

        erased = FilesErased(tuple(job_id for job_id, _ in jobs))
        erasing = self._loop.run_in_executor(None, erase_all)
        erasing.add_done_callback(lambda _: self._report(erased))

    def _prepared(self, ref: AttemptRef, preparing: asyncio.Task[Launch]) -> None:
        self._preparing.pop(ref, None)
        error = None if preparing.cancelled() else preparing.exception()
        if preparing.cancelled() or (waiting := self._not_handed_over.get(ref)) is None:
            return
        if error is None:
            # Its time limit may have been changed meanwhile.
            launch = preparing.result().with_time_limit(waiting.options.time_limit)
            self._not_handed_over[ref] = launch
            self._check_then_hand_over(launch)
        elif isinstance(error, Unavailable | StreamClosed):
            # Whatever kept its files away may do so again at once.
            self._loop.call_later(_RETRY_SECONDS, self._withdraw, ref, f"no snapshot: {error}")
        else:
            log.error("job %s: cannot make its tree: %r", ref.job_id, error)
            del self._not_handed_over[ref]
            self._report(AttemptEnded(ref=ref, ending=Ending.LAUNCH_FAILED, detail=str(error)))

    def _check_then_hand_over(self, launch: Launch) -> None:
        if all(device.simulated for device in launch.devices):
            self._hand_over(launch)
        else:
            # Someone may have taken a card since the last survey.
            self._monitor.check(launch.holding, lambda: self._hand_over(launch))

    def _hand_over(self, launch: Launch) -> None:
        ref = launch.ref
        if ref not in self._not_handed_over:
            return None
        now = {device.uuid: device for device in self.node.devices}
        for granted in launch.devices:
            device = now.get(granted.uuid)
            if not device or device.without_overdrawn() != granted.without_overdrawn():
                cause = device and (device.fault or device.outsider or device.xid)
                cause = cause or "the GPUs changed"
                return self._withdraw(ref, f"GPU {granted.index} could not be had: {cause}")
        if not self._monitor.has_room_for(holding := launch.holding):
            index = launch.devices[0].index
            return self._withdraw(ref, f"GPU {index} could not be had: its part is not free")
        if launch.port and not is_port_free(launch.port):
            # After a pause, since the next port that it is given may be taken too.
            cause = f"its port, {launch.port}, has been taken"
            self._loop.call_later(_RETRY_SECONDS, self._withdraw, ref, cause)
            return None
        try:
            self._runner.start(self._not_handed_over[ref])
        except OSError as error:
            # A full disk is not the job's fault, and failing it would eat the whole backlog.
            log.error("job %s: cannot launch it yet, and will try again: %s", ref.job_id, error)
            self._loop.call_later(_RETRY_SECONDS, self._check_then_hand_over, launch)
        except Exception as error:
            # No keeper has it: handing it to one comes last, and raises only OSError.
            log.exception("job %s: cannot launch it", ref.job_id)
            del self._not_handed_over[ref]
            detail = f"dibs met a {type(error).__name__}, which its log on that machine has"
            self._report(AttemptEnded(ref=ref, ending=Ending.LAUNCH_FAILED, detail=detail))
        else:
            del self._not_handed_over[ref]
            self._monitor.hold(ref, holding)

    def _withdraw(self, ref: AttemptRef, cause: str) -> None:
        if preparing := self._preparing.pop(ref, None):
            preparing.cancel()
        if self._not_handed_over.pop(ref, None):
            self._report(AttemptEnded(ref=ref, ending=Ending.UNSTARTED, detail=cause))

    def _ended(self, ended: AttemptEnded) -> None:
        self._report(self._note_end(ended))

    def _note_end(self, ended: AttemptEnded) -> AttemptEnded:
        self._last_end = self._loop.time()
        idle = self._monitor.let_go(ended.ref)
        return replace(ended, idle_gpu_seconds=idle) if idle else ended
