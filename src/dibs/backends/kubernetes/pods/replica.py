"""Runs one replica: creates its Pod, watches it to its end, and deletes it if it must stop."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from dibs.backends.kubernetes.api import Api, KubeError, Writes
from dibs.backends.kubernetes.names import CONTAINER, name_of
from dibs.backends.kubernetes.objects import Pod
from dibs.backends.kubernetes.options import Manifest
from dibs.backends.kubernetes.pods.endings import Obstacle, ending_of, has_ended, lost, obstacle_to
from dibs.backends.kubernetes.pods.pod_log import PodLog
from dibs.backends.kubernetes.pods.results import with_result
from dibs.backends.kubernetes.streams.entrance import PodEntrance
from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending

# Masking anything shorter would garble a message, and hide no secret.
_SHORTEST_SECRET = 6


class ReplicaContext(NamedTuple):
    api: Api
    writes: Writes
    patience: float  # seconds to wait for a Pod that cannot start
    is_current: Callable[[], bool]  # whether what the watches have told is current
    has_node: Callable[[str], bool]


class PodReplica:
    def __init__(self, ref: AttemptRef, context: ReplicaContext, log_path: str) -> None:
        self.ref, self.name, self._context = ref, name_of(ref), context
        self.log = PodLog(context.api, self.name, log_path)
        self.entrance = PodEntrance(context.api, log_path, self._give_up_for_input)
        self.pod: Pod | None = None  # as the watch last showed it, unless it is gone
        self.tried_node = False  # whether its node has started it, or refused to
        self._final_pod: Pod | None = None
        self._woken = asyncio.Event()
        self._stop_asked = self._deleted = self._in_doubt = self._pod_requested = False
        self._failure: AttemptEnded | None = None  # set if dibs gives the Pod up; it is the end
        self._stuck: tuple[Ending, int] | None = None  # the kind of obstacle
        self._stuck_since = 0.0
        self._secrets: list[str] = []

    def see(self, pod: Pod, gone: bool) -> None:
        self.pod = None if gone else pod
        if self._final_pod is None and (gone or has_ended(pod)):
            self._final_pod = pod
        self.entrance.see(pod, has_ended=self._final_pod is not None)
        self._woken.set()

    def look_again(self) -> None:
        """Has the Pod checked anew, since it may have come and gone during a gap in the watch."""
        self._in_doubt, self._stuck = True, None
        self._woken.set()

    def stop(self) -> None:
        self._stop_asked = True
        self._woken.set()

    async def run(self, manifests: dict[str, Manifest], secrets: Iterable[str]) -> AttemptEnded:
        self._secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
        made = await self._create(manifests)
        return await self._finish(made)

    async def resume(self) -> AttemptEnded:
        """Carries on with a replica that an earlier server left, at whatever point."""
        self._pod_requested, self._in_doubt = await self.log.begun(), True
        return await self._finish(["secrets", "services"] if self.ref.rank == 0 else ["secrets"])

    async def _create(self, manifests: dict[str, Manifest]) -> list[str]:
        """Creates the objects, and returns the kinds besides the Pod that may now exist."""
        await self.log.begin()
        tried: list[str] = []

        def wanted() -> bool:
            if not self._stop_asked and kind not in tried:
                tried.append(kind)
            return not self._stop_asked

        try:
            for kind, manifest in manifests.items():
                await self._context.writes.create(kind, manifest, wanted)
        except KubeError as error:
            ending = Ending.LOST if (error.status or 0) >= 500 else Ending.LAUNCH_FAILED
            self._give_up(Obstacle(ending, f"Kubernetes refused it: {error}"))
        self._pod_requested = "pods" in tried
        self._in_doubt |= self._stop_asked or self._failure is not None
        return [kind for kind in tried if kind != "pods"]

    async def _finish(self, other_kinds: list[str]) -> AttemptEnded:
        ended = await self._await_end()
        await self.entrance.close()
        ran = self._final_pod and self._final_pod.state_of(CONTAINER).terminated
        await self.log.finish(can_read=bool(ran) and self._context.has_node(self.ref.node))
        # These go before the end is reported, since nothing remembers them once that is committed.
        for kind in other_kinds:
            await self._context.writes.delete(kind, self.name)
        has_log, lost_output = await self.log.exists(), self.log.lost_bytes
        return replace(self._failure or ended, has_log=has_log, lost_output=lost_output)

    async def _await_end(self) -> AttemptEnded:
        while True:
            self._woken.clear()
            if self._final_pod:
                ended = ending_of(self.ref, self._final_pod, self._stop_asked)
                return with_result(ended, self._final_pod)
            seconds = math.inf
            if self.pod is None:
                if await self._is_missing():
                    return self._without_pod()
            elif self._context.is_current() and not self._context.has_node(self.ref.node):
                return lost(self.ref, f"its node {self.ref.node} is gone")
            else:
                seconds = await self._step(self.pod)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if seconds == math.inf else seconds):
                    await self._woken.wait()

    async def _is_missing(self) -> bool:
        in_doubt, self._in_doubt = self._in_doubt, False
        missing = in_doubt and not await self._context.writes.pod_exists(self.name)
        return missing and self._final_pod is None

    def _without_pod(self) -> AttemptEnded:
        if not self._pod_requested:
            detail = "its Pod had not been asked for yet"
            return AttemptEnded(ref=self.ref, ending=Ending.UNSTARTED, detail=detail)
        if self._stop_asked:
            return AttemptEnded(ref=self.ref, ending=Ending.EXITED)
        return lost(self.ref, "its Pod is gone")

    async def _step(self, pod: Pod) -> float:
        """Follows a live Pod's log, and deletes the Pod if due. Returns how long to sleep."""
        if pod.state_of(CONTAINER).running:
            self.log.follow()
        seconds = self._patience_left(pod)
        if (self._stop_asked or self._failure) and not self._deleted:
            await self.log.attached()
            await self._context.writes.delete_pod(pod)
            self._deleted = True
        return seconds

    def _patience_left(self, pod: Pod) -> float:
        """Returns how long an obstacle may still last, and gives the Pod up if that is over."""
        settled = self._failure or self._stop_asked or pod.metadata.deletion_timestamp
        if settled or not self._context.is_current() or (obstacle := obstacle_to(pod)) is None:
            self._stuck = None
            return math.inf
        now = asyncio.get_running_loop().time()
        if self._stuck != (obstacle.ending, obstacle.timeouts):
            self._stuck, self._stuck_since = (obstacle.ending, obstacle.timeouts), now
        if (left := self._stuck_since + self._context.patience * obstacle.timeouts - now) > 0:
            return left
        self._give_up(obstacle)
        return math.inf

    def _give_up_for_input(self, ending: Ending, cause: str) -> None:
        if not (self._failure or self._stop_asked):
            self._give_up(Obstacle(ending, cause))
            self._woken.set()

    def _give_up(self, obstacle: Obstacle) -> None:
        cause = obstacle.cause
        for secret in self._secrets:  # a webhook may have quoted one
            cause = cause.replace(secret, "***")
        self._failure = AttemptEnded(ref=self.ref, ending=obstacle.ending, detail=cause)
