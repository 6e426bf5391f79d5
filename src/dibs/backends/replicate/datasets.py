"""Gets a job's local datasets to where its prediction can fetch them."""

import asyncio
import copy
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any
from urllib.parse import quote

from dibs import accounts
from dibs.backends.replicate import pack
from dibs.backends.replicate.api import Json, Refused, Replicate, Trouble, persistently
from dibs.backends.replicate.bucket import Bucket
from dibs.backends.replicate.options import CloudOptions
from dibs.model.cloud import DATA_FOLDER, local_datasets
from dibs.model.errors import Invalid
from dibs.model.launch import CloudLaunch
from dibs.model.text import plural, printable, wire_to_os

FILES_API_LIMIT = 100 * 10**6
PATIENCE_SECONDS = 600.0
_UPLOAD_TIMEOUT_SECONDS = 300.0
_IN_BUCKET = "s3:"

Say = Callable[[str], None]


def lay_out(launch: CloudLaunch) -> tuple[list[Any], dict[str, str]]:
    """The dataloader as it reads beside the archive, and each folder under its name in there."""
    dataloader, names = copy.deepcopy(launch.dataloader), dict[str, str]()
    for entry in local_datasets(dataloader):
        folder = os.path.join(wire_to_os(launch.cwd), entry[DATA_FOLDER])
        name = os.path.basename(folder := os.path.normpath(folder)) or "data"
        while folder not in names and name in names.values():
            name += "_"
        entry |= {"type": "local", DATA_FOLDER: names.setdefault(folder, name)}
    return dataloader, {name: folder for folder, name in names.items()}


class Uploads:
    def __init__(self, api: Replicate, options: CloudOptions, scratch: str) -> None:
        self._api, self._scratch = api, scratch
        self._bucket = Bucket(options.bucket, options.aws) if options.bucket else None

    async def send(self, launch: CloudLaunch, folders: dict[str, str], say: Say) -> tuple[str, str]:
        """Returns the archive's URL, and the key to remove it by."""
        name = f"dibs-{launch.ref.job_id}-{launch.ref.number}.zip"
        try:
            with tempfile.TemporaryFile(dir=self._scratch) as archive:
                await self._pack(folders, launch.account, archive, say)
                size = os.fstat(archive.fileno()).st_size
                self._check_size(size)
                if self._bucket and size > FILES_API_LIMIT:
                    say(f"uploading {_megabytes(size)} to {self._bucket.url}")
                    url = await self._bucket.put(name, archive, _Meter(size, say).count)
                    return url, _IN_BUCKET + name
                say(f"uploading {_megabytes(size)} to Replicate")
                stored = await persistently(
                    lambda: self._post(name, archive, size, say), PATIENCE_SECONDS
                )
                return str(stored["urls"]["get"]), str(stored["id"])
        except (OSError, Invalid) as error:
            raise Refused(f"cannot pack the datasets: {error}") from None
        except (KeyError, TypeError):
            raise Refused("Replicate took the datasets, and gave no URL for them") from None

    async def remove(self, key: str) -> None:
        """One try: Replicate's files expire by themselves, and a bucket can be told to."""
        with suppress(Trouble):
            if not key.startswith(_IN_BUCKET):
                await self._api.call("DELETE", f"/files/{quote(key, safe='')}")
            elif self._bucket:
                await self._bucket.remove(key.removeprefix(_IN_BUCKET))

    async def _post(self, name: str, archive: IO[bytes], size: int, say: Say) -> Json:
        files = {"content": (name, _Metered(archive, _Meter(size, say)), "application/zip")}
        return await self._api.call("POST", "/files", files=files, timeout=_UPLOAD_TIMEOUT_SECONDS)

    async def _pack(
        self, folders: dict[str, str], account: str | None, archive: IO[bytes], say: Say
    ) -> None:
        rights = None
        if account:
            found = await asyncio.to_thread(accounts.look_up, account)
            rights = {"uid": found.uid, "gid": found.gid, "groups": found.groups}
        packer = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", "-X", "utf8", pack.__file__),
            stdin=asyncio.subprocess.PIPE,
            stdout=archive,
            stderr=asyncio.subprocess.PIPE,
            # It turns into the submitter's process, so it must know none of the server's secrets.
            env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
        )
        assert packer.stdin is not None
        assert packer.stderr is not None
        try:
            packer.stdin.write(json.dumps({"folders": folders, "account": rights}).encode())
            packer.stdin.close()
            async for line in packer.stderr:
                self._follow(json.loads(line) if line.startswith(b"{") else {}, say)
            if code := await packer.wait():
                raise Refused(f"cannot pack the datasets: the packer ended with {code}")
        finally:
            with suppress(ProcessLookupError):
                packer.kill()

    def _follow(self, step: Json, say: Say) -> None:
        if "error" in step:
            raise Refused(f"cannot pack the datasets: {printable(step['error'])}")
        if "files" in step:
            if not step["files"]:
                raise Refused("its local datasets hold no files")
            self._check_size(step["total"])
            say(f"packing {plural(step['files'], 'file')}, {_megabytes(step['total'])}")
        elif "percent" in step:
            say(f"packed {step['percent']}%")

    def _check_size(self, size: int) -> None:
        if size > FILES_API_LIMIT and not self._bucket:
            raise Refused(
                f"its datasets come to {_megabytes(size)}, and Replicate takes files of 100 MB; "
                "an admin can give the server an --s3-bucket"
            )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 10**5 else f"{size:,} bytes"


class _Meter:
    def __init__(self, total: int, say: Say) -> None:
        self._total, self._say, self._done = total, say, 0

    def count(self, more: int) -> None:
        before, self._done = self._done * 10 // self._total, self._done + more
        if (tenths := self._done * 10 // self._total) > before:
            self._say(f"uploaded {min(tenths * 10, 100)}%")


class _Metered:
    """As much of a file as httpx needs."""

    def __init__(self, file: IO[bytes], meter: _Meter) -> None:
        self._file, self._meter = file, meter
        self.fileno, self.seek = file.fileno, file.seek

    def read(self, size: int) -> bytes:
        chunk = self._file.read(size)
        self._meter.count(len(chunk))
        return chunk
