"""Downloads a prediction's output files, which Replicate deletes after an hour."""

import asyncio
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress

import httpx

from dibs import __version__
from dibs.backends.replicate.api import NotDone, RequestRefused
from dibs.backends.replicate.options import CloudOptions

_DELIVERY_DOMAIN = "replicate.delivery"
_CHUNK_BYTES = 2**20
# The database and the logs of running jobs may be on the same disk.
_KEEP_FREE_BYTES = 256 * 2**20
_LONGEST_NAME = 100


class Downloads:
    def __init__(self, options: CloudOptions) -> None:
        self._api, self._token = httpx.URL(options.base_url), options.token
        # httpx drops the Authorization header when it follows a redirect to another origin.
        self._http = httpx.AsyncClient(
            headers={"user-agent": f"dibs/{__version__}"},
            timeout=httpx.Timeout(options.timeout, pool=None),
            follow_redirects=True,
        )

    def files_among(self, urls: Iterable[str]) -> dict[str, httpx.URL]:
        """Returns the URLs that are files at Replicate, by the name that each is saved under.

        A job decides its own output, so following other URLs would let it read the lab's network.
        """
        files: dict[str, httpx.URL] = {}
        for text in urls:
            with suppress(httpx.InvalidURL):
                if self._is_file(url := httpx.URL(text)):
                    name = re.sub(r"[^\w.-]", "_", url.path.rpartition("/")[2], flags=re.ASCII)
                    name = name[-_LONGEST_NAME:].lstrip(".-") or "output"
                    while name in files:
                        name = f"{len(files) + 1}-{name}"
                    files[name] = url
        return files

    async def save(self, url: httpx.URL, path: str) -> int:
        """Writes the file whole or not at all, and returns its size. Retry after NotDone."""
        folder = os.path.dirname(path)
        partial = os.path.join(folder, ".partial")
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            size = await self._download(url, partial)
            os.replace(partial, path)
        except httpx.HTTPError as error:
            raise NotDone(f"the download broke off ({type(error).__name__})") from None
        except OSError as error:
            raise NotDone(f"cannot write in {folder}: {error.strerror}") from None
        finally:
            with suppress(OSError):
                os.unlink(partial)
        return size

    async def _download(self, url: httpx.URL, path: str) -> int:
        trusted = _is_delivery(url) or (url.scheme, url.port) == (self._api.scheme, self._api.port)
        headers = {"authorization": f"Bearer {self._token}"} if trusted else {}
        async with self._http.stream("GET", url, headers=headers) as reply:
            if (status := reply.status_code) != 200:
                is_transient = status >= 500 or status in (408, 429)
                raise (NotDone if is_transient else RequestRefused)(f"Replicate answered {status}")
            with open(path, "wb") as file:
                _require_room(path, int(reply.headers.get("content-length", 0)))
                async for chunk in reply.aiter_bytes(_CHUNK_BYTES):
                    _require_room(path, len(chunk))
                    await asyncio.to_thread(file.write, chunk)
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
                return file.tell()

    def _is_file(self, url: httpx.URL) -> bool:
        if url.scheme != self._api.scheme or url.host != self._api.host:
            return _is_delivery(url)
        # With the token, the API's other routes would give away the account's other predictions.
        path = os.path.normpath("/" + url.path.lstrip("/"))
        return "/v1/" not in path or "/v1/files/" in path


def _is_delivery(url: httpx.URL) -> bool:
    return url.scheme == "https" and f".{url.host}".endswith(f".{_DELIVERY_DOMAIN}")


def _require_room(path: str, size: int) -> None:
    if size > shutil.disk_usage(path).free - _KEEP_FREE_BYTES:
        raise NotDone(f"the server's disk has no room for it in {os.path.dirname(path)}")
