"""A copy of the cluster's objects of one kind, kept current by a watch."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from dibs.backends.kubernetes.api import Api, ApiStatus, KubeError, Params
from dibs.backends.kubernetes.objects import Object

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Object)

_PAGE = 500
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
# The API server ends each watch after this long, so a longer silence means a dead connection.
_WATCH_SECONDS = 60
_SILENCE_MARGIN = 15


class _PageMetadata(Struct, rename="camel"):
    resource_version: str
    more: str = field(default="", name="continue")


class _Page(Struct):
    metadata: _PageMetadata
    items: list[Raw] | None = None


class _Event(Struct):
    type: str
    object: Raw


class Informer(Generic[T]):
    """Lists and then watches. It calls `changed(object, gone)`, and `listed` after each list.

    `listed` is also called after a list that failed, and `trouble` then says why.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        kind: type[T],
        selectors: Params,
        changed: Callable[[T, bool], None],
        listed: Callable[[], None],
        watch_seconds: int = _WATCH_SECONDS,
    ) -> None:
        self._api, self._path, self._selectors = api, path, selectors
        self._decode = msgspec.json.Decoder(kind).decode
        self._changed, self._listed, self._watch_seconds = changed, listed, watch_seconds
        self.objects: dict[str, T] = {}  # by uid
        self.trouble: str | None = "no answer yet"  # why the copy may be out of date

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                version = await self._list()
            except (KubeError, msgspec.DecodeError) as error:
                self.trouble = str(error)
                self._listed()
            else:
                self.trouble = None
                self._listed()
                began = asyncio.get_running_loop().time()
                try:
                    while True:
                        version = await self._watch(version)
                        await asyncio.sleep(_FIRST_PAUSE)
                except (KubeError, msgspec.DecodeError) as error:
                    log.info("the watch of %s ended (%s); listing again", self._path, error)
                if asyncio.get_running_loop().time() - began > _LONGEST_PAUSE:
                    pause = _FIRST_PAUSE
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _list(self) -> str:
        found: dict[str, T] = {}
        params = {**self._selectors, "limit": _PAGE}
        while True:
            reply = await self._api.call("GET", self._path, params=params)
            page = msgspec.json.decode(reply, type=_Page)
            found |= {item.metadata.uid: item for item in map(self._decode, page.items or ())}
            if not page.metadata.more:
                break
            params["continue"] = page.metadata.more
        for uid in self.objects.keys() - found.keys():
            self._update(self.objects[uid], gone=True)
        for uid, item in found.items():
            if item != self.objects.get(uid):
                self._update(item, gone=False)
        return page.metadata.resource_version

    async def _watch(self, version: str) -> str:
        """Follows one watch until the API server ends it, and returns the version to go on from."""
        params = {
            **self._selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": self._watch_seconds,
        }
        most_silence, unfinished = self._watch_seconds + _SILENCE_MARGIN, b""
        async with self._api.stream(self._path, params, most_silence) as chunks:
            async for chunk in chunks:
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    version = self._apply_event(msgspec.json.decode(line, type=_Event))
        return version

    def _apply_event(self, event: _Event) -> str:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=ApiStatus)
            raise KubeError(f"{status.code}: {status.message}", status.code)
        if event.type == "BOOKMARK":
            return msgspec.json.decode(event.object, type=Object).metadata.resource_version
        item = self._decode(event.object)
        self._update(item, gone=event.type == "DELETED")
        return item.metadata.resource_version

    def _update(self, item: T, gone: bool) -> None:
        if gone:
            self.objects.pop(item.metadata.uid, None)
        else:
            self.objects[item.metadata.uid] = item
        self._changed(item, gone)
