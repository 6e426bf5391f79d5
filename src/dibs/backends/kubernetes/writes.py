"""Creates and deletes objects in the namespace, a few at a time, until the API server answers."""

import asyncio
import logging
from collections.abc import Callable, Iterator

from dibs.backends.kubernetes.api import Api, KubeError
from dibs.backends.kubernetes.objects import Pod

log = logging.getLogger(__name__)

_AT_A_TIME = 8
_MALFORMED = (400, 413, 422)
_NOT_THE_OBJECTS_FAULT = (None, 401, 429)


def _pauses() -> Iterator[float]:
    yield from (0.2, 0.5, 1.0, 2.0)
    while True:
        yield 5.0


class Writes:
    def __init__(self, api: Api, patience: float) -> None:
        self._api, self._patience = api, patience
        # The limits are separate, so that a cancel does not wait behind a thousand starts.
        self._creating, self._deleting = (asyncio.Semaphore(_AT_A_TIME) for _ in range(2))

    async def create(self, kind: str, manifest: object, wanted: Callable[[], bool]) -> None:
        """Creates an object while it is `wanted`. Raises KubeError only for a lasting refusal.

        A quota's or a webhook's refusal may pass, so it is retried for a while.
        """
        refused_for = 0.0
        for pause in _pauses():
            try:
                async with self._creating:
                    self._api.require_active()
                    if wanted():
                        await self._api.call("POST", self._api.path(kind), manifest)
                return
            except KubeError as error:
                if error.status == 409:  # an earlier try got through
                    return
                refused = error.status not in _NOT_THE_OBJECTS_FAULT
                if error.status in _MALFORMED or (refused and refused_for >= self._patience):
                    raise
                refused_for = refused_for + pause if refused else 0.0
            await asyncio.sleep(pause)

    async def delete_pod(self, pod: Pod) -> None:
        """Deletes a Pod with the grace that it states, and never another Pod of the same name."""
        await self.delete("pods", pod.metadata.name, {"preconditions": {"uid": pod.metadata.uid}})

    async def delete(self, kind: str, name: str, conditions: object = None) -> None:
        logged = False
        for pause in _pauses():
            try:
                async with self._deleting:
                    self._api.require_active()
                    await self._api.call("DELETE", self._api.path(kind, name), conditions)
                return
            except KubeError as error:
                if error.status in (404, 409):
                    return
                if error.status and not logged:
                    log.error("cannot delete %s/%s yet: %s", kind, name, error)
                    logged = True
            await asyncio.sleep(pause)

    async def pod_exists(self, name: str) -> bool:
        waits = _pauses()
        while True:
            try:
                async with self._deleting:
                    await self._api.call("GET", self._api.path("pods", name))
                return True
            except KubeError as error:
                if error.status == 404:
                    return False
            await asyncio.sleep(next(waits))
