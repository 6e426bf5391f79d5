"""Keeps the description of this machine up to date, without ever blocking the event loop."""

import asyncio
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil
from msgspec.structs import replace

from dibs.model.errors import Invalid
from dibs.model.node import Device, GpuUse, Node, Place
from dibs.model.resources import CPU, GPU_VENDORS, MEMORY
from dibs.model.units import UNIT, parse_quantity
from dibs.node.gpus.source import Sample
from dibs.node.gpus.survey import Survey

log = logging.getLogger(__name__)

# While a GPU is in an outsider's hands, a job may be waiting for it.
_WATCHFUL_FRACTION = 0.2
PATIENCE_SECONDS = 45.0
_NO_ANSWER = "the GPU driver does not answer"

Found = list[tuple[Device, Sample]]


def read_resources(stated: Mapping[str, Any]) -> dict[str, int]:
    """What a machine is told to offer beside its GPUs."""
    found = {}
    for name, amount in stated.items():
        try:
            if name.lower().partition("/")[0] in GPU_VENDORS:
                raise Invalid("GPUs are discovered, or declared with --simulate-gpus")
            found[name.strip().lower()] = parse_quantity(amount)
        except Invalid as error:
            raise Invalid(f"resources: {name}: {error}") from None
    return found


def describe_machine(extra_resources: dict[str, int], labels: dict[str, str]) -> Node:
    resources = {
        CPU: len(os.sched_getaffinity(0)) * UNIT,
        MEMORY: psutil.virtual_memory().total * UNIT,
    }
    return Node(
        name=socket.gethostname(),
        resources=resources | extra_resources,
        labels=labels,
        place=Place.LOCAL,
    )


class Monitor:
    def __init__(self, machine: Node, survey: Survey, changed: Callable[[Node], None]) -> None:
        self._survey, self._changed = survey, changed
        self._loop = asyncio.get_running_loop()
        self._held: set[str] = set()
        # Held at some time since the survey in progress began: what it saw there may be ours.
        self._recently_held: set[str] = set()
        self._idle_since: dict[str, float] = {}
        self._surveying = False
        self._waiting: list[Callable[[], None]] = []  # for the survey in progress
        self._asked: list[Callable[[], None]] = []  # for the next
        self._timer: asyncio.TimerHandle | None = None
        self._requests = threading.Semaphore(0)
        self._first: queue.SimpleQueue[Found | None] = queue.SimpleQueue()
        self.use: dict[str, GpuUse] = {}
        self.node = machine
        # A daemon, since a call into a broken driver may never return.
        threading.Thread(target=self._work, name="gpu-survey", daemon=True).start()
        try:
            self._finish(self._first.get(timeout=PATIENCE_SECONDS))
        except queue.Empty:
            self._give_up()
            self.refresh()

    def hold(self, uuids: tuple[str, ...]) -> None:
        """From now on, what runs on these is taken to be ours."""
        self._held.update(uuids)
        self._recently_held.update(uuids)
        if any(device.outsider and device.uuid in uuids for device in self.node.devices):
            self._publish(
                [self._less_ours(device) for device in self.node.devices], self.node.gpu_note
            )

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
            self._surveying, self._recently_held = True, set(self._held)
            self._waiting, self._asked = self._asked, []
            self._set_timer(PATIENCE_SECONDS, self._give_up)
            self._requests.release()

    def _work(self) -> None:
        self._first.put(self._take_survey())
        with suppress(RuntimeError):  # the server has stopped
            while self._requests.acquire():
                self._loop.call_soon_threadsafe(self._finish, self._take_survey())

    def _take_survey(self) -> Found | None:
        try:
            return self._survey.take()
        except Exception:
            log.exception("cannot survey the GPUs")
            return None

    def _finish(self, found: Found | None) -> None:
        if found is not None:
            self._absorb(found)
        for then in self._waiting:
            then()
        self._surveying, self._waiting = False, []
        if self._asked:
            self.refresh()
        else:
            self._schedule()

    def _give_up(self) -> None:
        """Until the survey does return, no GPU is handed out."""
        log.error(_NO_ANSWER)
        self._publish(
            [replace(device, fault=_NO_ANSWER) for device in self.node.devices], _NO_ANSWER
        )
        waiting, self._waiting, self._asked = [*self._waiting, *self._asked], [], []
        for then in waiting:
            then()

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, action)

    def _schedule(self) -> None:
        watchful = any(device.outsider for device in self.node.devices)
        seconds = self._survey.interval * (_WATCHFUL_FRACTION if watchful else 1)
        self._set_timer(seconds, self.refresh)

    def _absorb(self, found: Found) -> None:
        now = time.monotonic()
        for device, sample in found:
            idle = None
            if device.uuid in self._held and sample.utilization_percent == 0:
                idle = round(now - self._idle_since.setdefault(device.uuid, now), 1)
            else:
                self._idle_since.pop(device.uuid, None)
            self.use[device.uuid] = GpuUse(sample.utilization_percent, sample.memory_used, idle)
        self._publish([self._less_ours(device) for device, _ in found], self._survey.note)

    def _less_ours(self, device: Device) -> Device:
        return replace(device, outsider=None) if device.uuid in self._recently_held else device

    def _publish(self, devices: list[Device], note: str | None) -> None:
        node = replace(self.node, devices=tuple(devices), gpu_note=note)
        if node != self.node:
            self.node = node
            self._changed(node)
