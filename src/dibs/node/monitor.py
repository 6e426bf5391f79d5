"""Keeps the description of this machine up to date, without ever blocking the event loop."""

import asyncio
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from msgspec.structs import replace

from dibs.model.node import Device, GpuUse, Node
from dibs.model.resources import CPU, MEMORY
from dibs.model.units import UNIT
from dibs.node.gpus.source import Sample
from dibs.node.gpus.survey import Survey

log = logging.getLogger(__name__)

# While a GPU is in an outsider's hands, a job may be waiting for it.
_WATCHFUL_FRACTION = 0.2


def describe_machine(extra_resources: dict[str, int]) -> Node:
    resources = {
        CPU: len(os.sched_getaffinity(0)) * UNIT,
        MEMORY: psutil.virtual_memory().total * UNIT,
    }
    return Node(name=socket.gethostname(), resources=resources | extra_resources, local=True)


class Monitor:
    def __init__(self, machine: Node, survey: Survey, changed: Callable[[Node], None]) -> None:
        self._survey, self._changed = survey, changed
        self._loop = asyncio.get_running_loop()
        self._held: set[str] = set()
        # Held at some time since the survey in progress began: what it saw there may be ours.
        self._recently_held: set[str] = set()
        self._idle_since: dict[str, float] = {}
        self._surveying = False
        self._asked: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._requests: queue.SimpleQueue[list[Callable[[], None]]] = queue.SimpleQueue()
        self.use: dict[str, GpuUse] = {}
        self.node = machine
        self._absorb(survey.take())
        # A daemon, since a call into a broken driver may never return.
        threading.Thread(target=self._work, name="gpu-survey", daemon=True).start()
        self._schedule()

    def hold(self, uuids: tuple[str, ...]) -> None:
        """From now on, what runs on these is taken to be ours."""
        self._held.update(uuids)
        self._recently_held.update(uuids)
        if any(device.outsider and device.uuid in uuids for device in self.node.devices):
            self._publish([self._less_ours(device) for device in self.node.devices])

    def let_go(self, uuids: tuple[str, ...]) -> None:
        self._held.difference_update(uuids)
        for uuid in uuids:
            self._idle_since.pop(uuid, None)
            self.use.pop(uuid, None)

    def refresh(self, then: Callable[[], None] | None = None) -> None:
        """Calls `then` after a survey that began no earlier than now."""
        if then:
            self._asked.append(then)
        if not self._surveying:
            if self._timer:
                self._timer.cancel()
            self._surveying, self._recently_held = True, set(self._held)
            self._requests.put(self._asked)
            self._asked = []

    def _work(self) -> None:
        with suppress(RuntimeError):  # the server has stopped
            while True:
                waiting = self._requests.get()
                try:
                    found = self._survey.take()
                except Exception:
                    log.exception("cannot survey the GPUs")
                    found = None
                self._loop.call_soon_threadsafe(self._finish, found, waiting)

    def _finish(
        self, found: list[tuple[Device, Sample]] | None, waiting: list[Callable[[], None]]
    ) -> None:
        if found is not None:
            self._absorb(found)
        for then in waiting:
            then()
        self._surveying = False
        if self._asked:
            self.refresh()
        else:
            self._schedule()

    def _schedule(self) -> None:
        watchful = any(device.outsider for device in self.node.devices)
        seconds = self._survey.interval * (_WATCHFUL_FRACTION if watchful else 1)
        self._timer = self._loop.call_later(seconds, self.refresh)

    def _absorb(self, found: list[tuple[Device, Sample]]) -> None:
        now = time.monotonic()
        for device, sample in found:
            idle = None
            if device.uuid in self._held and sample.utilization_percent == 0:
                idle = round(now - self._idle_since.setdefault(device.uuid, now), 1)
            else:
                self._idle_since.pop(device.uuid, None)
            self.use[device.uuid] = GpuUse(sample.utilization_percent, sample.memory_used, idle)
        self._publish([self._less_ours(device) for device, _ in found])

    def _less_ours(self, device: Device) -> Device:
        return replace(device, outsider=None) if device.uuid in self._recently_held else device

    def _publish(self, devices: list[Device]) -> None:
        node = replace(self.node, devices=tuple(devices), gpu_note=self._survey.note)
        if node != self.node:
            self.node = node
            self._changed(node)
