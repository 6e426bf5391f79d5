"""Keeps the description of this machine up to date, without ever blocking the event loop."""

import asyncio
import errno
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
from msgspec.structs import replace

from dibs.model.backend_messages import AttemptRef, Holding, NodeChanged, Report
from dibs.model.errors import Invalid
from dibs.model.node import Device, GpuUse, Node, Place
from dibs.model.options import naming
from dibs.model.resources import CPU, GPU_VENDORS, MEMORY
from dibs.model.units import UNIT, parse_quantity
from dibs.model.workers import JOB_PORTS
from dibs.node.gpus.survey import Reading, Survey
from dibs.node.gpus.watch import GpuWatch
from dibs.node.keeper.memory.headroom import limits_on
from dibs.node.keeper.memory.kernel_files import memory_cgroup

log = logging.getLogger(__name__)

# Surveys come sooner while an outsider or an overuser has a GPU, which a job may be waiting for.
_OUTSIDER_INTERVAL_SHARE = 0.2
# Without persistence mode, opening the cards takes seconds, during which none can be reset.
_PAUSE_PER_SECOND_SURVEYED, _LONGEST_PAUSE_SECONDS = 5, 60.0
# How long the driver may take to free a job's memory after the job has ended.
DRAIN_SECONDS = 15.0
_DRAIN_POLL_SECONDS = 0.5
PATIENCE_SECONDS = 45.0
_NO_ANSWER = "the GPU driver does not answer"


class _Check(NamedTuple):
    """A launch that waits for a fresh look at its GPUs."""

    holding: Holding
    then: Callable[[], None]


def read_resources(stated: Mapping[str, Any]) -> dict[str, int]:
    """Parses the resources that a machine is told to offer beside its GPUs."""
    found = {}
    for name, amount in stated.items():
        with naming(f"resources: {name}"):
            if name.lower().partition("/")[0] in GPU_VENDORS:
                raise Invalid("GPUs are discovered, or declared with --simulate-gpus")
            found[name.strip().lower()] = parse_quantity(amount)
    return found


def describe_machine(extra_resources: dict[str, int], labels: dict[str, str]) -> Node:
    cpus, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    memory = min([memory, *limits_on(memory_cgroup()).values()])
    resources = {CPU: cpus * UNIT, MEMORY: memory * UNIT} | extra_resources
    return Node(name=socket.gethostname(), resources=resources, labels=labels, place=Place.LOCAL)


def busy_ports() -> frozenset[int]:
    """Returns the ports in use on this machine, which no job can therefore be given."""
    found: set[int] = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as rows:
            next(rows)
            found.update(int(row.split()[1].rpartition(":")[2], 16) for row in rows)
    return frozenset(port for port in found if port in JOB_PORTS)


def is_port_free(port: int) -> bool:
    """Whether a job could listen on that port, at whichever address of this machine it chooses."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as trial:
                trial.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
    return True


class Monitor:
    def __init__(
        self,
        machine: Node,
        survey: Survey,
        report: Callable[[Report], None],
        keeper_of: Callable[[str], int],
    ) -> None:
        """`keeper_of` gives the process id of the keeper that has a handle, or 0."""
        self._survey, self._report, self._keeper_of = survey, report, keeper_of
        self._loop = asyncio.get_running_loop()
        self._watch = GpuWatch()
        self._keeper_pids: dict[str, int] = {}  # by handle; only the survey's thread uses it
        # GPUs held since the current survey began. What it saw on them may be a job's.
        self._recently_held: set[str] = set()
        self._let_go_at: dict[str, float] = {}
        self._draining: set[str] = set()  # their last job's memory is still being freed
        self._surveying, self._began = False, time.monotonic()
        self._waiting: list[_Check] = []  # for the survey in progress
        self._asked: list[_Check] = []  # for the next
        self._timer: asyncio.TimerHandle | None = None
        self._requests = queue.SimpleQueue[set[str]]()  # the granted GPUs, for each survey
        self._first: queue.SimpleQueue[list[Reading] | None] = queue.SimpleQueue()
        self.node = machine
        # A daemon, since a call into a broken driver may never return.
        threading.Thread(target=self._survey_forever, name="gpu-survey", daemon=True).start()
        try:
            self._finish(self._first.get(timeout=PATIENCE_SECONDS))
        except queue.Empty:
            self._on_timeout()
            self._refresh()

    @property
    def use(self) -> Mapping[str, GpuUse]:
        return self._watch.use

    def hold(self, ref: AttemptRef, holding: Holding) -> None:
        """Marks GPUs as a replica's, so that what it runs on them does not count as an outsider."""
        self._watch.add(ref, holding)
        self._recently_held.update(uuids := holding.uuids)
        devices = self.node.devices
        if any(device.outsider and device.uuid in uuids for device in devices):
            cleared = (replace(d, outsider=None) if d.uuid in uuids else d for d in devices)
            self._publish(cleared, self.node.gpu_note)

    def note_stop(self, ref: AttemptRef) -> None:
        """Notes that a replica is on its way out, so that no other has to make room for it."""
        self._watch.note_leaving(ref.handle)

    def let_go(self, ref: AttemptRef) -> float:
        """Frees an ended replica's GPUs, and returns the GPU-seconds for which they idled."""
        holding = self._watch.remove(ref.handle)
        for uuid in holding.uuids:
            self._let_go_at[uuid] = time.monotonic()
        if holding.part and any(d.overdrawn for d in self.node.devices if d.uuid in holding.uuids):
            self._refresh()
        return holding.idle_gpu_seconds

    def check(self, holding: Holding, then: Callable[[], None]) -> None:
        """Calls `then` after a new survey in which no ended job's memory is left on its GPUs."""
        self._asked.append(_Check(holding, then))
        self._refresh()

    def has_room_for(self, holding: Holding) -> bool:
        """Whether the memory of a part is still free, though more is in use than was promised."""
        return not holding.part or all(
            self._watch.promised(device.uuid) + device.overdrawn + holding.amount <= UNIT
            for device in self.node.devices
            if device.overdrawn and device.uuid in holding.uuids
        )

    def _refresh(self) -> None:
        if not self._surveying:
            self._began = time.monotonic()
            self._surveying, self._recently_held = True, self._watch.held
            self._waiting, self._asked = self._asked, []
            self._set_timer(PATIENCE_SECONDS, self._on_timeout)
            self._requests.put(self._watch.held.union(*(c.holding.uuids for c in self._waiting)))

    def _survey_forever(self) -> None:
        self._first.put(self._take_survey(set()))
        with suppress(RuntimeError):  # the server has stopped
            while True:
                found = self._take_survey(self._requests.get())
                self._loop.call_soon_threadsafe(self._finish, found)

    def _take_survey(self, granted: set[str]) -> list[Reading] | None:
        try:
            return self._survey.take(granted, self._keepers)
        except Exception:
            log.exception("cannot survey the GPUs")
            return None

    def _keepers(self) -> dict[int, str]:
        """Returns each replica's handle by its keeper. One that was reused has its latest."""
        known = self._keeper_pids
        self._keeper_pids = {h: known.get(h) or self._keeper_of(h) for h in self._watch.handles()}
        return {pid: handle for handle, pid in self._keeper_pids.items() if pid}

    def _finish(self, found: list[Reading] | None) -> None:
        self._draining = set()
        if found is not None:
            self._apply_readings(found)
        postponed = []
        for check in self._waiting:
            if self._awaits_freed_memory(check.holding):
                postponed.append(check)
            else:
                check.then()
        asked_meanwhile = bool(self._asked)
        self._surveying, self._waiting, self._asked = False, [], postponed + self._asked
        if asked_meanwhile:
            self._refresh()
        elif postponed:
            self._set_timer(_DRAIN_POLL_SECONDS, self._refresh)
        else:
            self._schedule()

    def _awaits_freed_memory(self, holding: Holding) -> bool:
        if not self._draining.isdisjoint(holding.uuids):
            return True
        return not self.has_room_for(holding) and any(map(self._was_just_left, holding.uuids))

    def _was_just_left(self, uuid: str) -> bool:
        return time.monotonic() - self._let_go_at.get(uuid, float("-inf")) < DRAIN_SECONDS

    def _on_timeout(self) -> None:
        """Marks every GPU as faulty until the survey returns, and ends the waiting checks."""
        log.error(_NO_ANSWER)
        self._report_findings([])
        self._publish((replace(d, fault=_NO_ANSWER) for d in self.node.devices), _NO_ANSWER)
        waiting, self._waiting, self._asked = [*self._waiting, *self._asked], [], []
        for check in waiting:
            check.then()

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, action)

    def _schedule(self) -> None:
        is_taken = any(
            device.outsider or (device.overdrawn and self._watch.is_shared(device.uuid))
            for device in self.node.devices
        )
        seconds = self._survey.interval * (_OUTSIDER_INTERVAL_SHARE if is_taken else 1)
        pause = (time.monotonic() - self._began) * _PAUSE_PER_SECOND_SURVEYED
        self._set_timer(max(seconds, min(pause, _LONGEST_PAUSE_SECONDS)), self._refresh)

    def _apply_readings(self, found: list[Reading]) -> None:
        before = {device.uuid: device for device in self.node.devices}
        devices = [self._as_offered(r, before.get(r.device.uuid, r.device)) for r in found]
        self._publish(devices, self._survey.note)
        self._report_findings(found)

    def _report_findings(self, found: list[Reading]) -> None:
        for finding in self._watch.take(found, time.monotonic()):
            self._report(finding)

    def _as_offered(self, reading: Reading, published: Device) -> Device:
        """Returns the device as the scheduler is to see it, without what our own jobs do on it."""
        device, _, is_unseen = reading
        card, outsider = self._watch.card(reading), device.outsider
        if self._watch.is_shared(device.uuid):
            occupant = self._survey.occupant_in(card.without_sharers(), reading.own_memory)
            outsider = occupant.description if occupant else None
            is_unseen = bool(occupant and not occupant.visible)
        elif self._watch.promised(device.uuid):
            return replace(device, outsider=None)
        elif device.uuid in self._recently_held:  # what was seen may be the job that has just ended
            self._draining.add(device.uuid)
            return replace(device, outsider=None)
        if is_unseen and self._was_just_left(device.uuid):
            self._draining.add(device.uuid)
            return replace(device, outsider=None)
        device = replace(device, outsider=outsider)
        return device if outsider else self._watch.with_overdrawn(device, card, published)

    def _publish(self, devices: Iterable[Device], note: str | None) -> None:
        node = replace(self.node, devices=tuple(devices), gpu_note=note)
        if node != self.node:
            self.node = node
            self._report(NodeChanged(node))
