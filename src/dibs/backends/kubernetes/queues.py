"""Watches the cluster's Volcano Queue objects, and reads each as a queue manifest."""

import asyncio
import logging
from collections.abc import Callable

from msgspec import json
from msgspec.structs import replace

from dibs.backends.kubernetes.api import Api
from dibs.backends.kubernetes.informer import Informer
from dibs.backends.kubernetes.objects import VolcanoQueue
from dibs.backends.kubernetes.preflight import QUEUES_PATH
from dibs.manifests.queues import API_VERSION, read_manifests
from dibs.model.errors import DibsError
from dibs.model.queue import ROOT, Queue, QueueState, SyncedQueues
from dibs.model.text import printable

log = logging.getLogger(__name__)

_Parsed = dict[str, tuple[VolcanoQueue, Queue | str]]  # by name; a str says why it is unreadable


class QueueSource:
    def __init__(self, api: Api, changed: Callable[[], None]) -> None:
        self._changed, self._stale = changed, asyncio.Event()
        self.informer = Informer(
            api, QUEUES_PATH, VolcanoQueue, {}, lambda *_: self._stale.set(), self._stale.set
        )
        self.latest = SyncedQueues(away=self.informer.trouble)

    async def run(self) -> None:
        parsed: _Parsed = {}
        while True:
            await self._stale.wait()
            self._stale.clear()
            if self.informer.trouble:
                found = SyncedQueues(away=self.informer.trouble)
            else:
                objects = list(self.informer.objects.values())
                parsed = await asyncio.to_thread(_read_all, objects, parsed)
                found = SyncedQueues(
                    queues={name: q for name, (_, q) in parsed.items() if isinstance(q, Queue)},
                    unreadable={name: q for name, (_, q) in parsed.items() if isinstance(q, str)},
                )
            if found != self.latest:
                self.latest = found
                self._changed()


def _read_all(objects: list[VolcanoQueue], before: _Parsed) -> _Parsed:
    found: _Parsed = {}
    for item in objects:
        earlier = before.get(item.metadata.name)
        if earlier and earlier[0] == item:
            found[item.metadata.name] = earlier
            continue
        warnings: list[str] = []
        queue = _read(item, warnings)
        found[item.metadata.name] = item, queue
        if not earlier or earlier[1] != queue:  # Volcano rewrites a status with every job
            for warning in warnings:
                log.warning("%s", printable(warning))
    return found


def _read(item: VolcanoQueue, warnings: list[str]) -> Queue | str:
    name, labels, annotations = item.metadata.name, item.metadata.labels, item.metadata.annotations
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    manifest = {"apiVersion": API_VERSION, "kind": "Queue", "metadata": metadata, "spec": item.spec}
    try:
        read = read_manifests(json.encode(manifest).decode(), "")
    except DibsError as error:
        return str(error)
    queue = read.queues[name]
    warnings += read.warnings
    # Volcano knows nothing of dibs's jobs, so it calls a queue Closed that has yet to drain.
    state = item.status.get("state") if isinstance(item.status, dict) else None
    closed = state in (QueueState.CLOSING, QueueState.CLOSED) and name != ROOT
    return replace(queue, state=QueueState.CLOSING) if closed else queue
