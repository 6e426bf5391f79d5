"""Keeps the description of this machine up to date, without ever blocking the event loop."""

import asyncio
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

from dibs.model.errors import Invalid
from dibs.model.node import Device, GpuUse, Node, Place
from dibs.model.options import naming
from dibs.model.resources import CPU, GPU_VENDORS, MEMORY
from dibs.model.units import UNIT, parse_quantity
from dibs.model.workers import GANG_PORTS
from dibs.node.gpus.survey import Reading, Survey

log = logging.getLogger(__name__)

# Surveys come sooner while an outsider has a GPU, since a job may be waiting for it.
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

    uuids: tuple[str, ...]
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
    resources = {CPU: cpus * UNIT, MEMORY: memory * UNIT} | extra_resources
    return Node(name=socket.gethostname(), resources=resources, labels=labels, place=Place.LOCAL)


def busy_ports() -> frozenset[int]:
    """Returns the ports in use on this machine, which a gang's rank 0 therefore cannot have."""
    found: set[int] = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as rows:
            next(rows)
            found.update(int(row.split()[1].rpartition(":")[2], 16) for row in rows)
    return frozenset(port for port in found if port in GANG_PORTS)


class Monitor:
    def __init__(self, machine: Node, survey: Survey, changed: Callable[[Node], None]) -> None:
        self._survey, self._changed = survey, changed
        self._loop = asyncio.get_running_loop()
        self._held: set[str] = set()
        # GPUs held since the current survey began. What it saw on them may be a job's.
        self._recently_held: set[str] = set()
        self._idle_since: dict[str, float] = {}
        self._let_go_at: dict[str, float] = {}
        self._draining: set[str] = set()  # their last job's memory is still being freed
        self._surveying, self._began = False, time.monotonic()
        self._waiting: list[_Check] = []  # for the survey in progress
        self._asked: list[_Check] = []  # for the next
        self._timer: asyncio.TimerHandle | None = None
        self._requests = queue.SimpleQueue[set[str]]()  # the granted GPUs, for each survey
        self._first: queue.SimpleQueue[list[Reading] | None] = queue.SimpleQueue()
        self.use: dict[str, GpuUse] = {}
        self.node = machine
        # A daemon, since a call into a broken driver may never return.
        threading.Thread(target=self._survey_forever, name="gpu-survey", daemon=True).start()
        try:
            self._finish(self._first.get(timeout=PATIENCE_SECONDS))
        except queue.Empty:
            self._on_timeout()
            self._refresh()

    def hold(self, uuids: tuple[str, ...]) -> None:
        """Marks GPUs as a job's, so that what runs on them no longer counts as an outsider."""
        self._held.update(uuids)
        self._recently_held.update(uuids)
        if any(device.outsider and device.uuid in uuids for device in self.node.devices):
            self._publish(map(self._without_own_jobs, self.node.devices), self.node.gpu_note)

    def let_go(self, uuids: tuple[str, ...]) -> None:
        self._held.difference_update(uuids)
        for uuid in uuids:
            self._let_go_at[uuid] = time.monotonic()
            self._idle_since.pop(uuid, None)
            self.use.pop(uuid, None)

    def check(self, uuids: tuple[str, ...], then: Callable[[], None]) -> None:
        """Calls `then` after a new survey in which no ended job's memory is left on these GPUs."""
        self._asked.append(_Check(uuids, then))
        self._refresh()

    def _refresh(self) -> None:
        if not self._surveying:
            self._began = time.monotonic()
            self._surveying, self._recently_held = True, set(self._held)
            self._waiting, self._asked = self._asked, []
            self._set_timer(PATIENCE_SECONDS, self._on_timeout)
            self._requests.put(self._held.union(*(check.uuids for check in self._waiting)))

    def _survey_forever(self) -> None:
        self._first.put(self._take_survey(set()))
        with suppress(RuntimeError):  # the server has stopped
            while True:
                found = self._take_survey(self._requests.get())
                self._loop.call_soon_threadsafe(self._finish, found)

    def _take_survey(self, granted: set[str]) -> list[Reading] | None:
        try:
            return self._survey.take(granted)
        except Exception:
            log.exception("cannot survey the GPUs")
            return None

    def _finish(self, found: list[Reading] | None) -> None:
        self._draining = set()
        if found is not None:
            self._apply_readings(found)
        postponed = []
        for check in self._waiting:
            if self._draining.isdisjoint(check.uuids):
                check.then()
            else:
                postponed.append(check)
        asked_meanwhile = bool(self._asked)
        self._surveying, self._waiting, self._asked = False, [], postponed + self._asked
        if asked_meanwhile:
            self._refresh()
        elif postponed:
            self._set_timer(_DRAIN_POLL_SECONDS, self._refresh)
        else:
            self._schedule()

    def _on_timeout(self) -> None:
        """Marks every GPU as faulty until the survey returns, and ends the waiting checks."""
        log.error(_NO_ANSWER)
        self._publish((replace(d, fault=_NO_ANSWER) for d in self.node.devices), _NO_ANSWER)
        waiting, self._waiting, self._asked = [*self._waiting, *self._asked], [], []
        for check in waiting:
            check.then()

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, action)

    def _schedule(self) -> None:
        has_outsider = any(device.outsider for device in self.node.devices)
        seconds = self._survey.interval * (_OUTSIDER_INTERVAL_SHARE if has_outsider else 1)
        pause = (time.monotonic() - self._began) * _PAUSE_PER_SECOND_SURVEYED
        self._set_timer(max(seconds, min(pause, _LONGEST_PAUSE_SECONDS)), self._refresh)

    def _apply_readings(self, found: list[Reading]) -> None:
        now = time.monotonic()
        for device, sample, outsider_unseen in found:
            since_job = now - self._let_go_at.get(device.uuid, float("-inf"))
            if outsider_unseen and since_job < DRAIN_SECONDS and device.uuid not in self._held:
                self._draining.add(device.uuid)
            idle = None
            if device.uuid in self._held and sample.utilization_percent == 0:
                idle = round(now - self._idle_since.setdefault(device.uuid, now), 1)
            else:
                self._idle_since.pop(device.uuid, None)
            self.use[device.uuid] = GpuUse(sample.utilization_percent, sample.memory_used, idle)
        self._publish((self._without_own_jobs(each.device) for each in found), self._survey.note)

    def _without_own_jobs(self, device: Device) -> Device:
        ours = device.uuid in self._recently_held or device.uuid in self._draining
        return replace(device, outsider=None) if ours else device

    def _publish(self, devices: Iterable[Device], note: str | None) -> None:
        node = replace(self.node, devices=tuple(devices), gpu_note=note)
        if node != self.node:
            self.node = node
            self._changed(node)
