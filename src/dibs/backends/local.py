"""Runs attempts on the server's own machine."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence

from dibs.backends.protocol import WITH_KEEPERS, HostBackend, RunningReplica
from dibs.home import Home, shared_snapshots_of
from dibs.model.backend_messages import (
    AttemptEnded,
    AttemptRef,
    Ending,
    FilesErased,
    Launch,
    NodeChanged,
    Report,
    TreeCheck,
)
from dibs.model.node import GpuUse, Node
from dibs.node.git_changes import TreeChecker
from dibs.node.gpus.survey import Survey
from dibs.node.job_files import JobFiles
from dibs.node.monitor import Monitor, busy_ports
from dibs.node.runner import Runner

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
        self.files = JobFiles(log_dir, home.snapshots, shared_snapshots_of(installation))
        self._runner = Runner(home.records_of(installation), self.files, self._ended)
        self._runner.results = home.results_of(installation)
        self._monitor = Monitor(machine, survey, lambda node: report(NodeChanged(node)))
        self._trees = TreeChecker(report)
        self._not_handed_over: dict[AttemptRef, Launch] = {}
        self._gpus: dict[AttemptRef, tuple[str, ...]] = {}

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
        self._not_handed_over[launch.ref] = launch
        self._check_then_hand_over(launch)

    def stop(self, ref: AttemptRef) -> None:
        if ref in self._not_handed_over:
            self._withdraw(ref, "it was stopped before it started")
        else:
            self._runner.stop(ref)

    def retime(self, ref: AttemptRef, seconds: float) -> None:
        if launch := self._not_handed_over.get(ref):
            self._not_handed_over[ref] = launch.with_time_limit(seconds)
        else:
            self._runner.retime(ref, seconds)

    def check_tree(self, check: TreeCheck) -> None:
        self._trees.check(check)

    def adopt(self, replicas: Sequence[RunningReplica]) -> None:
        self._runner.release_all_but([replica.ref for replica in replicas])
        for replica in replicas:
            self.take_up(replica.ref, replica.gpu_uuids)

    def take_up(self, ref: AttemptRef, uuids: tuple[str, ...]) -> None:
        self._hold(ref, uuids)
        self._runner.adopt(ref)

    def release(self, ref: AttemptRef) -> None:
        self._runner.release(ref)

    def erase(self, jobs: Sequence[tuple[str, int]]) -> None:
        def erase_all() -> None:
            for job_id, attempts in jobs:
                self.files.erase(job_id, attempts)

        erased = FilesErased(tuple(job_id for job_id, _ in jobs))
        erasing = self._loop.run_in_executor(None, erase_all)
        erasing.add_done_callback(lambda _: self._report(erased))

    def _check_then_hand_over(self, launch: Launch) -> None:
        if all(device.simulated for device in launch.devices):
            self._hand_over(launch)
        else:
            # Someone may have taken a card since the last survey.
            uuids = tuple(device.uuid for device in launch.devices)
            self._monitor.check(uuids, lambda: self._hand_over(launch))

    def _hand_over(self, launch: Launch) -> None:
        ref = launch.ref
        if ref not in self._not_handed_over:
            return None
        now = {device.uuid: device for device in self.node.devices}
        for granted in launch.devices:
            device = now.get(granted.uuid)
            if device != granted:
                cause = device and (device.fault or device.outsider or device.xid)
                cause = cause or "the GPUs changed"
                return self._withdraw(ref, f"GPU {granted.index} could not be had: {cause}")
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
            self._hold(ref, tuple(device.uuid for device in launch.devices))

    def _withdraw(self, ref: AttemptRef, cause: str) -> None:
        del self._not_handed_over[ref]
        self._report(AttemptEnded(ref=ref, ending=Ending.UNSTARTED, detail=cause))

    def _hold(self, ref: AttemptRef, uuids: tuple[str, ...]) -> None:
        self._gpus[ref] = uuids
        self._monitor.hold(uuids)

    def _ended(self, ended: AttemptEnded) -> None:
        self._monitor.let_go(self._gpus.pop(ended.ref, ()))
        self._report(ended)
