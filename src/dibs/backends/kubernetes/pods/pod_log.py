"""Copies a Pod's output into its job's log, from its first line to its last."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from dibs.backends.kubernetes.api import Api, KubeError
from dibs.backends.kubernetes.names import CONTAINER
from dibs.backends.kubernetes.pods.log_file import LogFile
from dibs.model.restores import ACTIVE_LEASE_SECONDS
from dibs.node.keeper.logs.disk_room import NO_ROOM

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_LAST_TRIES = 5
# After this much silence a stream is opened again, in case its connection has died.
_SILENCE_WHILE_RUNNING, _SILENCE_AT_THE_END = 300.0, 20.0
_PATIENCE_SECONDS = 5.0

# One thread, so that a write whose task was cancelled ends before the next one begins.
_DISK = ThreadPoolExecutor(1, "pod-logs")
# After a restart, thousands of handshakes at once would hold up the event loop.
_OPENING, _SECONDS_BETWEEN_OPENINGS = asyncio.Lock(), 0.005


class PodLog:
    def __init__(self, api: Api, pod_name: str, path: str) -> None:
        self._api, self._pod_name, self._file = api, pod_name, LogFile(path)
        self._follower: asyncio.Task[None] | None = None
        self._attached, self._ending = asyncio.Event(), asyncio.Event()
        self._chunks = 0  # received so far
        self._not_before = 0.0
        self.lost_bytes = 0  # output that the disk had no room for

    def take_over(self) -> None:
        """Delays writing, since the last server may not know yet that it was replaced."""
        self._not_before = time.monotonic() + ACTIVE_LEASE_SECONDS

    async def begin(self) -> None:
        with suppress(OSError):  # a full disk is not the job's fault
            await _on_disk(self._file.begin)

    async def begun(self) -> bool:
        return await _on_disk(lambda: self._file.begun)

    async def exists(self) -> bool:
        return await _on_disk(lambda: self._file.exists)

    def close(self) -> None:
        _DISK.submit(self._file.close)

    def follow(self) -> None:
        """Starts copying. The kubelet rotates its files and removes them, so this cannot wait."""
        self._follower = self._follower or asyncio.create_task(self._keep_following())

    async def attached(self) -> None:
        """Waits a while for a stream to open, after which deleting the Pod loses no output."""
        if self._follower:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._attached.wait(), _PATIENCE_SECONDS)

    async def finish(self, can_read: bool) -> None:
        """Stops following, and reads the end again, since a cut stream can look complete."""
        self._ending.set()
        while self._follower and not self._follower.done():
            before = self._chunks
            await asyncio.wait([self._follower], timeout=_PATIENCE_SECONDS)
            if before == self._chunks or not can_read:
                self._follower.cancel()
        tries, only_the_end = 0, False
        while can_read:
            try:
                await self._copy(follow=False, only_the_end=only_the_end)
                self.lost_bytes = await _on_disk(self._file.write_the_end)
                return
            except KubeError as error:
                if error.status == 404:
                    return
                tries += error.status is not None  # while the API is away, the Pod stays
                if tries == _LAST_TRIES:
                    note = f"the end of the output could not be read: {error}"
                    with suppress(OSError):
                        await _on_disk(self._file.say, note)
                    return
            except OSError as error:
                if error.errno in NO_ROOM and not only_the_end:
                    only_the_end = True
                    continue
                log.error("cannot save the log of Pod %s yet: %s", self._pod_name, error)
                await asyncio.sleep(_LONGEST_PAUSE)
            await asyncio.sleep(_FIRST_PAUSE * 2**tries)

    async def _keep_following(self) -> None:
        pause = _FIRST_PAUSE
        while not self._ending.is_set():
            before = self._chunks
            with suppress(KubeError, OSError):
                await self._copy(follow=True)
            self._attached.clear()
            flowed = self._chunks - before > 1  # every stream begins with a chunk seen before
            pause = _FIRST_PAUSE if flowed else min(pause * 2, _LONGEST_PAUSE)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), pause)

    async def _copy(self, follow: bool, only_the_end: bool = False) -> None:
        if (left := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(left)
        self._api.require_active()
        params = {"container": CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if since := await _on_disk(self._file.rewind, only_the_end):
            params["sinceTime"] = since
        path = self._api.path("pods", self._pod_name, "log")
        async with _OPENING:
            await asyncio.sleep(_SECONDS_BETWEEN_OPENINGS)
        most_silence = _SILENCE_WHILE_RUNNING if follow else _SILENCE_AT_THE_END
        async with self._api.stream(path, params, most_silence) as chunks:
            self._attached.set()
            async for chunk in chunks:
                self._api.require_active()
                await _on_disk(self._file.take, chunk)
                self._chunks += 1


async def _on_disk(work: Callable[..., T], *args: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(_DISK, work, *args)
