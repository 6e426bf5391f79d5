"""The Replicate back end: starts and stops attempts, takes webhooks, and cancels strays."""

import asyncio
import base64
import hmac
import json
import logging
import re
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from dibs.backends.protocol import CloudBackend, RunningReplica
from dibs.backends.replicate import predictions
from dibs.backends.replicate.api import Replicate, ReplicateError
from dibs.backends.replicate.attempt import CloudAttempt
from dibs.backends.replicate.options import CloudOptions
from dibs.backends.replicate.outputs import Downloads
from dibs.model.addresses import is_private_url
from dibs.model.backend_messages import AttemptRef, CloudLaunch, Report, StraySettled
from dibs.model.cloud import CloudProgress
from dibs.model.errors import Unauthenticated, Unavailable
from dibs.node.job_files import JobFiles

log = logging.getLogger(__name__)

# How long after a create in doubt its prediction could still turn up.
_STRAY_SECONDS = 3600.0
_SLOWEST_POLL_SECONDS = 60.0
_TOLERANCE_SECONDS = 300
# Anyone can send a bad signature, and must not thereby use up the account's rate limit.
_REFETCH_SECONDS = 60.0


class ReplicateProvider(CloudBackend):
    def __init__(
        self, options: CloudOptions, files: JobFiles, report: Callable[[Report], None]
    ) -> None:
        self._options, self._files, self._report = options, files, report
        self.is_private = is_private_url(options.base_url)
        self._api = Replicate(options)
        self._downloads, self._signatures = Downloads(options), Signatures(self._api)
        self._attempts: dict[AttemptRef, CloudAttempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, launch: CloudLaunch) -> None:
        ref = launch.ref
        attempt = CloudAttempt(
            launch, self._api, self._downloads, self._files, self._options, self._report
        )
        self._attempts[ref] = attempt
        self._spawn(attempt.run()).add_done_callback(lambda _: self._attempts.pop(ref))

    def stop(self, ref: AttemptRef) -> None:
        if attempt := self._attempts.get(ref):
            attempt.stop()

    def recover_start(self, replica: RunningReplica, cause: str) -> None:
        """Follows a prediction that exists already, and creates none."""
        ref, remote = replica.ref, replica.remote or CloudProgress()
        launch = CloudLaunch(
            ref=ref, model="", training=None, refusal=cause, hf_token=None, remote=remote
        )
        self.start(launch)

    def confirm(self, ref: AttemptRef) -> None:
        if attempt := self._attempts.get(ref):
            attempt.committed.set()

    def look_for_stray(self, handle: str, asked_at: float) -> None:
        self._spawn(self._settle_stray(handle, asked_at))

    async def take_webhook(self, headers: Mapping[str, str], body: bytes) -> None:
        """Takes a webhook. Webhooks repeat and overtake each other, so it only prompts a poll."""
        await self._signatures.check(headers, body)
        with suppress(ValueError, TypeError, KeyError):
            prediction_id = json.loads(body)["id"]
            for attempt in self._attempts.values():
                if attempt.remote.prediction == prediction_id:
                    attempt.news.set()

    async def _settle_stray(self, handle: str, asked_at: float) -> None:
        """Looks for a prediction whose creation was in doubt, cancels it, and reports its cost."""
        pause = 1.0
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _SLOWEST_POLL_SECONDS)
            try:
                found = await predictions.find(self._api, handle, asked_at)
                if found and found.get("status") not in predictions.ENDS:
                    stray = found["id"]
                    log.warning(
                        "prediction %s turned up after its job failed; cancelling it", stray
                    )
                    found = await predictions.cancel(self._api, stray) or {"status": "canceled"}
            except ReplicateError as error:
                log.error("cannot look for a prediction whose creation was in doubt: %s", error)
                continue
            if found and found.get("status") in predictions.ENDS:
                return self._report(StraySettled(handle, predictions.billed_seconds(found)))
            if not found and time.time() - asked_at > _STRAY_SECONDS:
                return self._report(StraySettled(handle))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


class Signatures:
    """Checks that a webhook was signed by Replicate."""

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
