"""Checks that a webhook was signed by Replicate."""

import asyncio
import base64
import hmac
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from dibs.backends.replicate.api import Replicate, ReplicateError
from dibs.model.errors import Unauthenticated, Unavailable

_TOLERANCE_SECONDS = 300
# Anyone can send a bad signature, and must not thereby use up the account's rate limit.
_REFETCH_SECONDS = 60.0


class Signatures:
    def __init__(self, api: Replicate) -> None:
        self._api, self._key = api, b""
        self._fetched_at = float("-inf")
        self._fetching = asyncio.Lock()

    async def check(self, headers: Mapping[str, str], body: bytes) -> None:
        name, stamp, signed = (
            headers.get(f"webhook-{h}", "") for h in ("id", "timestamp", "signature")
        )
        if not (name and signed and re.fullmatch("[0-9]{1,12}", stamp)):
            raise Unauthenticated(
                "a webhook needs webhook-id, webhook-timestamp and webhook-signature"
            )
        if abs(time.time() - int(stamp)) > _TOLERANCE_SECONDS:
            raise Unauthenticated(
                f"the webhook's timestamp is more than {_TOLERANCE_SECONDS} s off"
            )
        message = f"{name}.{stamp}.".encode("latin-1") + body
        if not self._verifies(message, signed):
            await self._fetch_key()  # it may have been rotated
            if not self._verifies(message, signed):
                raise Unauthenticated("the webhook's signature is wrong")

    def _verifies(self, message: bytes, signatures: str) -> bool:
        expected = b"v1," + base64.b64encode(hmac.digest(self._key, message, "sha256"))
        given = signatures.encode("latin-1").split()
        return bool(self._key) and any([hmac.compare_digest(each, expected) for each in given])

    async def _fetch_key(self) -> None:
        async with self._fetching:
            if time.monotonic() - self._fetched_at >= _REFETCH_SECONDS:
                self._fetched_at = time.monotonic()
                with suppress(ReplicateError, ValueError):
                    secret = await self._api.call("GET", "/webhooks/default/secret")
                    self._key = base64.b64decode(str(secret.get("key", "")).removeprefix("whsec_"))
        if not self._key:
            raise Unavailable("cannot get the key that webhooks are signed with")
