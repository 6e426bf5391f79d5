"""An S3 bucket, for archives that are too large for Replicate's own files."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import IO, Any

from dibs.backends.replicate.api import Refused

# A prediction fetches its archive as it starts.
_LINK_SECONDS = 24 * 3600
_ARGUMENTS = {
    "AWS_ACCESS_KEY_ID": "aws_access_key_id",
    "AWS_SECRET_ACCESS_KEY": "aws_secret_access_key",
    "AWS_SESSION_TOKEN": "aws_session_token",
    "AWS_DEFAULT_REGION": "region_name",
    "AWS_REGION": "region_name",
    "AWS_ENDPOINT_URL": "endpoint_url",
}


class Bucket:
    def __init__(self, url: str, variables: Mapping[str, str]) -> None:
        self.url, self._variables = url, variables
        self._name, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""

    async def put(self, name: str, file: IO[bytes], count: Callable[[int], None]) -> str:
        """Returns a link that needs no credentials."""
        key, given_up = self._prefix + name, threading.Event()

        def sent(size: int) -> None:
            if given_up.is_set():
                raise InterruptedError
            count(size)

        def upload() -> str:
            file.seek(0)
            self._client.upload_fileobj(file, self._name, key, Callback=sent)
            where = {"Bucket": self._name, "Key": key}
            return str(self._client.generate_presigned_url("get_object", where, _LINK_SECONDS))

        try:
            return str(await self._in_thread(upload))
        finally:
            given_up.set()

    async def remove(self, name: str) -> None:
        key = self._prefix + name
        await self._in_thread(lambda: self._client.delete_object(Bucket=self._name, Key=key))

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        given = {
            _ARGUMENTS[name]: self._variables[name]
            for name in _ARGUMENTS
            if name in self._variables
        }
        return boto3.client("s3", config=Config(signature_version="s3v4"), **given)

    async def _in_thread(self, work: Callable[[], object]) -> object:
        try:
            return await asyncio.to_thread(work)
        except Exception as error:  # boto3's have no common base, and it has retried already
            raise Refused(f"cannot use {self.url}: {error}") from None
