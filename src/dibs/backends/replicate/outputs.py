"""Keeps a prediction's log and output files, which Replicate deletes after an hour."""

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
from dibs.node.keeper.logs.disk_room import SERVER_DISK_FULL, LogTail, require_room

_DELIVERY_DOMAIN = "replicate.delivery"
_CHUNK_BYTES = 2**20
# The database and the logs of running jobs may be on the same disk.
_KEEP_FREE_BYTES = 256 * 2**20
_LONGEST_NAME = 100


class JobLog:
    """A cloud attempt's log: what dibs did to start it, and then the prediction's own output.

    Its size says where to go on from, so output can wait for room on disk.
    """

    def __init__(self, path: str, secrets: Iterable[str | None]) -> None:
        self._path = path
        self._secrets = [secret.encode(errors="replace") for secret in secrets if secret]
        self.lost_bytes = 0
        self._is_cut = False

    @property
    def size(self) -> int:
        with suppress(OSError):
            return os.path.getsize(self._path)
        return 0

    def say(self, message: str) -> None:
        self._append(f"dibs: {message}\n".encode(errors="replace"))

    def catch_up(self, output: object, start: int, whole: bool) -> None:
        """Appends what is new in `output`, which is all so far and belongs at offset `start`.

        Secrets are masked. `whole` says that the prediction has ended.
        """
        raw = output.encode(errors="replace") if isinstance(output, str) else b""
        for secret in self._secrets:
            raw = raw.replace(secret, b"*" * len(secret))
            # Hold back the start of a secret, whose rest may come with the next poll.
            begun = (n for n in range(len(secret), 0, -1) if not whole and raw.endswith(secret[:n]))
            raw = raw[: len(raw) - next(begun, 0)]
        if self._is_cut or not (news := raw[max(0, self.size - start) :]):
            return
        try:
            require_room(os.path.dirname(self._path), self.size, len(news))
        except OSError:
            if whole:
                self._write_only_the_end(news)
        else:
            self._append(news)

    def _write_only_the_end(self, rest: bytes) -> None:
        tail = LogTail()
        tail.add(rest)
        written = self._append(tail.as_ending(SERVER_DISK_FULL))
        self._is_cut, self.lost_bytes = True, tail.dropped if written else len(rest)

    def _append(self, raw: bytes) -> bool:
        with suppress(OSError):
            with open(self._path, "ab") as file:
                file.write(raw)
            return True
        return False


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
                _require_room_for_download(path, int(reply.headers.get("content-length", 0)))
                async for chunk in reply.aiter_bytes(_CHUNK_BYTES):
                    _require_room_for_download(path, len(chunk))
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


def _require_room_for_download(path: str, size: int) -> None:
    if size > shutil.disk_usage(path).free - _KEEP_FREE_BYTES:
        raise NotDone(f"the server's disk has no room for it in {os.path.dirname(path)}")
