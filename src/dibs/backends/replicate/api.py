"""Replicate's HTTP API, with its failures sorted by what they leave in doubt."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx

from dibs import __version__
from dibs.backends.replicate.options import CloudOptions
from dibs.model.text import printable

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
_LONGEST_RETRY_AFTER_SECONDS = 600.0
_LONGEST_DETAIL = 300
# Replicate's clock may be behind this one by this much.
_CLOCK_SLACK_SECONDS = 3600

Json = dict[str, Any]
T = TypeVar("T")


class ReplicateError(Exception):
    """A call to Replicate that did not succeed."""

    retry_after: float | None = None


class NotDone(ReplicateError):
    """A call that certainly had no effect, and may be tried again: a 429, or no connection."""


class InDoubt(ReplicateError):
    """A call that may have had its effect: a timeout, a 5xx, or a reply that makes no sense."""


class RequestRefused(ReplicateError):
    """A call that trying again will not help."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Replicate:
    def __init__(self, options: CloudOptions) -> None:
        self._token, self.timeout = options.token, options.timeout
        headers = {"authorization": f"Bearer {options.token}", "user-agent": f"dibs/{__version__}"}
        self._http = httpx.AsyncClient(
            base_url=options.base_url.rstrip("/").removesuffix("/v1") + "/v1",
            headers=headers,
            timeout=httpx.Timeout(options.timeout, pool=None),
            # On a reused connection, even a request that never arrived fails as one in doubt.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    async def call(self, method: str, path: str, hide: str | None = None, **options: Any) -> Json:
        """Makes one request. `hide` is a secret, besides the token, to keep out of errors."""
        try:
            reply = await self._http.request(method, path, **options)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise NotDone(f"cannot reach Replicate: {error or type(error).__name__}") from None
        except httpx.HTTPError as error:
            raise InDoubt(f"Replicate gave no answer ({type(error).__name__})") from None
        status, body = reply.status_code, None
        with suppress(ValueError):
            body = reply.json() if reply.content else {}
        if reply.is_success and isinstance(body, dict):
            return body
        detail = body.get("detail") or body.get("title") if isinstance(body, dict) else None
        message = f"Replicate answered {status}"
        if detail:
            message += f": {self.redact(detail, hide)}"
        if 400 <= status < 500 and status not in (408, 429):
            raise RequestRefused(message, status)
        failure = NotDone(message) if status == 429 else InDoubt(message)
        failure.retry_after = _retry_after(reply.headers.get("retry-after", ""))
        raise failure

    async def get(self, path: str, patience: float = math.inf) -> Json:
        return await with_retries(lambda: self.call("GET", path), patience)

    async def predictions_since(self, moment: float) -> AsyncIterator[Json]:
        """Yields the account's predictions, newest first, back to at least `moment`."""
        path: str | None = "/predictions"
        while path:
            page = await self.get(path)
            results = [each for each in page.get("results") or () if isinstance(each, dict)]
            for prediction in results:
                yield prediction
            oldest = results and time_of(results[-1], "created_at")
            if not page.get("next") or (oldest and oldest < moment - _CLOCK_SLACK_SECONDS):
                return
            # Only the link's query is used, so that the token goes to no other host.
            path = "/predictions?" + httpx.URL(page["next"]).query.decode()

    def redact(self, text: object, hide: str | None = None) -> str:
        """Returns Replicate's text cut short and printable, without the token or `hide`."""
        shown = str(text)
        for secret in filter(None, (self._token, hide)):
            shown = shown.replace(secret, "***")
        return printable(shown[:_LONGEST_DETAIL])


async def with_retries(call: Callable[[], Awaitable[T]], patience: float = math.inf) -> T:
    """Repeats a call that is safe to repeat, until it is refused or `patience` seconds are up."""
    backoff, waited = Backoff(), 0.0
    while True:
        try:
            return await call()
        except (NotDone, InDoubt) as error:
            if not waited:
                log.warning("%s; trying again", error)
            if (waited := waited + (pause := backoff.after(error))) > patience:
                raise
            await asyncio.sleep(pause)


class Backoff:
    """Pauses between retries: as long as Replicate asks, or else twice as long each time."""

    def __init__(self) -> None:
        self._next = _FIRST_PAUSE_SECONDS

    def after(self, error: ReplicateError) -> float:
        pause, self._next = self._next, min(self._next * 2, _LONGEST_PAUSE_SECONDS)
        return max(error.retry_after, _FIRST_PAUSE_SECONDS) if error.retry_after else pause


def time_of(prediction: Json, key: str) -> float | None:
    with suppress(ValueError):
        moment = datetime.fromisoformat(str(prediction.get(key)))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _retry_after(header: str) -> float | None:
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - datetime.now(UTC).timestamp()
        except ValueError:
            return None
    return min(seconds, _LONGEST_RETRY_AFTER_SECONDS) if seconds > 0 else None
